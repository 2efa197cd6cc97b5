//! One run's groups as bars that start from the kernel's line.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use crate::axis::LogAxis;
use crate::history::{Contender, Group, Kind, Run};
use crate::series;
use crate::style::{self, FAINT, GRID, INK, font};

const WIDTH: i32 = 760;
const MARGIN: i32 = 20;
const NAMES: i32 = 110;
const HEAD: i32 = 104;
const SCALE: i32 = 26;
const FOOT: i32 = 30;
const BAR: i32 = 16;
const GAP: i32 = 16;

/// The newest standard run. One with peers and several groups goes before a newer one without.
pub(crate) fn choose(runs: &[Run]) -> Option<&Run> {
    let is_judged = |group: &Group| group.results.iter().any(|verdict| verdict.met.is_some());
    let has_peer = |run: &Run| run.contenders.iter().any(|each| each.kind == Kind::FuseOverlayfs);
    let standard = runs.iter().filter(|run| run.groups.iter().any(is_judged));
    standard.max_by_key(|run| (has_peer(run), run.groups.len() > 1))
}

pub(crate) fn draw(run: &Run) -> Result<String> {
    let mut shown = series::contenders([run]);
    shown.retain(|contender| matches!(contender.kind, Kind::Plyfs | Kind::FuseOverlayfs));
    let has_bar = |group: &&Group| {
        let mut members = run.workloads.iter().filter(|each| each.group == group.group);
        members.all(|each| each.baseline.is_none_or(|kind| kind == Kind::Kernel))
            && shown.iter().any(|each| group.ratio_of(each).is_some())
    };
    let groups: Vec<_> = run.groups.iter().filter(has_bar).collect();
    let height = HEAD + groups.len() as i32 * row_height(&shown) + SCALE + FOOT;

    let mut svg = String::new();
    {
        let size = (WIDTH as u32, height as u32);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        // Its own background keeps it readable on a dark page.
        root.fill(&WHITE)?;
        let title = "Time as a ratio to kernel overlayfs (lower is better)";
        root.draw_text(title, &font(17, &INK, HPos::Left), (MARGIN, 28))?;
        draw_legend(&root, &shown)?;
        draw_bars(&root, &groups, &shown)?;
        let machine = style::shorten(&run.environment.machine.describe(), 80);
        let commit = style::shorten(&run.environment.commit, 16);
        let note = format!("Rootless. {machine}. Commit {commit}.");
        root.draw_text(&note, &font(11, &FAINT, HPos::Left), (MARGIN, height - 17))?;
        root.present()?;
    }
    Ok(svg)
}

fn row_height(shown: &[&Contender]) -> i32 {
    shown.len() as i32 * BAR + GAP
}

fn draw_legend(root: &DrawingArea<SVGBackend, Shift>, shown: &[&Contender]) -> Result<()> {
    let most_letters = ((WIDTH - 2 * MARGIN) as usize / shown.len().max(1) / 8).max(7) - 4;
    let mut x = MARGIN;
    for contender in shown {
        let label = style::shorten(&contender.label, most_letters);
        let colour = style::colour(shown, contender);
        root.draw(&Rectangle::new([(x, 52), (x + 12, 64)], colour.filled()))?;
        root.draw_text(&label, &font(13, &INK, HPos::Left), (x + 18, 58))?;
        x += 40 + 7 * label.chars().count() as i32;
    }
    Ok(())
}

fn draw_bars(
    root: &DrawingArea<SVGBackend, Shift>,
    groups: &[&Group],
    shown: &[&Contender],
) -> Result<()> {
    let ratios = groups.iter().flat_map(|group| shown.iter().filter_map(|of| group.ratio_of(of)));
    // The margins hold the labels at the bars' ends.
    let axis = LogAxis::around(ratios.chain([1.0]), [0.12; 2]);
    let depth = groups.len() as i32 * row_height(shown);
    let mut plot = ChartBuilder::on(root)
        .margin_top(HEAD)
        .margin_left(MARGIN + NAMES)
        .margin_right(MARGIN)
        .margin_bottom(FOOT)
        .x_label_area_size(SCALE)
        .build_cartesian_2d(axis, 0..1)?;
    plot.configure_mesh()
        .disable_y_mesh()
        .x_labels(10)
        .x_label_formatter(&|&ratio| style::tick(ratio) + "×")
        .label_style(font(12, &FAINT, HPos::Center))
        .bold_line_style(GRID)
        .light_line_style(TRANSPARENT)
        .axis_style(GRID)
        .draw()?;
    let x_of = |ratio| plot.backend_coord(&(ratio, 0)).0;
    let kernel = x_of(1.0);

    for (row, group) in (0..).zip(groups) {
        let top = HEAD + row * row_height(shown);
        let (name, middle) = (style::shorten(&group.group, 13), top + row_height(shown) / 2);
        root.draw_text(&name, &font(14, &INK, HPos::Left), (MARGIN, middle))?;
        for (place, contender) in (0..).zip(shown) {
            let Some(ratio) = group.ratio_of(contender) else { continue };
            let (x, y) = (x_of(ratio), top + GAP / 2 + place * BAR);
            let corners = [(x.min(kernel), y + 1), (x.max(kernel), y + BAR - 1)];
            root.draw(&Rectangle::new(corners, style::colour(shown, contender).filled()))?;
            let (side, at) = if ratio < 1.0 { (HPos::Right, x - 5) } else { (HPos::Left, x + 5) };
            let ink = if contender.kind == Kind::Plyfs { &INK } else { &FAINT };
            root.draw_text(&(style::number(ratio) + "×"), &font(12, ink, side), (at, y + BAR / 2))?;
        }
    }
    let line = [(kernel, HEAD - 6), (kernel, HEAD + depth)];
    root.draw(&PathElement::new(line, INK.stroke_width(2)))?;
    Ok(root.draw_text("kernel overlayfs", &font(12, &INK, HPos::Center), (kernel, HEAD - 16))?)
}
