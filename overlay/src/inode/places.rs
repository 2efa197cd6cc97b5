//! The names of a node. Nearly every node has one, and that takes two words.

use std::borrow::Borrow;
use std::ffi::OsStr;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use smallvec::SmallVec;
use triomphe::ThinArc;

use super::node::Node;

/// A shared name in one word.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Name(ThinArc<(), u8>);

impl From<&OsStr> for Name {
    fn from(name: &OsStr) -> Self {
        Self(ThinArc::from_header_and_slice((), name.as_bytes()))
    }
}

impl Deref for Name {
    type Target = OsStr;

    fn deref(&self) -> &OsStr {
        OsStr::from_bytes(&self.0.slice)
    }
}

impl Borrow<OsStr> for Name {
    fn borrow(&self) -> &OsStr {
        self
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        OsStr::hash(self, hasher);
    }
}

/// One name of a node. It changes only under the parent's `entries` lock.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) parent: Arc<Node>,
    pub(crate) name: Name,
}

impl Place {
    pub(crate) fn is(&self, parent: &Arc<Node>, name: &OsStr) -> bool {
        Arc::ptr_eq(&self.parent, parent) && *self.name == *name
    }
}

#[derive(Clone)]
pub(crate) enum Places {
    One(Place),
    Other(Option<Box<SmallVec<[Place; 2]>>>),
}

impl Default for Places {
    fn default() -> Self {
        Self::Other(None)
    }
}

impl Deref for Places {
    type Target = [Place];

    fn deref(&self) -> &[Place] {
        match self {
            Self::One(place) => std::slice::from_ref(place),
            Self::Other(places) => places.as_deref().map_or(&[], SmallVec::as_slice),
        }
    }
}

impl Places {
    pub(crate) fn push(&mut self, place: Place) {
        match self {
            Self::Other(None) => *self = Self::One(place),
            Self::One(first) => *self = Self::Other(Some(Box::new([first.clone(), place].into()))),
            Self::Other(Some(places)) => places.push(place),
        }
    }

    pub(crate) fn pop(&mut self) -> Option<Place> {
        match std::mem::take(self) {
            Self::One(place) => Some(place),
            Self::Other(mut places) => {
                let last = places.as_mut()?.pop();
                *self = Self::Other(places);
                last
            }
        }
    }

    pub(crate) fn remove(&mut self, parent: &Arc<Node>, name: &OsStr) {
        match self {
            Self::One(place) if place.is(parent, name) => *self = Self::default(),
            Self::Other(Some(places)) => places.retain(|place| !place.is(parent, name)),
            _ => {}
        }
    }

    pub(crate) fn find(&mut self, parent: &Arc<Node>, name: &OsStr) -> Option<&mut Place> {
        let places = match self {
            Self::One(place) => std::slice::from_mut(place),
            Self::Other(places) => places.as_deref_mut()?,
        };
        places.iter_mut().find(|place| place.is(parent, name))
    }
}
