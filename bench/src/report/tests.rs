use clap::Parser;

use super::*;
use crate::args::Args;
use crate::calls::{Pass, Tally};
use crate::{contender, workload};

/// A report in which the kernel always takes 1 s, and plyfs `seconds` for each workload in turn.
/// Only the last of three rounds sends `requests`.
fn report(only: &str, files: usize, seconds: &[u64], requests: &[(&str, u64)]) -> Report {
    let args = Args::parse_from(["", "--contenders=kernel,plyfs", "--plyfs=/bin/sh"]);
    let sample = |seconds, requests| Sample {
        pass: Pass { elapsed: Duration::from_secs(seconds), ..Pass::default() },
        requests,
        ..Sample::default()
    };
    let mut all = Vec::new();
    for (workload, &own) in workload::select(&[only.into()]).unwrap().into_iter().zip(seconds) {
        let mut results = Results::new(workload, 2);
        for sent in [&[], &[], requests] {
            let sent = sent.iter().map(|&(name, count)| (name.into(), count)).collect();
            results.add(0, sample(1, None)).unwrap();
            results.add(1, sample(own, Some(sent))).unwrap();
        }
        all.push(results);
    }
    let settings = Settings { rounds: 3, layers: STANDARD_LAYERS, files, ..Settings::default() };
    Report::new(Environment::default(), settings, contender::from_args(&args).unwrap(), &all)
}

fn met(only: &str, files: usize, seconds: &[u64]) -> Option<bool> {
    report(only, files, seconds, &[]).groups[0].results[1].met
}

#[test]
fn a_group_is_judged_by_its_geometric_mean() {
    assert_eq!(met("cold", STANDARD_FILES, &[1, 1, 3, 5]), Some(true));
    assert_eq!(met("cold", STANDARD_FILES, &[1, 1, 3, 6]), Some(false));
}

#[test]
fn seven_jobs_are_judged_against_bare() {
    let judge = |seconds: [u64; 9]| {
        let args = Args::parse_from(["", "--contenders=kernel,plyfs,bare", "--plyfs=/bin/sh"]);
        let mut all = Vec::new();
        for (workload, own) in workload::select(&["jobs".into()]).unwrap().into_iter().zip(seconds)
        {
            let mut results = Results::new(workload, 3);
            for (contender, seconds) in [100, own, 1].into_iter().enumerate() {
                let pass = Pass { elapsed: Duration::from_secs(seconds), ..Pass::default() };
                results.add(contender, Sample { pass, ..Sample::default() }).unwrap();
            }
            all.push(results);
        }
        let settings =
            Settings { layers: STANDARD_LAYERS, files: STANDARD_FILES, ..Settings::default() };
        let contenders = contender::from_args(&args).unwrap();
        let report = Report::new(Environment::default(), settings, contenders, &all);
        (report.groups[0].results[1].met, report.workloads[0].results[1].met)
    };
    assert_eq!(judge([3, 2, 2, 2, 1, 1, 1, 50, 50]), (Some(true), Some(true)));
    assert_eq!(judge([4, 2, 2, 2, 1, 1, 1, 1, 1]), (Some(false), Some(false)));
}

#[test]
fn mounting_is_judged_by_its_worst_tree() {
    assert_eq!(met("mount", STANDARD_FILES, &[1, 3]), Some(true));
    assert_eq!(met("mount", STANDARD_FILES, &[1, 4]), Some(false));
}

#[test]
fn a_part_of_a_group_or_another_corpus_gets_no_verdict() {
    assert_eq!(met("cold/list", STANDARD_FILES, &[1]), None);
    assert_eq!(met("cold", 100, &[1; 4]), None);
}

#[test]
fn one_request_in_one_round_breaks_the_silence() {
    let silent = |only, requests| report(only, 100, &[1], requests).warm_is_silent;
    assert_eq!(silent("warm/list", &[]), Some(true));
    assert_eq!(silent("warm/list", &[("getattr", 1)]), Some(false));
    assert_eq!(silent("cold/list", &[("getattr", 1)]), None);
}

#[test]
fn a_pass_that_did_other_work_is_refused() {
    let mut results = Results::new(&CATALOGUE[0], 2);
    results.add(0, Sample::default()).unwrap();
    let tally = Tally { items: 1, ..Tally::default() };
    let pass = Pass { tally, ..Pass::default() };
    assert!(results.add(1, Sample { pass, ..Sample::default() }).is_err());
}

#[test]
fn the_build_and_the_clean_unmount_have_targets_of_their_own() {
    let met =
        |only, seconds| report(only, STANDARD_FILES, &[seconds], &[]).workloads[0].results[1].met;
    assert_eq!([met("build", 1), met("build", 2)], [Some(true), Some(false)]);
    assert_eq!([met("unmount-clean", 1), met("unmount-all", 1)], [Some(false), None]);
}

/// plyfs against a peer that always takes 1 s, given plyfs's times for each workload.
fn duel(only: &str, milliseconds: &[[u64; 3]]) -> Duel {
    let args = Args::parse_from(["", "--contenders=kernel,plyfs", "--plyfs=/bin/sh"]);
    let mut contenders = contender::from_args(&args).unwrap();
    contenders[0].kind = Kind::FuseOverlayfs;
    let mut rows = Vec::new();
    for (workload, times) in workload::select(&[only.into()]).unwrap().into_iter().zip(milliseconds)
    {
        let mut results = Results::new(workload, 2);
        for (index, time) in times.iter().flat_map(|&own| [(0, 1000), (1, own)]) {
            let pass = Pass { elapsed: Duration::from_millis(time), ..Pass::default() };
            results.add(index, Sample { pass, ..Sample::default() }).unwrap();
        }
        rows.push(Row::new(&results, &contenders, true));
    }
    comparison::duels(&rows, &contenders).remove(0)
}

#[test]
fn only_a_loss_beyond_noise_is_named() {
    let duel = duel("cold", &[[1040; 3], [1200; 3], [600, 1200, 1800], [500; 3]]);
    let names: Vec<_> = duel.slower.iter().map(|loss| &loss.workload).collect();
    assert_eq!(names, ["cold/read"]);
}

#[test]
fn a_speedup_is_judged_for_whole_groups() {
    assert!(duel("mount", &[[100; 3], [1500; 3]]).speedups[0].met);
    assert!(!duel("mount", &[[100; 3], [1700; 3]]).speedups[0].met);
    assert!(duel("mount/small", &[[100; 3]]).speedups.is_empty());
}
