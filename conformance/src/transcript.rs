//! What a run observed, and how two runs differ.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The value of a fact that one side did not report.
const ABSENT: &str = "absent";

/// What one step saw of one file, or, with an empty subject, the step's own result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) step: usize,
    pub(crate) subject: String,
    /// Words of the form `field=value`. These are compared.
    pub(crate) facts: String,
    /// Circumstances that an intended difference may depend on, or a message. Never compared.
    pub(crate) notes: String,
}

impl Record {
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.facts.split(' ').filter_map(|fact| fact.split_once('='))
    }

    fn value(&self, field: &str) -> &str {
        let found = self.fields().find(|(name, _)| *name == field);
        found.map_or(ABSENT, |(_, value)| value)
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.subject.is_empty() {
            write!(f, "{}: ", self.subject)?;
        }
        f.write_str(&self.facts)?;
        if !self.notes.is_empty() {
            write!(f, " ({})", self.notes)?;
        }
        Ok(())
    }
}

/// One run of one script.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Transcript {
    pub(crate) records: Vec<Record>,
    /// The step at which the run had to stop, and why.
    pub(crate) aborted: Option<(usize, String)>,
}

/// One fact on which a target and the kernel disagree.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Difference {
    pub(crate) step: usize,
    pub(crate) operation: String,
    pub(crate) subject: String,
    pub(crate) field: String,
    pub(crate) kernel: String,
    pub(crate) target: String,
    /// The kernel's other facts and notes about the subject.
    pub(crate) context: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} `{}`: ", self.step, self.operation)?;
        if !self.subject.is_empty() {
            write!(f, "{}: ", self.subject)?;
        }
        write!(f, "{} is {}, ", self.field, self.target)?;
        write!(f, "the kernel's {}", self.kernel)
    }
}

/// Every difference between two runs of `steps`, in the order of the steps.
pub(crate) fn compare(steps: &[&str], kernel: &Transcript, target: &Transcript) -> Vec<Difference> {
    let end = target.aborted.as_ref().map_or(usize::MAX, |(at, _)| *at);
    let mut pairs: BTreeMap<(usize, &str), [Option<&Record>; 2]> = BTreeMap::new();
    for (side, transcript) in [kernel, target].into_iter().enumerate() {
        for record in transcript.records.iter().filter(|record| record.step < end) {
            pairs.entry((record.step, &record.subject)).or_default()[side] = Some(record);
        }
    }
    let mut differences = Vec::new();
    for ((step, subject), [kernel, target]) in pairs {
        for (field, expected, seen) in differing_fields(kernel, target) {
            differences.push(Difference {
                step,
                operation: steps[step].into(),
                subject: subject.into(),
                field: field.into(),
                kernel: expected.into(),
                target: seen.into(),
                context: kernel.map_or_else(String::new, |k| format!("{} {}", k.facts, k.notes)),
            });
        }
    }
    if let Some((step, why)) = &target.aborted {
        differences.push(Difference {
            step: *step,
            operation: steps.get(*step).copied().unwrap_or_default().into(),
            field: "run".into(),
            kernel: "completed".into(),
            target: format!("aborted ({why})"),
            ..Difference::default()
        });
    }
    differences
}

fn differing_fields<'a>(
    kernel: Option<&'a Record>,
    target: Option<&'a Record>,
) -> Vec<(&'a str, &'a str, &'a str)> {
    let (Some(kernel), Some(target)) = (kernel, target) else {
        let presence = |side: Option<_>| side.map_or(ABSENT, |_| "present");
        return vec![("entry", presence(kernel), presence(target))];
    };
    if kernel.facts == target.facts {
        return Vec::new();
    }
    let both = |field| (field, kernel.value(field), target.value(field));
    // When only one side failed, its missing facts say nothing more.
    if kernel.value("result") != target.value("result") {
        return vec![both("result")];
    }
    let extra = target.fields().filter(|(f, _)| kernel.value(f) == ABSENT);
    let fields = kernel.fields().chain(extra).map(|(field, _)| both(field));
    fields.filter(|(_, a, b)| a != b).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(records: &[(&str, &str)]) -> Transcript {
        let record = |&(subject, facts): &(&str, &str)| Record {
            step: 0,
            subject: subject.into(),
            facts: facts.into(),
            notes: String::new(),
        };
        Transcript { records: records.iter().map(record).collect(), aborted: None }
    }

    #[test]
    fn changed_missing_and_extra_facts_and_entries_all_count() {
        let kernel = run(&[("a", "mode=644 size=1 uid=0"), ("b", "mode=644")]);
        let target = run(&[("a", "mode=600 uid=0 rdev=1"), ("c", "mode=644")]);
        let found: Vec<_> = compare(&["tree"], &kernel, &target)
            .iter()
            .map(|d| format!("{} {} {} {}", d.subject, d.field, d.kernel, d.target))
            .collect();
        let expected = [
            "a mode 644 600",
            "a size 1 absent",
            "a rdev absent 1",
            "b entry present absent",
            "c entry absent present",
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn an_aborted_run_differs() {
        let mut target = run(&[]);
        target.aborted = Some((0, "timed out".into()));
        assert_eq!(compare(&["tree"], &run(&[]), &target)[0].field, "run");
    }
}
