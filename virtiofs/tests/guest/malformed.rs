//! Requests that no Linux guest sends. Each gets an error and changes nothing.

use fuse_backend_rs::abi::fuse_abi::*;
use rustix::io::Errno;
use vm_memory::ByteValued;

use crate::client::*;

/// Every request that names an entry, with `name` in each place.
pub(crate) fn naming(parent: u64, name: &[u8], file: u64) -> Vec<Vec<u8>> {
    let name = &[name, b"\0"].concat()[..];
    let (root, target) = (&ROOT_ID.to_le_bytes()[..], &parent.to_le_bytes()[..]);
    let special = MknodIn { mode: libc::S_IFIFO | 0o600, rdev: NO_DEVICE, ..MknodIn::default() };
    let regular = MknodIn { mode: libc::S_IFREG | 0o644, ..special };
    let request = |opcode: Opcode, node, parts: &[&[u8]]| message(opcode as u32, node, parts);
    vec![
        request(Opcode::Lookup, parent, &[name]),
        request(Opcode::Unlink, parent, &[name]),
        request(Opcode::Rmdir, parent, &[name]),
        request(Opcode::Mkdir, parent, &[MkdirIn { mode: 0o755, umask: 0 }.as_slice(), name]),
        request(Opcode::Mknod, parent, &[special.as_slice(), name]),
        request(Opcode::Mknod, parent, &[regular.as_slice(), name]),
        request(Opcode::Symlink, parent, &[name, b"../outside\0"]),
        request(Opcode::Link, parent, &[&file.to_le_bytes(), name]),
        request(Opcode::Rename, parent, &[root, name, b"moved\0"]),
        request(Opcode::Rename, ROOT_ID, &[target, b"file\0", name]),
        request(Opcode::Rename2, ROOT_ID, &[target, &2u64.to_le_bytes(), b"file\0", name]),
    ]
}

/// Every request that reaches for a file's contents.
pub(crate) fn touching_data(node: u64) -> Vec<Vec<u8>> {
    let request = |opcode: Opcode, parts: &[&[u8]]| message(opcode as u32, node, parts);
    let truncate = SetattrIn { valid: SetattrValid::SIZE.bits(), ..SetattrIn::default() };
    let copy = CopyFileRangeIn { nodeid_out: node, offset_out: 9, len: 1, ..Default::default() };
    vec![
        request(Opcode::Read, &[ReadIn { size: 99, ..ReadIn::default() }.as_slice()]),
        request(Opcode::Write, &[WriteIn { size: 1, ..WriteIn::default() }.as_slice(), b"x"]),
        request(Opcode::Setattr, &[truncate.as_slice()]),
        request(Opcode::Fallocate, &[FallocateIn { length: 9, ..Default::default() }.as_slice()]),
        request(Opcode::Lseek, &[LseekIn { whence: 3, ..LseekIn::default() }.as_slice()]),
        request(Opcode::CopyFileRange, &[copy.as_slice()]),
    ]
}

#[test]
fn a_name_is_one_entry_of_its_directory() {
    let guest = Guest::new();
    let (before, file) = (guest.protected(), guest.node("file"));
    let absolute = guest.path("outside/secret").into_os_string().into_encoded_bytes();
    let relative = ["", ".", "..", "../outside/secret", "dir/inner", "dir/", "to_folder/secret"];
    for name in relative.map(str::as_bytes).into_iter().chain([&absolute[..]]) {
        for request in naming(ROOT_ID, name, file) {
            assert_eq!(guest.send(&request), Err(Errno::INVAL), "{request:?}");
        }
    }
    for request in naming(ROOT_ID, &[b'n'; 256], file) {
        assert_eq!(guest.send(&request), Err(Errno::NAMETOOLONG));
    }
    assert_eq!(guest.path("upper").read_dir().unwrap().count(), 0);
    assert_eq!(guest.protected(), before);
}

#[test]
fn a_symlink_is_no_directory() {
    let guest = Guest::new();
    let before = guest.protected();
    for request in naming(guest.node("to_folder"), b"secret", guest.node("file")) {
        assert_eq!(guest.send(&request), Err(Errno::NOTDIR), "{request:?}");
    }
    assert_eq!(guest.protected(), before);
}

