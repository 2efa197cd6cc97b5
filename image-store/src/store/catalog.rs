//! Images by name.
//!
//! Each is one file: a line of JSON with all that mounting needs, then the configuration's bytes.
//! The file is named by the digest of the image's name, which suits any filesystem.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use plyfs_layer_index::ImageFiles;
use serde::{Deserialize, Serialize};

use crate::disk::{disk_space, replace_with, sync_folder};
use crate::error::{Context, refuse};
use crate::oci::{Config, Digest};
use crate::store::index::base_of;
use crate::store::{IMAGES, LAYERS, SCRATCH};
use crate::{Imported, Process, Store};

/// An image, ready to be mounted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// What the engine takes. Pruning spares them while the index has a shared `flock`.
    pub files: ImageFiles,
    /// The digest of its configuration.
    pub id: String,
    /// How to run a program in it.
    pub process: Process,
    /// It was pulled lazily, and some of it has not arrived.
    pub is_lazy: bool,
    pub(crate) chain: Digest,
}

/// An image in a list.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Its name, without `:latest`.
    pub name: String,
    /// The digest of its configuration.
    pub id: String,
    /// Such as `linux/amd64`.
    pub platform: String,
    /// The diff IDs of its layers, bottom first.
    pub layers: Vec<String>,
    /// The disk space of its layers, its index and the blobs that a pull kept.
    pub bytes: u64,
    /// The part of that which other images use too.
    pub shared_bytes: u64,
    /// It was pulled lazily, and some of it has not arrived.
    pub lazy: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    id: Digest,
    pub(crate) chain: Digest,
    process: Process,
    /// That with which it was pulled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) manifest: Option<Digest>,
}

impl Store {
    /// Finds an image, and opens none of its layers.
    pub fn image(&self, name: &str) -> io::Result<Image> {
        let (Record { name, id, chain, process, manifest }, config) =
            self.named(name, read_record)?;
        let mut files = ImageFiles::new(name, self.index_of(chain)?, self.root.join(LAYERS));
        files.configuration = config.into();
        let unfinished = self.if_unfinished(manifest)?;
        unfinished.map(|manifest| self.read_lazily(manifest, &mut files)).transpose()?;
        Ok(Image { files, id: id.into(), process, is_lazy: unfinished.is_some(), chain })
    }

    /// Every image, in the order of their names.
    pub fn list(&self) -> io::Result<Vec<Summary>> {
        let images = self.images()?;
        let mut users: HashMap<PathBuf, u32> = HashMap::new();
        let files = images.iter().map(|(record, config)| self.files_of(config, record.manifest));
        let files = files.collect::<io::Result<Vec<_>>>()?;
        for path in files.iter().flatten() {
            *users.entry(path.clone()).or_default() += 1;
        }
        let summarise = |((record, config), files): ((Record, Config), HashSet<PathBuf>)| {
            let (mut bytes, mut shared_bytes) = (0, 0);
            for path in files {
                let size = disk_space(&path)?;
                bytes += size;
                shared_bytes += if users[&path] > 1 { size } else { 0 };
            }
            let (id, platform) = (record.id.to_string(), config.platform.to_string());
            let layers = config.diff_ids().iter().map(Digest::to_string).collect();
            let lazy = self.if_unfinished(record.manifest)?.is_some();
            Ok(Summary { name: record.name, id, platform, layers, bytes, shared_bytes, lazy })
        };
        images.into_iter().zip(files).map(summarise).collect()
    }

    /// Gives the image `name` the name `new` too, in place of any other of that name.
    pub fn tag(&self, name: &str, new: &str) -> io::Result<Imported> {
        let _lock = self.lock_to_read()?;
        let (record, config) = self.described(name)?;
        self.set_name(new, &config, record.manifest)
    }

    /// Forgets a name. Its files stay until [`Store::prune`].
    pub fn remove(&self, name: &str) -> io::Result<()> {
        self.named(name, |path| fs::remove_file(path).at(path))?;
        sync_folder(&self.root.join(IMAGES))
    }

