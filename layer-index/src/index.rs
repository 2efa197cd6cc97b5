//! The merged tree and what can be asked of its entries.

use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;
use rustix::io::Errno;

use crate::ahead::Ahead;
use crate::entry::{Data, Dir, Entry, Located, Source};
use crate::folder::{Folder, Found};
use crate::host::{Access, Contents, Descriptors, Handle, Identities, Object, is_plain_name};
use crate::image_layer::ImageFiles;
use crate::listing::{Listing, Unsorted};
use crate::markers::Markers;
use crate::search::Search;
use crate::{Error, FileKind, Metadata, Result, Rules, oci_markers};

const MOST_LAYERS: usize = u16::MAX as usize;

/// A stack of lower layers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Layers {
    /// Folders, topmost first.
    pub folders: Vec<PathBuf>,
    /// An image under them all.
    pub image: Option<ImageFiles>,
    /// Folders that only hold the data of metacopy files.
    pub data: Vec<PathBuf>,
    /// Show what is mounted inside the folders, which the kernel does not.
    pub crosses_mounts: bool,
    /// The folders change while they are in use, so nothing is read ahead of its use.
    pub live: bool,
    /// Directories to leave out, wherever they lie in the folders. They need not exist.
    pub hidden: Vec<PathBuf>,
}

/// A stack of layers as one read-only tree.
pub struct Index {
    roots: Vec<Arc<Folder>>,
    root: RwLock<Arc<Dir>>,
    data_roots: Vec<Arc<Folder>>,
    rules: Rules,
    descriptors: Descriptors,
    /// Ask each layer for a name, rather than list its directory. That suits few lookups.
    probing: bool,
    pub(crate) is_live: bool,
    pub(crate) ahead: Ahead,
}

impl Index {
    /// Opens `layers`. Beside one descriptor for each folder, at most `descriptors` are kept open.
    pub fn open(layers: &Layers, mut rules: Rules, descriptors: usize) -> Result<Self> {
        let count = layers.folders.len() + usize::from(layers.image.is_some());
        if count == 0 || count > MOST_LAYERS {
            let cause = format!("an overlay takes 1 to {MOST_LAYERS} lower layers, not {count}");
            return Err(Error::because(Errno::INVAL, cause));
        }
        let open = |paths: &[PathBuf], first| {
            let roots = paths
                .iter()
                .zip(first..)
                .map(|(path, layer)| Folder::open_layer(path, layer, layers));
            roots.collect::<Result<Vec<_>>>()
        };
        let (mut roots, data_roots) = (open(&layers.folders, 0)?, open(&layers.data, count)?);
        if let Some(image) = &layers.image {
            roots.push(Folder::open_image(image, roots.len())?);
        }
        for path in &layers.hidden {
            match Handle::open_root(path).and_then(|dir| dir.metadata()) {
                Ok(dir) => rules.hidden.push((dir.filesystem, dir.ino)),
                Err(Errno::NOENT) => {}
                Err(errno) => return Err(Error::from(errno).during(format_args!("{path:?}"))),
            }
        }
        let descriptors = Descriptors::new(descriptors);
        if rules.oci_whiteouts {
            for layer in 0..roots.len() {
                if roots[layer].has(oci_markers::OPAQUE_FILE.as_ref(), &descriptors)? {
                    roots.truncate(layer + 1);
                    break;
                }
            }
        }
        let root = RwLock::new(Dir::new(None, OsStr::new(""), roots.clone()));
        let ahead = Ahead::new(&descriptors);
        Ok(Self {
            roots,
            root,
            data_roots,
            rules,
            descriptors,
            probing: false,
            is_live: layers.live,
            ahead,
        })
    }

