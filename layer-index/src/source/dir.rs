//! One directory of one layer: a folder on the host, or a directory of an image.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use plyfs_erofs::{Record, Span};
use plyfs_host::{Access, Cached, Contents, Descriptors, Handle, Identities, Object, Offset};
use rustix::io::Errno;

use crate::markers::oci::OPAQUE_FILE;
use crate::markers::{Markers, is_whiteout_device};
use crate::source::{ImageFiles, ImageLayer};
use crate::{Device, Error, Layers, Metadata, Result, Rules};

pub(crate) struct LayerDir {
    /// The layer's place in the stack; 0 is the top.
    pub(crate) layer: usize,
    pub(crate) crosses_mounts: bool,
    /// The root of its layer, if that is [sealed](Layers::sealed).
    pub(crate) sealed: Option<Arc<Path>>,
    /// What is mounted here is no part of a layer's format, so it has no markers.
    pub(crate) is_mount_root: bool,
    /// Its filesystem and inode number, where a lookup read them.
    pub(crate) file: Option<(Device, u64)>,
    place: Place,
}

enum Place {
    Root(Arc<Handle>, PathBuf),
    Below {
        /// `None` only while it is being dropped.
        parent: Option<Arc<LayerDir>>,
        name: Box<OsStr>,
        handle: Mutex<Cached>,
        was_listed: AtomicBool,
    },
    /// Something is mounted on it. The kernel does not enter mounts, and we may not look under them.
    Covered(Box<Metadata>),
    InImage(Arc<ImageLayer>, Span),
}

/// What a layer has under some name.
pub(crate) enum Found {
    Nothing,
    Whiteout,
    Dir(Arc<LayerDir>, Metadata, Markers),
    /// In an image, with its position in the directory.
    Other(Metadata, Markers, Option<u32>),
}

impl LayerDir {
    fn new(layer: usize, crosses_mounts: bool, place: Place) -> Arc<Self> {
        Self::in_layer(layer, crosses_mounts, None, place)
    }

    fn in_layer(
        layer: usize,
        crosses_mounts: bool,
        sealed: Option<Arc<Path>>,
        place: Place,
    ) -> Arc<Self> {
        Arc::new(Self { layer, crosses_mounts, sealed, is_mount_root: false, file: None, place })
    }

    fn below(
        self: &Arc<Self>,
        name: &OsStr,
        real: &Metadata,
        handle: Cached,
        is_mount_root: bool,
    ) -> Arc<Self> {
        let (parent, name, handle) = (Some(self.clone()), name.into(), handle.into());
        let place = Place::Below { parent, name, handle, was_listed: AtomicBool::new(false) };
        let Self { layer, crosses_mounts, .. } = **self;
        let (file, sealed) = (Some((real.filesystem, real.ino)), self.sealed.clone());
        Arc::new(Self { layer, crosses_mounts, sealed, is_mount_root, file, place })
    }

    pub(crate) fn open_layer(path: &Path, layer: usize, of: &Layers) -> Result<Arc<Self>> {
        let root = match of.crosses_mounts {
            true => Handle::open_root_crossing(path),
            // Without the right to mount there is no view, and `Place::Covered` takes its place.
            false => Handle::open_root(path).map(|root| root.read_only_view().unwrap_or(root)),
        };
        let root = root.map_err(|errno| {
            Error::from(errno).during(format_args!("cannot open the layer {}", path.display()))
        })?;
        let place = Place::Root(Arc::new(root), path.into());
        Ok(Self::new(layer, of.crosses_mounts, place))
    }

    pub(crate) fn open_sealed(path: &Path, layer: usize) -> Result<Arc<Self>> {
        let blame =
            |errno| Error::from(errno).during(format_args!("cannot open the layer {path:?}"));
        let place = Place::Root(Handle::open_root(path).map_err(blame)?.into(), path.into());
        Ok(Self::in_layer(layer, false, Some(path.into()), place))
    }

    pub(crate) fn upper_layer(root: Arc<Handle>) -> Arc<Self> {
        Self::new(0, false, Place::Root(root, "upper".into()))
    }

    /// This layer's root at another place in a stack.
    pub(crate) fn as_layer(&self, layer: usize) -> Result<Arc<Self>> {
        let place = match &self.place {
            Place::Root(handle, path) => Place::Root(handle.clone(), path.clone()),
            Place::InImage(image, root) => Place::InImage(image.clone(), *root),
            _ => return Err(Errno::INVAL.into()),
        };
        Ok(Self::in_layer(layer, self.crosses_mounts, self.sealed.clone(), place))
    }

    pub(crate) fn open_image(files: &ImageFiles, layer: usize) -> Result<Arc<Self>> {
        let image = ImageLayer::open(files)?;
        let root = image.image.root()?.entries()?;
        Ok(Self::new(layer, false, Place::InImage(image.into(), root)))
    }

