//! Threads that race on a few names, and what must hold in whatever order they ran.
//!
//! A file begins with its number and one counter for each thread, so the last write that a thread
//! was told of can be checked wherever the file went. `plyfs-stress` runs this through a mount.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Barrier;

use fastrand::Rng;
use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};

const THREADS: usize = 6;
const STEPS: u64 = 60;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];
/// Never removed, and exchanged while the threads work inside them.
const SIDES: [&str; 2] = ["left", "right"];
const HEADER: usize = 8 * (1 + THREADS);
const BODY: [u8; 5000] = [b'x'; 5000];
/// The number of a file whose writes are not followed: it is being created, or its names may part.
const ANONYMOUS: u64 = 0;

/// A name in a directory.
pub(crate) type At<'a, T> = (&'a <T as Tree>::Open, &'a str);

/// The merged tree under test.
pub(crate) trait Tree: Sync {
    /// A file or directory that stays usable when it loses its name.
    type Open: Sync;

    fn open_dir(&self, at: At<'_, Self>) -> Result<Self::Open>;
    fn open_file(&self, at: At<'_, Self>, writable: bool) -> Result<Self::Open>;
    fn create_file(&self, at: At<'_, Self>) -> Result<Self::Open>;
    fn create_dir(&self, at: At<'_, Self>) -> Result<()>;
    fn link(&self, file: &Self::Open, at: At<'_, Self>) -> Result<()>;
    fn remove(&self, at: At<'_, Self>, is_dir: bool) -> Result<()>;
    fn rename(&self, from: At<'_, Self>, to: At<'_, Self>, flags: RenameFlags) -> Result<()>;
    fn list(&self, dir: &Self::Open) -> Result<Vec<String>>;
    fn read(&self, file: &Self::Open, buffer: &mut [u8]) -> Result<usize>;
    fn write(&self, file: &Self::Open, offset: u64, data: &[u8]) -> Result<usize>;
    fn touch(&self, file: &Self::Open) -> Result<()>;
}

/// The contents of each file by path, and `None` for each directory.
pub(crate) type Snapshot = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// The less a round may destroy, the more is known of its outcome.
#[derive(Clone, Copy, PartialEq)]
enum Mix {
    Moving,
    Removing,
    Replacing,
}

/// What one thread was told.
#[derive(Default)]
struct Log {
    written: HashMap<u64, u64>,
    /// The number of the file behind each new name.
    named: Vec<u64>,
    removed: usize,
}

/// Makes the lower folder of one round. With `index`, the names of a file must stay together.
pub(crate) fn prepare(round: &Path, index: bool) -> std::io::Result<()> {
    let file = |number: u64| [&number.to_le_bytes()[..], &[0; HEADER - 8], &BODY].concat();
    let mut numbers = 1..;
    for side in SIDES.map(|side| round.join(side)) {
        fs::create_dir_all(side.join("a/a"))?;
        fs::create_dir_all(side.join("b/b"))?;
        for (path, number) in ["c", "a/c", "a/a/b"].into_iter().zip(&mut numbers) {
            fs::write(side.join(path), file(number))?;
        }
    }
    fs::write(round.join("left/d"), file(if index { 99 } else { ANONYMOUS }))?;
    ["left/a/d", "right/b/c"]
        .iter()
        .try_for_each(|name| fs::hard_link(round.join("left/d"), round.join(name)))
}

/// Runs one round in a [`prepare`]d folder, and panics at whatever no order of its steps explains.
/// `lower` is the [`snapshot`] of another such folder, which spares this one's cold start.
pub(crate) fn run<T: Tree>(tree: &T, round: &T::Open, lower: &Snapshot, seed: u64) -> Snapshot {
    let mix = [Mix::Moving, Mix::Removing, Mix::Replacing][(seed % 3) as usize];
    let start = &Barrier::new(THREADS);
    let logs = std::thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|thread| {
            scope.spawn(move || {
                let rng = Rng::with_seed(seed << 8 | thread as u64);
                let mut racer = Racer { tree, round, mix, thread, rng, log: Log::default() };
                start.wait();
                (1..=STEPS).for_each(|step| racer.step(step));
                racer.log
            })
        });
        threads.map(|thread| thread.join().unwrap_or_else(|_| panic!("round {seed} failed")))
    });
    let after = snapshot(tree, round);
    for (path, data) in after.iter().filter_map(|(path, data)| Some((path, data.as_ref()?))) {
        let number = word(data, 0);
        for (thread, log) in logs.iter().enumerate().filter(|_| number != ANONYMOUS) {
            let last = log.written.get(&number).copied().unwrap_or(0);
            assert_eq!(word(data, 1 + thread), last, "round {seed}: {path:?} lost a write");
        }
        assert!(data.get(HEADER..) == Some(&BODY), "round {seed}: {path:?} lost data");
    }
    let numbers = |tree: &Snapshot| -> Vec<u64> {
        tree.values().map(|data| data.as_ref().map_or(ANONYMOUS, |data| word(data, 0))).collect()
    };
    let (mut expected, mut found) = (numbers(lower), numbers(&after));
    expected.extend(logs.iter().flat_map(|log| &log.named));
    expected.sort_unstable();
    found.sort_unstable();
    let left = expected.len().checked_sub(logs.iter().map(|log| log.removed).sum());
    match mix {
        Mix::Moving => assert_eq!(found, expected, "round {seed}: files came or went"),
        Mix::Removing => assert_eq!(Some(found.len()), left, "round {seed}: names came or went"),
        Mix::Replacing => assert!(Some(found.len()) <= left, "round {seed}: names came back"),
    }
    after
}

pub(crate) fn snapshot<T: Tree>(tree: &T, dir: &T::Open) -> Snapshot {
    let mut all = Snapshot::new();
    for name in tree.list(dir).expect("list") {
        let data = match tree.open_dir((dir, &name)) {
            Err(Errno::NOTDIR) => {
                let file = tree.open_file((dir, &name), false).expect("open a listed file");
                let mut data = vec![0; HEADER + BODY.len() + 1];
                let length = tree.read(&file, &mut data).expect("read");
                Some(data[..length].to_vec())
            }
            below => {
                let below = snapshot(tree, &below.expect("open a listed directory")).into_iter();
                all.extend(below.map(|(path, data)| (Path::new(&name).join(path), data)));
                None
            }
        };
        assert!(all.insert(name.into(), data).is_none(), "a name is listed twice");
    }
    all
}

fn word(data: &[u8], at: usize) -> u64 {
    data.as_chunks().0.get(at).map_or(0, |word| u64::from_le_bytes(*word))
}

struct Racer<'a, T: Tree> {
    tree: &'a T,
    round: &'a T::Open,
    mix: Mix,
    thread: usize,
    rng: Rng,
    log: Log,
}

impl<T: Tree> Racer<'_, T> {
    fn step(&mut self, step: u64) {
        let action = self.rng.u8(..20);
        match self.act(action, step) {
            // Another thread was first, or the names do not suit the action.
            Ok(()) | Err(Errno::NOENT | Errno::EXIST | Errno::NOTEMPTY) => {}
            Err(Errno::ISDIR | Errno::NOTDIR | Errno::INVAL) => {}
            Err(errno) => panic!("action {action}: {errno}"),
        }
    }

    fn act(&mut self, action: u8, step: u64) -> Result<()> {
        let (tree, here, there) = (self.tree, self.some_dir(), self.some_dir());
        let (from, to) = ((&here, self.some_name()), (&there, self.some_name()));
        match (action, self.mix) {
            (0..4, _) => self.count(&tree.open_file(from, true)?, step),
            (4, _) => tree.touch(&tree.open_file(from, false)?)?,
            (5, _) => {
                let file = tree.open_file(from, false)?;
                let number = word(&self.header(&file), 0);
                // A file that is being created gets its number later.
                if number != ANONYMOUS {
                    tree.link(&file, to)?;
                    self.log.named.push(number);
                }
            }
            (6, _) => {
                let (file, number) = (tree.create_file(to)?, (self.thread as u64 + 1) << 32 | step);
                self.write(&file, HEADER, &BODY);
                self.write(&file, 0, &number.to_le_bytes());
                self.log.named.push(number);
            }
            (7, _) => {
                tree.create_dir(to)?;
                self.log.named.push(ANONYMOUS);
            }
            (8, _) => {
                let mut sides = tree.list(self.round).expect("list the sides");
                sides.sort();
                assert_eq!(sides, SIDES);
                tree.list(&here)?;
            }
            (9, _) => {
                let [left, right] = SIDES.map(|side| (self.round, side));
                tree.rename(left, right, RenameFlags::EXCHANGE).expect("exchange the sides");
            }
            (10..15, Mix::Removing) | (10..13, Mix::Replacing) => {
                tree.remove(from, false).or_else(|_| tree.remove(from, true))?;
                self.log.removed += 1;
            }
            (13..17, Mix::Replacing) => tree.rename(from, to, RenameFlags::empty())?,
            _ if self.rng.bool() => tree.rename(from, to, RenameFlags::EXCHANGE)?,
            _ => tree.rename(from, to, RenameFlags::NOREPLACE)?,
        }
        Ok(())
    }

    /// Moves this thread's counter in `file` on to `step`.
    fn count(&mut self, file: &T::Open, step: u64) {
        let (before, slot) = (self.header(file), 1 + self.thread);
        let number = word(&before, 0);
        if number == ANONYMOUS {
            // Rewrites what is there, for the copy-up alone.
            return self.write(file, HEADER, &BODY[..1]);
        }
        self.write(file, 8 * slot, &step.to_le_bytes());
        let last = self.log.written.insert(number, step).unwrap_or(0);
        assert_eq!(word(&before, slot), last, "file {number} lost an earlier write");
        assert_eq!(word(&self.header(file), slot), step, "file {number} lost this write");
    }

    /// Reads until it gets the same twice, because a read may see half of a write.
    fn header(&self, file: &T::Open) -> [u8; HEADER] {
        let mut last = None;
        loop {
            let mut header = [0; HEADER];
            self.tree.read(file, &mut header).expect("read an open file");
            if last.replace(header) == Some(header) {
                return header;
            }
        }
    }

    fn write(&self, file: &T::Open, offset: usize, data: &[u8]) {
        assert_eq!(self.tree.write(file, offset as u64, data), Ok(data.len()), "write");
    }

    fn some_name(&mut self) -> &'static str {
        NAMES[self.rng.usize(..NAMES.len())]
    }

    fn some_dir(&mut self) -> T::Open {
        let side = (self.round, SIDES[self.rng.usize(..2)]);
        let mut dir = self.tree.open_dir(side).expect("open a side");
        for _ in 0..self.rng.u8(..4) {
            match self.tree.open_dir((&dir, self.some_name())) {
                Ok(below) => dir = below,
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                Err(errno) => panic!("open a directory: {errno}"),
            }
        }
        dir
    }
}