    /// Another index, for few lookups, of `top` over these layers without the first `skipped`.
    /// It may have no layer at all.
    #[doc(hidden)]
    pub fn restacked(&self, top: Option<Arc<Handle>>, skipped: usize) -> Result<Self> {
        const DESCRIPTORS: usize = 16;
        let descriptors = Descriptors::new(DESCRIPTORS.max(self.descriptors.capacity() / 4));
        let mut roots: Vec<_> = top.into_iter().map(Folder::upper_layer).collect();
        let hides_all =
            |top: &Arc<Folder>| top.has(oci_markers::OPAQUE_FILE.as_ref(), &descriptors);
        if !(self.rules.oci_whiteouts && roots.first().map_or(Ok(false), hides_all)?) {
            for root in self.roots.iter().skip(skipped) {
                roots.push(root.as_layer(roots.len())?);
            }
        }
        let root = RwLock::new(Dir::new(None, OsStr::new(""), roots.clone()));
        let (data_roots, rules) = (self.data_roots.clone(), self.rules.clone());
        let ahead = Ahead::new(&descriptors);
        Ok(Self {
            roots,
            root,
            data_roots,
            rules,
            descriptors,
            probing: true,
            is_live: false,
            ahead,
        })
    }

    /// Forgets what was merged, so that entries found from the new [`root`](Self::root) show the
    /// layers as they are now.
    pub fn refresh(&self) {
        let old = std::mem::replace(
            &mut *self.root.write(),
            Dir::new(None, OsStr::new(""), self.roots.clone()),
        );
        drop(old);
        self.drop_read_ahead();
    }

    /// How many of the layers are folders.
    #[doc(hidden)]
    pub fn folders(&self) -> usize {
        self.roots.iter().filter(|root| !root.is_indexed()).count()
    }

    /// The names that the first `layers` have in `dir`, in no order and perhaps repeated.
    #[doc(hidden)]
    pub fn names_in_top(&self, dir: &Entry, layers: usize) -> Result<Vec<OsString>> {
        let mut names = Vec::new();
        for part in as_dir(dir)?.parts.iter().take_while(|part| part.layer < layers) {
            part.list(&self.descriptors, |name, _| names.push(name.into()))?;
        }
        Ok(names)
    }

    pub(crate) fn prefers_probing(&self, dir: &Dir) -> bool {
        // A live folder may be huge, and its listing is soon out of date.
        self.is_live && dir.parts.len() == 1
            || dir.listing.get().is_none()
                && (self.probing || matches!(&*dir.parts, [only] if only.is_indexed()))
    }

    /// The root directory.
    pub fn root(&self) -> Entry {
        Entry(Source::Dir(self.root.read().clone()))
    }

    /// What `dir` has under `name`.
    pub fn lookup(&self, dir: &Entry, name: &OsStr) -> Result<Option<(Entry, Metadata)>> {
        if !is_plain_name(name) {
            return Err(Errno::INVAL.into());
        }
        let dir = as_dir(dir)?;
        if self.rules.oci_whiteouts && oci_markers::is_marker(name) {
            return Ok(None);
        }
        if self.is_live {
            return Search::new(self, dir, name).run();
        }
        if let Some(found) = self.ahead.take(dir, name) {
            return Ok(Some(found));
        }
        let found = Search::new(self, dir, name).run()?;
        if let Some((Entry(Source::Dir(child)), metadata)) = &found {
            self.ahead.note_miss(dir, child, metadata);
        }
        Ok(found)
    }

