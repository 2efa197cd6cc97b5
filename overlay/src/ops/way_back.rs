//! Finding a node again, for a client that never forgets one, so that its server has to.

use std::ffi::OsStr;
use std::sync::atomic::Ordering::Relaxed;

use crate::{FileKind, NodeId, Overlay};

/// How a node comes back under the same id once it is forgotten.
#[doc(hidden)]
pub enum WayBack {
    /// It has no name, so it never will.
    Nameless,
    /// By a lookup of its only name.
    Lookup { parent: NodeId, name: Box<OsStr>, kind: FileKind },
    /// It may get another id.
    Unsure,
}

#[doc(hidden)]
impl Overlay {
    pub fn is_removed(&self, id: NodeId) -> bool {
        self.tree.inodes.get(id).is_ok_and(|node| node.is_removed())
    }

    pub fn way_back(&self, id: NodeId) -> WayBack {
        let Ok(node) = self.tree.inodes.get(id) else { return WayBack::Nameless };
        let state = node.state();
        let (places, is_sure) = (state.places.clone(), state.ino == id.0 && !state.is_lower_link());
        drop(state);
        match &*places {
            [] => WayBack::Nameless,
            [place] if is_sure => {
                let parent = match place.parent.id.load(Relaxed) {
                    0 => NodeId(place.parent.state().ino),
                    id => NodeId(id),
                };
                WayBack::Lookup { parent, name: (*place.name).into(), kind: node.kind }
            }
            _ => WayBack::Unsure,
        }
    }
}
