//! An image's configuration. Its bytes are kept as they came, since their digest is the image's ID.

use std::io;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::oci::go_json::{self, Keys, or_empty};
use crate::{Instruction, Platform};

#[rustfmt::skip]
const KEYS: Keys = &[
    "os", "architecture", "variant", "created", "history", "empty_layer", "rootfs", "diff_ids",
    "config", "Env", "WorkingDir", "User", "Entrypoint", "Cmd", "Labels", "ExposedPorts", "Volumes",
    "StopSignal",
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

impl Process {
    /// The `PATH` of an image that sets none.
    pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        let own = self.env.iter().rev().find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        own.or((name == "PATH").then_some(Self::DEFAULT_PATH))
    }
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

    /// The chain ID of all its layers.
    pub(crate) fn chain(&self) -> Digest {
        Digest::chains(self.diff_ids())[self.diff_ids().len()]
    }

    pub(crate) fn fields(&self) -> io::Result<Map<String, Value>> {
        go_json::parse(&self.bytes, KEYS)
    }

    /// Earliest first. Other tools want a step for each layer, so missing ones are blank.
    pub(crate) fn history(&self) -> io::Result<Vec<Value>> {
        self.take_history(&mut self.fields()?)
    }

    fn take_history(&self, fields: &mut Map<String, Value>) -> io::Result<Vec<Value>> {
        let mut history = match fields.remove("history") {
            Some(Value::Array(history)) => history,
            None | Some(Value::Null) => Vec::new(),
            Some(_) => return Err(refuse("the image's history is not a list")),
        };
        let told = history.iter().filter(|step| step["empty_layer"] != true).count();
        history.extend((told..self.diff_ids().len()).map(|_| json!({})));
        Ok(history)
    }

    /// That of this image with one more layer, whose entry in the history is `step`.
    pub(crate) fn with_layer(&self, diff_id: Digest, step: Value) -> io::Result<Self> {
        let mut fields = self.fields()?;
        let diff_ids = [self.diff_ids(), &[diff_id]].concat();
        fields.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": diff_ids }));
        self.after(step, fields)
    }

    /// That of an image with other layers. Its history stays only if there are as many.
    #[cfg(feature = "registry")]
    pub(crate) fn with_diff_ids(&self, diff_ids: &[Digest]) -> io::Result<Self> {
        if diff_ids == self.diff_ids() {
            return Self::parse(self.bytes.clone());
        }
        let mut fields = self.fields()?;
        fields.insert("rootfs".into(), json!({ "type": "layers", "diff_ids": diff_ids }));
        if diff_ids.len() != self.diff_ids().len() {
            fields.remove("history");
        }
        Self::parse(serde_json::to_vec(&fields)?)
    }

    /// That of this image after `change`. Its entry in the history starts as `step`.
    pub(crate) fn with_change(&self, change: &Instruction, mut step: Value) -> io::Result<Self> {
        let mut fields = self.fields()?;
        let old = fields.get("config").and_then(Value::as_object);
        let mut process = old.cloned().unwrap_or_default();
        change
            .apply(&self.process, &mut process)
            .about(format_args!("{:?}", change.to_string()))?;
        fields.insert("config".into(), process.into());
        (step["created_by"], step["empty_layer"]) = (change.to_string().into(), true.into());
        self.after(step, fields)
    }

    /// `fields`, with `step` at the end of their history. A step without a date has the image's.
    fn after(&self, mut step: Value, mut fields: Map<String, Value>) -> io::Result<Self> {
        if let Some(created) = step.get("created").or(fields.get("created")).cloned() {
            step["created"] = created.clone();
            fields.insert("created".into(), created);
        }
        let mut history = self.take_history(&mut fields)?;
        history.push(step);
        fields.insert("history".into(), history.into());
        Self::parse(serde_json::to_vec(&fields)?)
    }
}
