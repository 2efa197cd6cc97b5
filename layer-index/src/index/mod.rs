//! A stack of layers, and what can be asked of the tree that they merge into.

mod attributes;
mod data;
mod names;
mod read_ahead;
mod sealed;
mod search;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use plyfs_host::{Descriptors, Handle};
use rustix::io::Errno;

use crate::markers::{Rules, oci};
use crate::source::{Found, LayerDir, Layers};
use crate::tree::{Dir, Entry, Form};
use crate::{Error, Metadata, Result};
use read_ahead::Ahead;

const MOST_LAYERS: usize = u16::MAX as usize;

/// Topmost first.
type Roots = Vec<Arc<LayerDir>>;

/// A stack of layers as one read-only tree.
pub struct Index {
    /// Its parts are the layers.
    root: RwLock<Arc<Dir>>,
    data_roots: Roots,
    rules: Rules,
    descriptors: Descriptors,
    usage: Usage,
    ahead: Ahead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Usage {
    /// Each directory is listed and merged on first use.
    Merging,
    /// The same, but the folders change meanwhile.
    Live,
    /// Each layer is asked for a name, rather than listed. That suits few lookups.
    Probing,
}

impl Index {
    /// Opens `layers`. Beside one descriptor for each folder, at most `descriptors` are kept open.
    pub fn open(layers: &Layers, mut rules: Rules, descriptors: usize) -> Result<Self> {
        let count =
            layers.sealed.len() + layers.folders.len() + usize::from(layers.image.is_some());
        if count == 0 || count > MOST_LAYERS {
            let cause = format!("an overlay takes 1 to {MOST_LAYERS} lower layers, not {count}");
            return Err(Error::because(Errno::INVAL, cause));
        }
        let open = |paths: &[PathBuf], first| {
            let roots = paths
                .iter()
                .zip(first..)
                .map(|(path, layer)| LayerDir::open_layer(path, layer, layers));
            roots.collect::<Result<Vec<_>>>()
        };
        let sealed =
            layers.sealed.iter().zip(0..).map(|(path, at)| LayerDir::open_sealed(path, at));
        let mut roots = sealed.collect::<Result<Roots>>()?;
        roots.extend(open(&layers.folders, roots.len())?);
        let data_roots = open(&layers.data, count)?;
        if let Some(image) = &layers.image {
            roots.push(LayerDir::open_image(image, roots.len())?);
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
                if roots[layer].has(oci::OPAQUE_FILE.as_ref(), &descriptors)? {
                    roots.truncate(layer + 1);
                    break;
                }
            }
        }
        let usage = if layers.live { Usage::Live } else { Usage::Merging };
        Ok(Self::of(roots, data_roots, rules, descriptors, usage))
    }

    fn of(
        roots: Roots,
        data_roots: Roots,
        rules: Rules,
        descriptors: Descriptors,
        usage: Usage,
    ) -> Self {
        let root = RwLock::new(Dir::new(None, OsStr::new(""), roots));
        let ahead = Ahead::new(&descriptors);
        Self { root, data_roots, rules, descriptors, usage, ahead }
    }

    /// Another index, for few lookups, of `top` over these layers without the first `skipped`.
    /// It may have no layer at all.
    #[doc(hidden)]
    pub fn restacked(&self, top: Option<Arc<Handle>>, skipped: usize) -> Result<Self> {
        const DESCRIPTORS: usize = 16;
        let descriptors = Descriptors::new(DESCRIPTORS.max(self.descriptors.capacity() / 4));
        let mut roots: Vec<_> = top.into_iter().map(LayerDir::upper_layer).collect();
        let hides_all = |top: &Arc<LayerDir>| top.has(oci::OPAQUE_FILE.as_ref(), &descriptors);
        if !(self.rules.oci_whiteouts && roots.first().map_or(Ok(false), hides_all)?) {
            for root in self.top().parts.iter().skip(skipped) {
                roots.push(root.as_layer(roots.len())?);
            }
        }
        Ok(Self::of(
            roots,
            self.data_roots.clone(),
            self.rules.clone(),
            descriptors,
            Usage::Probing,
        ))
    }

    /// Forgets what was merged, so that entries found from the new [`root`](Self::root) show the
    /// layers as they are now.
    pub fn refresh(&self) {
        self.start_from(self.top().parts.to_vec());
    }

    fn start_from(&self, roots: Roots) {
        let new = Dir::new(None, OsStr::new(""), roots);
        let old = std::mem::replace(&mut *self.root.write(), new);
        drop(old);
        self.drop_read_ahead();
    }

    /// How many of the layers are folders.
    #[doc(hidden)]
    pub fn folders(&self) -> usize {
        self.top().parts.iter().filter(|root| !root.is_in_image()).count()
    }

    /// The root directory.
    pub fn root(&self) -> Entry {
        Entry(Form::Dir(self.top()))
    }

    fn top(&self) -> Arc<Dir> {
        self.root.read().clone()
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
        self.top().parts.iter().map(|root| root.metadata(&self.descriptors)).collect()
    }

    /// Runs `action` on a descriptor from the filesystem of the topmost layer.
    #[doc(hidden)]
    pub fn with_top<T>(&self, action: impl FnOnce(&Handle) -> T) -> Result<T> {
        let top = self.top().parts[0].clone();
        match top.image_span() {
            Some((layer, _)) => Ok(action(layer.image.file())),
            None => Ok(action(&*top.handle(&self.descriptors)?)),
        }
    }

    pub(crate) fn find_in(&self, folder: &Arc<LayerDir>, name: &OsStr) -> Result<Found> {
        folder.find(name, &self.rules, &self.descriptors)
    }
}

#[test]
fn too_many_layers_are_refused_before_any_is_opened() {
    let layers = Layers { folders: vec!["missing".into(); MOST_LAYERS + 1], ..Layers::default() };
    let error = Index::open(&layers, Rules::default(), 1).err().unwrap();
    assert!(error.to_string().contains("1 to 65535 lower layers, not 65536"), "{error}");
}