    pub(crate) fn config(&self, name: &str) -> io::Result<Config> {
        Ok(self.described(name)?.1)
    }

    pub(crate) fn described(&self, name: &str) -> io::Result<(Record, Config)> {
        self.named(name, read_image)
    }

    pub(crate) fn images(&self) -> io::Result<Vec<(Record, Config)>> {
        let mut images = Vec::new();
        for path in self.files_in(IMAGES)? {
            images.extend(read_image(&path).if_there()?);
        }
        images.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        Ok(images)
    }

    pub(crate) fn files_of(
        &self,
        config: &Config,
        manifest: Option<Digest>,
    ) -> io::Result<HashSet<PathBuf>> {
        let index = self.index_of(config.chain())?;
        let mut files: HashSet<_> = base_of(&index)?.into_iter().chain([index]).collect();
        if let Some(digest) = manifest {
            files.insert(self.original_path(digest));
            files.extend(self.lazy_files_of(digest)?);
        }
        for &id in config.diff_ids() {
            files.extend(self.layer_paths(id).into_iter().chain(self.packed_files(id)?));
        }
        Ok(files)
    }

    /// Makes an image visible, in place of any other of that name. Its files are all there.
    pub(crate) fn set_name(
        &self,
        name: &str,
        config: &Config,
        manifest: Option<Digest>,
    ) -> io::Result<Imported> {
        let (name, id, process) =
            (canonical(name)?, Digest::of(&config.bytes), config.process.clone());
        let record = Record { name: name.into(), id, chain: config.chain(), process, manifest };
        let bytes = [&serde_json::to_vec(&record)?, &b"\n"[..], &config.bytes].concat();
        replace_with(&self.record_path(name), &bytes, &self.root.join(SCRATCH))?;
        let (layers, config) = (config.diff_ids().len(), config.bytes.clone());
        Ok(Imported { name: record.name, id: id.into(), layers, new_layers: 0, config })
    }

    fn record_path(&self, canonical: &str) -> PathBuf {
        self.root.join(IMAGES).join(Digest::of(canonical).hex())
    }

    fn named<T>(&self, name: &str, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        // A pull leaves that out of the name.
        let name = name.trim_start_matches("docker://");
        act(&self.record_path(canonical(name)?)).if_there()?.ok_or_else(|| {
            let hint = "see `plyfs image list`, or get it with `plyfs image pull` or `import`";
            let cause = format!("there is no image {name:?} in {:?}; {hint}", self.root);
            io::Error::new(ErrorKind::NotFound, cause)
        })
    }
}

/// `NAME:latest` is `NAME`, as elsewhere.
pub(crate) fn canonical(name: &str) -> io::Result<&str> {
    let is_fit = |c: char| c.is_alphanumeric() || "._-/:@+".contains(c);
    match name.starts_with(char::is_alphanumeric) && name.chars().all(is_fit) {
        true if !name.contains("://") => Ok(name.strip_suffix(":latest").unwrap_or(name)),
        _ => Err(refuse(format_args!(
            "{name:?} cannot name an image; use letters, digits and . _ - / : @ +, as in team/app:1.2"
        ))),
    }
}

/// With the configuration's bytes.
fn read_record(path: &Path) -> io::Result<(Record, Vec<u8>)> {
    let bytes = fs::read(path).at(path)?;
    let end = bytes.iter().position(|&byte| byte == b'\n').ok_or_else(|| damaged(path))?;
    let record: Record = serde_json::from_slice(&bytes[..end]).map_err(|_| damaged(path))?;
    let config = bytes[end + 1..].to_vec();
    if Digest::of(&config) == record.id { Ok((record, config)) } else { Err(damaged(path)) }
}

pub(crate) fn read_image(path: &Path) -> io::Result<(Record, Config)> {
    let (record, bytes) = read_record(path)?;
    Ok((record, Config::parse(bytes).at(path)?))
}

fn damaged(path: &Path) -> io::Error {
    refuse(format_args!(
        "the image record {path:?} is damaged; delete it, and import the image again"
    ))
}
