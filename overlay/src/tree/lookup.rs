//! From a name to its node: the upper layer first, then the index of the lower ones.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use plyfs_host::{Access, Handle, Object, is_plain_name};
use plyfs_layer_index::markers::{self, Markers, Redirect};
use plyfs_layer_index::{Entry, FileKind, Metadata, Result};
use rustix::io::Errno;

use super::Tree;
use super::locking::Dir;
use crate::inode::{Backing, Node, NodeId, UpperFile};
use crate::upper::Upper;

pub(crate) const NAME_MAX: usize = 255;

/// A file that the client now holds one more reference to, until it [forgets](crate::Overlay::forget) it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Found {
    /// What to call the file in further requests.
    pub id: NodeId,
    /// Tells it from other files that have had this id, so that a stale handle is known as such.
    pub generation: u32,
    /// Its attributes.
    pub metadata: Metadata,
}

/// What a directory has under a name.
pub(crate) enum Slot {
    Empty,
    /// A whiteout in the upper layer.
    Whiteout,
    /// With the real file's attributes, where finding it read them.
    Taken(Arc<Node>, Option<Metadata>),
}

impl Slot {
    pub(crate) fn node(&self) -> Option<&Arc<Node>> {
        match self {
            Self::Taken(node, _) => Some(node),
            _ => None,
        }
    }
}

pub(crate) fn check_name(name: &OsStr) -> Result<()> {
    match name.len() {
        _ if !is_plain_name(name) => Err(Errno::INVAL.into()),
        ..=NAME_MAX => Ok(()),
        _ => Err(Errno::NAMETOOLONG.into()),
    }
}

impl Tree {
    /// As [`lookup_in`](Self::lookup_in), for a client that may go on to read a live lower file.
    pub(crate) fn lookup_checked(&self, parent: &Arc<Node>, name: &OsStr) -> Result<Option<Found>> {
        let is_watched = self.live.is_some() && self.check_name_unless_watched(parent, name);
        let Slot::Taken(node, real) = self.reading(parent, |dir| self.find(dir, name))? else {
            return Ok(None);
        };
        let real = if is_watched { self.open_if_likely_read(&node, real) } else { real };
        self.hand_out(&node, real).map(Some)
    }

    pub(crate) fn lookup_in(&self, parent: &Arc<Node>, name: &OsStr) -> Result<Option<Found>> {
        match self.reading(parent, |dir| self.find(dir, name))? {
            Slot::Taken(node, real) => self.hand_out(&node, real).map(Some),
            _ => Ok(None),
        }
    }

    pub(crate) fn child(&self, parent: &Arc<Node>, name: &OsStr) -> Result<Option<Arc<Node>>> {
        Ok(self.reading(parent, |dir| self.find(dir, name))?.node().cloned())
    }

    /// Gives the client a reference to `node`. No directory may be locked.
    pub(crate) fn hand_out(&self, node: &Arc<Node>, real: Option<Metadata>) -> Result<Found> {
        let mut metadata = match real {
            Some(real) => self.shown(node, real)?,
            None => self.metadata_of(node)?,
        };
        let (id, generation) = self.inodes.remember(node, &mut metadata.ino);
        Ok(Found { id, generation, metadata })
    }

    pub(crate) fn find(&self, dir: &Dir<'_>, name: &OsStr) -> Result<Slot> {
        if let Some(node) = dir.node.known_child(name) {
            return Ok(Slot::Taken(node, None));
        }
        if self.is_marker_file(name) {
            return Ok(Slot::Whiteout);
        }
        if let Some(handle) = &dir.upper {
            let upper = self.upper()?;
            let _stays_as_seen = self.identifying.read();
            if let Some(real) = upper.metadata_of(handle, name)? {
                return self.find_upper(upper, dir, handle, name, real).map_err(
                    |error| match error.cause() {
                        Some(_) => error.during(format_args!(
                            "{:?} in the upper layer",
                            dir.node.path().join(name)
                        )),
                        None => error,
                    },
                );
            }
        }
        let Some((entry, real)) = self.find_lower(dir, name)? else {
            return Ok(Slot::Empty);
        };
        let hard_linked = real.is_hard_linked();
        let shared = hard_linked && self.keeps_links_of(&entry);
        let backing = Backing::Lower { entry: Some(entry), hard_linked };
        let node = Node::new(real.kind, self.inodes.numbering.of(&real), backing);
        let node = if shared { self.inodes.links.share(&real, node) } else { node };
        settle(dir, name, node, real)
    }

