//! The adapter and the device, as a guest meets them. Expected values are from `<linux/fuse.h>`
//! and the virtio specification.

mod client;
mod confinement;
mod fuzz;
mod malformed;
mod rings;

use std::fs;

use fuse_backend_rs::abi::fuse_abi::*;
use plyfs_virtiofs::{Cache, Options};
use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use vm_memory::ByteValued;

use client::*;

#[test]
fn by_default_nothing_is_opened_and_all_is_cached() {
    let guest = Guest::new();
    let agreed: InitOut = parse(&guest.send(&init()).unwrap());
    let flags = FsOptions::from_bits_truncate(agreed.flags.into());
    assert!(flags.contains(FsOptions::DO_READDIRPLUS | FsOptions::CACHE_SYMLINKS));
    assert!(!flags.intersects(FsOptions::ATOMIC_O_TRUNC | FsOptions::READDIRPLUS_AUTO));
    for opcode in [Opcode::Open, Opcode::Opendir, Opcode::Flush, Opcode::Create] {
        assert_eq!(guest.call(opcode, ROOT_ID, &[&[0; 24]]), Err(Errno::NOSYS));
    }
    let missing = guest.lookup(ROOT_ID, "missing").unwrap();
    assert!(missing.nodeid == 0 && missing.entry_valid > 1 << 30);
}

#[test]
fn the_other_cache_modes_are_virtiofsds() {
    for (cache, seconds, open_flags) in [(Cache::Auto, 1, 0), (Cache::Never, 0, 1)] {
        let mut options = Options::default();
        options.cache = cache;
        let guest = Guest::with(options);
        let file = guest.lookup(ROOT_ID, "file").unwrap();
        let opened: OpenOut = parse(&guest.call(Opcode::Open, file.nodeid, &[&[0; 8]]).unwrap());
        assert_eq!((file.attr_valid, opened.open_flags), (seconds, open_flags));
        let create = |name: &[u8]| guest.call(Opcode::Create, ROOT_ID, &[&[0; 16], name]);
        assert_eq!(parse::<OpenOut>(&create(b"new\0").unwrap()[128..]).open_flags, open_flags);
        assert_eq!(create(b"../new\0"), Err(Errno::INVAL));
    }
}

#[test]
fn only_a_guest_that_caches_no_data_is_told_of_holes() {
    for (cache, answer) in [(Cache::Always, Err(Errno::NOSYS)), (Cache::Never, Ok(10))] {
        let mut options = Options::default();
        options.cache = cache;
        let (guest, hole) = (Guest::with(options), LseekIn { whence: 4, ..LseekIn::default() });
        let found = guest.call(Opcode::Lseek, guest.node("file"), &[hole.as_slice()]);
        assert_eq!(found.map(|reply| parse::<u64>(&reply)), answer);
    }
}

/// The guest's kernel follows only a cached write with an `FSYNC`.
#[test]
fn a_synchronous_write_past_the_guests_cache_is_synced() {
    for (cache, flags, is_synced) in [
        (Cache::Never, libc::O_DSYNC, true),
        (Cache::Never, libc::O_SYNC, true),
        (Cache::Always, libc::O_DSYNC | libc::O_DIRECT, true),
        (Cache::Never, 0, false),
    ] {
        let mut options = Options::default();
        options.cache = cache;
        let guest = Guest::with(options);
        let (file, head) =
            (guest.node("file"), WriteIn { size: 1, flags: flags as u32, ..WriteIn::default() });
        let write = || guest.call(Opcode::Write, file, &[head.as_slice(), b"x"]).map(drop);
        assert_eq!(write(), Ok(()));
        assert_eq!(with_failing_syncs(write), if is_synced { Err(Errno::IO) } else { Ok(()) });
    }
}

fn with_failing_syncs<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let calls = [libc::SYS_fsync, libc::SYS_fdatasync].map(|call| (call, Vec::new()));
    let (fail, machine) = (SeccompAction::Errno(libc::EIO as u32), std::env::consts::ARCH);
    let filter =
        SeccompFilter::new(calls.into(), SeccompAction::Allow, fail, machine.try_into().unwrap());
    let filtered = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

#[test]
fn data_crosses_scattered_memory_unchanged() {
    let guest = Guest::new();
    let (file, data) = (guest.node("file"), Vec::from_iter((0..1 << 20).map(|n| (n % 251) as u8)));
    assert_eq!(guest.write(file, 6, &data), Ok(1 << 20));
    assert_eq!(guest.send(&message(SYNCFS, ROOT_ID, &[&[0; 8]])), Ok(vec![]));
    assert!(fs::read(guest.path("upper/file")).unwrap() == [b"lower ", &data[..]].concat());
    assert!(guest.read(file, 7, 1 << 20).unwrap() == data[1..]);
    assert_eq!(fs::read(guest.path("lower/file")).unwrap(), b"lower data");
}

