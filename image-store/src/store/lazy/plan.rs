//! What a lazily pulled image consists of, where the rest comes from, and which files it has.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Store;
use crate::disk::exists;
use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::oci::manifest::Descriptor;
#[cfg(feature = "registry")]
use crate::registry::Reference;
use crate::store::LAZY;

pub(super) const VERSION: u32 = 1;

// The files of an image, which are named by the digest of its manifest.
pub(super) const PLAN: &str = "plan";
/// The plan's name once the image is an ordinary one.
pub(super) const FINISHED: &str = "finished";
pub(super) const INDEX: &str = "index";

// The files of a layer, which are named by its key.
/// The table of contents, as the blob has it.
pub(super) const TABLE: &str = "table";
pub(super) const CHUNKS: &str = "chunks";
/// The blob, with holes.
pub(crate) const PARTIAL: &str = "partial";
/// Which ranges of that have arrived.
pub(super) const ARRIVED: &str = "arrived";
/// The chunks that were read, unpacked.
pub(super) const DATA: &str = "data";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    pub(super) version: u32,
    pub(super) origin: Origin,
    /// Where earlier pulls found the same manifest, the latest first.
    pub(super) other_origins: Vec<Origin>,
    /// Bottom first.
    pub(super) layers: Vec<Layer>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Origin {
    /// At the registry or mirror that had the image.
    pub(super) reference: String,
    pub(super) insecure: bool,
    /// Where the pull looked for its login.
    pub(super) auth_files: Vec<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Layer {
    /// Only a claim, until the layer is finished.
    pub(super) diff_id: Digest,
    pub(super) blob: Descriptor,
    /// `None` if the store had it whole when the plan was made.
    pub(super) lazy: Option<LazyLayer>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct LazyLayer {
    /// The digest of what the manifest says of the blob and its table.
    pub(super) key: Digest,
    pub(super) data_size: u64,
    /// How much of the blob's start a recorded run read.
    pub(super) first_bytes: u64,
}

#[cfg(feature = "registry")]
impl Plan {
    /// Prefers `origin` from now on. Other names of the image may still need the earlier ones.
    pub(super) fn coming_from(mut self, origin: Origin) -> Self {
        const MOST_OTHERS: usize = 4;
        self.other_origins.insert(0, std::mem::replace(&mut self.origin, origin));
        let repository =
            |it: &Origin| Reference::hosted(&it.reference).ok().map(|it| it.without_version());
        let preferred = repository(&self.origin);
        self.other_origins.retain(|other| repository(other) != preferred);
        self.other_origins.truncate(MOST_OTHERS);
        self
    }
}

impl Store {
    pub(super) fn lazy_path(&self, name: Digest, kind: &str) -> PathBuf {
        self.root.join(format!("{LAZY}/{}.{kind}", name.hex()))
    }

    /// `manifest`, if its image was pulled lazily and is not yet an ordinary one.
    pub(crate) fn if_unfinished(&self, manifest: Option<Digest>) -> io::Result<Option<Digest>> {
        let Some(digest) = manifest else { return Ok(None) };
        Ok(exists(&self.lazy_path(digest, PLAN))?.then_some(digest))
    }

    /// Whose lazy index `path` is, if it is one.
    pub(crate) fn manifest_of_index(&self, path: &Path) -> Option<Digest> {
        Digest::in_name(path).filter(|&manifest| path == self.lazy_path(manifest, INDEX))
    }

    /// Whether the image is finished or not.
    pub(super) fn plan(&self, manifest: Digest) -> io::Result<Plan> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        // In the order of the rename.
        let [path, finished] = [PLAN, FINISHED].map(|kind| self.lazy_path(manifest, kind));
        let bytes = std::fs::read(&path).if_there().at(&path)?;
        let bytes = bytes.map_or_else(|| std::fs::read(&finished).at(&finished), Ok)?;
        let damaged =
            |_| refuse(format_args!("{path:?} is damaged; delete it, and pull the image again"));
        match serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.version {
            VERSION => serde_json::from_slice(&bytes).map_err(damaged),
            _ => Err(refuse(format_args!("{path:?} was written by a newer plyfs; use that"))),
        }
    }

    /// Makes the image an ordinary one, whose files must all be there.
    #[cfg(feature = "registry")]
    pub(crate) fn mark_finished(&self, manifest: Digest) -> io::Result<()> {
        let [plan, finished] = [PLAN, FINISHED].map(|kind| self.lazy_path(manifest, kind));
        let renamed = std::fs::rename(&plan, finished).if_there().at(&plan)?;
        renamed.map_or(Ok(()), |()| crate::disk::sync_folder(&self.root.join(LAZY)))
    }

    /// What an image with a name needs beyond the files of an ordinary one, whether they are there or not.
    pub(crate) fn lazy_files_of(&self, manifest: Digest) -> io::Result<Vec<PathBuf>> {
        match self.if_unfinished(Some(manifest))? {
            Some(_) => self.files_of_plan(manifest),
            None => Ok(vec![self.lazy_path(manifest, FINISHED)]),
        }
    }

    /// All that a mount of the lazy index may read.
    pub(crate) fn files_of_plan(&self, manifest: Digest) -> io::Result<Vec<PathBuf>> {
        let mut files =
            Vec::from([PLAN, FINISHED, INDEX].map(|kind| self.lazy_path(manifest, kind)));
        for Layer { diff_id, blob, lazy } in self.plan(manifest)?.layers {
            files.extend(self.layer_paths(diff_id).into_iter().chain(self.packed_files(diff_id)?));
            files.push(self.original_path(blob.digest));
            let kinds = [TABLE, CHUNKS, PARTIAL, ARRIVED, DATA];
            files.extend(
                lazy.into_iter().flat_map(|it| kinds.map(|kind| self.lazy_path(it.key, kind))),
            );
        }
        Ok(files)
    }
}
