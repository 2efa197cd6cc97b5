//! Why the layers cannot be taken into use.

use std::path::PathBuf;

use plyfs_layer_index::Error;

/// Why an overlay could not be opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum OpenError {
    /// A lower layer cannot be read.
    #[error("{0}")]
    Layers(#[from] Error),
    /// The upper or work folder cannot be used.
    #[error("cannot use {}: {error}", path.display())]
    Unusable { path: PathBuf, error: Error },
    /// Another overlay has the upper or work folder.
    #[error("{} is in use by another mount; unmount that one, or choose another folder", path.display())]
    InUse { path: PathBuf },
    /// The upper's filesystem lacks a feature.
    #[error("the upper layer {} cannot hold {feature} ({error}); put it on ext4, xfs, btrfs or, from Linux 6.6, tmpfs", path.display())]
    Unsupported { path: PathBuf, feature: &'static str, error: Error },
    /// An earlier mount did not sync the upper.
    #[error("{} was mounted with volatile and may have lost writes; if the machine has not crashed since, delete {} to use it again", upper.display(), marker.display())]
    Volatile { upper: PathBuf, marker: PathBuf },
    /// An earlier mount used a feature that is unknown here.
    #[error("{} marks a feature that this plyfs does not know; mount the layers with the program that wrote it", marker.display())]
    Incompatible { marker: PathBuf },
    /// The limit on open files is too low for so many layers.
    #[error(
        "{layers} layers need {needed} open files, and the limit is {limit}; raise it with ulimit -n"
    )]
    TooFewDescriptors { layers: u64, needed: u64, limit: u64 },
}
