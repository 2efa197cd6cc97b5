//! The report as text.

use std::cmp::Reverse;
use std::iter::once;

use crate::comparison::{Duel, LEAST_SPEEDUP};
use crate::report::{Figures, Report};
use crate::server::Requests;
use crate::workload::Group;

/// With more of the machine than this in other use, the times deserve a warning.
const BUSY_LIMIT: f64 = 0.1;

pub(crate) fn render(report: &Report) -> String {
    let mut sections = vec![
        heading(report),
        by_workload(report, "Median ms, spread, ratio", time),
        by_workload(report, "CPU ms: caller + server", |figures| {
            let server = figures.server_cpu_ms.map(|ms| format!(" + {ms:6.1}")).unwrap_or_default();
            Some(format!("{:.1}{server}", figures.caller_cpu_ms?))
        }),
        by_workload(report, "Peak memory, MB", |figures| {
            Some(format!("{:.1}", figures.peak_memory_bytes? as f64 / 1e6))
        }),
        by_workload(report, "Steps per hour", |figures| {
            Some(format!("{:.0}", figures.steps_per_hour?))
        }),
    ];
    sections.extend((0..report.contenders.len()).map(|index| requests(report, index)));
    sections.push(overheads(report));
    sections.push(summary(report));
    sections.extend(report.against_peers.iter().map(duel));
    sections.push(findings(report));
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

fn heading(report: &Report) -> String {
    let (machine, settings) = (&report.environment, &report.settings);
    let image = if settings.image { ", as an image for plyfs" } else { "" };
    let busy = if settings.busy_cores > 0 { ", beside busy cores" } else { "" };
    format!(
        "Linux {}, {} cores of {}, {}\n{} files in {} layers{image}{busy}; rounds: {}\n",
        machine.kernel,
        machine.cores,
        machine.cpu,
        machine.filesystem,
        settings.files,
        settings.layers,
        settings.rounds
    )
}

fn time(figures: &Figures) -> Option<String> {
    let spread = format!("±{:.0}%", figures.spread? * 100.0);
    let ratio = figures.ratio.map(|ratio| format!(" {ratio:6.2}x")).unwrap_or_default();
    Some(format!("{:.2} {spread:>4}{ratio}", figures.median_ms?))
}

fn by_workload(report: &Report, title: &str, cell: fn(&Figures) -> Option<String>) -> String {
    let rows = report.workloads.iter();
    table(report, title, rows.map(|row| (row.name.clone(), row.results.iter().map(cell).collect())))
}

fn word(met: Option<bool>) -> &'static str {
    match met {
        Some(true) => "met ",
        Some(false) => "MISSED ",
        None => "",
    }
}

fn summary(report: &Report) -> String {
    let cell = |met, ratio: Option<f64>| Some(format!("{}{:.2}x", word(met), ratio?));
    let groups = report.groups.iter().map(|summary| {
        let how = if summary.group == Group::Mount { "worst" } else { "geometric mean" };
        let target = summary.target.map(|most| format!(", target {most}")).unwrap_or_default();
        let name = format!("{} ({how}{target})", summary.group.name());
        (name, summary.results.iter().map(|each| cell(each.met, each.ratio)).collect())
    });
    let workloads = report.workloads.iter().filter_map(|row| {
        let name = format!("{} (target {})", row.name, row.target?);
        Some((name, row.results.iter().map(|each| cell(each.met, each.ratio)).collect()))
    });
    table(report, "Ratio to the kernel, or for jobs to bare", groups.chain(workloads))
}

fn overheads(report: &Report) -> String {
    let lines: String = (report.kernel_against_bare.iter())
        .map(|row| {
            format!("{:24}{:6.2}x   published: {}\n", row.workload, row.ratio, row.published)
        })
        .collect();
    if lines.is_empty() { lines } else { format!("The kernel against bare\n{lines}") }
}

fn duel(duel: &Duel) -> String {
    let mut text = format!("{} against {}\n", duel.contender, duel.peer);
    text += &format!(
        "  {}no slower on any workload beyond noise\n",
        word(Some(duel.slower.is_empty()))
    );
    for loss in &duel.slower {
        text += &format!("    {:24}{:6.2}x the time\n", loss.workload, loss.ratio);
    }
    if let Some(met) = duel.speedups.iter().map(|speedup| speedup.met).reduce(|a, b| a && b) {
        text +=
            &format!("  {}at least {LEAST_SPEEDUP} times as fast in each group\n", word(Some(met)));
    }
    for speedup in &duel.speedups {
        let (group, verdict) = (speedup.group.name(), word(Some(speedup.met)).trim_end());
        text += &format!("    {group:24}{:6.2}x as fast, {verdict}\n", speedup.times);
    }
    text
}

fn requests(report: &Report, contender: usize) -> String {
    let lines: String = (report.workloads.iter())
        .filter_map(|row| {
            let counts = row.results[contender].requests.as_ref()?;
            let total: u64 = counts.values().sum();
            Some(format!("{:24}{total:7}{}\n", row.name, by_frequency(counts)))
        })
        .collect();
    if lines.is_empty() {
        return lines;
    }
    format!("Requests to {}\n{lines}", report.contenders[contender].label)
}

fn by_frequency(counts: &Requests) -> String {
    let mut counts: Vec<_> = counts.iter().collect();
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.iter().map(|(name, count)| format!("  {name} {count}")).collect()
}

fn findings(report: &Report) -> String {
    let mut text = String::new();
    if report.contenders.len() > 1 {
        text += "All contenders gave the same results.\n";
    }
    text += match report.warm_is_silent {
        Some(true) => "No warm pass sent a request to plyfs.\n",
        Some(false) => "MISSED: a warm pass sent requests to plyfs.\n",
        None => "",
    };
    if report.environment.busy > BUSY_LIMIT {
        let percent = report.environment.busy * 100.0;
        text += &format!(
            "The machine was {percent:.0}% busy at the start: do not rely on the times.\n"
        );
    }
    text
}

/// A column for each contender, leaving out empty rows and columns.
fn table(
    report: &Report,
    title: &str,
    rows: impl Iterator<Item = (String, Vec<Option<String>>)>,
) -> String {
    let rows: Vec<_> = rows.filter(|(_, cells)| cells.iter().any(Option::is_some)).collect();
    if rows.is_empty() {
        return String::new();
    }
    let names = once(title).chain(rows.iter().map(|(name, _)| name.as_str()));
    let width = widest(names.clone());
    let mut lines: Vec<_> = names.map(|name| format!("{name:width$}")).collect();
    for (index, contender) in report.contenders.iter().enumerate() {
        let cells = rows.iter().map(|(_, cells)| cells[index].as_deref());
        if cells.clone().all(|cell| cell.is_none()) {
            continue;
        }
        let column = once(contender.label.as_str()).chain(cells.map(|cell| cell.unwrap_or("-")));
        let width = widest(column.clone());
        for (line, cell) in lines.iter_mut().zip(column) {
            *line += &format!("   {cell:>width$}");
        }
    }
    lines.join("\n") + "\n"
}

fn widest<'a>(texts: impl Iterator<Item = &'a str>) -> usize {
    texts.map(|text| text.chars().count()).max().unwrap_or(0)
}
