//! The directories that both layers have, and what is to happen in each.

use std::ffi::OsString;
use std::path::PathBuf;

use plyfs_host::{Access, Handle};
use plyfs_layer_index::{Entry, FileKind, Metadata, Result};

use crate::changes::Edits;
use crate::upper::Upper;

/// In a list of them, each comes after its parent, and the root first.
pub(super) struct Site {
    pub(super) parent: usize,
    pub(super) depth: usize,
    pub(super) name: OsString,
    /// The upper and the lower directory, before the apply.
    pub(super) from: Metadata,
    pub(super) to: Metadata,
    /// The directory in all the lower layers.
    pub(super) lower: Option<Entry>,
    pub(super) edits: Edits,
    /// The group that new entries got in the view, where the lower directory hands on another.
    pub(super) wrong_group: Option<u32>,
    pub(super) actions: Vec<Action>,
}

/// What becomes of one name of a lower directory, with all that is beneath it.
pub(super) struct Action {
    pub(super) name: OsString,
    pub(super) how: How,
    /// What has the name now.
    pub(super) there: Option<FileKind>,
    pub(super) is_dir: bool,
    /// The temporary names of the new entry, and of an old directory.
    pub(super) staged: Option<OsString>,
    pub(super) trash: Option<OsString>,
    pub(super) is_done: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum How {
    Move,
    Copy,
    Delete,
    /// A deeper layer has the name too.
    Whiteout,
}

/// The upper and the lower directory of a site.
pub(super) type Dirs<'a> = (&'a Handle, &'a Handle);

/// Keeps the way to one site open, so that going through all in order opens each once.
pub(super) struct Cursor<'a> {
    upper: &'a Upper,
    open: Vec<(usize, Handle, Handle)>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(upper: &'a Upper, target: &Handle) -> Result<Self> {
        Ok(Self { upper, open: vec![(0, upper.root().duplicate()?, target.duplicate()?)] })
    }

    pub(super) fn go_to(&mut self, sites: &[Site], mut at: usize) -> Result<Dirs<'_>> {
        let mut closed = Vec::new();
        while self.open.get(sites[at].depth).is_none_or(|(open, ..)| *open != at) {
            closed.push(at);
            at = sites[at].parent;
        }
        self.open.truncate(sites[at].depth + 1);
        for at in closed.into_iter().rev() {
            let ((from, to), name) = (self.last(), &sites[at].name);
            let from = self.upper.open(from, name, FileKind::Directory, Access::Inspect)?;
            self.open.push((at, from, to.open_dir(name)?));
        }
        Ok(self.last())
    }

    fn last(&self) -> Dirs<'_> {
        let (_, from, to) = &self.open[self.open.len() - 1];
        (from, to)
    }
}

/// Relative to the root.
pub(super) fn path_of(sites: &[Site], at: usize) -> PathBuf {
    let way = std::iter::successors(Some(at), |&at| Some(sites[at].parent));
    let names: Vec<_> = way.take_while(|&at| at != 0).map(|at| &sites[at].name).collect();
    names.into_iter().rev().collect()
}
