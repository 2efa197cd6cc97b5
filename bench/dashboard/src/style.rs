//! The colours and number formats that the page, its charts and the picture share.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::history::{Contender, Kind};
use crate::series::is_watched;

pub(crate) const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
pub(crate) const FAINT: RGBColor = RGBColor(0x59, 0x63, 0x6e);
pub(crate) const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
pub(crate) const ALARM: RGBColor = RGBColor(0xcf, 0x22, 0x2e);
pub(crate) const CHANGE: RGBColor = RGBColor(0x82, 0x50, 0xdf);
const PLYFS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const TRIALS: [RGBColor; 2] = [RGBColor(0x56, 0xb4, 0xe9), RGBColor(0x00, 0x3b, 0x5c)];
const PEERS: [RGBColor; 3] =
    [RGBColor(0xe6, 0x9f, 0x00), RGBColor(0xcc, 0x79, 0xa7), RGBColor(0x8c, 0x56, 0x2b)];

/// The colour of `contender`, which is one of `all`.
pub(crate) fn colour(all: &[&Contender], contender: &Contender) -> RGBColor {
    let earlier = all.iter().take_while(|&&other| other != contender);
    let rank = earlier.filter(|other| other.kind == contender.kind && !is_watched(other)).count();
    match contender.kind {
        Kind::Plyfs if is_watched(contender) => PLYFS,
        Kind::Plyfs => TRIALS[rank % TRIALS.len()],
        Kind::FuseOverlayfs => PEERS[rank % PEERS.len()],
        Kind::Kernel => INK,
        Kind::Bare => RGBColor(0x00, 0x9e, 0x73),
        Kind::Other => RGBColor(0x99, 0x99, 0x99),
    }
}

/// Text of `pixels` in height, centred vertically on its place.
pub(crate) fn font(pixels: u32, colour: &'static RGBColor, side: HPos) -> TextStyle<'static> {
    // The SVG backend divides sizes by this.
    let font = ("sans-serif", f64::from(pixels) * 1.24).into_font();
    font.color(colour).pos(Pos::new(side, VPos::Center))
}

/// With about three digits.
pub(crate) fn number(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.0995].iter().take_while(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub(crate) fn duration(ms: f64) -> String {
    let (value, unit) = in_unit(ms);
    format!("{} {unit}", number(value))
}

pub(crate) fn in_unit(ms: f64) -> (f64, &'static str) {
    match ms {
        ..1.0 => (ms * 1000.0, "µs"),
        ..1000.0 => (ms, "ms"),
        _ => (ms / 1000.0, "s"),
    }
}

/// Without the digits that rounding errors add.
pub(crate) fn tick(value: f64) -> String {
    format!("{value:.6}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub(crate) fn shorten(text: &str, most: usize) -> String {
    match text.chars().count() > most {
        true => text.chars().take(most - 1).chain(['…']).collect(),
        false => text.to_owned(),
    }
}
