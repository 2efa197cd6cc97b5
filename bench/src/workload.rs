//! The catalogue: what is measured, after which preparation, and against which target.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::driver::Work;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Group {
    Warm,
    Cold,
    Write,
    Mount,
}

impl Group {
    pub(crate) const ALL: [Self; 4] = [Self::Warm, Self::Cold, Self::Write, Self::Mount];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Warm => "warm",
            Self::Cold => "cold",
            Self::Write => "write",
            Self::Mount => "mount",
        }
    }

    /// The most that plyfs may take, as a ratio to the kernel's time.
    pub(crate) fn target(self) -> f64 {
        match self {
            Self::Warm => 1.1,
            Self::Cold => 6.0,
            Self::Write => 3.5,
            Self::Mount => 3.0,
        }
    }

    /// Mounting is so short that it needs more samples for a steady median.
    pub(crate) fn samples_per_round(self) -> usize {
        if self == Self::Mount { 5 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tree {
    /// One file in each layer.
    Small,
    Full,
}

/// One measurement. Each gets a fresh mount and an empty upper, so none depends on another.
#[derive(Debug)]
pub(crate) struct Workload {
    pub(crate) group: Group,
    pub(crate) name: &'static str,
    pub(crate) tree: Tree,
    /// Run first, untimed.
    pub(crate) before: &'static [Work],
    /// What is timed; without any, it is the mount command.
    pub(crate) timed: Option<Work>,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.group.name(), self.name)
    }
}

const fn pass(group: Group, name: &'static str, before: &'static [Work], timed: Work) -> Workload {
    Workload { group, name, tree: Tree::Full, before, timed: Some(timed) }
}

const fn mounting(name: &'static str, tree: Tree) -> Workload {
    Workload { group: Group::Mount, name, tree, before: &[], timed: None }
}

pub(crate) static CATALOGUE: &[Workload] = {
    use Group::{Cold, Warm, Write};
    use Work::*;
    &[
        pass(Warm, "list", &[List; 2], List),
        pass(Warm, "read", &[Read; 2], Read),
        pass(Warm, "read-threads", &[ReadThreads; 2], ReadThreads),
        pass(Warm, "missing", &[Missing; 2], Missing),
        pass(Warm, "read-big", &[ReadBig; 2], ReadBig),
        pass(Cold, "list", &[], List),
        pass(Cold, "read", &[], Read),
        pass(Cold, "missing", &[], Missing),
        pass(Cold, "read-big", &[], ReadBig),
        pass(Write, "create", &[], Create),
        pass(Write, "rename", &[Create], Rename),
        pass(Write, "delete", &[Create, Rename], Delete),
        pass(Write, "append-lower", &[], AppendLower),
        pass(Write, "delete-lower", &[], DeleteLower),
        pass(Write, "write-1m", &[], WriteLargeBlocks),
        pass(Write, "write-4k", &[], WriteSmallBlocks),
        mounting("small", Tree::Small),
        mounting("full", Tree::Full),
    ]
};

/// The workloads that `--only` names, or all of them.
pub(crate) fn select(only: &[String]) -> Result<Vec<&'static Workload>> {
    let matches = |workload: &Workload, wanted: &str| {
        [workload.group.name(), workload.name, &workload.to_string()].contains(&wanted)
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
        .filter(|workload| only.is_empty() || only.iter().any(|wanted| matches(workload, wanted)))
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
    fn an_unknown_name_lists_the_known_ones() {
        let error = select(&["wram".to_owned()]).unwrap_err();
        assert!(error.to_string().contains("warm/list"));
    }
}
