//! What `status` says about one mount.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use plyfs_overlay::{Config, Overlay};
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use plyfs_host::terminal::{inert, lossy};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub mountpoint: String,
    pub backend: Backend,
    pub state: State,
    pub lowers: Vec<String>,
    pub image: Option<String>,
    pub data_lowers: Vec<String>,
    pub upper: Option<String>,
    pub work: Option<String>,
    pub pid: Option<u32>,
    pub log: Option<String>,
    #[serde(flatten)]
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Serving,
    /// The server has gone, and every access fails.
    Dead,
    /// The server could not be asked.
    Unknown,
}

/// The server's counters. The kernel backend has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub requests: Option<BTreeMap<String, u64>>,
    pub copy_ups: Option<u64>,
    pub copied_bytes: Option<u64>,
    pub nodes: Option<u64>,
    pub descriptors: Option<u64>,
}

impl Activity {
    pub fn of(overlay: &Overlay, requests: BTreeMap<&str, u64>) -> Self {
        let counters = overlay.counters();
        Self {
            requests: Some(requests.into_iter().map(|(kind, n)| (kind.into(), n)).collect()),
            copy_ups: Some(counters.copy_ups),
            copied_bytes: Some(counters.copied_bytes),
            nodes: Some(counters.nodes),
            descriptors: Some(counters.descriptors),
        }
    }
}

impl Report {
    pub fn new(backend: Backend, config: &Config, mountpoint: &Path) -> Self {
        Self {
            mountpoint: lossy(mountpoint),
            backend,
            state: State::Serving,
            lowers: config.lowers.iter().map(lossy).collect(),
            image: config.image_name.clone(),
            data_lowers: config.data_lowers.iter().map(lossy).collect(),
            upper: config.upper.as_ref().map(lossy),
            work: config.work.as_ref().map(lossy),
            pid: None,
            log: None,
            activity: Activity::default(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", inert(&self.mountpoint))?;
        let mut row = |label: &str, value: &dyn fmt::Display| writeln!(f, "  {label:<12} {value}");
        row("backend", &self.backend)?;
        match self.state {
            State::Serving => {}
            State::Dead => row("state", &"dead; clear it with `plyfs unmount`")?,
            State::Unknown => row("state", &"unknown; its server could not be asked")?,
        }
        for (label, paths) in [
            ("upper", self.upper.as_slice()),
            ("work", self.work.as_slice()),
            ("lower", &self.lowers),
            ("image", self.image.as_slice()),
            ("data", &self.data_lowers),
            ("log", self.log.as_slice()),
        ] {
            paths.iter().try_for_each(|path| row(label, &inert(path)))?;
        }
        let requests = self.activity.requests.as_ref();
        for (label, number) in [
            ("pid", self.pid.map(u64::from)),
            ("nodes", self.activity.nodes),
            ("descriptors", self.activity.descriptors),
            ("copy-ups", self.activity.copy_ups),
            ("copied bytes", self.activity.copied_bytes),
            ("requests", requests.map(|counts| counts.values().sum())),
        ] {
            number.iter().try_for_each(|number| row(label, number))?;
        }
        for (kind, count) in requests.into_iter().flatten().filter(|(_, n)| **n > 0) {
            writeln!(f, "    {:<16} {count}", inert(kind))?;
        }
        Ok(())
    }
}
