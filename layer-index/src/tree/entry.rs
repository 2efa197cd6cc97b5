//! An entry of the merged tree: which layers hold it, and under which names.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use plyfs_erofs::Record;
use plyfs_host::Handle;
use rustix::io::Errno;
use smallvec::SmallVec;

use crate::source::ImageLayer;
use crate::source::LayerDir;
use crate::tree::Listing;
use crate::{Result, Version};

/// A file or directory of the merged tree. It is cheap to clone and holds no descriptor open for
/// good. A directory's merged names are kept for as long as it or an entry in it is held.
#[derive(Clone)]
pub struct Entry(pub(crate) Form);

#[derive(Clone)]
pub(crate) enum Form {
    Dir(Arc<Dir>),
    /// The usual file, in 16 bytes: its directory's listing knows its name and its layer.
    Listed {
        parent: Arc<Dir>,
        position: u32,
        is_bare: bool,
    },
    /// A file of an image, which is its directory's last part and knows its name.
    InImage {
        parent: Arc<Dir>,
        position: u32,
    },
    Located(Arc<Located>),
}

pub(crate) struct Dir {
    pub(crate) parent: Option<Arc<Dir>>,
    pub(crate) name: Box<OsStr>,
    /// The directories that merge into this one, topmost first. Only a root may have none.
    pub(crate) parts: SmallVec<[Arc<LayerDir>; 1]>,
    /// `None` inside if a part may be searched but not listed.
    pub(crate) listing: OnceLock<Option<Listing>>,
    /// The position in the listing from which subdirectories may be read ahead.
    pub(crate) unvisited: AtomicU32,
    /// The client has asked for its names, and so finds all its subdirectories before it enters one.
    pub(crate) is_enumerated: AtomicBool,
}

#[derive(Clone)]
pub(crate) struct Located {
    pub(crate) parent: Arc<Dir>,
    pub(crate) folder: Arc<LayerDir>,
    pub(crate) name: Box<OsStr>,
    pub(crate) data: Data,
    pub(crate) version: Version,
    pub(crate) is_bare: bool,
    /// The file itself, which then needs its name no more, and its holder's share of a budget.
    pub(crate) pinned: Option<(Arc<Handle>, Option<Arc<()>>)>,
}

/// Where a file's contents are.
#[derive(Clone)]
pub(crate) enum Data {
    Here,
    Below(Arc<LayerDir>, Box<OsStr>),
    /// Promised by a data-only layer that lacks it. As in the kernel, only reading it fails.
    Missing,
}

impl Entry {
    /// Whether this is a directory.
    pub fn is_dir(&self) -> bool {
        matches!(self.0, Form::Dir(_))
    }

    /// Whether this is a directory that several layers contribute to.
    pub fn is_merged(&self) -> bool {
        matches!(&self.0, Form::Dir(dir) if dir.parts.len() > 1)
    }

    /// Whether it is known to have no extended attribute that programs see.
    #[doc(hidden)]
    pub fn is_bare(&self) -> bool {
        match &self.0 {
            Form::Listed { is_bare, .. } => *is_bare,
            Form::Located(file) => file.is_bare,
            _ => false,
        }
    }

    /// The place in the stack of the topmost layer that has this entry.
    #[doc(hidden)]
    pub fn layer(&self) -> usize {
        self.place().0.layer
    }

    /// Whether that layer is [sealed](crate::Layers::sealed).
    #[doc(hidden)]
    pub fn is_sealed(&self) -> bool {
        self.place().0.sealed.is_some()
    }

    /// What the layers after the first `layers` contribute to this directory.
    #[doc(hidden)]
    pub fn beneath(&self, layers: usize) -> Option<Self> {
        let Form::Dir(dir) = &self.0 else { return None };
        let parts: Vec<_> = dir.parts.iter().filter(|part| part.layer >= layers).cloned().collect();
        (!parts.is_empty()).then(|| Self(Form::Dir(Dir::new(dir.parent.clone(), &dir.name, parts))))
    }

    /// Where this entry is in the merged tree, starting with `/`.
    pub fn path(&self) -> Result<PathBuf> {
        let name_in_image;
        let (mut names, mut dir) = match &self.0 {
            Form::Dir(dir) => (Vec::new(), dir),
            Form::Listed { parent, position, .. } => (vec![parent.listed(*position).1], parent),
            Form::InImage { parent, position } => {
                let (layer, dir) = self.place().0.image_span().ok_or(Errno::STALE)?;
                name_in_image = layer.image.at(dir, *position, |name, _| name.to_owned())?;
                (vec![&*name_in_image], parent)
            }
            Form::Located(file) => (vec![&*file.name], &file.parent),
        };
        while let Some(parent) = &dir.parent {
            names.push(&dir.name);
            dir = parent;
        }
        names.push("/".as_ref());
        Ok(names.into_iter().rev().collect())
    }

    /// The topmost layer's directory, with the name in it unless that is the entry itself or
    /// [`in_image`](Self::in_image) needs none.
    pub(crate) fn place(&self) -> (&Arc<LayerDir>, Option<&OsStr>) {
        match &self.0 {
            Form::Dir(dir) => (&dir.parts[0], None),
            Form::Listed { parent, position, .. } => {
                let (folder, name) = parent.listed(*position);
                (folder, Some(name))
            }
            Form::InImage { parent, .. } => (&parent.parts[parent.parts.len() - 1], None),
            Form::Located(file) => (&file.folder, Some(&file.name)),
        }
    }

    /// The image and this entry's inode in it, if that is its topmost layer.
    pub(crate) fn in_image(&self) -> Result<Option<(&ImageLayer, Record)>> {
        let (folder, name) = self.place();
        match (&self.0, folder.image_span()) {
            (Form::InImage { position, .. }, Some((layer, dir))) => {
                layer.image.at(dir, *position, |_, record| Some((layer, record)))
            }
            _ => folder.in_image(name),
        }
    }

    pub(crate) fn pinned(&self) -> Option<&Handle> {
        match &self.0 {
            Form::Located(file) => file.pinned.as_ref().map(|(handle, _)| &**handle),
            _ => None,
        }
    }

    pub(crate) fn data(&self) -> &Data {
        match &self.0 {
            Form::Located(file) => &file.data,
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
        parts: Vec<Arc<LayerDir>>,
    ) -> Arc<Self> {
        let (name, mut parts, listing) = (name.into(), SmallVec::from_vec(parts), OnceLock::new());
        parts.shrink_to_fit();
        let (unvisited, is_enumerated) = Default::default();
        Arc::new(Self { parent, name, parts, listing, unvisited, is_enumerated })
    }

    /// The listing, if it was made.
    pub(crate) fn merged(&self) -> Option<&Listing> {
        self.listing.get()?.as_ref()
    }

    fn listed(&self, position: u32) -> (&Arc<LayerDir>, &OsStr) {
        let listing = self.merged().expect("positions come from the listing, which never changes");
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
