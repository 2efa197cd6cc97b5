//! The operations of containerd's snapshot API, with the error codes of its own snapshotters.
//!
//! An image's turn is taken before the catalog's lock, which is never held to wait for a registry
//! or to walk a tree.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Context;
use parking_lot::Mutex;
use tonic::Code;

use crate::catalog::Catalog;
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::images::Images;
use crate::lower;
use crate::mounts::Mount;
use crate::record::{Kind, Labels, Record, Usage};
use crate::turns::Turn;

pub(crate) struct Snapshots {
    pub catalog: Mutex<Catalog>,
    pub images: Images,
    /// plyfs itself, to serve lazy images.
    pub program: PathBuf,
}

/// The layers beneath a snapshot, topmost first. An image among them stays mounted meanwhile.
struct Lowers<'a> {
    paths: Vec<PathBuf>,
    _turn: Option<Turn<'a>>,
}

impl Snapshots {
    /// `Prepare` and `View`.
    pub(crate) fn create(
        &self,
        kind: Kind,
        key: &str,
        parent: &str,
        labels: Labels,
    ) -> Result<Mount> {
        let record = Record::new(kind, key, parent, labels);
        let parent_id = admit(&self.catalog.lock(), &record)?;
        if kind == Kind::Active && self.provide_layer(&record)? {
            // This is how containerd learns that it need not fetch the layer.
            return Err(Error::new(Code::AlreadyExists, "plyfs provides this layer"));
        }
        let lowers = self.lowers(&record)?;
        let inherited = lowers.paths.first().map(|top| {
            let root = fs::metadata(top).with_context(|| format!("cannot look at {top:?}"));
            root.map(|root| (root.uid(), root.gid()))
        });
        let owner = record.mapped_root()?.or(inherited.transpose()?);
        let mut catalog = self.catalog.lock();
        if admit(&catalog, &record)? != parent_id {
            return Err(Error::new(Code::NotFound, format_args!("{parent:?} was removed")));
        }
        catalog.add(record, owner)?;
        Ok(mount_of(&catalog, catalog.get(key)?, &lowers))
    }

