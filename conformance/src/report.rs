//! A run's results as text, JSON and JUnit XML.

use std::collections::BTreeMap;
use std::io::{Result, Write};

use serde::Serialize;

use crate::judge::{Judgement, Verdict};
use crate::script::Script;
use crate::transcript::Transcript;

const COMPLAINTS_SHOWN: usize = 4;

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) case: String,
    pub(crate) results: Vec<Judgement>,
}

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) version: u32,
    pub(crate) targets: Vec<String>,
    pub(crate) cases: Vec<Row>,
    /// What is wrong with the list of intended differences.
    pub(crate) list_errors: Vec<String>,
}

fn count(cells: &[&Judgement], verdict: Verdict) -> usize {
    cells.iter().filter(|cell| cell.verdict == verdict).count()
}

impl Report {
    pub(crate) fn cells(&self) -> impl Iterator<Item = &Judgement> {
        self.cases.iter().flat_map(|row| &row.results)
    }

    pub(crate) fn passed(&self) -> bool {
        self.list_errors.is_empty() && !self.cells().any(Judgement::failed)
    }

    /// The failures, then the matrix with a row for each case or for each group of cases.
    pub(crate) fn write_text(&self, out: &mut impl Write, every_case: bool) -> Result<()> {
        let mut groups: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
        for row in &self.cases {
            for cell in row.results.iter().filter(|cell| cell.failed()) {
                writeln!(out, "FAILED {} on {}", row.case, cell.target)?;
                write_complaints(out, cell, COMPLAINTS_SHOWN)?;
            }
            let group = row.case.split('/').next().filter(|_| !every_case);
            groups.entry(group.unwrap_or(&row.case)).or_default().push(row);
        }
        let width = groups.keys().map(|name| name.len()).fold(5, usize::max);
        write!(out, "\n{:width$}", "")?;
        for target in &self.targets {
            write!(out, " {target:>31}")?;
        }
        let total = ("total", self.cases.iter().collect());
        for (group, rows) in groups.into_iter().chain([total]) {
            write!(out, "\n{group:width$}")?;
            for column in 0..self.targets.len() {
                let cells: Vec<_> = rows.iter().map(|row| &row.results[column]).collect();
                let [same, intended] = [Verdict::Same, Verdict::Intended].map(|v| count(&cells, v));
                let failed = cells.iter().filter(|cell| cell.failed()).count();
                let inapplicable = count(&cells, Verdict::Inapplicable);
                write!(out, " {same:>10} /{intended:>5} /{failed:>5} /{inapplicable:>5}")?;
            }
        }
        writeln!(out, "\n(same as the kernel / differs as intended / failed / does not apply)")?;
        let mut errors = self.list_errors.iter();
        errors.try_for_each(|error| writeln!(out, "FAILED intended.toml: {error}"))
    }

    pub(crate) fn write_junit(&self, out: &mut impl Write) -> Result<()> {
        writeln!(out, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>")?;
        for (column, target) in self.targets.iter().enumerate() {
            let target = xml(target);
            let cells: Vec<_> = self.cases.iter().map(|row| &row.results[column]).collect();
            writeln!(
                out,
                r#"<testsuite name="{target}" tests="{}" failures="{}" errors="{}" skipped="{}">"#,
                cells.len(),
                count(&cells, Verdict::Differs),
                count(&cells, Verdict::Broken),
                count(&cells, Verdict::Inapplicable),
            )?;
            for (row, cell) in self.cases.iter().zip(cells) {
                let text = xml(&cell.complaints().collect::<Vec<_>>().join("\n"));
                let body = match cell.verdict {
                    Verdict::Same | Verdict::Intended => String::new(),
                    Verdict::Inapplicable => "<skipped/>".into(),
                    Verdict::Differs => format!("<failure>{text}</failure>"),
                    Verdict::Broken => format!("<error>{text}</error>"),
                };
                let (name, time) = (xml(&row.case), cell.seconds);
                write!(out, r#"<testcase classname="{target}" name="{name}""#)?;
                writeln!(out, r#" time="{time:.3}">{body}</testcase>"#)?;
            }
            writeln!(out, "</testsuite>")?;
        }
        for error in self.list_errors.iter().map(|error| xml(error)) {
            write!(out, r#"<testsuite name="intended" tests="1" failures="1">"#)?;
            write!(out, r#"<testcase name="{error}"><failure/></testcase>"#)?;
            writeln!(out, "</testsuite>")?;
        }
        writeln!(out, "</testsuites>")
    }
}

fn xml(text: &str) -> String {
    let printable = text.replace(|c: char| c.is_control() && c != '\n', "?");
    let escapes = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;")];
    let escape = |text: String, (raw, entity): (char, &str)| text.replace(raw, entity);
    escapes.into_iter().fold(printable, escape)
}

pub(crate) fn write_complaints(out: &mut impl Write, cell: &Judgement, most: usize) -> Result<()> {
    for complaint in cell.complaints().take(most) {
        writeln!(out, "    {complaint}")?;
    }
    match cell.complaints().count().saturating_sub(most) {
        0 => Ok(()),
        more => writeln!(out, "    and {more} more"),
    }
}

/// Each step, with what it saw beneath it.
pub(crate) fn write_transcript(
    out: &mut impl Write,
    script: &Script,
    run: &Transcript,
) -> Result<()> {
    let steps = script.all_steps();
    for records in run.records.chunk_by(|a, b| a.step == b.step) {
        let step = records[0].step;
        writeln!(out, "{step:>4} {}", steps[step])?;
        for record in records {
            writeln!(out, "         {record}")?;
        }
    }
    let mut aborted = run.aborted.iter();
    aborted.try_for_each(|(step, why)| writeln!(out, "{step:>4} {}: {why}", steps[*step]))
}
