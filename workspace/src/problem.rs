//! What `plyfs check` found, in the layers or in the store.

use std::ffi::OsString;
use std::fmt;

use plyfs_image_store::Damage;
use plyfs_overlay::{Finding, Flaw};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use plyfs_host::terminal::{inert, lossy};

#[derive(Serialize, Deserialize)]
pub struct Problem {
    path: OsString,
    kind: String,
    detail: String,
    pub repaired: bool,
}

impl From<Finding> for Problem {
    fn from(Finding { path, flaw, repaired, .. }: Finding) -> Self {
        let (kind, detail) = match &flaw {
            Flaw::NeedlessWhiteout => ("needless-whiteout", "it hides nothing"),
            Flaw::BrokenRedirect => {
                ("broken-redirect", "no lower layer has the folder that it was renamed from")
            }
            Flaw::Unusable(why) => ("unusable", why.as_str()),
            Flaw::Leftover => ("leftover", "an earlier mount left it"),
        };
        Self { path: path.into(), kind: kind.into(), detail: detail.into(), repaired }
    }
}

impl From<Damage> for Problem {
    fn from(Damage { path, cause, repaired, .. }: Damage) -> Self {
        Self { path: path.into(), kind: "damaged".into(), detail: cause, repaired }
    }
}

impl Problem {
    pub fn json(&self) -> Value {
        let Self { path, kind, detail, repaired } = self;
        json!({"path": lossy(path), "kind": kind, "detail": detail, "repaired": repaired})
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let repaired = if self.repaired { " (repaired)" } else { "" };
        let detail = self.detail.replace(char::is_control, "?");
        writeln!(f, "{} {}: {detail}{repaired}", self.kind, inert(&self.path))
    }
}
