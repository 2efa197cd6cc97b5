//! What changes in a node: its number, its names, the layers that hold it, and its descriptor.

use std::sync::Arc;

use plyfs_host::{Cached, Handle};
use plyfs_layer_index::Entry;
use plyfs_layer_index::markers::Markers;

use super::places::{Place, Places};
use crate::work::Staged;

pub(crate) struct State {
    pub(crate) ino: u64,
    /// The names that are known. There are none once the last was removed.
    pub(crate) places: Places,
    pub(crate) anchor: Option<Box<Anchor>>,
    backing: Backing,
    /// The descriptor that was last needed. `backing` says of which layer.
    cached: Cached,
}

/// Where a file's attributes and data are.
pub(crate) enum Backing {
    /// It has no `entry` once the file has gone from its layer.
    Lower { entry: Option<Entry>, hard_linked: bool },
    /// A directory with attributes in the upper layer, and further entries below.
    Merged { upper: UpperFile, lower: Entry },
    /// Attributes in the upper layer, and data still below.
    Metacopy { upper: UpperFile, data: Entry, cached: Layer },
    /// An opaque directory remembers what it `hides`, which gave its listings their positions.
    Upper { upper: UpperFile, hides: Option<Entry> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layer {
    Lower,
    Upper,
}

/// What is known of an upper file without asking it.
#[derive(Clone, Copy, Default)]
pub(crate) struct UpperFile {
    /// The inode number comes from a lower entry.
    pub(crate) copied: bool,
    pub(crate) stat: Stat,
    /// It has no ACL and no capability, which the client asks about all the time.
    pub(crate) bare: bool,
    /// It is neither setuid nor setgid, which each write must know. Set under `copying`.
    pub(crate) no_setid: bool,
}

/// Where an upper file has its owner and mode.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stat {
    #[default]
    Real,
    /// In an extended attribute.
    Stored,
}

/// What keeps a file without a name within reach.
pub(crate) enum Anchor {
    /// A descriptor that stays open.
    Pinned { handle: Arc<Handle>, _share_of_budget: Arc<()> },
    /// A link in the work folder, which costs no descriptor.
    Parked(Staged),
    /// Where a lower file was until it was replaced or deleted below. Its entry keeps it open.
    Displaced(Place),
}

impl UpperFile {
    pub(crate) fn marked(markers: &Markers) -> Self {
        let stat = if markers.stored_stat.is_some() { Stat::Stored } else { Stat::Real };
        Self { stat, bare: markers.bare, ..Self::default() }
    }

    /// The backing of this file with the `lower` entry that contributes to it, if any.
    pub(crate) fn over(self, lower: Option<Entry>) -> Backing {
        match lower {
            Some(lower) if lower.is_dir() => Backing::Merged { upper: self, lower },
            Some(data) => Backing::Metacopy { upper: self, data, cached: Layer::Upper },
            None => Backing::Upper { upper: self, hides: None },
        }
    }
}

impl State {
    pub(super) fn new(ino: u64, backing: Backing) -> Self {
        Self { ino, places: Places::default(), anchor: None, backing, cached: Cached::default() }
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.backing
    }

    pub(crate) fn has_upper(&self) -> bool {
        !matches!(self.backing, Backing::Lower { .. })
    }

    /// Whether it is a lower file that has further names.
    pub(crate) fn is_lower_link(&self) -> bool {
        matches!(self.backing, Backing::Lower { hard_linked: true, .. })
    }

    pub(crate) fn upper_file(&mut self) -> Option<&mut UpperFile> {
        match &mut self.backing {
            Backing::Lower { .. } => None,
            Backing::Merged { upper, .. }
            | Backing::Metacopy { upper, .. }
            | Backing::Upper { upper, .. } => Some(upper),
        }
    }

    /// The lower entry, also if it is hidden.
    pub(crate) fn lower(&self) -> Option<&Entry> {
        match &self.backing {
            Backing::Lower { entry, .. } | Backing::Upper { hides: entry, .. } => entry.as_ref(),
            Backing::Merged { lower, .. } | Backing::Metacopy { data: lower, .. } => Some(lower),
        }
    }

    /// The lower entry, while it contributes to this node.
    pub(crate) fn visible_lower(&self) -> Option<Entry> {
        self.lower().filter(|_| !matches!(self.backing, Backing::Upper { .. })).cloned()
    }

    /// Replaces the lower entry. One that was hidden stays so.
    pub(crate) fn set_lower(&mut self, new: Option<Entry>) {
        match (&mut self.backing, new) {
            (Backing::Lower { entry, .. } | Backing::Upper { hides: entry, .. }, new) => {
                *entry = new
            }
            (Backing::Merged { lower, .. } | Backing::Metacopy { data: lower, .. }, Some(new)) => {
                *lower = new
            }
            (_, None) => self.leave_lower(),
        }
    }

    /// Keeps the cached descriptor, if that is of the layer in which `backing` has one.
    pub(crate) fn set_backing(&mut self, backing: Backing) {
        let before = self.cached_layer();
        self.backing = backing;
        if self.cached_layer() != before {
            self.cached = Cached::default();
        }
    }

    /// Once the upper layer has all of the file or directory.
    pub(crate) fn leave_lower(&mut self) {
        if let Some(&mut upper) = self.upper_file() {
            self.set_backing(Backing::Upper {
                upper,
                hides: self.lower().filter(|lower| lower.is_dir()).cloned(),
            });
        }
    }

    fn cached_layer(&self) -> Layer {
        match self.backing {
            Backing::Lower { .. } => Layer::Lower,
            Backing::Metacopy { cached, .. } => cached,
            Backing::Merged { .. } | Backing::Upper { .. } => Layer::Upper,
        }
    }

    pub(crate) fn cached(&self, layer: Layer) -> Option<Arc<Handle>> {
        if self.cached_layer() == layer { self.cached.get() } else { None }
    }

    /// Does nothing if `layer` has no part in the file any more.
    pub(crate) fn cache(&mut self, layer: Layer, descriptor: Cached) {
        if let Backing::Metacopy { cached, .. } = &mut self.backing {
            *cached = layer;
        }
        if self.cached_layer() == layer {
            self.cached = descriptor;
        }
    }

    pub(crate) fn close(&mut self, layer: Layer) {
        if self.cached_layer() == layer {
            self.cached = Cached::default();
        }
    }

    pub(crate) fn upper_handle(&self) -> Option<Arc<Handle>> {
        self.cached(Layer::Upper).or_else(|| match self.anchor.as_deref() {
            Some(Anchor::Pinned { handle, .. }) => Some(handle.clone()),
            _ => None,
        })
    }

    /// Returns the anchor from before, to be dropped outside the node's lock.
    pub(crate) fn set_anchor(&mut self, anchor: Option<Anchor>) -> Option<Box<Anchor>> {
        std::mem::replace(&mut self.anchor, anchor.map(Box::new))
    }

    pub(crate) fn parked(&self) -> Option<&Staged> {
        match self.anchor.as_deref() {
            Some(Anchor::Parked(staged)) => Some(staged),
            _ => None,
        }
    }

    /// The lower entry, reached through the descriptor that its data comes from if that is open.
    pub(crate) fn open_lower(&self) -> Option<Entry> {
        let lower = self.lower()?;
        let open = self.cached(Layer::Lower).filter(|_| !lower.is_pinned());
        Some(open.map_or_else(|| lower.clone(), |file| lower.through(file, None)))
    }
}
