//! Where an exported image goes.

mod archive;
mod layout;

use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

pub(crate) use self::archive::Archive;
pub(crate) use self::layout::Layout;
use crate::error::refuse;
use crate::oci::manifest::{self, Descriptor};

const LAYOUT_MARK: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;

pub(crate) trait Destination: Sync {
    /// Where blobs are to be prepared.
    fn scratch(&self) -> &Path;

    /// Whether the order in which blobs are added shows in the result.
    fn keeps_order(&self) -> bool {
        false
    }

    /// Takes `file`. If that is slow, what has gone is also written to `progress`.
    fn add_blob(
        &self,
        blob: &Descriptor,
        file: NamedTempFile,
        progress: &mut dyn Write,
    ) -> io::Result<()>;

    /// Comes last, and makes the image visible.
    fn add_manifest(&self, manifest: &[u8]) -> io::Result<()>;
}

/// The `index.json` in which `tag` names `image`. All else in the `old` one stays.
fn index_with(old: Option<&[u8]>, mut image: Descriptor, tag: &str) -> io::Result<Vec<u8>> {
    let mut index = match old {
        Some(bytes) => serde_json::from_slice(bytes)?,
        None => json!({ "schemaVersion": 2, "mediaType": manifest::INDEX }),
    };
    let unfit = || refuse("it is not an OCI index");
    let list = index.as_object_mut().ok_or_else(unfit)?.entry("manifests").or_insert(Value::Null);
    let mut images: Vec<Value> =
        serde_json::from_value::<Option<_>>(list.take())?.unwrap_or_default();
    images.retain(|other| other["annotations"][manifest::TAG] != tag);
    image.annotations.insert(manifest::TAG.into(), tag.into());
    images.push(serde_json::to_value(image)?);
    *list = images.into();
    Ok(index.to_string().into())
}

#[test]
fn fuzzed_indexes_gain_a_tag_once() {
    let image = || Descriptor::of(manifest::MANIFEST, b"");
    let sound = ["old", "new"].map(|tag| index_with(None, image(), tag).unwrap());
    plyfs_fuzz::Fuzzer::text("a layout's index", &sound).rounds(1000).run(move |old| {
        let Ok(new) = index_with(Some(old), image(), "new") else { return false };
        let count = |index| {
            serde_json::from_slice::<Value>(index).unwrap()["manifests"].as_array().unwrap().len()
        };
        let again = index_with(Some(&new), image(), "new").unwrap();
        assert_eq!(count(&again), count(&new));
        true
    });
}