    /// The topmost layer's own attributes for `name`, even where [`lookup`](Self::lookup) refuses it.
    #[doc(hidden)]
    pub fn peek(&self, dir: &Entry, name: &OsStr) -> Result<Option<Metadata>> {
        for part in as_dir(dir)?.parts.iter().filter(|part| part.covered().is_none()) {
            let found = match part.image_span() {
                Some((layer, dir)) => layer.image.locate(dir, name)?.map(|it| it.0.metadata()),
                None => part.handle(&self.descriptors)?.metadata_of(name)?,
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Whether `name` in `dir` shows something that is mounted there.
    pub fn is_mount_root(&self, dir: &Entry, name: &OsStr) -> Result<bool> {
        for part in as_dir(dir)?.parts.iter().filter(|part| part.crosses_mounts) {
            if part.handle(&self.descriptors)?.is_mount_root(name)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What the listings of `dir` say of each name, which needs no right to search it.
    #[doc(hidden)]
    pub fn identities(&self, dir: &Entry) -> Result<Identities> {
        let mut all = Identities::new();
        for part in as_dir(dir)?.parts.iter().rev().filter(|part| part.covered().is_none()) {
            match part.image_span() {
                Some((layer, dir)) => {
                    let mut names = Vec::new();
                    layer.image.list(dir, |name, _| names.push(name.to_owned()))?;
                    for name in names {
                        let found = layer.image.locate(dir, &name)?;
                        all.insert(name, found.map(|(record, _)| record.metadata().into()));
                    }
                }
                None => all.extend(part.handle(&self.descriptors)?.identities()?),
            }
        }
        Ok(all)
    }

    /// What the tree has at `path`. Symlinks are not followed, and `..` is refused.
    pub fn resolve(&self, path: &Path) -> Result<Option<(Entry, Metadata)>> {
        let mut found = (self.root(), self.metadata(&self.root())?);
        for name in
            path.components().filter(|name| !matches!(name, Component::RootDir | Component::CurDir))
        {
            if !found.0.is_dir() {
                return Ok(None);
            }
            match self.lookup(&found.0, name.as_os_str())? {
                Some(child) => found = child,
                None => return Ok(None),
            }
        }
        Ok(Some(found))
    }

    /// The names that any layer has in `dir`, sorted, from position `start` on, each with its
    /// position. A name may be a whiteout, for which [`lookup`](Self::lookup) finds nothing.
    pub fn names<'a>(
        &self,
        dir: &'a Entry,
        start: u32,
    ) -> Result<impl Iterator<Item = (u32, &'a OsStr)> + use<'a>> {
        let dir = as_dir(dir)?;
        dir.is_enumerated.store(true, Relaxed);
        Ok(self.listing(dir)?.ok_or(Errno::ACCESS)?.names_from(start))
    }

    /// Whether [`names`](Self::names) yields `name`.
    pub fn lists(&self, dir: &Entry, name: &OsStr) -> Result<bool> {
        let listing = self.listing(as_dir(dir)?)?.ok_or(Errno::ACCESS)?;
        Ok(listing.positions(name).next().is_some())
    }

    /// The attributes of `entry`, as its topmost layer has them.
    pub fn metadata(&self, entry: &Entry) -> Result<Metadata> {
        if let Some(metadata) = entry.place().0.covered() {
            return Ok(metadata);
        }
        if let Some((_, record)) = entry.in_image()? {
            return Ok(record.metadata());
        }
        let read = |object: Object<'_>, has_markers: bool| {
            let mut metadata = match object {
                Object::Open(dir) => dir.metadata()?,
                Object::At(dir, name) => dir.metadata_of(name)?.ok_or(Errno::STALE)?,
            };
            if has_markers && (self.rules.stored_owners || self.rules.stat_override.is_some()) {
                Markers::read(object, &mut metadata, &self.rules)?;
            }
            Ok(metadata)
        };
        let folder = entry.place().0;
        let mut metadata = match folder.unentered().filter(|_| entry.is_dir()) {
            Some((parent, name)) => {
                read(Object::At(&*parent.handle(&self.descriptors)?, name), !folder.is_mount_root)?
            }
            None => self
                .inspect(entry, |object| read(object, !folder.is_mount_root || !entry.is_dir()))?,
        };
        self.count_data_blocks(entry.data(), &mut metadata)?;
        Ok(metadata)
    }

    /// As [`metadata`](Self::metadata), but a file in a folder may show without its stored owner.
    #[doc(hidden)]
    pub fn raw_metadata(&self, entry: &Entry) -> Result<Metadata> {
        match entry.place() {
            (folder, Some(name)) if !folder.is_indexed() && entry.pinned().is_none() => {
                Ok(folder.handle(&self.descriptors)?.metadata_of(name)?.ok_or(Errno::STALE)?)
            }
            _ => self.metadata(entry),
        }
    }

    /// The target of a symlink.
    pub fn read_link(&self, entry: &Entry) -> Result<OsString> {
        if let Some((layer, record)) = entry.in_image()? {
            return layer.image.link_target(&record);
        }
        self.inspect(entry, |object| match object {
            Object::At(dir, name) => Ok(dir.open(name, Access::Inspect)?.link_target()?),
            Object::Open(_) => Err(Errno::INVAL.into()),
        })
    }

    /// The names of the extended attributes as they are stored, markers included.
    pub fn xattr_names(&self, entry: &Entry) -> Result<Vec<OsString>> {
        if entry.place().0.covered().is_some() {
            return Ok(Vec::new());
        }
        match entry.in_image()? {
            Some((layer, record)) => Ok(layer.image.xattrs(&record)?.into_keys().collect()),
            None => self.inspect(entry, |object| Ok(object.xattr_names()?)),
        }
    }

    /// The value of the extended attribute that is stored as `key`.
    pub fn xattr(&self, entry: &Entry, key: &OsStr) -> Result<Option<Vec<u8>>> {
        if entry.place().0.covered().is_some() {
            return Ok(None);
        }
        match entry.in_image()? {
            Some((layer, record)) => Ok(layer.image.xattrs(&record)?.remove(key)),
            None => self.inspect(entry, |object| Ok(object.xattr(key)?)),
        }
    }

    /// Opens a regular file's contents for reading.
    #[doc(hidden)]
    pub fn open_data(&self, entry: &Entry) -> Result<Contents> {
        if let Some((layer, record)) = entry.in_image()?.filter(|_| !entry.is_dir()) {
            return layer.contents(&record, &self.descriptors);
        }
        if let Some(file) = entry.pinned() {
            return Ok(Contents::whole(file.reopen(Access::Read)?.into()));
        }
        let (folder, Some(name)) = entry.place() else {
            return Err(Errno::ISDIR.into());
        };
        let (folder, name) = match entry.data() {
            Data::Here => (folder, name),
            Data::Below(folder, name) => (folder, &**name),
            Data::Missing => {
                return Err(folder
                    .blame(name, Error::because(Errno::NOENT, "no data-only layer has its data")));
            }
        };
        match folder.in_image(Some(name))? {
            Some((layer, record)) => layer.contents(&record, &self.descriptors),
            None => Ok(Contents::whole(
                folder.handle(&self.descriptors)?.open(name, Access::Read)?.into(),
            )),
        }
    }

    /// The regular file `entry` in a form that outlives its name in the first layer, if it has one.
    /// That may take a descriptor, and then a `share`.
    #[doc(hidden)]
    pub fn pin(
        &self,
        entry: &Entry,
        share: impl FnOnce() -> Option<Arc<()>>,
    ) -> Result<Option<Entry>> {
        let (folder, name) = entry.place();
        if folder.layer > 0 || folder.is_indexed() || entry.pinned().is_some() {
            return Ok(Some(entry.clone()));
        }
        let parent = match &entry.0 {
            Source::Listed { parent, .. } => parent,
            Source::Located(file) if matches!(file.data, Data::Here) => &file.parent,
            _ => return Ok(None),
        };
        let dir = folder.handle(&self.descriptors)?;
        let Some(share) = dir.keeps_removed_files()?.then(share).flatten() else { return Ok(None) };
        let name = name.ok_or(Errno::ISDIR)?;
        let file = dir.open(name, Access::Inspect)?;
        let metadata = file.metadata()?;
        if metadata.kind != FileKind::File {
            return Err(Errno::STALE.into());
        }
        let located = Located {
            parent: parent.clone(),
            folder: folder.clone(),
            name: name.into(),
            data: Data::Here,
            version: (&metadata).into(),
            is_bare: false,
            pinned: Some((file.into(), Some(share))),
        };
        Ok(Some(Entry(Source::Located(located.into()))))
    }

    /// Runs `action` on the topmost layer's file. That of an image gives `ENOTSUP`.
    #[doc(hidden)]
    pub fn inspect<T>(
        &self,
        entry: &Entry,
        action: impl FnOnce(Object<'_>) -> Result<T>,
    ) -> Result<T> {
        if let Some(file) = entry.pinned() {
            return action(Object::Open(file));
        }
        let (folder, name) = entry.place();
        let dir = folder.handle(&self.descriptors)?;
        action(name.map_or(Object::Open(&dir), |name| Object::At(&dir, name)))
    }

    /// How the layers are read.
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    #[doc(hidden)]
    pub fn descriptors(&self) -> &Descriptors {
        &self.descriptors
    }

    /// The attributes of each layer's root, topmost first.
    #[doc(hidden)]
    pub fn layer_metadata(&self) -> Result<Vec<Metadata>> {
        let metadata = |root: &Arc<Folder>| match root.in_image(None)? {
            Some((_, record)) => Ok(record.metadata()),
            None => Ok(root.handle(&self.descriptors)?.metadata()?),
        };
        self.layer_roots().iter().map(metadata).collect()
    }

    /// Runs `action` on a descriptor from the filesystem of the topmost layer.
    #[doc(hidden)]
    pub fn with_top<T>(&self, action: impl FnOnce(&Handle) -> T) -> Result<T> {
        let top = &self.roots[0];
        match top.image_span() {
            Some((layer, _)) => Ok(action(layer.image.file())),
            None => Ok(action(&*top.handle(&self.descriptors)?)),
        }
    }

    pub(crate) fn layer_roots(&self) -> &[Arc<Folder>] {
        &self.roots
    }

    pub(crate) fn data_roots(&self) -> &[Arc<Folder>] {
        &self.data_roots
    }

    pub(crate) fn find_in(&self, folder: &Arc<Folder>, name: &OsStr) -> Result<Found> {
        folder.find(name, &self.rules, &self.descriptors)
    }

    /// A metacopy file takes the space of its data.
    pub(crate) fn count_data_blocks(&self, data: &Data, metadata: &mut Metadata) -> Result<()> {
        if let Data::Below(folder, name) = data {
            let data = match folder.in_image(Some(name))? {
                Some((_, record)) => Some(record.metadata()),
                None => folder.handle(&self.descriptors)?.metadata_of(name)?,
            };
            metadata.blocks = data.ok_or(Errno::STALE)?.blocks;
        }
        Ok(())
    }

    /// Merges `dir` on first use. `None` if one of its parts may not be listed.
    pub(crate) fn listing<'a>(&self, dir: &'a Dir) -> Result<Option<&'a Listing>> {
        if let Some(listing) = dir.listing.get() {
            return Ok(listing.as_ref());
        }
        let mut listing = Unsorted::default();
        let listed = (dir.parts.iter().enumerate()).try_for_each(|(number, part)| {
            part.list(&self.descriptors, |name, is_dir| listing.add(name, is_dir, number))
        });
        let listing = match listed {
            Ok(()) => Some(listing.sorted()?),
            Err(error) if error.is(Errno::ACCESS) => None,
            Err(error) => return Err(error),
        };
        Ok(dir.listing.get_or_init(|| listing).as_ref())
    }
}

fn as_dir(entry: &Entry) -> Result<&Arc<Dir>> {
    match &entry.0 {
        Source::Dir(dir) => Ok(dir),
        _ => Err(Errno::NOTDIR.into()),
    }
}

#[test]
fn too_many_layers_are_refused_before_any_is_opened() {
    let layers = Layers { folders: vec!["missing".into(); MOST_LAYERS + 1], ..Layers::default() };
    let error = Index::open(&layers, Rules::default(), 1).err().unwrap();
    assert!(error.to_string().contains("1 to 65535 lower layers, not 65536"), "{error}");
}
