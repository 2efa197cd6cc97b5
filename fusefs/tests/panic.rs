//! A panic in the engine, on a real mount. Needs root, or sudo.
#![cfg(target_os = "linux")]

mod common;

use std::sync::Arc;
use std::{fs, thread};

use plyfs_fusefs::Mount;
use plyfs_overlay::{Config, Overlay};
use rustix::io::Errno;

/// More than there are workers, so that none may be lost.
const PANICS: usize = 40;

#[test]
#[ignore = "needs root; ci/test runs it"]
fn a_panic_fails_its_request_alone() {
    if std::process::id() != 1 {
        return common::run_again_in_namespaces();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let lowers = (0..PANICS).map(|number| format!("lower/{number}"));
    for name in lowers.chain(["upper", "work", "merged"].map(String::from)) {
        fs::create_dir_all(path(&name)).unwrap();
    }
    let mut config = Config::default();
    config.lowers.push(path("lower"));
    (config.upper, config.work) = (Some(path("upper")), Some(path("work")));
    let config = config.checked().unwrap();
    let overlay = Arc::new(Overlay::open(&config).unwrap());
    // It is called in the middle of a directory's copy-up, with locks held.
    overlay.observe(|_, _| panic!("planted"));
    let mount = Mount::new(overlay, &config, &path("merged")).unwrap();
    let server = thread::spawn(|| mount.serve());
    for number in 0..PANICS {
        let file = path(&format!("merged/{number}/new"));
        assert_eq!(Errno::from_io_error(&fs::write(&file, "lost").unwrap_err()), Some(Errno::IO));
        fs::write(&file, "kept").unwrap();
        assert_eq!(fs::read(path(&format!("upper/{number}/new"))).unwrap(), b"kept");
    }
    rustix::mount::unmount(path("merged"), rustix::mount::UnmountFlags::empty()).unwrap();
    server.join().unwrap().unwrap();
}
