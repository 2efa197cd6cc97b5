//! Merging directories before they are asked for, on a thread that the caller lends.
//!
//! Programs mostly walk a tree depth first and in the order of its listings, so that is the guess.
//! Amounts are counted in parts, each of which costs a descriptor and a listing. The window grows by
//! what the client uses, so wrong guesses cost at most twice the work that it asked for.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use plyfs_host::Descriptors;

use crate::index::search::Search;
use crate::tree::{Dir, Entry, Form};
use crate::{Index, Metadata};

const WIDEST_WINDOW: usize = 512;
/// Less room than this is not worth waking a thread.
const BATCH: usize = 48;
const LONGEST_TRAIL: usize = 256;
/// A directory whose top part is larger than this is not listed on a guess.
const LARGEST_GUESS: u64 = 64 << 10;

pub(crate) struct Ahead {
    widest: usize,
    state: Mutex<State>,
    is_due: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The directories to list and to go on in, the last one first.
    trail: VecDeque<Weak<Dir>>,
    ready: VecDeque<(Arc<Dir>, Metadata)>,
    /// The parts in `ready`.
    held: usize,
    window: usize,
    /// What is being merged, until the client has done that itself.
    current: Option<(Weak<Dir>, u32)>,
}

enum Step {
    List(Arc<Dir>),
    /// The subdirectory at this position of the listing.
    Find(Arc<Dir>, u32),
}

impl State {
    fn remove(&mut self, at: usize) -> Option<(Arc<Dir>, Metadata)> {
        self.ready.remove(at).inspect(|(dir, _)| self.held -= dir.parts.len())
    }

    /// Puts `dir` right after `parent` if that is given, which is behind its earlier siblings.
    fn add_to_trail(&mut self, dir: &Arc<Dir>, parent: Option<&Arc<Dir>>) {
        let place = |dir| self.trail.iter().rposition(|other| other.as_ptr() == Arc::as_ptr(dir));
        match parent.and_then(place) {
            Some(at) => self.trail.insert(at + 1, Arc::downgrade(dir)),
            None if self.trail.back().is_some_and(|last| last.as_ptr() == Arc::as_ptr(dir)) => {}
            None => self.trail.extend(parent.into_iter().chain([dir]).map(Arc::downgrade)),
        }
        self.trail.drain(..self.trail.len().saturating_sub(LONGEST_TRAIL));
    }

    fn next_step(&mut self) -> Option<Step> {
        while self.held < self.window {
            match self.trail.back()?.upgrade() {
                Some(dir) if dir.listing.get().is_none() && !dir.is_enumerated.load(Relaxed) => {
                    return Some(Step::List(dir));
                }
                Some(dir) if dir.listing.get().is_some() => {
                    if let Some(at) = next_subdirectory(&dir) {
                        self.current = Some((Arc::downgrade(&dir), at));
                        return Some(Step::Find(dir, at));
                    }
                }
                _ => {}
            }
            self.trail.pop_back();
        }
        None
    }
}

/// It gives up after a long run of files, because the client waits for the lock meanwhile.
fn next_subdirectory(dir: &Dir) -> Option<u32> {
    const MOST_PASSED: usize = 4096;
    let listing = dir.merged()?;
    let mut names = listing.names_from(dir.unvisited.load(Relaxed)).take(MOST_PASSED);
    let (at, _) = names.find(|&(at, _)| listing.is_dir(at))?;
    dir.unvisited.store(at + 1, Relaxed);
    Some(at)
}

impl Ahead {
    pub(crate) fn new(descriptors: &Descriptors) -> Self {
        let widest = WIDEST_WINDOW.min(descriptors.capacity() / 4);
        Self { widest, state: Mutex::default(), is_due: AtomicBool::new(false) }
    }

    /// The subdirectory `name` of `parent`, if it was merged already.
    pub(crate) fn take(&self, parent: &Arc<Dir>, name: &OsStr) -> Option<(Entry, Metadata)> {
        let listing = parent.merged()?;
        listing.positions(name).next().filter(|&at| listing.is_dir(at))?;
        let mut state = self.state.lock();
        let at = state.ready.iter().position(|(dir, _)| {
            dir.parent.as_ref().is_some_and(|above| Arc::ptr_eq(above, parent))
                && *dir.name == *name
        })?;
        let (dir, metadata) = state.remove(at)?;
        self.widen(&mut state, &dir);
        Some((Entry(Form::Dir(dir)), metadata))
    }