    /// The image and this directory's inode in it, or that of its entry `name`.
    pub(crate) fn in_image(&self, name: Option<&OsStr>) -> Result<Option<(&ImageLayer, Record)>> {
        let Some((layer, dir)) = self.image_span() else { return Ok(None) };
        let record = match name {
            Some(name) => layer.image.locate(dir, name)?.ok_or(Errno::STALE)?.0,
            None => layer.image.owner_of(dir)?,
        };
        Ok(Some((layer, record)))
    }

    /// The image, and where this directory's entries lie in it.
    pub(crate) fn image_span(&self) -> Option<(&ImageLayer, &Span)> {
        let Place::InImage(layer, dir) = &self.place else { return None };
        Some((layer, dir))
    }

    /// There a name is found as fast without a listing.
    pub(crate) fn is_in_image(&self) -> bool {
        matches!(self.place, Place::InImage(..))
    }

    pub(crate) fn list(
        &self,
        descriptors: &Descriptors,
        mut visit: impl FnMut(&OsStr, bool),
    ) -> Result<()> {
        match &self.place {
            Place::Covered(_) => Ok(()),
            Place::InImage(layer, dir) => layer.image.list(dir, |name, _| visit(name, false)),
            Place::Root(handle, _) => Ok(handle.list_typed(Offset::Shared, visit)?),
            Place::Below { was_listed, .. } => {
                let offset =
                    if was_listed.swap(true, Relaxed) { Offset::Shared } else { Offset::Own };
                Ok(self.handle(descriptors)?.list_typed(offset, visit)?)
            }
        }
    }

    pub(crate) fn metadata(&self, descriptors: &Descriptors) -> Result<Metadata> {
        match self.image_span() {
            Some((layer, dir)) => Ok(layer.image.owner_of(dir)?.metadata()),
            None => Ok(self.handle(descriptors)?.metadata()?),
        }
    }

    pub(crate) fn metadata_of(&self, name: &OsStr, open: &Descriptors) -> Result<Option<Metadata>> {
        match self.image_span() {
            Some((layer, dir)) => Ok(layer.image.locate(dir, name)?.map(|it| it.0.metadata())),
            None => Ok(self.handle(open)?.metadata_of(name)?),
        }
    }

    pub(crate) fn contents_of(&self, name: &OsStr, open: &Descriptors) -> Result<Contents> {
        match self.in_image(Some(name))? {
            Some((layer, record)) => layer.contents(&record, open),
            None => Ok(Contents::whole(self.handle(open)?.open(name, Access::Read)?.into())),
        }
    }

    pub(crate) fn identities(&self, open: &Descriptors) -> Result<Identities> {
        if !self.is_in_image() {
            return Ok(self.handle(open)?.identities()?);
        }
        let mut names = Vec::new();
        self.list(open, |name, _| names.push(name.to_owned()))?;
        names
            .iter()
            .map(|it| Ok((it.clone(), self.metadata_of(it, open)?.map(Into::into))))
            .collect()
    }

    /// Opens the folder, from its nearest ancestor that is still open.
    pub(crate) fn handle(&self, descriptors: &Descriptors) -> Result<Arc<Handle>> {
        let mut closed = Vec::new();
        let mut folder = self;
        let mut open = loop {
            match &folder.place {
                Place::Root(handle, _) => break handle.clone(),
                Place::Covered(_) => return Err(Errno::XDEV.into()),
                Place::InImage(..) => return Err(Errno::NOTSUP.into()),
                Place::Below { parent, name, handle, .. } => {
                    if let Some(handle) = handle.lock().get() {
                        break handle;
                    }
                    closed.push((name, handle));
                    folder = parent.as_deref().ok_or(Errno::STALE)?;
                }
            }
        };
        for (name, handle) in closed.into_iter().rev() {
            open = Arc::new(open.open_dir(name)?);
            *handle.lock() = Cached::new(descriptors, open.clone());
        }
        Ok(open)
    }

    /// The parent and name of a folder that may be a mount which does not answer.
    pub(crate) fn unentered(&self) -> Option<(&Self, &OsStr)> {
        let Place::Below { parent, name, handle, .. } = &self.place else { return None };
        let is_closed = self.is_mount_root || self.crosses_mounts && handle.lock().get().is_none();
        Some((parent.as_deref().filter(|_| is_closed)?, name))
    }

    /// The attributes of a folder that cannot be opened.
    pub(crate) fn covered(&self) -> Option<Metadata> {
        match &self.place {
            Place::Covered(metadata) => Some(**metadata),
            _ => None,
        }
    }

