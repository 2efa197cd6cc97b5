//! An image as the bottom layer. Its layers were merged at import, so it holds no markers.

use std::collections::HashMap;
use std::fmt::Debug;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use plyfs_erofs::{BLOCK_SIZE, Image, Record};
use plyfs_host::{Cached, Contents, Descriptors, Handle};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};

use crate::{Error, Result};

/// Where an imported image is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageFiles {
    /// What users call it.
    pub name: String,
    /// The merged index. While it is in use, it has a shared `flock`.
    pub index: PathBuf,
    /// The folder of the blobs that the index names.
    pub blobs: PathBuf,
    /// Its OCI configuration, on which a commit builds even if the name has moved on since.
    pub configuration: Arc<[u8]>,
    /// What is asked first for the data of each file.
    #[doc(hidden)]
    pub provider: Option<Arc<dyn Provider>>,
}

/// Gives the data of files whose blob is not in an image's folder.
pub trait Provider: Debug + Send + Sync {
    /// The file at `stretch` of the blob `tag`, or `None` if the folder has that blob.
    fn contents(&self, tag: &str, stretch: Range<u64>) -> Result<Option<Contents>>;
}

impl PartialEq for dyn Provider {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::addr_eq(self, other)
    }
}

impl Eq for dyn Provider {}

impl ImageFiles {
    /// Names an image's files.
    pub fn new(name: String, index: PathBuf, blobs: PathBuf) -> Self {
        Self { name, index, blobs, configuration: Arc::default(), provider: None }
    }
}

pub(crate) struct ImageLayer {
    pub(crate) image: Image,
    folder: PathBuf,
    provider: Option<Arc<dyn Provider>>,
    /// Opened on first use, so that mounting costs the same at any number of layers.
    blobs: Mutex<HashMap<u16, (Cached, u64)>>,
}

impl ImageLayer {
    pub(crate) fn open(files: &ImageFiles) -> Result<Self> {
        let image = Image::open(&files.index)?;
        retry_on_intr(|| flock(image.file(), FlockOperation::LockShared))?;
        if image.file().metadata()?.nlink == 0 {
            return Err(Error::because(
                Errno::NOENT,
                format!("the image {} was just removed", files.name),
            ));
        }
        let (folder, provider) = (files.blobs.clone(), files.provider.clone());
        Ok(Self { image, folder, provider, blobs: Mutex::default() })
    }

    pub(crate) fn contents(&self, file: &Record, descriptors: &Descriptors) -> Result<Contents> {
        let extent = self.image.extent(file)?;
        let start = if extent.size == 0 { 0 } else { u64::from(extent.block) * BLOCK_SIZE };
        if let Some(provider) = self.provider.as_ref().filter(|_| extent.device != 0)
            && let Some(contents) = provider
                .contents(&self.image.blob(extent.device)?.tag, start..start + extent.size)?
        {
            return Ok(contents);
        }
        let (blob, size) = self.blob(extent.device, descriptors)?;
        match start + extent.size <= size {
            true => Ok(Contents::stretch(blob, start..start + extent.size)),
            false => Err(self.image.damaged("a file ends past the end of its layer")),
        }
    }

    fn blob(&self, device: u16, descriptors: &Descriptors) -> Result<(Arc<Handle>, u64)> {
        let open =
            self.blobs.lock().get(&device).and_then(|(blob, size)| Some((blob.get()?, *size)));
        if let Some(open) = open {
            return Ok(open);
        }
        let blob = match device {
            0 => self.image.file().duplicate()?,
            _ => {
                let path = self.folder.join(self.image.blob(device)?.file_name());
                Handle::open_file(&path).map_err(|errno| match errno {
                    Errno::NOENT => self.image.damaged(&format!("its layer {path:?} is missing")),
                    _ => Error::from(errno).during(format_args!("cannot open the layer {path:?}")),
                })?
            }
        };
        let (size, blob) = (blob.metadata()?.size, Arc::new(blob));
        let cached = Cached::new(descriptors, blob.clone());
        self.blobs.lock().insert(device, (cached, size));
        Ok((blob, size))
    }
}
