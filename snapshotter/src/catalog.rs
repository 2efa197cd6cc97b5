//! All snapshots' records, in memory and on the disk.
//!
//! A snapshot exists while its folder has a record. So each change is one rename or one unlink, and
//! a folder without a record is left over, from a removal or a crash.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::error::{Error, Result};
use crate::folder::{Folder, Owner};
use crate::record::Record;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub(crate) struct Catalog {
    root: PathBuf,
    records: BTreeMap<String, Record>,
    last_id: u64,
    leftovers: Vec<Folder>,
    _lock: File,
}

impl Catalog {
    /// Reads the snapshots in `root`, and keeps other snapshotters out of it.
    pub(crate) fn open(root: &Path) -> anyhow::Result<Self> {
        let lock = File::open(root)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another snapshotter uses it; stop that one, or give another --store")
            }
            locked => locked?,
        }
        let (records, leftovers) = Default::default();
        let mut catalog = Self { root: root.into(), records, last_id: 0, leftovers, _lock: lock };
        for entry in fs::read_dir(root)? {
            let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else {
                continue;
            };
            catalog.last_id = catalog.last_id.max(id);
            let folder = catalog.folder(id);
            match read(&folder).with_context(|| format!("cannot read {:?}", folder.record()))? {
                Some(record) => catalog.remember(Record { id, ..record }),
                None => catalog.leftovers.push(folder),
            }
        }
        Ok(catalog)
    }

    pub(crate) fn folder(&self, id: u64) -> Folder {
        Folder(self.root.join(id.to_string()))
    }

    /// In the order of their names.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Record> {
        let missing = || Error::new(Code::NotFound, format_args!("there is no snapshot {name:?}"));
        self.records.get(name).ok_or_else(missing)
    }

    pub(crate) fn require_free(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Err(Error::new(Code::InvalidArgument, "a snapshot needs a name"));
        }
        match self.records.contains_key(name) {
            true => Err(Error::new(Code::AlreadyExists, format_args!("snapshot {name:?}"))),
            false => Ok(()),
        }
    }

    /// The snapshots whose layers show in a child of `parent`, topmost first. A remote one is last.
    pub(crate) fn lowers(&self, parent: &str) -> Result<Vec<&Record>> {
        let (mut lowers, mut next) = (Vec::new(), parent);
        while !next.is_empty() {
            let record = self.get(next)?;
            if lowers.len() == self.records.len() {
                return Err(anyhow::anyhow!("the snapshot {next:?} is its own ancestor").into());
            }
            lowers.push(record);
            next = if record.remote.is_some() { "" } else { &record.parent };
        }
        Ok(lowers)
    }

    pub(crate) fn add(&mut self, record: Record, owner: Option<Owner>) -> Result<()> {
        self.last_id += 1;
        let (id, name) = (self.last_id, record.name.clone());
        let folder = self.folder(id);
        let created = folder.create(owner).with_context(|| format!("cannot make {:?}", folder.0));
        let added = created.map_err(Error::from);
        let added = added.and_then(|()| self.replace(&name, Record { id, ..record }));
        if !self.records.contains_key(&name) && folder.0.exists() {
            self.leftovers.push(folder);
        }
        added
    }

    /// Puts `record`, which may have another name, in the place of the snapshot `name`.
    pub(crate) fn replace(&mut self, name: &str, record: Record) -> Result<()> {
        let folder = self.folder(record.id);
        let failed = || format!("cannot write {:?}", folder.record());
        let bytes = serde_json::to_vec(&Versioned { version: VERSION, content: &record });
        folder.write_record(&bytes.with_context(failed)?).with_context(failed)?;
        self.records.remove(name);
        self.remember(record);
        Ok(folder.sync().with_context(failed)?)
    }

    /// Its files stay, as a leftover.
    pub(crate) fn remove(&mut self, name: &str) -> Result<()> {
        let folder = self.folder(self.get(name)?.id);
        let record = folder.record();
        let failed = || format!("cannot remove {record:?}");
        fs::remove_file(&record).with_context(failed)?;
        self.records.remove(name);
        // If this fails, the record may come back after a crash, and must then have its files.
        folder.sync().with_context(failed)?;
        self.leftovers.push(folder);
        Ok(())
    }

    pub(crate) fn take_leftovers(&mut self) -> Vec<Folder> {
        mem::take(&mut self.leftovers)
    }

    pub(crate) fn keep_leftover(&mut self, folder: Folder) {
        self.leftovers.push(folder);
    }

    fn remember(&mut self, record: Record) {
        self.records.insert(record.name.clone(), record);
    }
}

fn read(folder: &Folder) -> anyhow::Result<Option<Record>> {
    #[derive(Deserialize)]
    struct Anything {}

    let bytes = match fs::read(folder.record()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes?,
    };
    let damaged = "it is damaged; restore it, or delete it to give that snapshot up";
    let Versioned { version, content: Anything {} } =
        serde_json::from_slice(&bytes).context(damaged)?;
    ensure!(
        version <= VERSION,
        "it has version {version}, and this plyfs knows only version {VERSION}; use a newer plyfs"
    );
    serde_json::from_slice(&bytes).context(damaged)
}
