//! The HTML page. The templates escape every name from the history, and so do the charts.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use crate::check::{self, count};
use crate::history::{Contender, Kind, Run};
use crate::regression::{Finding, Outcome};
use crate::series::{self, Point, Series};
use crate::style::{self, duration, number};
use crate::{chart, picture};

struct Page<'a> {
    runs: &'a [Run],
    outcome: &'a Outcome<'a>,
    contenders: Vec<&'a Contender>,
    /// The series by settings, and then by group. The settings that ran most come first.
    suites: Vec<Vec<Vec<&'a Series<'a>>>>,
}

pub(crate) fn render<'a>(
    runs: &'a [Run],
    series: &'a [Series<'a>],
    outcome: &'a Outcome<'a>,
) -> Result<String> {
    let mut suites = grouped(series, |series| series.settings);
    suites.sort_by_key(|suite| {
        std::cmp::Reverse(suite.iter().map(|series| series.points.len()).sum::<usize>())
    });
    let suites = suites.into_iter().map(|suite| grouped(suite, |series| series.group)).collect();
    let page = Page { runs, outcome, contenders: series::contenders(runs), suites };
    let newest = &runs[runs.len() - 1];
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "plyfs benchmarks" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "plyfs benchmarks" }
                p.note {
                    (count(runs.len(), "run")) ". The newest: " (newest.time()) " UTC, commit "
                    code { (newest.environment.commit) } ", on "
                    (newest.environment.machine.describe()) "."
                }
                (page.navigation())
                (page.regressions()?)
                (page.overview()?)
                (page.environment())
                (page.workloads()?)
            }
        }
    };
    Ok(markup.into_string())
}

