//! A confined thread still serves, and can do little else.

use std::fs;
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use fuse_backend_rs::abi::fuse_abi::{Opcode, ROOT_ID};
use plyfs_virtiofs::device::{restrict_files, restrict_system_calls};
use rustix::io::Errno;

use crate::client::*;

pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn errno<T>(outcome: io::Result<T>) -> Option<Errno> {
    Errno::from_io_error(&outcome.err()?)
}

#[test]
fn files_beside_the_layers_are_out_of_reach() {
    let guest = Guest::new();
    on_own_thread(|| {
        if let Err(error) = restrict_files(&guest.config) {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "no Landlock: {error}");
            return writeln!(io::stderr(), "CANNOT RUN without Landlock: {error}").unwrap();
        }
        let denied = Some(Errno::ACCESS);
        assert_eq!(errno(fs::read(guest.path("outside/secret"))), denied);
        assert_eq!(errno(fs::read(guest.path("lower/to_file"))), denied);
        assert_eq!(errno(fs::write(guest.path("outside/new"), "")), denied);
        assert_eq!(errno(fs::write(guest.path("lower/file"), "")), denied);
        assert_eq!(errno(fs::remove_file(guest.path("lower/file"))), denied);

        let file = guest.node("file");
        guest.write(file, 0, b"upper").unwrap();
        guest.call(Opcode::Rename, ROOT_ID, &[&ROOT_ID.to_le_bytes(), b"dir\0moved\0"]).unwrap();
        guest.call(Opcode::Unlink, ROOT_ID, &[b"file\0"]).unwrap();
        assert_eq!(guest.read(file, 0, 99).unwrap(), b"upper data");
        let inner = guest.lookup(guest.node("moved"), "inner").unwrap().nodeid;
        assert_eq!(guest.read(inner, 0, 99).unwrap(), b"inner");
    });
}

#[test]
fn no_program_or_connection_can_be_started() {
    let guest = Guest::new();
    let _listener = UnixListener::bind(guest.path("socket")).unwrap();
    let attempts = || {
        (Command::new("true").status().is_ok(), errno(UnixStream::connect(guest.path("socket"))))
    };
    assert_eq!(attempts(), (true, None));
    on_own_thread(|| {
        restrict_system_calls().unwrap();
        assert_eq!(on_own_thread(attempts), (false, Some(Errno::NOSYS)));
    });
}