    /// Whether the names of a lower file stay one file when it is copied up. Those in a sealed layer
    /// did so while that was the upper.
    pub(crate) fn keeps_links_of(&self, lower: &Entry) -> bool {
        self.policy.index || lower.is_sealed()
    }

    pub(super) fn find_lower(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
    ) -> Result<Option<(Entry, Metadata)>> {
        let Some(lower) = &dir.lower else { return Ok(None) };
        match self.index.lookup(lower, name) {
            Ok(None) => Ok(None),
            _ if self.has_whiteout_file(dir, name)? => Ok(None),
            found => found,
        }
    }

    /// Whether removing `name` from the upper layer would uncover something.
    pub(crate) fn covers_lower(&self, dir: &Dir<'_>, name: &OsStr) -> bool {
        // An entry that cannot be read is still one, and a whiteout too many does no harm.
        !matches!(self.find_lower(dir, name), Ok(None))
    }

    fn find_upper(
        &self,
        upper: &Upper,
        dir: &Dir<'_>,
        handle: &Handle,
        name: &OsStr,
        mut real: Metadata,
    ) -> Result<Slot> {
        if markers::is_whiteout_device(&real) {
            return Ok(Slot::Whiteout);
        }
        if let Some(node) = self.inodes.links.get(&real) {
            dir.node.adopt(name, &node)?;
            return Ok(Slot::Taken(node, None));
        }
        let opened = real
            .is_dir()
            .then(|| upper.open(handle, name, real.kind, Access::Inspect))
            .transpose()?;
        let object = opened.as_ref().map_or(Object::At(handle, name), Object::Open);
        let mut markers = upper.markers(object, &mut real)?;
        if let Some(opened) = opened.as_ref().filter(|_| !markers.opaque) {
            markers.opaque = upper.has_opaque_file(opened)?;
        }
        if markers.whiteout {
            return Ok(Slot::Whiteout);
        }
        let lower = self.lower_part(dir, name, &real, &markers)?;
        let kept = match &lower {
            Some((_, lower)) if lower.is_dir() => Some(self.inodes.numbering.of(lower)),
            _ => self.kept_number(upper, object, &real, &markers)?,
        };
        let ino = kept.unwrap_or_else(|| self.inodes.numbering.of(&real));
        let file = UpperFile { copied: kept.is_some(), ..UpperFile::marked(&markers) };
        let mut node = Node::new(real.kind, ino, file.over(lower.map(|(entry, _)| entry)));
        if let Some(opened) = opened {
            self.cache_upper(&node, opened);
            node.directory()?.mark(&markers);
        } else if real.is_hard_linked() || markers.metacopy {
            // A metacopy file may have got a second name since, and two nodes would each fill it.
            node = self.inodes.links.share(&real, node);
        }
        settle(dir, name, node, real)
    }

    /// The lower directory that an upper one merges with, or the data of a metacopy file.
    fn lower_part(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
        real: &Metadata,
        markers: &Markers,
    ) -> Result<Option<(Entry, Metadata)>> {
        let rules = self.index.rules();
        if markers.metacopy && !rules.metacopy {
            return Err(markers::metacopy_refused());
        }
        let may_merge =
            real.is_dir() && !markers.opaque && (rules.follow_redirects || dir.lower.is_some());
        if !may_merge && !markers.metacopy {
            return Ok(None);
        }
        let lower = match markers.redirect()? {
            None => self.find_lower(dir, name)?,
            Some(_) if !rules.follow_redirects => return Err(markers::redirect_refused()),
            Some(Redirect::Sibling(name)) => self.find_lower(dir, &name)?,
            Some(Redirect::Absolute(path)) => self.index.resolve(&PathBuf::from_iter(path))?,
        };
        match lower.filter(|(_, lower)| lower.kind == real.kind) {
            None if real.kind == FileKind::File => Err(markers::metacopy_data_missing()),
            lower => Ok(lower),
        }
    }
}

fn settle(dir: &Dir<'_>, name: &OsStr, node: Arc<Node>, real: Metadata) -> Result<Slot> {
    // The attributes of a node that others share may have changed since they were read.
    let is_ours = Arc::strong_count(&node) == 1;
    Ok(match dir.node.adopt(name, &node)? {
        Some(first) => Slot::Taken(first, None),
        None => Slot::Taken(node, is_ours.then_some(real)),
    })
}
