//! Removes steps from a failing script for as long as it fails in the same way.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::judge::Judgement;
use crate::script::Script;
use crate::transcript::Difference;

/// Reached only if the failure is a hang, where every attempt waits out the time limit.
const PATIENCE: Duration = Duration::from_secs(180);

/// What two differences share if they are likely to have one cause.
pub(super) fn kind(difference: &Difference) -> String {
    let Difference { field, kernel, target, .. } = difference;
    match field.as_str() {
        "result" => format!("{kernel} {target}"),
        // The start of the message, since names follow.
        "run" => target.chars().take(60).collect(),
        _ => field.clone(),
    }
}

pub(super) fn shrink(
    mut script: Script,
    mut verdict: Judgement,
    mut attempt: impl FnMut(&Script) -> Result<Judgement>,
) -> Result<(Script, Judgement)> {
    let Some(first) = verdict.differences.first().cloned() else {
        return Ok((script, verdict));
    };
    let start = Instant::now();
    let mut chunk = script.steps.len().div_ceil(2);
    while start.elapsed() < PATIENCE {
        let before = script.steps.len();
        // From the end, because later steps depend on earlier ones.
        let mut end = before;
        while end > 0 && start.elapsed() < PATIENCE {
            let removed = end.saturating_sub(chunk)..end;
            end = removed.start;
            let mount = script.first_mount();
            let kept = |index: &usize| !removed.contains(index) || Some(*index) == mount;
            let steps = (0..script.steps.len()).filter(kept);
            let candidate = Script {
                steps: steps.map(|index| script.steps[index].clone()).collect(),
                ..script.clone()
            };
            let outcome = attempt(&candidate)?;
            if outcome.differences.first().is_some_and(|seen| kind(&first) == kind(seen)) {
                (script, verdict) = (candidate, outcome);
            }
        }
        if chunk == 1 && script.steps.len() == before {
            break;
        }
        chunk = chunk.div_ceil(2);
    }
    Ok((script, verdict))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mount_and_the_guilty_steps_remain() {
        let steps: Vec<_> = (0..60).map(|n| format!("cat {n}")).collect();
        let text = format!("case c\nmkdir a\nmount\n{}", steps.join("\n"));
        let script = Script::parse_all(&text).unwrap().remove(0);
        let judge = |script: &Script| {
            let guilty = ["cat 7", "cat 41"].map(String::from);
            let fails = guilty.iter().all(|step| script.steps.contains(step));
            Ok(Judgement {
                differences: fails.then(Difference::default).into_iter().collect(),
                ..Judgement::default()
            })
        };
        let (shrunk, _) = shrink(script.clone(), judge(&script).unwrap(), judge).unwrap();
        assert_eq!(shrunk.steps, ["mount", "cat 7", "cat 41"]);
    }
}
