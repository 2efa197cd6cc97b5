//! The requests by which macOS keeps extended attributes over NFS, in the order of XNU's
//! `vfs_xattr.c` and `kpi_vfs.c`. The files in `sidecars/` have the layout that the first describes.
#![cfg(target_os = "linux")]

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use plyfs_fusefs::handlers::{Client, Handlers, KernelCache};
use plyfs_fusefs::nfs::Nfs;
use plyfs_fusefs::portable::{Platform, Portable};
use plyfs_fusefs::protocol::{Entry, Operation, Reply, Request, Write};
use plyfs_overlay::{AttributeChange, Caller, Config, NodeId, Overlay, Result};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

/// It gives the attribute `colour` the value `blue`, and has a blank resource fork at its end.
const BLUE: &[u8] = include_bytes!("sidecars/blue.appledouble");
const FORK_AT: usize = 4096 - 286;

struct NoCache;

impl KernelCache for NoCache {
    fn drop_pages(&self, _: NodeId, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn settle(&self, _: NodeId) {}

    fn spoils_short_read(&self, _: NodeId, _: Range<u64>) -> bool {
        false
    }

    fn flush(&self, _: NodeId, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }
}

struct Mac {
    nfs: Nfs,
    handlers: Handlers,
    overlay: Arc<Overlay>,
    caller: Caller,
    folder: tempfile::TempDir,
}

impl Mac {
    /// The lower has the file `plain`, and `red` with that colour.
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        ["lower", "upper", "work"].iter().for_each(|name| fs::create_dir(path(name)).unwrap());
        ["lower/plain", "lower/red"].iter().for_each(|name| fs::write(path(name), "").unwrap());
        setxattr(path("lower/red"), "user.colour", b"red", XattrFlags::empty()).unwrap();
        let mut config = Config::default();
        config.lowers.push(path("lower"));
        (config.upper, config.work) = (Some(path("upper")), Some(path("work")));
        let config = config.checked().unwrap();
        let overlay = Arc::new(Overlay::open(&config).unwrap());
        let platform = Platform { ttl: Duration::ZERO, open_flags: 0, checks_permissions: true };
        let client =
            Client::Portable(Arc::new(NoCache), Portable::new(overlay.clone(), platform).into());
        let handlers = Handlers::new(overlay.clone(), &config, client);
        let caller = Caller::new(geteuid().as_raw(), getegid().as_raw());
        Self { nfs: Nfs::default(), handlers, overlay, caller, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn send(&self, node: NodeId, operation: Operation, data: &[u8]) -> Result<Reply> {
        let request =
            Request { kind: operation.kind(), id: 1, caller: self.caller, thread: 0, node };
        self.nfs.handle(&self.handlers, &request, operation, data, &mut &*data)
    }

    fn ask(&self, node: NodeId, operation: Operation) -> Result<Reply> {
        self.send(node, operation, &[])
    }

    fn entry(&self, operation: Operation) -> Result<Entry> {
        match self.ask(NodeId::ROOT, operation)? {
            Reply::Entry(entry) | Reply::Created(entry, _) => Ok(entry),
            other => panic!("{other:?}"),
        }
    }

    fn find(&self, name: &str) -> Result<Entry> {
        self.entry(Operation::Lookup(name.into()))
    }

    fn read(&self, name: &str) -> Vec<u8> {
        let id = self.find(name).unwrap().id;
        self.ask(id, Operation::Open { flags: 0 }).unwrap();
        let read = self.ask(id, Operation::Read { offset: 0, size: 1 << 20, flags: 0 });
        self.ask(id, Operation::Release).unwrap();
        let Ok(Reply::Bytes(bytes)) = read else { panic!("{read:?}") };
        bytes.0
    }

    /// A new file is closed once before it is written. Each part is committed, and the last comes first.
    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if self.find(name).is_err() {
            let made = self.entry(Operation::Create {
                name: name.into(),
                mode: 0o644,
                umask: 0,
                flags: 0,
            })?;
            self.ask(made.id, Operation::Release)?;
        }
        let (id, mut change) = (self.find(name)?.id, AttributeChange::default());
        self.ask(id, Operation::Open { flags: 2 })?;
        change.size = Some(0);
        self.ask(id, Operation::SetAttr { change, is_open: true, has_ctime: false })?;
        for (number, part) in bytes.chunks(1024).enumerate().rev() {
            let write = Write {
                offset: number as u64 * 1024,
                write_flags: 0,
                flags: 2,
                is_uncached: false,
            };
            self.send(id, Operation::Write(write), part)?;
            self.ask(id, Operation::Fsync { data_only: false })?;
        }
        self.ask(id, Operation::Release).map(drop)
    }

    fn attribute(&self, file: &str, name: &str) -> Option<Vec<u8>> {
        let mut value = vec![0; 4096];
        let length = getxattr(self.path(file), format!("user.{name}"), &mut value[..]);
        length.ok().map(|length| value[..length].into())
    }

