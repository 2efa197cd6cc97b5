//! Runs one script on the oracle and on targets, and gives each target a verdict.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::harness::{Mounter, Runner, Target};
use crate::intended::Intended;
use crate::script::Script;
use crate::transcript::{Difference, Transcript, compare};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    /// The case is for the other privilege, cannot be set up in a guest, or needs what macOS lacks.
    #[default]
    Inapplicable,
    Same,
    /// It differs only as listed.
    Intended,
    Differs,
    /// The kernel itself could not run the case.
    Broken,
}

/// One cell of the matrix.
#[derive(Default, Serialize)]
pub(crate) struct Judgement {
    pub(crate) target: String,
    pub(crate) verdict: Verdict,
    pub(crate) seconds: f64,
    /// The differences that are not listed.
    pub(crate) differences: Vec<Difference>,
    /// The names of the listed ones.
    pub(crate) intended: BTreeSet<String>,
    /// Why the case is broken.
    pub(crate) error: Option<String>,
    /// The kernel's and the target's.
    #[serde(skip)]
    pub(crate) transcripts: Option<[Transcript; 2]>,
}

impl Judgement {
    pub(crate) fn failed(&self) -> bool {
        self.verdict >= Verdict::Differs
    }

    /// A line for each thing that is wrong.
    pub(crate) fn complaints(&self) -> impl Iterator<Item = String> {
        let differences = self.differences.iter().map(ToString::to_string);
        self.error.iter().cloned().chain(differences)
    }
}

pub(crate) fn judge(
    runner: &mut Runner,
    intended: &Intended,
    script: &Script,
    targets: &[Target],
) -> Result<Vec<Judgement>> {
    let scripts = [script, &script.without_kernel_survey()];
    let mut oracles: [[Option<Transcript>; 2]; 2] = Default::default();
    let mut judgements = Vec::new();
    for target in targets {
        judgements.push(Judgement { target: target.name.clone(), ..Judgement::default() });
        let Some(cell) = judgements.last_mut().filter(|_| target.can_run(script)) else {
            continue;
        };
        let variant = usize::from(target.profile().is_portable());
        let (script, steps) = (scripts[variant], scripts[variant].all_steps());
        let oracle = script.oracle_for(target.privilege);
        // The rootless kernel is not what such a case expects, which is why it asks for root's.
        if oracle != target.privilege && matches!(target.mounter, Mounter::Kernel) {
            continue;
        }
        let expected = match &mut oracles[variant][oracle as usize] {
            Some(known) => known,
            unknown => unknown.insert(runner.run(script, &Mounter::Kernel, oracle)?),
        };
        if let Some((step, why)) = &expected.aborted {
            cell.verdict = Verdict::Broken;
            cell.error = Some(format!("on the kernel, `{}`: {why}", steps[*step]));
            continue;
        }
        let start = Instant::now();
        let seen = runner.run(script, &target.mounter, target.privilege)?;
        cell.seconds = start.elapsed().as_secs_f64();
        for difference in compare(&steps, expected, &seen) {
            let listed =
                || intended.explain(script, target.privilege, target.profile(), &difference);
            match target.is_plyfs().then(listed).flatten() {
                Some(name) => drop(cell.intended.insert(name)),
                None => cell.differences.push(difference),
            }
        }
        cell.verdict = match (cell.differences.len(), cell.intended.len()) {
            (0, 0) => Verdict::Same,
            (0, _) => Verdict::Intended,
            _ => Verdict::Differs,
        };
        cell.transcripts = Some([expected.clone(), seen]);
    }
    Ok(judgements)
}
