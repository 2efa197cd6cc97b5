//! What is known of one snapshot.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    View,
    Active,
    Committed,
}

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::View, Self::Active, Self::Committed];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::View => "view",
            Self::Active => "active",
            Self::Committed => "committed",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

/// The bottom layers of an image in a registry. They stand for a snapshot and all those beneath it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Remote {
    /// `HOST/NAME@DIGEST`.
    pub reference: String,
    pub layers: usize,
}

impl Remote {
    /// Whether `reference` is the same manifest in another repository.
    pub(crate) fn is_also_at(&self, reference: &str) -> bool {
        let [own, other] = [&self.reference, reference].map(|it| it.rsplit('@').next());
        own == other && self.reference != reference
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The name of its folder.
    #[serde(skip)]
    pub id: u64,
    pub name: String,
    /// Empty if it has none.
    pub parent: String,
    pub kind: Kind,
    /// Each has a value.
    pub labels: Labels,
    pub created: SystemTime,
    pub updated: SystemTime,
    /// Measured when it was committed.
    pub usage: Usage,
    pub remote: Option<Remote>,
}

impl Record {
    pub(crate) fn new(kind: Kind, name: &str, parent: &str, labels: Labels) -> Self {
        let now = SystemTime::now();
        let mut record = Self {
            id: 0,
            name: name.into(),
            parent: parent.into(),
            kind,
            labels: Labels::new(),
            created: now,
            updated: now,
            usage: Usage::default(),
            remote: None,
        };
        record.set_labels(labels);
        record
    }

    /// To containerd, a label without a value is no label.
    pub(crate) fn set_labels(&mut self, mut labels: Labels) {
        labels.retain(|_, value| !value.is_empty());
        self.labels = labels;
    }
}