    fn changes(&self) -> Vec<String> {
        let changes = self.overlay.changes().unwrap().list().unwrap();
        changes.iter().map(|it| format!("{:?} {}", it.kind, it.path.display())).collect()
    }
}

#[test]
fn only_a_file_with_attributes_has_a_sidecar_and_reading_it_changes_nothing() {
    let mac = Mac::new();
    assert!(mac.find("._plain").unwrap_err().is(Errno::NOENT));
    assert!(mac.find("._missing").unwrap_err().is(Errno::NOENT));
    let (file, sidecar) = (mac.find("red").unwrap(), mac.find("._red").unwrap());
    assert_eq!(sidecar.metadata.uid, file.metadata.uid);
    let bytes = mac.read("._red");
    // As XNU's, without the spare room and the blank fork.
    assert_eq!((&bytes[..34], &bytes[50..92]), (&BLUE[..34], &BLUE[50..92]));
    assert_eq!(bytes[34..50], [0, 0, 0, 93, 0, 0, 0, 2, 0, 0, 0, 143, 0, 0, 0, 0]);
    assert_eq!(bytes[92..104], [0, 0, 0, 143, 0, 0, 0, 140, 0, 0, 0, 3]);
    assert_eq!(&bytes[118..], b"\0\x01\0\0\0\x8c\0\0\0\x03\0\0\x07colour\0\0\0red");
    assert_eq!((sidecar.metadata.size, mac.changes().len()), (143, 0));
}

#[test]
fn what_is_written_becomes_attributes_that_follow_a_rename_and_an_apply() {
    let mac = Mac::new();
    mac.write("._plain", BLUE).unwrap();
    assert_eq!(mac.changes(), ["Metadata plain"]);
    assert_eq!(mac.read("._plain"), BLUE);
    let rename = |name: &str, new_name: &str| {
        let (name, new_name) = (name.into(), new_name.into());
        mac.ask(NodeId::ROOT, Operation::Rename { name, to: NodeId::ROOT, new_name, flags: 0 })
    };
    rename("plain", "red").unwrap();
    assert!(rename("._plain", "._red").unwrap_err().is(Errno::NOENT));
    mac.overlay.apply().unwrap();
    assert_eq!(mac.attribute("lower/red", "colour").unwrap(), b"blue");
    assert_eq!(mac.attribute("lower/red", "com.apple.ResourceFork"), None);
    assert_eq!(mac.path("lower").read_dir().unwrap().count(), 1);
}

#[test]
fn the_finders_information_and_a_fork_are_attributes_too() {
    let (mac, mut bytes) = (Mac::new(), BLUE.to_vec());
    bytes[50..58].copy_from_slice(b"TEXTttxt");
    bytes[FORK_AT..].fill(b'f');
    mac.write("._red", &bytes).unwrap();
    assert_eq!(mac.attribute("upper/red", "com.apple.FinderInfo").unwrap(), bytes[50..82]);
    assert_eq!(mac.attribute("upper/red", "com.apple.ResourceFork").unwrap(), [b'f'; 286]);

    // Another server makes the sidecar anew, and a copy of that says the same.
    let mac = Mac { nfs: Nfs::default(), ..mac };
    mac.write("._plain", &mac.read("._red")).unwrap();
    for name in ["colour", "com.apple.FinderInfo", "com.apple.ResourceFork"] {
        assert_eq!(
            mac.attribute("upper/plain", name).unwrap(),
            mac.attribute("upper/red", name).unwrap()
        );
    }
}

#[test]
fn removing_a_sidecar_removes_only_the_attributes_that_it_showed() {
    let (mac, long) = (Mac::new(), "n".repeat(200));
    setxattr(mac.path("lower/red"), format!("user.{long}"), b"kept", XattrFlags::empty()).unwrap();
    mac.ask(NodeId::ROOT, Operation::Unlink("._red".into())).unwrap();
    assert_eq!(mac.attribute("upper/red", "colour"), None);
    assert_eq!(mac.attribute("upper/red", &long).unwrap(), b"kept");
    assert!(mac.find("._red").unwrap_err().is(Errno::NOENT));
}

#[test]
fn anything_else_under_such_a_name_is_kept_as_a_file() {
    let mut wrong_row = BLUE.to_vec();
    wrong_row[120] = 1;
    for bytes in [b"text".repeat(1000), BLUE[..130].into(), wrong_row] {
        let mac = Mac::new();
        mac.write("._red", &bytes).unwrap();
        assert_eq!(fs::read(mac.path("upper/._red")).unwrap(), bytes);
        assert_eq!(mac.changes(), ["Added ._red"]);
    }
}

#[test]
fn a_real_file_of_that_name_comes_first() {
    let mac = Mac::new();
    fs::write(mac.path("lower/._red"), "checked in").unwrap();
    mac.write("._red", BLUE).unwrap();
    assert_eq!(mac.changes(), ["Modified ._red"]);
}

#[test]
fn a_stranger_cannot_change_attributes_and_nobody_can_fill_the_memory() {
    let mac = Mac::new();
    let (id, far) = (
        mac.find("._red").unwrap().id,
        Write { offset: 1 << 40, write_flags: 0, flags: 2, is_uncached: false },
    );
    assert!(mac.send(id, Operation::Write(far), b"x").unwrap_err().is(Errno::FBIG));
    let mac = Mac { caller: Caller::new(mac.caller.uid + 1, mac.caller.gid + 1), ..mac };
    assert!(mac.write("._red", BLUE).unwrap_err().is(Errno::ACCESS));
    assert!(
        mac.ask(NodeId::ROOT, Operation::Unlink("._red".into())).unwrap_err().is(Errno::ACCESS)
    );
    assert_eq!(mac.changes().len(), 0);
}