    /// Whether there is a marker file of this name, as far as the folder may be searched.
    pub(crate) fn has(&self, name: &OsStr, descriptors: &Descriptors) -> Result<bool> {
        if self.covered().is_some() || self.is_in_image() {
            return Ok(false);
        }
        match self.handle(descriptors)?.metadata_of(name) {
            Err(Errno::ACCESS) => Ok(false),
            found => Ok(found?.is_some()),
        }
    }

    pub(crate) fn find(
        self: &Arc<Self>,
        name: &OsStr,
        rules: &Rules,
        descriptors: &Descriptors,
    ) -> Result<Found> {
        if self.covered().is_some() {
            return Ok(Found::Nothing);
        }
        if let Place::InImage(image, dir) = &self.place {
            let Some((record, position)) = image.image.locate(dir, name)? else {
                return Ok(Found::Nothing);
            };
            let (layer, metadata) = (self.layer, record.metadata());
            return Ok(if metadata.is_dir() {
                let place = Place::InImage(image.clone(), record.entries()?);
                Found::Dir(Self::new(layer, false, place), metadata, Markers::default())
            } else if is_whiteout_device(&metadata) {
                Found::Whiteout
            } else {
                Found::Other(metadata, Markers::default(), position)
            });
        }
        let dir = self.handle(descriptors)?;
        let Some(mut metadata) = dir.metadata_of(name)? else {
            return Ok(Found::Nothing);
        };
        if is_whiteout_device(&metadata) {
            return Ok(Found::Whiteout);
        }
        if !metadata.is_dir() {
            let markers = Markers::read(Object::At(&dir, name), &mut metadata, rules);
            return Ok(match markers.map_err(|error| self.blame(name, error))? {
                Markers { whiteout: true, .. } => Found::Whiteout,
                markers => Found::Other(metadata, markers, None),
            });
        }
        if rules.hidden.contains(&(metadata.filesystem, metadata.ino)) {
            return Ok(Found::Nothing);
        }
        // Opening would wait for a dead mount or set off an automount, for one who only passes by.
        if self.crosses_mounts && !rules.oci_whiteouts {
            let is_mount_root = dir.is_mount_root(name)?;
            let markers = match is_mount_root {
                true => Markers::default(),
                false => Markers::read(Object::At(&dir, name), &mut metadata, rules)
                    .map_err(|error| self.blame(name, error))?,
            };
            let folder = self.below(name, &metadata, Cached::default(), is_mount_root);
            return Ok(Found::Dir(folder, metadata, markers));
        }
        match dir.open_dir(name) {
            Err(Errno::XDEV) => {
                let covered = Self::new(self.layer, false, Place::Covered(metadata.into()));
                Ok(Found::Dir(covered, metadata, Markers::default()))
            }
            opened => self.enter(name, opened?, metadata, rules, descriptors),
        }
    }

    /// Like [`find`](Self::find), for what seems to be a further part of the directory `merged`.
    /// A part's own attributes never show, so they are not read.
    pub(crate) fn find_part(
        self: &Arc<Self>,
        name: &OsStr,
        merged: Metadata,
        rules: &Rules,
        descriptors: &Descriptors,
    ) -> Result<Found> {
        if self.crosses_mounts {
            return self.find(name, rules, descriptors);
        }
        match self.handle(descriptors)?.open_dir(name) {
            Ok(opened) => self.enter(name, opened, merged, rules, descriptors),
            Err(_) => self.find(name, rules, descriptors),
        }
    }

    fn enter(
        self: &Arc<Self>,
        name: &OsStr,
        opened: Handle,
        mut metadata: Metadata,
        rules: &Rules,
        descriptors: &Descriptors,
    ) -> Result<Found> {
        let mut markers = Markers::read(Object::Open(&opened), &mut metadata, rules)
            .map_err(|error| self.blame(name, error))?;
        let folder = self.below(name, &metadata, Cached::new(descriptors, opened.into()), false);
        if rules.oci_whiteouts && !markers.opaque {
            markers.opaque = folder.has(OPAQUE_FILE.as_ref(), descriptors)?;
        }
        Ok(Found::Dir(folder, metadata, markers))
    }

    /// Names the entry that `error` is about.
    pub(crate) fn blame(&self, name: &OsStr, error: Error) -> Error {
        let mut names = vec![name];
        let mut folder = self;
        while let Place::Below { parent: Some(parent), name, .. } = &folder.place {
            names.push(name);
            folder = parent;
        }
        if let Place::Root(_, path) = &folder.place {
            names.push(path.as_os_str());
        }
        error.during(format_args!("{:?}", names.into_iter().rev().collect::<PathBuf>()))
    }

    fn take_parent(&mut self) -> Option<Arc<Self>> {
        match &mut self.place {
            Place::Below { parent, .. } => parent.take(),
            _ => None,
        }
    }
}

impl Drop for LayerDir {
    // In a loop, because a tree can be deeper than the stack.
    fn drop(&mut self) {
        let mut next = self.take_parent();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.take_parent();
        }
    }
}
