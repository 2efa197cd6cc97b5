//! What an image says about itself.

use std::io;

use serde::Serialize;
use serde_json::Value;

use crate::Store;
use crate::disk::disk_space;
use crate::oci::Digest;

/// An image's description.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Details {
    /// Its name, without `:latest`.
    pub name: String,
    /// The digest of its configuration.
    pub id: String,
    /// The digest of its manifest, if it is as it was pulled.
    pub digest: Option<String>,
    /// Such as `linux/amd64`.
    pub platform: String,
    /// When it says that it was made, as in RFC 3339.
    pub created: Option<String>,
    /// The diff IDs of its layers, bottom first.
    pub layers: Vec<String>,
    /// How to run it: `Env`, `Cmd`, `Labels` and the other fields of the OCI specification.
    pub config: serde_json::Map<String, Value>,
}

/// One step in the making of an image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// When, as in RFC 3339.
    pub created: Option<String>,
    /// The command or the instruction.
    pub created_by: Option<String>,
    /// What its maker added.
    pub comment: Option<String>,
    /// The diff ID of its layer, unless it changed only the configuration.
    pub layer: Option<String>,
    /// The disk space of that layer's files.
    pub bytes: u64,
}

impl Store {
    /// Describes the image `name`.
    pub fn inspect(&self, name: &str) -> io::Result<Details> {
        let (record, config) = self.described(name)?;
        let fields = Value::from(config.fields()?);
        Ok(Details {
            name: record.name,
            id: Digest::of(&config.bytes).into(),
            digest: record.manifest.map(Into::into),
            platform: config.platform.to_string(),
            created: text(&fields["created"]),
            layers: config.diff_ids().iter().map(Digest::to_string).collect(),
            config: fields["config"].as_object().cloned().unwrap_or_default(),
        })
    }

    /// The steps that made the image `name`, latest first. Each layer has one, whatever the image says.
    pub fn history(&self, name: &str) -> io::Result<Vec<HistoryEntry>> {
        let config = self.config(name)?;
        let (mut layers, mut entries) = (config.diff_ids().iter(), Vec::new());
        for step in config.history()? {
            let layer = if step["empty_layer"] == true { None } else { layers.next() };
            entries.push(HistoryEntry {
                created: text(&step["created"]),
                created_by: text(&step["created_by"]),
                comment: text(&step["comment"]),
                layer: layer.map(Digest::to_string),
                bytes: layer.map_or(Ok(0), |&id| disk_space(&self.layer_paths(id)[0]))?,
            });
        }
        entries.reverse();
        Ok(entries)
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(Into::into)
}
