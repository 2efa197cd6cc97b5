//! An entry of the merged tree: which layers hold it, and under which names.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use crate::folder::Folder;
use crate::listing::Listing;

/// A file or directory of the merged tree. It is cheap to clone and holds no descriptor open for
/// good. A directory's merged names are kept for as long as it or an entry in it is held.
#[derive(Clone)]
pub struct Entry(pub(crate) Source);

#[derive(Clone)]
pub(crate) enum Source {
    Dir(Arc<Dir>),
    /// The usual file, in 16 bytes: its directory's listing knows its name and its layer.
    Listed(Arc<Dir>, u32),
    Located(Arc<Located>),
}

pub(crate) struct Dir {
    pub(crate) parent: Option<Arc<Dir>>,
    pub(crate) name: Box<OsStr>,
    /// The directories that merge into this one, topmost first. Only a root may have none.
    pub(crate) parts: Box<[Arc<Folder>]>,
    /// `None` inside if a part may be searched but not listed.
    pub(crate) listing: OnceLock<Option<Listing>>,
}

pub(crate) struct Located {
    pub(crate) parent: Arc<Dir>,
    pub(crate) folder: Arc<Folder>,
    pub(crate) name: Box<OsStr>,
    pub(crate) data: Data,
}

/// Where a file's contents are.
pub(crate) enum Data {
    Here,
    Below(Arc<Folder>, Box<OsStr>),
    /// Promised by a data-only layer that lacks it. As in the kernel, only reading it fails.
    Missing,
}

impl Entry {
    /// Whether this is a directory.
    pub fn is_dir(&self) -> bool {
        matches!(self.0, Source::Dir(_))
    }

    /// Whether this is a directory that several layers contribute to.
    pub fn is_merged(&self) -> bool {
        matches!(&self.0, Source::Dir(dir) if dir.parts.len() > 1)
    }

    /// The place in the stack of the topmost layer that has this entry.
    #[doc(hidden)]
    pub fn layer(&self) -> usize {
        self.place().0.layer
    }

    /// What the layers after the first `layers` contribute to this directory.
    #[doc(hidden)]
    pub fn beneath(&self, layers: usize) -> Option<Self> {
        let Source::Dir(dir) = &self.0 else { return None };
        let parts: Vec<_> = dir.parts.iter().filter(|part| part.layer >= layers).cloned().collect();
        (!parts.is_empty())
            .then(|| Self(Source::Dir(Dir::new(dir.parent.clone(), &dir.name, parts))))
    }

    /// Where this entry is in the merged tree, starting with `/`.
    pub fn path(&self) -> PathBuf {
        let (mut names, mut dir) = match &self.0 {
            Source::Dir(dir) => (Vec::new(), dir),
            Source::Listed(dir, position) => (vec![dir.listed(*position).1], dir),
            Source::Located(file) => (vec![&*file.name], &file.parent),
        };
        while let Some(parent) = &dir.parent {
            names.push(&dir.name);
            dir = parent;
        }
        names.push("/".as_ref());
        names.into_iter().rev().collect()
    }

    /// The topmost layer's directory, with the name in it unless that is the entry itself.
    pub(crate) fn place(&self) -> (&Arc<Folder>, Option<&OsStr>) {
        match &self.0 {
            Source::Dir(dir) => (&dir.parts[0], None),
            Source::Listed(dir, position) => {
                let (folder, name) = dir.listed(*position);
                (folder, Some(name))
            }
            Source::Located(file) => (&file.folder, Some(&file.name)),
        }
    }

    pub(crate) fn data(&self) -> &Data {
        match &self.0 {
            Source::Located(file) => &file.data,
            _ => &Data::Here,
        }
    }
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Entry").field(&self.path()).finish()
    }
}

impl Dir {
    pub(crate) fn new(
        parent: Option<Arc<Dir>>,
        name: &OsStr,
        parts: Vec<Arc<Folder>>,
    ) -> Arc<Self> {
        let (name, parts, listing) = (name.into(), parts.into(), OnceLock::new());
        Arc::new(Self { parent, name, parts, listing })
    }

    fn listed(&self, position: u32) -> (&Arc<Folder>, &OsStr) {
        let listing = self.listing.get().and_then(Option::as_ref);
        let listing = listing.expect("positions come from the listing, which never changes");
        (&self.parts[listing.part(position)], listing.name(position))
    }
}

impl Drop for Dir {
    // In a loop, because a tree can be deeper than the stack.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.parent.take();
        }
    }
}
