//! An image under a writable layer. Its files are stretches of a blob, which must never show.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plyfs_overlay::{Caller, Config, FileKind, NewFile, NodeId, Overlay, RenameMode, Seek};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::{Built, shell};

const MIB: u64 = 1 << 20;

struct Mounted(Overlay, Built);

impl Mounted {
    /// `full` fills its block, so that the next byte of the blob is `next`'s.
    fn new() -> Self {
        let built = Built::new(&[shell(
            "mkdir -p d/e; printf deep >d/e/f; ln -s e/f d/l; setfattr -n user.a -v 1 d/e/f
             printf %4096s end >full; printf next >next; touch empty
             truncate -s 1M sparse; printf data >>sparse; truncate -s 3M sparse
             tar -c --sparse --xattrs d full next empty sparse next",
        )]);
        let mut config = Config::default();
        let [upper, work] = ["upper", "work"].map(|name| built.path(name));
        [&upper, &work].into_iter().try_for_each(fs::create_dir).unwrap();
        (config.image, config.upper, config.work) = (Some(built.files()), Some(upper), Some(work));
        config.user_xattr = !plyfs_overlay::is_real_root();
        Self(Overlay::open(&config).unwrap(), built)
    }

    fn node(&self, path: &str) -> NodeId {
        let names = Path::new(path).iter();
        names.fold(NodeId::ROOT, |dir, name| self.0.lookup(dir, name).unwrap().unwrap().id)
    }

    fn read(&self, path: &str, offset: u64) -> Vec<u8> {
        let mut buffer = vec![1; 16];
        let length = self.0.read(self.node(path), offset, &mut buffer).unwrap();
        buffer[..length].into()
    }
}

#[test]
fn reading_stops_at_the_end_of_the_file() {
    let mounted = Mounted::new();
    assert_eq!(mounted.read("full", 4093), b"end");
    for (path, offset) in [("full", 4096), ("full", 4097), ("full", u64::MAX), ("empty", 0)] {
        assert_eq!(mounted.read(path, offset), b"");
    }
}

#[test]
fn seeking_finds_the_holes_of_the_file_alone() {
    let mounted = Mounted::new();
    let seek = |path, offset, what| {
        let found = mounted.0.seek(mounted.node(path), offset, what);
        found.map_err(|error| Errno::from_raw_os_error(error.errno()))
    };
    assert_eq!(seek("sparse", 0, Seek::Hole), Ok(0));
    assert_eq!(seek("sparse", 0, Seek::Data), Ok(MIB));
    assert!((MIB + 4..2 * MIB).contains(&seek("sparse", MIB, Seek::Hole).unwrap()));
    assert_eq!(seek("sparse", 2 * MIB, Seek::Data), Err(Errno::NXIO));
    assert_eq!(seek("full", 0, Seek::Hole), Ok(4096));
    assert_eq!(seek("full", 4096, Seek::Hole), Err(Errno::NXIO));
    assert_eq!(seek("empty", 0, Seek::Data), Err(Errno::NXIO));
}

#[test]
fn copy_up_keeps_data_and_holes_and_leaves_the_blob_alone() {
    let mounted = Mounted::new();
    let blob = fs::read(mounted.1.path("1.erofs")).unwrap();
    for path in ["sparse", "full", "empty"] {
        let mut expected = mounted.1.read(path, 0, u64::MAX);
        mounted.0.write(mounted.node(path), expected.len() as u64, b"!", None).unwrap();
        expected.push(b'!');
        let copy = mounted.1.path("upper").join(path);
        assert!(fs::read(&copy).unwrap() == expected, "{path}");
        assert!(copy.metadata().unwrap().blocks() * 512 < MIB);
    }
    assert!(fs::read(mounted.1.path("1.erofs")).unwrap() == blob);
}

#[test]
fn copying_a_range_stops_at_the_end_of_the_file() {
    let mounted = Mounted::new();
    let caller = Caller::new(geteuid().as_raw(), getegid().as_raw());
    let file = NewFile::new(FileKind::File, 0o644);
    let copy = mounted.0.create(NodeId::ROOT, "copy".as_ref(), &file, &caller).unwrap().id;
    for (offset, copied) in [(4093, 3), (4096, 0)] {
        let from = (mounted.node("full"), offset);
        assert_eq!(mounted.0.copy_range(from, (copy, 1), 100).unwrap(), copied);
    }
    assert_eq!(mounted.read("copy", 0), b"\0end");
}

#[test]
fn renamed_directory_takes_all_along() {
    let mounted = Mounted::new();
    let (from, to) = ((NodeId::ROOT, "d".as_ref()), (NodeId::ROOT, "moved".as_ref()));
    mounted.0.rename(from, to, RenameMode::Replace).unwrap();
    assert!(mounted.0.lookup(from.0, from.1).unwrap().is_none());
    assert_eq!(mounted.read("moved/e/f", 0), b"deep");
    assert_eq!(mounted.0.read_link(mounted.node("moved/l")).unwrap(), "e/f");
    let moved = mounted.1.path("upper/moved/e/f");
    assert_eq!(shell(&format!("getfattr --only-values -n user.a {moved:?}")), b"1");
}
