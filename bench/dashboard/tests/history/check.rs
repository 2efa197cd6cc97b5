//! What counts as a regression.

use serde_json::{Value, json};

use crate::{ask, checked, lines, run, stretches};

/// The commit at which the one workload's regression began.
fn began(runs: &[Value]) -> Option<String> {
    let report = checked(&lines(runs));
    assert_eq!(report["judged"], 1);
    report["regressions"][0]["first_bad_commit"].as_str().map(str::to_owned)
}

#[test]
fn a_step_is_found_at_its_commit_however_many_runs_follow() {
    for after in [2, 3, 12, 30] {
        assert_eq!(began(&stretches(&[(10, 200., 100.), (after, 240., 100.)])).unwrap(), "c10");
    }
}

#[test]
fn the_text_names_the_workload_and_both_commits() {
    let answer = ask(lines(&stretches(&[(7, 200., 100.), (7, 300., 100.)])), &["check"]);
    assert_eq!(answer.status, 1);
    let expected = "REGRESSION cold/read (files 10000, layers 10): 50% slower since c7, after c6\n    \
        ratio 2.00 to 3.00, time 200 ms to 300 ms, over 7 runs\n1 regression in 1 workload.\n";
    assert_eq!(answer.stdout, expected);
}

#[test]
fn an_earlier_gain_or_a_wild_run_hides_no_step() {
    let gain = [(8, 600., 100.), (6, 200., 100.), (3, 240., 100.)];
    assert_eq!(began(&stretches(&gain)).unwrap(), "c14");
    let wild = [(7, 200., 100.), (1, 900., 100.), (6, 200., 100.), (3, 240., 100.)];
    assert_eq!(began(&stretches(&wild)).unwrap(), "c14");
}

#[test]
fn other_changes_are_no_regression() {
    let cases: [(&str, &[_]); 6] = [
        ("a gain", &[(5, 100., 100.)]),
        ("a small loss", &[(20, 210., 100.)]),
        ("a slower host", &[(5, 300., 150.)]),
        ("a faster kernel", &[(5, 200., 60.)]),
        ("a loss that was mended", &[(8, 300., 100.), (1, 200., 100.)]),
        ("one run on a disturbed host", &[(1, 500., 150.)]),
    ];
    for (case, then) in cases {
        assert_eq!(began(&stretches(&[&[(10, 200., 100.)], then].concat())), None, "{case}");
    }
}

#[test]
fn one_run_fails_the_check_only_if_it_stands_far_out() {
    assert_eq!(began(&stretches(&[(14, 200., 100.), (1, 260., 100.)])).unwrap(), "c14");
    let report = checked(&lines(&stretches(&[(14, 200., 100.), (1, 230., 100.)])));
    assert_eq!(report["regressions"], json!([]));
    assert_eq!(report["unconfirmed"][0]["first_bad_commit"], "c14");
}

#[test]
fn runs_in_another_environment_or_with_other_settings_are_not_compared() {
    let changes = [
        ("environment", "kernel", json!("6.2")),
        ("environment", "cpu", json!("Other CPU")),
        ("environment", "cores", json!(4)),
        ("environment", "filesystem", json!("xfs")),
        ("environment", "busy", json!(0.6)),
        ("settings", "layers", json!(40)),
        ("settings", "not_invented_yet", json!(true)),
    ];
    for (object, field, value) in changes {
        let mut runs = stretches(&[(10, 200., 100.), (7, 400., 100.)]);
        runs[10..].iter_mut().for_each(|run| run[object][field] = value.clone());
        assert_eq!(checked(&lines(&runs))["regressions"], json!([]), "{field}");
    }
}

#[test]
fn more_rounds_or_a_new_setting_that_is_off_continue_a_series() {
    let mut runs = stretches(&[(10, 200., 100.), (3, 400., 100.)]);
    for run in &mut runs[10..] {
        run["settings"]["rounds"] = json!(9);
        run["settings"]["image"] = json!(false);
    }
    assert_eq!(began(&runs).unwrap(), "c10");
}

#[test]
fn a_slowdown_can_be_accepted() {
    let history = lines(&stretches(&[(10, 200., 100.), (3, 400., 100.)]));
    let answer = ask(&history, &["check", "--since", "c10"]);
    assert_eq!(answer.status, 0);
    assert!(answer.stdout.starts_with("Nothing can be judged yet."), "{}", answer.stdout);
    assert_eq!(ask(&history, &["check", "--since", "beef"]).status, 2);
}

#[test]
fn jobs_are_judged_against_bare_and_shown_first() {
    let history = |slow_bare: f64| {
        let one = |index| {
            let (plyfs, bare) = if index < 8 { (2.0, 1.0) } else { (3.0, slow_bare) };
            let mut run = run(index, &[("cold/read", 2.0, 1.0), ("jobs/grep", plyfs, 1.0)]);
            let job = &mut run["workloads"][1];
            job["baseline"] = json!("bare");
            job["results"][2] = json!({"contender": "bare", "samples_ms": vec![bare; 5]});
            run["contenders"]
                .as_array_mut()
                .unwrap()
                .push(json!({"label": "bare", "kind": "bare"}));
            run
        };
        lines(&(0..12).map(one).collect::<Vec<_>>())
    };
    assert_eq!(checked(&history(1.0))["regressions"].as_array().unwrap().len(), 1);
    assert_eq!(checked(&history(1.5))["regressions"], json!([]));
    let page = ask(history(1.5), &["page"]).stdout;
    assert!(page.find("jobs/grep").unwrap() < page.find("cold/read").unwrap());
}
