//! Images by name.
//!
//! Each is one file: a line of JSON with all that mounting needs, then the configuration's bytes.
//! The file is named by the digest of the image's name, which suits any filesystem.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use plyfs_layer_index::ImageFiles;
use serde::{Deserialize, Serialize};

use crate::disk::{disk_space, replace_with, sync_folder};
use crate::error::{Context, refuse};
use crate::oci::{Config, Digest};
use crate::store::{IMAGES, LAYERS, SCRATCH};
use crate::{Process, Store};

/// An image, ready to be mounted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// What the engine takes. Pruning spares them while the index has a shared `flock`.
    pub files: ImageFiles,
    /// How to run a program in it.
    pub process: Process,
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
    /// The disk space of its layers and its index.
    pub bytes: u64,
    /// The part of that which other images use too.
    pub shared_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: String,
    id: Digest,
    pub(crate) chain: Digest,
    process: Process,
}

impl Store {
    /// Finds an image, at a cost that does not depend on its layers.
    pub fn image(&self, name: &str) -> io::Result<Image> {
        let (Record { name, chain, process, .. }, _) = self.named(name, read_record)?;
        let files = ImageFiles::new(name, self.index_path(chain), self.root.join(LAYERS));
        Ok(Image { files, process, chain })
    }

    /// Every image, in the order of their names.
    pub fn list(&self) -> io::Result<Vec<Summary>> {
        let images = self.images()?;
        let mut users: HashMap<PathBuf, u32> = HashMap::new();
        for path in images.iter().flat_map(|(record, config)| self.files_of(record, config)) {
            *users.entry(path).or_default() += 1;
        }
        let summarise = |(record, config): (Record, Config)| {
            let (mut bytes, mut shared_bytes) = (0, 0);
            for path in self.files_of(&record, &config) {
                let size = disk_space(&path)?;
                bytes += size;
                shared_bytes += if users[&path] > 1 { size } else { 0 };
            }
            let (id, platform) = (record.id.to_string(), config.platform.to_string());
            let layers = config.diff_ids().iter().map(Digest::to_string).collect();
            Ok(Summary { name: record.name, id, platform, layers, bytes, shared_bytes })
        };
        images.into_iter().map(summarise).collect()
    }

    /// Forgets a name. Its files stay until [`Store::prune`].
    pub fn remove(&self, name: &str) -> io::Result<()> {
        self.named(name, |path| fs::remove_file(path).at(path))?;
        sync_folder(&self.root.join(IMAGES))
    }

    pub(crate) fn config(&self, name: &str) -> io::Result<Config> {
        Ok(self.named(name, read_image)?.1)
    }

    pub(crate) fn images(&self) -> io::Result<Vec<(Record, Config)>> {
        let mut images = Vec::new();
        for path in self.files_in(IMAGES)? {
            images.extend(read_image(&path).if_there()?);
        }
        images.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        Ok(images)
    }

    pub(crate) fn files_of(&self, record: &Record, config: &Config) -> HashSet<PathBuf> {
        let layers = config.diff_ids().iter().flat_map(|&id| self.layer_paths(id));
        layers.chain([self.index_path(record.chain)]).collect()
    }

    /// Makes an image visible, in place of any other of that name. Its files are all there.
    pub(crate) fn set_name(&self, name: &str, config: &Config, chain: Digest) -> io::Result<()> {
        let (name, id) = (canonical(name)?, Digest::of(&config.bytes));
        let record = Record { name: name.into(), id, chain, process: config.process.clone() };
        let bytes = [&serde_json::to_vec(&record)?, &b"\n"[..], &config.bytes].concat();
        replace_with(&self.record_path(name), &bytes, &self.root.join(SCRATCH))
    }

    fn record_path(&self, canonical: &str) -> PathBuf {
        self.root.join(IMAGES).join(Digest::of(canonical).hex())
    }

    fn named<T>(&self, name: &str, act: impl Fn(&Path) -> io::Result<T>) -> io::Result<T> {
        act(&self.record_path(canonical(name)?)).if_there()?.ok_or_else(|| {
            let hint = "see `plyfs image list`, or get it with `plyfs image import`";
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

fn read_record(path: &Path) -> io::Result<(Record, impl Read + use<>)> {
    let (mut file, mut line) = (BufReader::new(File::open(path).at(path)?), Vec::new());
    file.read_until(b'\n', &mut line).at(path)?;
    Ok((serde_json::from_slice(&line).map_err(|_| damaged(path))?, file))
}

pub(crate) fn read_image(path: &Path) -> io::Result<(Record, Config)> {
    let ((record, mut rest), mut bytes) = (read_record(path)?, Vec::new());
    rest.read_to_end(&mut bytes).at(path)?;
    match Digest::of(&bytes) == record.id {
        true => Ok((record, Config::parse(bytes).at(path)?)),
        false => Err(damaged(path)),
    }
}

fn damaged(path: &Path) -> io::Error {
    refuse(format_args!(
        "the image record {path:?} is damaged; delete it, and import the image again"
    ))
}