#[test]
fn an_unknown_node_is_stale() {
    let guest = Guest::new();
    for node in [0, 2, u64::MAX] {
        for request in naming(node, b"name", node).into_iter().chain(touching_data(node)) {
            assert_eq!(guest.send(&request), Err(Errno::STALE), "{request:?}");
        }
    }
    guest.exchange(&message(Opcode::Forget as u32, ROOT_ID, &[&[0xff; 8]]), 0);
    assert_ne!(guest.node("file"), 0);
}

#[test]
fn only_regular_files_are_opened() {
    use rustix::fs::inotify;
    let guest = Guest::new();
    let before = guest.protected();
    let mut nodes = vec![guest.node("fifo"), guest.node("to_file")];
    for (name, kind) in [("p", libc::S_IFIFO), ("c", libc::S_IFCHR), ("b", libc::S_IFBLK)] {
        nodes.push(guest.make(name, kind | 0o666).unwrap().nodeid);
    }
    // Opening a FIFO without blocking would leave no other trace.
    let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    for name in ["lower/fifo", "outside/secret"] {
        let opened = inotify::WatchFlags::CLOSE_WRITE | inotify::WatchFlags::ACCESS;
        inotify::add_watch(&watcher, guest.path(name), opened).unwrap();
    }
    for node in nodes {
        for request in touching_data(node) {
            assert_eq!(guest.send(&request), Err(Errno::INVAL), "{request:?}");
        }
        assert_eq!(guest.call(Opcode::Fsync, node, &[&[0; 16]]), Ok(vec![]));
    }
    assert_eq!(guest.send(&message(SYNCFS, ROOT_ID, &[])), Ok(vec![]));
    assert_eq!(rustix::io::read(&watcher, &mut [0; 256]), Err(Errno::AGAIN));
    assert_eq!(guest.protected(), before);
}

#[test]
fn huge_sizes_are_refused() {
    let guest = Guest::new();
    let file = guest.node("file");
    assert_eq!(guest.read(file, 0, u32::MAX), Err(Errno::INVAL));
    assert_eq!(guest.read(file, u64::MAX, 1), Err(Errno::INVAL));
    assert_eq!(guest.write(file, 0, &vec![0; 2 << 20]), Err(Errno::INVAL));
    let write = WriteIn { size: u32::MAX, ..WriteIn::default() };
    assert_eq!(guest.call(Opcode::Write, file, &[write.as_slice(), b"x"]), Err(Errno::INVAL));
    let list = ReadIn { size: u32::MAX, ..ReadIn::default() };
    assert_eq!(guest.call(Opcode::Readdirplus, ROOT_ID, &[list.as_slice()]), Err(Errno::INVAL));
    let attribute: [&[u8]; 3] = [&[0xff; 4], &[0; 12], b"user.a\0"];
    assert_eq!(guest.call(Opcode::Setxattr, file, &attribute), Err(Errno::TOOBIG));
    assert_eq!(guest.exchange(&message(Opcode::BatchForget as u32, 0, &[&[0xff; 8]]), 99), []);
    assert_eq!(guest.read(file, 0, 99).unwrap(), b"lower data");
}

#[test]
fn a_request_that_is_cut_short_is_answered() {
    let guest = Guest::new();
    let file = guest.node("file");
    for request in naming(ROOT_ID, b"name", file).into_iter().chain(touching_data(file)) {
        for length in 0..request.len() {
            let mut cut = request[..length].to_vec();
            assert_eq!(unframe(&guest.exchange(&cut, 4096)), Err(Errno::INVAL));
            cut.splice(..length.min(4), (length as u32).to_le_bytes());
            assert_eq!(unframe(&guest.exchange(&cut, 4096)), Err(Errno::INVAL));
        }
    }
    assert_eq!(guest.send(&message(u32::MAX, ROOT_ID, &[])), Err(Errno::NOSYS));
    assert_eq!(guest.path("upper").read_dir().unwrap().count(), 0);
}

#[test]
fn no_node_is_handed_out_without_room_for_it() {
    let guest = Guest::new();
    let lookup = message(Opcode::Lookup as u32, ROOT_ID, &[b"file\0"]);
    assert_eq!(guest.exchange(&lookup, 15), []);
    assert_eq!(unframe(&guest.exchange(&lookup, 143)), Err(Errno::INVAL));
    assert_eq!(guest.overlay.nodes_held(), 1);
}