/// The items with equal keys together, in the order of their first appearance.
fn grouped<T, K: PartialEq>(items: impl IntoIterator<Item = T>, key: fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| key(&group[0]) == key(&item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

impl Page<'_> {
    /// Stays in view, so that every chart has its legend.
    fn navigation(&self) -> Markup {
        html! {
            nav {
                div {
                    @for name in ["Regressions", "Overview", "Environment", "Workloads"] {
                        a href={ "#" (name.to_lowercase()) } { (name) }
                    }
                }
                div {
                    @for contender in &self.contenders { (self.name(contender)) }
                    span { i.band {} "middle half of the rounds" }
                    span { i.change {} "environment changed" }
                    span { i.slow {} "slower" }
                }
            }
        }
    }

    fn name(&self, contender: &Contender) -> Markup {
        let RGBColor(red, green, blue) = style::colour(&self.contenders, contender);
        let swatch = format!("background:rgb({red},{green},{blue})");
        html! { span { i style=(swatch) {} (contender.label) } }
    }

    fn regressions(&self) -> Result<Markup> {
        let Outcome { regressions, suspects, judged, .. } = self.outcome;
        let (alarmed, clear) = (!regressions.is_empty(), regressions.is_empty() && *judged > 0);
        Ok(html! {
            h2 #regressions { "Regressions" }
            p.verdict.alarmed[alarmed].clear[clear] { (check::summary(self.outcome)) }
            @if alarmed || !suspects.is_empty() {
                table {
                    tr {
                        th { "Workload" } th { "Settings" } th.n { "Slower by" } th { "Began at" }
                        th { "Last good" } th.n { "Ratio" } th.n { "Time" } th.n { "Runs" }
                    }
                    @for finding in regressions { (finding_row(finding, true)) }
                    @for finding in suspects { (finding_row(finding, false)) }
                }
            }
            .cards { @for finding in regressions.iter().take(4) { (self.card(finding.series)?) } }
        })
    }

    fn overview(&self) -> Result<Markup> {
        let columns = &self.contenders;
        Ok(html! {
            h2 #overview { "Overview" }
            @if let Some(run) = picture::choose(self.runs) { (PreEscaped(picture::draw(run)?)) }
            p.note {
                "Each group's ratio to the kernel's time, from the newest run of all of it. "
                "For whole jobs, the ratio is to the same command without plyfs."
            }
            table {
                tr {
                    th { "Settings" } th { "Group" }
                    @for contender in columns { th.n { (self.name(contender)) } }
                    th.n { "Target" } th { "Commit" }
                }
                @for suite in &self.suites {
                    @for (index, group) in suite.iter().enumerate() {
                        tr {
                            @if index == 0 {
                                td rowspan=(suite.len()) { (group[0].settings.describe()) }
                            }
                            (group_cells(group, columns))
                        }
                    }
                }
            }
        })
    }

    fn environment(&self) -> Markup {
        let changes = self.runs.windows(2).rev().flat_map(|pair| {
            let changes = pair[0].environment.machine.changes(&pair[1].environment.machine);
            changes.into_iter().map(|change| (&pair[1], change))
        });
        let changes: Vec<_> = changes.take(20).collect();
        html! {
            h2 #environment { "Environment" }
            @if changes.is_empty() {
                p { "All runs had the same kernel, CPU and filesystem." }
            } @else {
                p.note { "The latest changes. Runs are compared only within one environment." }
                table {
                    tr { @for name in ["Run", "Commit", "Change", "From", "To"] { th { (name) } } }
                    @for (run, (what, old, new)) in changes {
                        tr {
                            td { (run.time()) } td { code { (run.environment.commit) } }
                            td { (what) } td { (old) } td { (new) }
                        }
                    }
                }
            }
        }
    }

    fn workloads(&self) -> Result<Markup> {
        Ok(html! {
            h2 #workloads { "Workloads" }
            p.note {
                "Up to " (chart::MOST_RUNS) " runs each, on logarithmic axes; lower is better. "
                "The figures below a chart are from its newest run."
            }
            @for suite in &self.suites {
                @for group in suite {
                    h3 id={ "group-" (group[0].id) } {
                        (group[0].group) " " small { (group[0].settings.describe()) }
                    }
                    .cards { @for series in group { div id=(series.id) { (self.card(series)?) } } }
                }
            }
        })
    }

    fn card(&self, series: &Series) -> Result<Markup> {
        let finding = self.outcome.regressions.iter().find(|each| each.series.id == series.id);
        let chart = chart::draw(series, &self.contenders, finding.map(|each| each.first_bad))?;
        let newest = series.newest();
        Ok(html! {
            figure {
                figcaption {
                    b { (series.name) }
                    @if let Some(finding) = finding {
                        span.bad {
                            (format!("{:.0}% slower since ", finding.slowdown()))
                            code { (finding.first_bad.environment.commit) }
                        }
                    }
                    small { (series.settings.describe()) }
                }
                (PreEscaped(chart))
                table {
                    tr {
                        th {}
                        @for name in ["Ratio", "Time", "Server CPU", "Peak memory"] { th.n { (name) } }
                    }
                    @for contender in series::contenders([newest.run]) {
                        tr { td { (self.name(contender)) } (figure_cells(newest, contender)) }
                    }
                }
            }
        })
    }
}

fn finding_row(finding: &Finding, confirmed: bool) -> Markup {
    let Finding { series, first_bad, last_good, .. } = finding;
    html! {
        tr {
            td { a href={ "#" (series.id) } { (series.name) } }
            td { (series.settings.describe()) }
            td.n.bad[confirmed] {
                @if !confirmed { small { "unconfirmed " } }
                (format!("{:.0}%", finding.slowdown()))
            }
            td { code { (first_bad.environment.commit) } " " small { (first_bad.time()) } }
            td { code { (last_good.environment.commit) } }
            td.n { (finding.ratio.map(number).join(" → ")) }
            td.n { (finding.time_ms.map(duration).join(" → ")) }
            td.n { (finding.slow_runs) }
        }
    }
}

/// A run of a part of the group would hide the figures of the whole before it.
fn group_cells(members: &[&Series], columns: &[&Contender]) -> Markup {
    let first = members[0];
    let fullness = |run: &&Run| {
        let workloads = run.workloads.iter().filter(|each| each.group == first.group).count();
        let has = |kind| run.contenders.iter().any(|contender| contender.kind == kind);
        (workloads, has(Kind::Kernel), has(Kind::Plyfs), run.time())
    };
    let runs = members.iter().flat_map(|series| &series.points).map(|point| point.run);
    let run = runs.max_by_key(fullness).unwrap_or(first.newest().run);
    let group = run.groups.iter().find(|group| group.group == first.group);
    let met = group.and_then(|group| group.results.iter().find_map(|verdict| verdict.met));
    html! {
        td { a href={ "#group-" (first.id) } { (first.group) } }
        @for contender in columns { (cell(group.and_then(|each| each.ratio_of(contender)).map(number))) }
        td.n.bad[met == Some(false)].good[met == Some(true)] {
            @if let Some((met, target)) = met.zip(group.and_then(|group| group.target)) {
                (if met { "meets " } else { "misses " }) (style::tick(target))
            }
        }
        td { code { (run.environment.commit) } }
    }
}

fn figure_cells(point: Point, contender: &Contender) -> Markup {
    let figures = point.figures(contender);
    let mebibytes = |bytes| number(bytes as f64 / f64::from(1 << 20)) + " MiB";
    html! {
        (cell(point.ratio(contender).map(|band| number(band.middle))))
        (cell(point.time(contender).map(|band| duration(band.middle))))
        (cell(figures.and_then(|figures| figures.server_cpu_ms).map(duration)))
        (cell(figures.and_then(|figures| figures.peak_memory_bytes).map(mebibytes)))
    }
}

fn cell(text: Option<String>) -> Markup {
    html! { td.n { (text.as_deref().unwrap_or("–")) } }
}
