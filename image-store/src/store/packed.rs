//! The compressed forms of a layer, and which repositories have them.
//!
//! No compressor gives another's bytes, so a pull keeps the blobs that it fetched. Of a blob that a
//! push made, only the digest is kept. A form is noted only once it is known to hold that layer.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Store;
use crate::error::{Context, refuse};
use crate::oci::manifest::Descriptor;
use crate::oci::{Digest, Verified};
use crate::store::PACKED;

const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Packed {
    pub(crate) blob: Descriptor,
    /// Each as `HOST/NAME`, latest first.
    pub(crate) repositories: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Forms {
    version: u32,
    #[serde(default)]
    forms: serde_json::Value,
}

impl Store {
    /// Latest first.
    pub(crate) fn packed_forms(&self, diff_id: Digest) -> io::Result<Vec<Packed>> {
        let path = self.forms_path(diff_id);
        let Some(bytes) = fs::read(&path).if_there().at(&path)? else { return Ok(Vec::new()) };
        let damaged = |_| refuse(format_args!("{path:?} is damaged; delete it to go on"));
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Forms { version: VERSION, forms } => serde_json::from_value(forms).map_err(damaged),
            _ => Err(refuse(format_args!("{path:?} was written by a newer plyfs; use that"))),
        }
    }

    /// Notes that `repository` has each of these layers as that blob.
    #[cfg(feature = "registry")]
    pub(crate) fn note_packed(
        &self,
        layers: &[(Digest, &Descriptor)],
        repository: &str,
    ) -> io::Result<()> {
        const MOST_REPOSITORIES: usize = 8;
        let _lock = crate::lock::FolderLock::wait_for(&self.folder(PACKED)?)?;
        for &(diff_id, blob) in layers {
            let mut forms = self.packed_forms(diff_id)?;
            let known = forms.iter().position(|form| form.blob.digest == blob.digest);
            let new = || Packed { blob: blob.clone(), repositories: Vec::new() };
            let mut form = known.map_or_else(new, |at| forms.remove(at));
            if form.repositories.iter().any(|known| known == repository) {
                continue;
            }
            form.repositories.insert(0, repository.into());
            form.repositories.truncate(MOST_REPOSITORIES);
            forms.insert(0, form);
            let forms = Forms { version: VERSION, forms: serde_json::to_value(forms)? };
            let (path, scratch) = (self.forms_path(diff_id), self.root.join(super::SCRATCH));
            crate::disk::replace_with(&path, &serde_json::to_vec(&forms)?, &scratch)?;
        }
        Ok(())
    }

    /// The note and the blobs of a layer, whether they are there or not.
    pub(crate) fn packed_files(&self, diff_id: Digest) -> io::Result<Vec<PathBuf>> {
        let blobs = self.packed_forms(diff_id)?.into_iter();
        let blobs = blobs.map(|form| self.original_path(form.blob.digest));
        Ok(blobs.chain([self.forms_path(diff_id)]).collect())
    }

    /// The kept blobs of a layer that are not what they should be, with the reason.
    pub(crate) fn damaged_originals(&self, diff_id: Digest) -> Vec<(PathBuf, io::Error)> {
        let check = |Packed { blob, .. }| {
            let path = self.original_path(blob.digest);
            let read = File::open(&path).and_then(|file| {
                io::copy(&mut Verified::new(file, blob.digest, blob.size), &mut io::sink())
            });
            let error = read.if_there().about("delete it and pull the image again").err()?;
            Some((path, error))
        };
        match self.packed_forms(diff_id) {
            Ok(forms) => forms.into_iter().filter_map(check).collect(),
            Err(error) => vec![(self.forms_path(diff_id), error)],
        }
    }

    /// A blob or a manifest, as a registry gave it.
    pub(crate) fn original_path(&self, digest: Digest) -> PathBuf {
        self.root.join(format!("{PACKED}/{}.blob", digest.hex()))
    }

    fn forms_path(&self, diff_id: Digest) -> PathBuf {
        self.root.join(format!("{PACKED}/{}.json", diff_id.hex()))
    }
}
