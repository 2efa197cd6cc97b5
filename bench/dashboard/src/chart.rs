//! A workload's charts over time.

use std::ptr;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use crate::axis::LogAxis;
use crate::history::{Contender, Kind, Run};
use crate::series::{Point, Series};
use crate::stats::Band;
use crate::style::{self, ALARM, CHANGE, FAINT, GRID, INK, font};

pub(crate) const MOST_RUNS: usize = 60;
const SIZE: (u32, u32) = (620, 210);
/// A generous width of one letter in a mark's label.
const LETTER: i32 = 6;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Plot<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, LogAxis>>;
type Track = (RGBColor, Vec<(f64, Band)>);

/// The ratio of plyfs on the left, and everyone's times on the right.
pub(crate) fn draw(series: &Series, all: &[&Contender], first_bad: Option<&Run>) -> Result<String> {
    let points = &series.points[series.points.len().saturating_sub(MOST_RUNS)..];
    let tracks = |figure: &dyn Fn(Point, &Contender) -> Option<Band>| -> Vec<Track> {
        let track = |contender| {
            let bands = points.iter().map(|&point| figure(point, contender));
            let placed = (0..).zip(bands).filter_map(|(x, band)| Some((f64::from(x), band?)));
            (style::colour(all, contender), placed.collect())
        };
        // Backwards, so that plyfs lies on top.
        all.iter().rev().map(|contender| track(contender)).collect()
    };
    let ratios = tracks(&|point, of| point.ratio(of).filter(|_| of.kind == Kind::Plyfs));
    let times = tracks(&|point, of| point.time(of));
    let time_tick = |&ms: &f64| {
        let (value, unit) = style::in_unit(ms);
        format!("{} {unit}", style::tick(value))
    };

    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let (left, right) = root.split_horizontally(SIZE.0 / 2);
        let panel = Panel { points, first_bad };
        let title = match series.newest().baseline_kind() {
            Kind::Bare => "Ratio to bare",
            _ => "Ratio to the kernel",
        };
        panel.draw(&left, title, &ratios, &|&ratio| style::tick(ratio) + "×")?;
        panel.draw(&right, "Time", &times, &time_tick)?;
        root.present()?;
    }
    Ok(svg)
}

struct Panel<'a> {
    points: &'a [Point<'a>],
    first_bad: Option<&'a Run>,
}

impl Panel<'_> {
    fn draw(
        &self,
        area: &Area,
        title: &str,
        tracks: &[Track],
        tick: &dyn Fn(&f64) -> String,
    ) -> Result<()> {
        area.draw_text(title, &font(12, &INK, HPos::Left), (54, 9))?;
        let bands = tracks.iter().flat_map(|(_, track)| track);
        if bands.clone().next().is_none() {
            return Ok(area.draw_text("not measured", &font(11, &FAINT, HPos::Left), (54, 100))?);
        }
        let axis = LogAxis::around(bands.flat_map(|(_, band)| [band.low, band.high]), [0.08; 2]);
        let mut plot = ChartBuilder::on(area)
            .margin_top(32)
            .margin_right(8)
            .margin_bottom(32)
            .y_label_area_size(54)
            .build_cartesian_2d(-0.5..self.points.len() as f64 - 0.5, axis)?;
        plot.configure_mesh()
            .disable_x_mesh()
            .y_labels(6)
            .y_label_formatter(tick)
            .label_style(font(10, &FAINT, HPos::Right))
            .bold_line_style(GRID)
            .light_line_style(TRANSPARENT)
            .axis_style(GRID)
            .draw()?;
        self.draw_marks(&mut plot)?;
        for (colour, track) in tracks.iter().filter(|(_, track)| !track.is_empty()) {
            draw_track(&mut plot, *colour, track)?;
        }
        self.label_runs(&plot)
    }

    /// Shades the slow runs, and rules a line wherever the environment changed.
    fn draw_marks(&self, plot: &mut Plot) -> Result<()> {
        let (x, y) = (plot.x_range(), plot.y_range());
        let is_first_bad =
            |point: &Point| self.first_bad.is_some_and(|run| ptr::eq(run, point.run));
        if let Some(first) = self.points.iter().position(is_first_bad) {
            let corners = [(first as f64 - 0.5, y.end), (x.end, y.start)];
            plot.draw_series([Rectangle::new(corners, ALARM.mix(0.12).filled())])?;
        }
        let right_edge = plot.backend_coord(&(x.end, y.end)).0;
        let mut free_until = right_edge;
        // The newest change is the first to get room for its label.
        for (index, pair) in self.points.windows(2).enumerate().rev() {
            let changes = pair[0].run.environment.machine.changes(&pair[1].run.environment.machine);
            if changes.is_empty() {
                continue;
            }
            let top = (index as f64 + 0.5, y.end);
            plot.draw_series(DashedLineSeries::new([top, (top.0, y.start)], 4, 3, CHANGE.into()))?;
            let names: Vec<_> = changes.iter().map(|change| change.0).collect();
            let label = format!("new {}", names.join(", "));
            let (at, half) = (plot.backend_coord(&top).0, label.len() as i32 * LETTER / 2);
            let centre = at.min(right_edge - half);
            if centre + half <= free_until {
                free_until = centre - half - LETTER;
                let text = Text::new(label, (centre - at, -7), font(10, &CHANGE, HPos::Center));
                plot.plotting_area().draw(&(EmptyElement::at(top) + text))?;
            }
        }
        Ok(())
    }

    /// Names the first and the last run, by commit and date.
    fn label_runs(&self, plot: &Plot) -> Result<()> {
        let (x, bottom) = (plot.x_range(), plot.y_range().start);
        let ends = match self.points {
            [first, .., last] => vec![(first, x.start, HPos::Left), (last, x.end, HPos::Right)],
            alone => alone.iter().map(|only| (only, 0.0, HPos::Center)).collect(),
        };
        for (point, x, side) in ends {
            let commit = style::shorten(&point.run.environment.commit, 16);
            for (text, down) in [(commit, 11), (point.run.time(), 24)] {
                let text = Text::new(text, (0, down), font(10, &FAINT, side));
                plot.plotting_area().draw(&(EmptyElement::at((x, bottom)) + text))?;
            }
        }
        Ok(())
    }
}

fn draw_track(plot: &mut Plot, colour: RGBColor, track: &[(f64, Band)]) -> Result<()> {
    let outline = match *track {
        [(x, band)] => vec![(x - 0.05, band), (x + 0.05, band)],
        _ => track.to_vec(),
    };
    let highs = outline.iter().map(|&(x, band)| (x, band.high));
    let lows = outline.iter().rev().map(|&(x, band)| (x, band.low));
    plot.draw_series([Polygon::new(highs.chain(lows).collect::<Vec<_>>(), colour.mix(0.2))])?;
    let mut middles = track.iter().map(|&(x, band)| (x, band.middle));
    plot.draw_series(LineSeries::new(middles.clone(), colour.stroke_width(2)))?;
    plot.draw_series(middles.next_back().map(|last| Circle::new(last, 3, colour.filled())))?;
    Ok(())
}