    pub(crate) fn mount(&self, key: &str) -> Result<Mount> {
        let record = self.stat(key)?;
        if record.kind == Kind::Committed {
            let message = format!("{key:?} is committed; mount a view of it");
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        let lowers = self.lowers(&record)?;
        Ok(mount_of(&self.catalog.lock(), &record, &lowers))
    }

    /// A snapshot without a parent may get one here.
    pub(crate) fn commit(&self, key: &str, name: &str, parent: &str, labels: Labels) -> Result<()> {
        let (id, folder) = {
            let catalog = self.catalog.lock();
            let id = committed(&catalog, key, name, parent)?.id;
            (id, catalog.folder(id))
        };
        let usage = folder.usage()?;
        // Or a power cut would leave a layer of empty files, which containerd would never pull again.
        plyfs_host::sys::sync_filesystem(&folder.0)
            .with_context(|| format!("cannot sync {:?}", folder.0))?;
        let mut catalog = self.catalog.lock();
        let mut record = committed(&catalog, key, name, parent)?;
        if record.id != id {
            return Err(Error::new(Code::NotFound, format_args!("{key:?} was removed")));
        }
        record.usage = usage;
        record.set_labels(labels);
        catalog.replace(key, record)
    }

    /// Its files stay until `Cleanup`, since containerd makes no snapshot while this runs.
    pub(crate) fn remove(&self, key: &str) -> Result<()> {
        let mut catalog = self.catalog.lock();
        catalog.get(key)?;
        if let Some(child) = catalog.all().find(|record| record.parent == key) {
            let message = format!("cannot remove {key:?}, which is the parent of {:?}", child.name);
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        catalog.remove(key)
    }

    pub(crate) fn stat(&self, key: &str) -> Result<Record> {
        self.catalog.lock().get(key).cloned()
    }

    /// Takes from `given` the labels that `paths` name, or all if there is no path.
    pub(crate) fn update(&self, key: &str, given: &Labels, paths: &[String]) -> Result<Record> {
        let mut catalog = self.catalog.lock();
        let mut record = catalog.get(key)?.clone();
        let mut labels = if paths.is_empty() { given } else { &record.labels }.clone();
        for path in paths {
            match path.strip_prefix("labels.") {
                Some(label) => {
                    labels.insert(label.into(), given.get(label).cloned().unwrap_or_default());
                }
                None if path == "labels" => labels.clone_from(given),
                None => {
                    let message = format!("only labels can be updated, not {path:?}");
                    return Err(Error::new(Code::InvalidArgument, message));
                }
            }
        }
        record.set_labels(labels);
        record.updated = SystemTime::now();
        catalog.replace(key, record.clone()).map(|()| record)
    }

    pub(crate) fn list(&self, filters: &[String]) -> Result<Vec<Record>> {
        let filter = Filter::parse(filters)?;
        Ok(self.catalog.lock().all().filter(|record| filter.passes(record)).cloned().collect())
    }

    pub(crate) fn usage(&self, key: &str) -> Result<Usage> {
        let record = self.stat(key)?;
        let folder = self.catalog.lock().folder(record.id);
        match (&record.remote, record.kind) {
            (Some(part), _) => Ok(self.images.usage(part)?),
            (None, Kind::Active) => Ok(folder.usage()?),
            (None, _) => Ok(record.usage),
        }
    }

    /// Commits a remote snapshot in place of `wanted`, if its labels name a lazy image's layer.
    fn provide_layer(&self, wanted: &Record) -> Result<bool> {
        let (Some(chain_id), Some(reference)) = (wanted.chain_id(), wanted.image_reference())
        else {
            return Ok(false);
        };
        let is_same = |record: &Record| {
            (record.kind, record.chain_id()) == (Kind::Committed, Some(chain_id))
                && record.parent == wanted.parent
        };
        let turn = self.images.turns.take(&reference);
        let same = self.catalog.lock().all().find(|it| is_same(it)).map(|it| it.remote.clone());
        if let Some(remote) = same {
            if remote.is_some_and(|remote| remote.is_also_at(&reference)) {
                // So that its rest can come from there too.
                self.images.provide(&turn, chain_id);
            }
            return Ok(true);
        }
        let Some(part) = self.images.provide(&turn, chain_id) else { return Ok(false) };
        let mut catalog = self.catalog.lock();
        admit(&catalog, wanted)?;
        if !catalog.all().any(is_same) {
            // Each of containerd's namespaces may have these layers on a parent of its own.
            let name = if catalog.get(chain_id).is_ok() { &wanted.name } else { chain_id }.into();
            let remote = Some(part);
            let mut record = wanted.clone();
            (record.name, record.kind, record.remote) = (name, Kind::Committed, remote);
            catalog.add(record, None)?;
        }
        Ok(true)
    }

    fn lowers(&self, child: &Record) -> Result<Lowers<'_>> {
        let (mut paths, mut image) = (Vec::new(), None);
        let catalog = self.catalog.lock();
        for record in catalog.lowers(&child.parent)? {
            let folder = catalog.folder(record.id);
            match &record.remote {
                Some(part) => image = Some((part.clone(), folder)),
                None => paths.push(folder.layer()),
            }
        }
        drop(catalog);
        let Some((part, folder)) = image else { return Ok(Lowers { paths, _turn: None }) };
        // containerd shares layers by the IDs that images claim, and only all of a layer's data
        // proves its ID. Until then, no other image may build on it.
        if child.is_for_unpacking() || !paths.is_empty() {
            self.images.verify(&part)?;
        }
        let turn = self.images.turns.take(&part.reference);
        let image = self.images.open(&turn, &part)?;
        let mounted = lower::mount(&self.program, &self.images.store, &image, &folder);
        paths.push(mounted.with_context(|| format!("cannot mount {:?}", part.reference))?);
        Ok(Lowers { paths, _turn: Some(turn) })
    }
}

/// Checks that `record` can be added, and gives its parent's id.
fn admit(catalog: &Catalog, record: &Record) -> Result<Option<u64>> {
    let parent_id = committed_parent(catalog, &record.parent, Code::InvalidArgument)?;
    catalog.require_free(&record.name).map(|()| parent_id)
}

fn committed_parent(catalog: &Catalog, name: &str, otherwise: Code) -> Result<Option<u64>> {
    if name.is_empty() {
        return Ok(None);
    }
    match catalog.get(name)? {
        Record { kind: Kind::Committed, id, .. } => Ok(Some(*id)),
        _ => Err(Error::new(otherwise, format_args!("the parent {name:?} is not committed"))),
    }
}

/// The record that a commit of `key` would give, without labels and usage.
fn committed(catalog: &Catalog, key: &str, name: &str, new_parent: &str) -> Result<Record> {
    let active = catalog.get(key)?;
    catalog.require_free(name)?;
    if active.kind != Kind::Active {
        return Err(Error::new(Code::FailedPrecondition, format_args!("{key:?} is not active")));
    }
    let parent = if active.parent.is_empty() { new_parent } else { &active.parent };
    if !new_parent.is_empty() && new_parent != parent {
        let message = format!("{key:?} already has the parent {parent:?}");
        return Err(Error::new(Code::InvalidArgument, message));
    }
    if parent == key {
        return Err(Error::new(Code::NotFound, format_args!("{key:?} cannot be its own parent")));
    }
    committed_parent(catalog, parent, Code::FailedPrecondition)?;
    let mut record = Record::new(Kind::Committed, name, parent, Labels::new());
    record.id = active.id;
    Ok(record)
}

fn mount_of(catalog: &Catalog, record: &Record, lowers: &Lowers<'_>) -> Mount {
    let mount = if record.kind == Kind::Active { Mount::writable } else { Mount::read_only };
    mount(&catalog.folder(record.id), &lowers.paths)
}
