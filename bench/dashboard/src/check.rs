//! The report of `check`.

use serde_json::json;

use crate::regression::{Finding, LEAST_BEFORE, Outcome};
use crate::style::{duration, number};

pub(crate) fn text(outcome: &Outcome) -> String {
    let regressions = outcome.regressions.iter().map(|finding| lines("REGRESSION", finding));
    let suspects = outcome.suspects.iter().map(|finding| lines("unconfirmed", finding));
    regressions.chain(suspects).collect::<String>() + &summary(outcome) + "\n"
}

fn lines(verdict: &str, finding: &Finding) -> String {
    format!(
        "{verdict} {} ({}): {:.0}% slower since {}, after {}\n    ratio {}, time {}, over {}\n",
        finding.series.name,
        finding.series.settings.describe(),
        finding.slowdown(),
        finding.first_bad.environment.commit,
        finding.last_good.environment.commit,
        finding.ratio.map(number).join(" to "),
        finding.time_ms.map(duration).join(" to "),
        count(finding.slow_runs, "run"),
    )
}

pub(crate) fn summary(outcome: &Outcome) -> String {
    let mut sentences = vec![match (outcome.judged, outcome.regressions.len()) {
        (0, _) => "Nothing can be judged yet.".to_owned(),
        (judged, 0) => format!("No regression in {}.", count(judged, "workload")),
        (judged, found) => {
            format!("{} in {}.", count(found, "regression"), count(judged, "workload"))
        }
    }];
    if !outcome.suspects.is_empty() {
        let suspects = count(outcome.suspects.len(), "workload");
        sentences.push(format!("{suspects} may be slower; run the benchmark again."));
    }
    if outcome.unjudged > 0 {
        sentences.push(format!(
            "Not judged: {} with fewer than {} runs of plyfs and its baseline in the newest environment.",
            count(outcome.unjudged, "workload"),
            LEAST_BEFORE + 1
        ));
    }
    sentences.join(" ")
}

pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn json(outcome: &Outcome) -> String {
    let one = |finding: &Finding| {
        json!({
            "workload": finding.series.name,
            "settings": finding.series.settings.0,
            "slowdown_percent": finding.slowdown(),
            "first_bad_commit": finding.first_bad.environment.commit,
            "last_good_commit": finding.last_good.environment.commit,
            "slow_runs": finding.slow_runs,
            "ratio_before": finding.ratio[0],
            "ratio_after": finding.ratio[1],
            "before_ms": finding.time_ms[0],
            "after_ms": finding.time_ms[1],
        })
    };
    let report = json!({
        "regressions": outcome.regressions.iter().map(one).collect::<Vec<_>>(),
        "unconfirmed": outcome.suspects.iter().map(one).collect::<Vec<_>>(),
        "judged": outcome.judged,
        "not_judged": outcome.unjudged,
    });
    format!("{report}\n")
}
