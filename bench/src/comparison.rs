//! plyfs against each fuse-overlayfs, and the kernel against the bare filesystem.

use serde::Serialize;

use crate::args::Kind;
use crate::contender::Contender;
use crate::report::{Figures, Row, whole_group};
use crate::stats;
use crate::workload::Group;

/// How many times as fast as each fuse-overlayfs plyfs should be, in every group.
pub(crate) const LEAST_SPEEDUP: f64 = 2.5;
/// A difference is noise up to this share, plus the spreads of both sides.
const LEAST_NOISE: f64 = 0.05;

/// What others have measured for kernel overlayfs against a bare filesystem.
const PUBLISHED: [(&str, &str); 3] = [
    ("sizes/reads-", "1.05 to 1.17"),
    ("sizes/writes-", "1.13 to 1.37"),
    ("programs/build", "about 1.2"),
];

/// One plyfs against one fuse-overlayfs.
#[derive(Serialize)]
pub(crate) struct Duel {
    pub(crate) contender: String,
    pub(crate) peer: String,
    /// The workloads on which plyfs is slower beyond noise.
    pub(crate) slower: Vec<Loss>,
    /// For each group that ran whole.
    pub(crate) speedups: Vec<Speedup>,
}

#[derive(Serialize)]
pub(crate) struct Loss {
    pub(crate) workload: String,
    /// plyfs's median over the peer's.
    pub(crate) ratio: f64,
}

#[derive(Serialize)]
pub(crate) struct Speedup {
    pub(crate) group: Group,
    /// The geometric mean of the peer's medians over plyfs's.
    pub(crate) times: f64,
    pub(crate) met: bool,
}

/// The kernel's median over the bare filesystem's.
#[derive(Serialize)]
pub(crate) struct Overhead {
    pub(crate) workload: String,
    pub(crate) ratio: f64,
    pub(crate) published: &'static str,
}

fn places(contenders: &[Contender], kind: Kind) -> impl Iterator<Item = usize> {
    (0..contenders.len()).filter(move |&index| contenders[index].kind == kind)
}

fn ratio(row: &Row, own: usize, other: usize) -> Option<f64> {
    Some(row.results[own].median_ms? / row.results[other].median_ms?)
}

pub(crate) fn duels(rows: &[Row], contenders: &[Contender]) -> Vec<Duel> {
    let duel = |own: usize, peer: usize| {
        let loss = |row: &Row| {
            let spread = |figures: &Figures| figures.spread.unwrap_or_default();
            let noise = LEAST_NOISE + spread(&row.results[own]) + spread(&row.results[peer]);
            let ratio = ratio(row, own, peer).filter(|&ratio| ratio > 1.0 + noise)?;
            Some(Loss { workload: row.name.clone(), ratio })
        };
        let speedup = |group| {
            let members = rows.iter().filter(|row| row.group == group);
            let ratios: Vec<_> = members.filter_map(|row| ratio(row, peer, own)).collect();
            let times = stats::geometric_mean(&ratios).filter(|_| whole_group(group, rows))?;
            Some(Speedup { group, times, met: times >= LEAST_SPEEDUP })
        };
        Duel {
            contender: contenders[own].label.clone(),
            peer: contenders[peer].label.clone(),
            slower: rows.iter().filter_map(loss).collect(),
            speedups: Group::ALL.into_iter().filter_map(speedup).collect(),
        }
    };
    places(contenders, Kind::Plyfs)
        .filter(|_| rows.iter().any(|row| row.group.suits(Kind::FuseOverlayfs)))
        .flat_map(|own| places(contenders, Kind::FuseOverlayfs).map(move |peer| duel(own, peer)))
        .collect()
}

pub(crate) fn overheads(rows: &[Row], contenders: &[Contender]) -> Vec<Overhead> {
    let place = |kind| places(contenders, kind).next();
    let overhead = |row: &Row| {
        let &(_, published) = PUBLISHED.iter().find(|(start, _)| row.name.starts_with(start))?;
        let ratio = ratio(row, place(Kind::Kernel)?, place(Kind::Bare)?)?;
        Some(Overhead { workload: row.name.clone(), ratio, published })
    };
    rows.iter().filter_map(overhead).collect()
}
