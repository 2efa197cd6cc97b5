//! What a workload is: what is measured, after which preparation, and against which target.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::args::Kind;
use crate::catalogue::CATALOGUE;
use crate::driver::Work;
use crate::jobs::{Job, View};
use crate::lifecycle::Which;
use crate::mix::Mix;
use crate::programs::Program;
use crate::trees::Tree;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Group {
    Jobs,
    Workspace,
    Warm,
    Cold,
    Write,
    Mount,
    Sandbox,
    Sizes,
    Programs,
    Fio,
    Disk,
    Lifecycle,
}

impl Group {
    pub(crate) const ALL: [Self; 12] = [
        Self::Jobs,
        Self::Workspace,
        Self::Warm,
        Self::Cold,
        Self::Write,
        Self::Mount,
        Self::Sandbox,
        Self::Sizes,
        Self::Programs,
        Self::Fio,
        Self::Disk,
        Self::Lifecycle,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Jobs => "jobs",
            Self::Workspace => "workspace",
            Self::Warm => "warm",
            Self::Cold => "cold",
            Self::Write => "write",
            Self::Mount => "mount",
            Self::Sandbox => "sandbox",
            Self::Sizes => "sizes",
            Self::Programs => "programs",
            Self::Fio => "fio",
            Self::Disk => "disk",
            Self::Lifecycle => "lifecycle",
        }
    }

    /// Whose time its ratios are to.
    pub(crate) fn baseline(self) -> Kind {
        if matches!(self, Self::Jobs | Self::Workspace) { Kind::Bare } else { Kind::Kernel }
    }

    pub(crate) fn suits(self, kind: Kind) -> bool {
        self.baseline() == Kind::Kernel || matches!(kind, Kind::Bare | Kind::Plyfs)
    }

    /// The most that plyfs may take, as a ratio to the baseline's time.
    pub(crate) fn target(self) -> Option<f64> {
        match self {
            Self::Jobs => Some(1.6),
            Self::Workspace => Some(1.3),
            Self::Warm => Some(0.8),
            Self::Cold => Some(2.0),
            Self::Write => Some(1.6),
            Self::Mount => Some(3.0),
            _ => None,
        }
    }

    /// Whether the quick run has it. The others move gigabytes.
    fn is_quick(self) -> bool {
        !matches!(self, Self::Fio | Self::Disk | Self::Lifecycle)
    }

    /// Whether any of its workloads may change the tree.
    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::Warm | Self::Cold | Self::Mount)
    }

    /// Mounting is so short that it needs more samples for a steady median.
    pub(crate) fn samples_per_round(self) -> usize {
        if self == Self::Mount { 5 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Timed {
    Pass(Work),
    Mount,
    BuildSteps,
    Unmount(Which),
    Job(Job, View),
}

/// One measurement. Each gets a fresh mount and an empty upper, so none depends on another.
#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) group: Group,
    pub(crate) name: &'static str,
    pub(crate) tree: Tree,
    /// Run first, untimed.
    pub(crate) before: &'static [Work],
    /// Whether a snapshot follows each of those.
    pub(crate) snapshots: bool,
    pub(crate) timed: Timed,
    /// Whether the upper is on tmpfs, whatever holds the lower layers.
    pub(crate) on_tmpfs: bool,
    /// The most that plyfs may take on this workload alone, as a ratio to the baseline's time.
    pub(crate) target: Option<f64>,
    /// Whether it is left out of its group's figure.
    pub(crate) is_aside: bool,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.group.name(), self.name)
    }
}

impl Workload {
    /// Whether all names, modes and sizes are compared afterwards, besides the contents.
    pub(crate) fn compares_listings(&self) -> bool {
        let Timed::Pass(work) = self.timed else { return false };
        match work {
            // The contents of the files that the others touch say enough, and listing is slow.
            Work::Mixed(mix) => {
                matches!(mix, Mix::Scan | Mix::Walk | Mix::DeleteMade | Mix::RenameMade)
            }
            Work::Run(program) => program == Program::Untar,
            _ => work == Work::List || self.group.writes(),
        }
    }
}

/// The workloads that `--only` names, or those of the quick run.
pub(crate) fn select(only: &[String]) -> Result<Vec<&'static Workload>> {
    let matches = |workload: &Workload, wanted: &str| {
        ["all", workload.group.name(), workload.name, &workload.to_string()].contains(&wanted)
    };
    for wanted in only {
        ensure!(
            CATALOGUE.iter().any(|workload| matches(workload, wanted)),
            "no workload or group is called {wanted:?}; there are: {}",
            names(CATALOGUE).join(", ")
        );
    }
    Ok(CATALOGUE
        .iter()
        .filter(|workload| {
            (only.is_empty() && workload.group.is_quick())
                || only.iter().any(|wanted| matches(workload, wanted))
        })
        .collect())
}

fn names<'a>(workloads: impl IntoIterator<Item = &'a Workload>) -> Vec<String> {
    workloads.into_iter().map(Workload::to_string).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(only: &str) -> Vec<String> {
        names(select(&[only.to_owned()]).unwrap())
    }

    #[test]
    fn only_takes_a_group_a_workload_or_a_bare_name() {
        assert_eq!(selected("mount"), ["mount/small", "mount/full"]);
        assert_eq!(selected("cold/read"), ["cold/read"]);
        assert_eq!(selected("list"), ["warm/list", "cold/list"]);
    }

    #[test]
    fn the_slow_groups_run_only_when_asked_for() {
        let copy_up = "disk/copy-up".to_owned();
        assert!(selected("all").contains(&copy_up));
        assert!(!names(select(&[]).unwrap()).contains(&copy_up));
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        let error = select(&["wram".to_owned()]).unwrap_err();
        assert!(error.to_string().contains("warm/list"));
    }
}
