//! An image's configuration. Its bytes are kept as they came, since their digest is the image's ID.

use std::io;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use crate::Platform;
use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::oci::go_json::{self, Keys, or_empty};

#[rustfmt::skip]
const KEYS: Keys = &[
    "os", "architecture", "variant", "created", "history", "empty_layer", "rootfs", "diff_ids",
    "config", "Env", "WorkingDir", "User", "Entrypoint", "Cmd",
];

/// What an image says about the program to run in it. Whatever it leaves unsaid is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Process {
    /// Each is `NAME=VALUE`.
    #[serde(deserialize_with = "words")]
    pub env: Vec<String>,
    /// Where the program starts.
    #[serde(deserialize_with = "or_empty")]
    pub working_dir: String,
    /// `USER[:GROUP]`, each a name in the image or a number.
    #[serde(deserialize_with = "or_empty")]
    pub user: String,
    /// What comes before the command.
    #[serde(deserialize_with = "words")]
    pub entrypoint: Vec<String>,
    /// The command, if the user gives none.
    #[serde(deserialize_with = "words")]
    pub cmd: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(skip)]
    pub(crate) bytes: Vec<u8>,
    #[serde(flatten)]
    pub(crate) platform: Platform,
    #[serde(default, rename = "config", deserialize_with = "or_empty")]
    pub(crate) process: Process,
    rootfs: Rootfs,
}

#[derive(Deserialize)]
struct Rootfs {
    #[serde(default, deserialize_with = "or_empty")]
    diff_ids: Vec<Digest>,
}

/// Docker also takes one string for a list of one.
fn words<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "Env, Entrypoint and Cmd must be lists of strings")]
    enum Words {
        One(String),
        List(Option<Vec<Option<String>>>),
    }
    Ok(match Words::deserialize(from)? {
        Words::One(word) => vec![word],
        Words::List(list) => list.into_iter().flatten().map(Option::unwrap_or_default).collect(),
    })
}

impl Config {
    pub(crate) fn parse(bytes: Vec<u8>) -> io::Result<Self> {
        let parsed = go_json::parse(&bytes, KEYS).about("this is not an image's configuration")?;
        Ok(Self { bytes, ..parsed })
    }

    /// That of an image without layers.
    pub(crate) fn empty(platform: &Platform) -> io::Result<Self> {
        let mut config = serde_json::to_value(platform)?;
        config["config"] = json!({});
        config["rootfs"] = json!({ "type": "layers", "diff_ids": [] });
        Self::parse(serde_json::to_vec(&config)?)
    }

    /// Bottom first.
    pub(crate) fn diff_ids(&self) -> &[Digest] {
        &self.rootfs.diff_ids
    }

    /// That of this image when it had only `count` layers.
    pub(crate) fn first_layers(self, count: usize) -> io::Result<Self> {
        if count == self.diff_ids().len() {
            return Ok(self);
        }
        let mut fields: Value = go_json::parse(&self.bytes, KEYS)?;
        fields["rootfs"]["diff_ids"] = json!(self.diff_ids()[..count]);
        if let Some(Value::Array(history)) = fields.get_mut("history") {
            let mut layers = (0..history.len()).filter(|&at| history[at]["empty_layer"] != true);
            let end = layers.nth(count).unwrap_or(history.len());
            history.truncate(end);
        }
        Self::parse(serde_json::to_vec(&fields)?)
    }

    /// That of this image with one more layer, whose entry in the history is `step`.
    pub(crate) fn with_layer(&self, diff_id: Digest, step: Value) -> io::Result<Self> {
        let mut config: serde_json::Map<_, _> = go_json::parse(&self.bytes, KEYS)?;
        let diff_ids = [self.diff_ids(), &[diff_id]].concat();
        config.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": diff_ids }));
        if let Some(created) = step.get("created") {
            config.insert("created".into(), created.clone());
        }
        let mut history = match config.remove("history") {
            Some(Value::Array(history)) => history,
            None | Some(Value::Null) => Vec::new(),
            Some(_) => return Err(refuse("the image's history is not a list")),
        };
        // Other tools want a step for each layer, or no history at all.
        let told = history.iter().filter(|step| step["empty_layer"] != true).count();
        history.extend((told..self.diff_ids().len()).map(|_| json!({})).chain([step]));
        config.insert("history".into(), history.into());
        Self::parse(serde_json::to_vec(&config)?)
    }
}