#[test]
fn an_unmount_or_a_reboot_lets_go_of_every_node() {
    let guest = Guest::new();
    for unmounts in [true, false] {
        let names = guest.list();
        assert_eq!(guest.overlay.nodes_held(), 6, "{names:?}");
        if unmounts {
            guest.call(Opcode::Destroy, 0, &[]).unwrap();
            assert_eq!(guest.overlay.nodes_held(), 1);
            assert_eq!(guest.lookup(ROOT_ID, "file").err(), Some(Errno::NOTCONN));
        }
        guest.send(&init()).unwrap();
        assert_eq!(guest.overlay.nodes_held(), 1);
        assert_eq!(guest.read(names["file"], 0, 1), Err(Errno::STALE));
    }
}

#[test]
fn at_the_limit_the_guest_keeps_its_nodes_and_gets_no_more() {
    let mut options = Options::default();
    options.max_nodes = 3;
    let guest = Guest::with(options);
    let (file, _) = (guest.node("file"), guest.node("dir"));
    assert_eq!(guest.lookup(ROOT_ID, "fifo").err(), Some(Errno::NFILE));
    assert_eq!(guest.make("new", libc::S_IFREG).err(), Some(Errno::NFILE));
    assert!(!guest.path("upper/new").exists());
    assert_eq!(guest.node("file"), file);
    let names = guest.list();
    assert_eq!((names.len(), names["fifo"], guest.overlay.nodes_held()), (7, 0, 3));
    let forget = message(Opcode::Forget as u32, file, &[&u64::MAX.to_le_bytes()]);
    assert_eq!(guest.exchange(&forget, 0), []);
    assert_ne!(guest.node("fifo"), 0);
}

#[test]
fn forgotten_directories_above_a_node_count_towards_the_limit() {
    let mut options = Options::default();
    options.max_nodes = 20;
    let (guest, mut parent) = (Guest::with(options), ROOT_ID);
    let refusal = (0..30).find_map(|depth| {
        match guest.call(Opcode::Mkdir, parent, &[&0o755u64.to_le_bytes(), b"deep\0"]) {
            Ok(entry) => {
                guest.exchange(&message(Opcode::Forget as u32, parent, &[&[0xff; 8]]), 0);
                parent = parse(&entry);
                None
            }
            Err(errno) => Some((depth, errno)),
        }
    });
    assert_eq!(refusal, Some((19, Errno::NFILE)));
}

#[test]
fn a_panic_fails_its_request_alone() {
    let guest = Guest::new();
    // It is called in the middle of a directory's copy-up, with locks held.
    guest.overlay.observe(|_, _| panic!("planted"));
    let file = guest.lookup(guest.node("dir"), "inner").unwrap().nodeid;
    assert_eq!(guest.write(file, 0, b"lost!"), Err(Errno::IO));
    assert_eq!(guest.read(file, 0, 9).unwrap(), b"inner");
    assert_eq!(guest.write(file, 0, b"kept!"), Ok(5));
    assert_eq!(fs::read(guest.path("upper/dir/inner")).unwrap(), b"kept!");
    assert_eq!(guest.call(Opcode::Destroy, 0, &[]), Ok(vec![]));
}

#[test]
fn setuid_is_not_cached_where_others_can_write() {
    let guest = Guest::new();
    assert_eq!(guest.make("open", libc::S_IFREG | 0o4777).unwrap().attr_valid, 0);
    assert_ne!(guest.make("closed", libc::S_IFREG | 0o4755).unwrap().attr_valid, 0);
}

#[test]
fn an_unnamed_file_can_be_given_a_name() {
    let guest = Guest::new();
    let head = CreateIn { mode: 0o600, ..CreateIn::default() };
    let made = guest.send(&message(TMPFILE, ROOT_ID, &[head.as_slice(), b"/\0"])).unwrap();
    let file: EntryOut = parse(&made);
    guest.write(file.nodeid, 0, b"kept").unwrap();
    guest.call(Opcode::Link, ROOT_ID, &[&file.nodeid.to_le_bytes(), b"named\0"]).unwrap();
    assert_eq!(
        (file.attr.nlink, fs::read(guest.path("upper/named")).unwrap()),
        (1, b"kept".into())
    );
}
