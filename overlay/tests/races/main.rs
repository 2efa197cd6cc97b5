//! Races on the engine's own interface, where no lock of a kernel's puts the requests in order.
//! `PLYFS_RACE_ROUNDS` makes a longer run.

mod client;
mod race;

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use plyfs_overlay::{Config, NodeId, Overlay, RedirectDir};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use client::{Client, Held};
use race::Tree;

/// A round takes milliseconds.
const PATIENCE: Duration = Duration::from_secs(60);

struct Layers {
    config: Config,
    scarce_descriptors: bool,
    _folder: TempDir,
}

impl Layers {
    /// With a folder for each round, and one more that stays as it is.
    fn new(rounds: u64, options: fn(&mut Config)) -> Self {
        let (folder, mut config) = (TempDir::new().unwrap(), Config::default());
        let [lower, upper, work] = ["lower", "upper", "work"].map(|name| folder.path().join(name));
        [&upper, &work].into_iter().try_for_each(std::fs::create_dir).unwrap();
        config.user_xattr = !plyfs_overlay::is_real_root();
        config.volatile = true;
        options(&mut config);
        for round in 0..=rounds {
            race::prepare(&lower.join(round.to_string()), config.index).unwrap();
        }
        (config.lowers, config.upper, config.work) = (vec![lower], Some(upper), Some(work));
        Self { config, scarce_descriptors: false, _folder: folder }
    }

    fn open(&self) -> Client {
        // The engine sizes its budgets as it opens, from a limit that all tests share.
        let (usual, marker) = (getrlimit(Resource::Nofile), self.config.volatile_marker().unwrap());
        if marker.exists() {
            std::fs::remove_dir_all(marker).unwrap();
        }
        if self.scarce_descriptors {
            setrlimit(Resource::Nofile, Rlimit { current: Some(49), ..usual }).unwrap();
        }
        let overlay = Overlay::open(&self.config);
        setrlimit(Resource::Nofile, usual).unwrap();
        Client(Arc::new(overlay.unwrap()))
    }
}

/// Tests take turns, because the descriptor limit is the whole process's.
static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn folder(client: &Client, round: u64) -> Held {
    client.open_dir((&client.hold(NodeId::ROOT), &round.to_string())).unwrap()
}

fn race_with(options: fn(&mut Config)) {
    let _turn = TURN.lock();
    let rounds = std::env::var("PLYFS_RACE_ROUNDS").map_or(12, |text| text.parse().unwrap());
    for scarce_descriptors in [false, true] {
        let layers = Layers { scarce_descriptors, ..Layers::new(rounds, options) };
        let (client, (sender, outcomes)) = (layers.open(), channel());
        let racing = std::thread::spawn(move || {
            let lower = race::snapshot(&client, &folder(&client, rounds));
            for round in 0..rounds {
                sender.send(race::run(&client, &folder(&client, round), &lower, round)).unwrap();
            }
            assert_eq!(client.0.counters().nodes, 1, "forgotten nodes are still held");
        });
        let outcomes: Vec<_> = std::iter::from_fn(|| match outcomes.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => panic!("deadlock"),
            outcome => outcome.ok(),
        })
        .collect();
        racing.join().unwrap();
        let client = layers.open();
        for (round, before) in (0..).zip(outcomes) {
            let after = race::snapshot(&client, &folder(&client, round));
            let [old, new] = [&before, &after].map(|tree| Vec::from_iter(tree.keys()));
            assert_eq!(old, new, "round {round}: other names after reopening");
            assert!(after == before, "round {round}: other data after reopening");
        }
    }
}

#[test]
fn by_default() {
    race_with(|_| {});
}

#[test]
fn with_index() {
    race_with(|config| config.index = true);
}

#[test]
fn with_metacopy() {
    race_with(|config| (config.metacopy, config.redirect_dir) = (true, Some(RedirectDir::On)));
}

#[test]
fn with_metacopy_and_index() {
    race_with(|config| {
        (config.index, config.metacopy, config.redirect_dir) = (true, true, Some(RedirectDir::On));
    });
}

#[test]
fn a_removed_directory_stays_empty() {
    let _turn = TURN.lock();
    let layers = Layers::new(0, |_| {});
    let client = layers.open();
    let side = client.open_dir((&folder(&client, 0), "left")).unwrap();
    let dir = client.open_dir((&side, "b")).unwrap();
    client.remove((&dir, "b"), true).unwrap();
    client.remove((&side, "b"), true).unwrap();
    assert_eq!(client.open_dir((&dir, "b")).err(), Some(Errno::NOENT));
    assert_eq!(client.list(&dir).unwrap_or_default(), [""; 0]);
    assert_eq!(client.create_dir((&dir, "b")), Err(Errno::NOENT));
}

#[test]
fn an_upper_file_that_became_a_pipe_is_not_opened() {
    let _turn = TURN.lock();
    let layers = Layers { scarce_descriptors: true, ..Layers::new(0, |_| {}) };
    let client = layers.open();
    let root = client.hold(NodeId::ROOT);
    let file = client.create_file((&root, "file")).unwrap();
    let path = layers.config.upper.as_ref().unwrap().join("file");
    std::fs::remove_file(&path).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(path).status().unwrap().success());
    let _crowd: Vec<_> = (0..20).map(|at| client.create_file((&root, &format!("x{at}")))).collect();
    // Leaves the engine with a descriptor of the pipe.
    client.open_file((&root, "file"), false).err().unwrap();
    assert_eq!(client.write(&file, 0, b"data"), Err(Errno::STALE));
}
