//! The handlers give every kind of client the same answers, but where its kernel needs another.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use plyfs_fusefs::Cache;
use plyfs_fusefs::handlers::{Client, Handlers, KernelCache};
use plyfs_fusefs::portable::{Platform, Portable};
use plyfs_fusefs::protocol::{Entry, Listed, Operation, Payload, Reply, Request};
use plyfs_overlay::{Caller, Config, Device, DirEntry, NodeId, Overlay};
use rustix::process::{getegid, geteuid};
use tempfile::TempDir;

struct EmptyCache;

impl KernelCache for EmptyCache {
    fn settle(&self, _: NodeId) {}

    fn spoils_short_read(&self, _: NodeId, _: Range<u64>) -> bool {
        false
    }

    fn flush(&self, _: NodeId, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn drop_pages(&self, _: NodeId, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }
}

/// A listing that takes no nodes, as that of a plain `READDIR`.
#[derive(Default)]
struct Names(usize);

impl Payload for Names {
    fn list(&mut self, _: &DirEntry<'_>, _: Option<Entry>) -> Listed {
        self.0 += 1;
        Listed::Name
    }
}

struct Served {
    handlers: Handlers,
    overlay: Arc<Overlay>,
    folder: TempDir,
}

/// Linux, the portable mode and a guest.
fn each_client() -> [Served; 3] {
    let clients: [fn(Arc<Overlay>) -> Client; 3] = [
        |_| Client::Linux(Arc::new(EmptyCache)),
        |overlay| {
            let ttl = Duration::from_secs(1);
            let platform = Platform { ttl, open_flags: 0, checks_permissions: true };
            Client::Portable(Arc::new(EmptyCache), Portable::new(overlay, platform).into())
        },
        |_| Client::Guest { cache: Cache::Always, max_nodes: 100 },
    ];
    clients.map(|client| {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for name in ["lower/one", "lower/two", "upper", "work"] {
            fs::create_dir_all(path(name)).unwrap();
        }
        let mut config = Config::default();
        config.lowers.push(path("lower"));
        (config.upper, config.work) = (Some(path("upper")), Some(path("work")));
        let config = config.checked().unwrap();
        let overlay = Arc::new(Overlay::open(&config).unwrap());
        let handlers = Handlers::new(overlay.clone(), &config, client(overlay.clone()));
        Served { handlers, overlay, folder }
    })
}

impl Served {
    fn ask(&self, operation: Operation, names: &mut Names) -> Result<Reply, i32> {
        let caller = Caller::new(geteuid().as_raw(), getegid().as_raw());
        let request =
            Request { kind: operation.kind(), id: 1, caller, thread: 0, node: NodeId::ROOT };
        self.handlers.serve(&request, || self.handlers.handle(&request, operation, names))
    }

    fn mknod(&self, mode: u32) -> Result<Reply, i32> {
        let (name, rdev) = ("new".into(), Device::default());
        self.ask(Operation::Mknod { name, mode, umask: 0, rdev }, &mut Names::default())
    }
}

#[test]
#[cfg(target_os = "linux")]
fn mknod_refuses_a_symlink_as_the_kernel_does() {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    for served in each_client() {
        let real = mknodat(CWD, served.folder.path().join("new"), FileType::Symlink, Mode::RWXU, 0);
        assert_eq!(served.mknod(0o120_700).unwrap_err(), real.unwrap_err().raw_os_error());
        assert_eq!(served.folder.path().join("upper").read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_listing_of_names_leaves_no_node_held() {
    for served in each_client() {
        let mut names = Names::default();
        served.ask(Operation::ReadDir { position: 0 }, &mut names).unwrap();
        assert_eq!((names.0, served.overlay.nodes_held()), (4, 1));
    }
}

/// virtiofs has no notifications, so only a guest cannot be told that a write has cleared the bit.
#[test]
fn only_a_guest_may_not_cache_a_setuid_file_that_others_can_write() {
    let is_cached = each_client().map(|served| match served.mknod(0o104_777) {
        Ok(Reply::Entry(entry)) => !entry.attr_ttl.is_zero(),
        other => panic!("{other:?}"),
    });
    assert_eq!(is_cached, [true, true, false]);
}