    /// The client has merged `child` itself, so the guess goes on from there.
    pub(crate) fn note_miss(&self, parent: &Arc<Dir>, child: &Arc<Dir>, metadata: &Metadata) {
        let Some(at) = parent.merged().and_then(|listing| listing.positions(&child.name).next())
        else {
            return;
        };
        let mut state = self.state.lock();
        state.current.take_if(|(dir, next)| (dir.as_ptr(), *next) == (Arc::as_ptr(parent), at));
        parent.unvisited.fetch_max(at + 1, Relaxed);
        if !parent.is_enumerated.load(Relaxed) {
            state.add_to_trail(parent, None);
        } else if metadata.size <= LARGEST_GUESS {
            state.add_to_trail(child, Some(parent));
        }
        let wrong_guess = (state.held + BATCH > self.widest).then(|| state.remove(0));
        self.widen(&mut state, child);
        drop((state, wrong_guess));
    }

    fn widen(&self, state: &mut State, used: &Dir) {
        state.window = self.widest.min(state.window + used.parts.len());
        self.is_due.store(state.held + BATCH <= state.window && !state.trail.is_empty(), Relaxed);
    }
}

#[doc(hidden)]
impl Index {
    /// Whether [`read_ahead`](Self::read_ahead) has enough to do.
    pub fn wants_read_ahead(&self) -> bool {
        self.ahead.is_due.load(Relaxed)
    }

    /// Takes one step towards what is likely to be asked for. Returns false if there was none.
    /// An error is left for the client to meet, should it come there.
    pub fn read_ahead(&self) -> bool {
        let step = self.ahead.state.lock().next_step();
        match step {
            Some(Step::Find(parent, at)) => self.find_ahead(&parent, at),
            Some(Step::List(dir)) if self.listing(&dir).is_ok() => {}
            Some(Step::List(_)) => self.drop_read_ahead(),
            None => {
                self.ahead.is_due.store(false, Relaxed);
                return false;
            }
        }
        true
    }

    fn find_ahead(&self, parent: &Arc<Dir>, at: u32) {
        let found =
            parent.merged().map(|listing| Search::new(self, parent, listing.name(at)).run());
        let Some(Ok(Some((Entry(Form::Dir(dir)), metadata)))) = found else { return };
        let mut state = self.ahead.state.lock();
        if state.current.take().is_some() {
            if metadata.size <= LARGEST_GUESS {
                state.add_to_trail(&dir, None);
            }
            state.held += dir.parts.len();
            state.ready.push_back((dir, metadata));
        }
    }

    /// Lets go of what was read ahead and not used.
    pub fn drop_read_ahead(&self) {
        let unused = std::mem::take(&mut *self.ahead.state.lock());
        self.ahead.is_due.store(false, Relaxed);
        drop(unused);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;
    use crate::{Layers, Rules};

    const SIBLINGS: usize = 200;

    /// Two layers that both have `000/sub` to `199/sub`, with a file that names its directory.
    fn index_in(root: &Path) -> Index {
        let folders = ["top", "base"].map(|layer| root.join(layer));
        for (layer, number) in folders.iter().flat_map(|l| (0..SIBLINGS).map(move |n| (l, n))) {
            let dir = layer.join(format!("{number:03}/sub"));
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join(format!("file-{number}")), "").unwrap();
        }
        let layers = Layers { folders: folders.into(), ..Layers::default() };
        Index::open(&layers, Rules::default(), 512).unwrap()
    }

    fn visit(index: &Index, number: usize) -> bool {
        index.resolve(format!("{number:03}/sub/file-{number}").as_ref()).unwrap().is_some()
    }

    #[test]
    #[cfg(all(target_os = "linux", not(feature = "portable")))]
    fn a_walk_in_order_finds_its_directories_merged_until_they_are_dropped() {
        let root = tempfile::tempdir().unwrap();
        let index = index_in(root.path());
        assert!(visit(&index, 0) && !index.wants_read_ahead());
        assert!((1..20).all(|number| visit(&index, number)) && index.wants_read_ahead());
        while index.read_ahead() {}
        assert!(index.ahead.state.lock().held <= 2 * 2 * 20);

        // Only what was opened before can still be found under its old name.
        for (layer, number) in [("top", 20), ("base", 20), ("top", 21), ("base", 21)] {
            let dir = root.path().join(format!("{layer}/{number:03}"));
            fs::rename(&dir, dir.with_extension("moved")).unwrap();
        }
        assert!(visit(&index, 20));
        index.drop_read_ahead();
        assert!(!visit(&index, 21));
    }

    #[test]
    fn a_walk_in_any_order_finds_the_same_and_holds_a_bounded_number() {
        let root = tempfile::tempdir().unwrap();
        let index = index_in(root.path());
        for step in 0..2 * SIBLINGS {
            assert!(visit(&index, step * 77 % SIBLINGS));
            while index.read_ahead() {}
            assert!(index.ahead.state.lock().held <= index.ahead.widest + 2);
        }
    }
}
