//! One layer, which is a folder on the host or an image. What is asked of a directory or a file
//! here is answered for both kinds, and says nothing of other layers.

mod dir;
mod image;

use std::path::PathBuf;

pub(crate) use dir::{Found, LayerDir};
pub(crate) use image::ImageLayer;
pub use image::{ImageFiles, Provider};

/// A stack of lower layers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Layers {
    /// Former upper layers, topmost first, above all the others. They never change.
    pub sealed: Vec<PathBuf>,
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
