//! Reads while writers wait, on a real mount. Needs root, or sudo.
#![cfg(target_os = "linux")]

mod common;

use std::sync::{Arc, RwLock};
use std::{fs, thread};

use plyfs_fusefs::Mount;
use plyfs_overlay::{Config, Overlay};

/// More than there are workers.
const WRITERS: usize = 40;

#[test]
#[ignore = "needs root; ci/test runs it"]
fn reads_pass_any_number_of_waiting_writers() {
    if std::process::id() != 1 {
        return common::run_again_in_namespaces();
    }
    for is_job in [true, false] {
        read_beside_writers(is_job);
    }
}

/// The writers wait for a job, or else in the middle of their copy-ups.
fn read_beside_writers(is_job: bool) {
    static COPYING: RwLock<()> = RwLock::new(());
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let lowers = (0..WRITERS).map(|number| format!("lower/{number}"));
    for name in lowers.chain(["upper", "work", "merged"].map(String::from)) {
        fs::create_dir_all(path(&name)).unwrap();
    }
    fs::write(path("lower/file"), "data").unwrap();
    let mut config = Config::default();
    config.lowers.push(path("lower"));
    (config.upper, config.work) = (Some(path("upper")), Some(path("work")));
    let config = config.checked().unwrap();
    let overlay = Arc::new(Overlay::open(&config).unwrap());
    overlay.observe(|_, _| drop(COPYING.read()));
    let mount = Mount::new(overlay.clone(), &config, &path("merged")).unwrap();
    let (requests, server) = (mount.requests(), thread::spawn(|| mount.serve()));
    thread::scope(|scope| {
        let _job = is_job.then(|| overlay.changes().unwrap());
        let _copying = (!is_job).then(|| COPYING.write());
        for number in 0..WRITERS {
            scope.spawn(move || fs::create_dir(path(&format!("merged/{number}/new"))).unwrap());
        }
        // Each looks up its folder and the new name, and then waits.
        while requests.snapshot().get("lookup") < Some(&(2 * WRITERS as u64)) {
            thread::yield_now();
        }
        assert_eq!(fs::read(path("merged/file")).unwrap(), b"data");
        assert!(!is_job || !path("upper/0").exists());
    });
    assert_eq!(overlay.changes().unwrap().list().unwrap().len(), WRITERS);
    rustix::mount::unmount(path("merged"), rustix::mount::UnmountFlags::empty()).unwrap();
    server.join().unwrap().unwrap();
}
