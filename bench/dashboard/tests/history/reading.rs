//! Where the history is, and what may be wrong with it.

use std::fs;

use serde_json::json;

use crate::{ask, checked, dashboard, lines, stretches};

#[test]
fn a_line_cut_short_is_named_and_left_out() {
    let runs = stretches(&[(8, 200., 100.), (3, 400., 100.)]);
    let (before, after) = (lines(&runs[..4]), lines(&runs[4..]));
    let history = format!("{before}{}\n{after}{}", &after[..99], &after[..30]);
    let answer = ask(history, &["check"]);
    assert!(answer.stdout.contains("slower since c8"));
    assert_eq!(answer.stderr.lines().count(), 2);
    assert!(answer.stderr.contains("line 5 is cut") && answer.stderr.contains("line 13 is cut"));
}

#[test]
fn a_newer_version_or_another_file_is_refused() {
    let first = lines(&stretches(&[(1, 200., 100.)]));
    let cases = [
        (format!("{first}{{\"version\":2}}"), "line 2: the run has format version 2"),
        (format!("{first}{{\"version\":1}}"), "line 2: not a report"),
        ("[1]".to_owned(), "line 1: no format version"),
        (first.replace(r#""label":"peer""#, r#""label":"Peer""#), "\"peer\" has results"),
        (String::new(), "holds no run"),
    ];
    for (history, message) in cases {
        let answer = ask(history, &["check"]);
        assert_eq!(answer.status, 2);
        assert!(answer.stderr.contains(message), "{}", answer.stderr);
    }
}

#[test]
fn unknown_fields_the_order_and_an_editor_s_habits_change_nothing() {
    let mut runs = stretches(&[(8, 200., 100.), (3, 400., 100.)]);
    let expected = checked(&lines(&runs));
    runs.reverse();
    for run in &mut runs {
        run["new"] = json!({});
        run["environment"]["new"] = json!([1]);
        run["contenders"][2]["kind"] = json!("new");
    }
    assert_eq!(checked(&format!("\u{feff}{}", lines(&runs).replace('\n', "\r\n\r\n"))), expected);
}

#[test]
fn odd_figures_stop_no_command() {
    let mut runs = stretches(&[(12, 200., 100.)]);
    for (run, samples) in runs.iter_mut().zip([json!([]), json!([0]), json!([-1, 1e300])]) {
        run["workloads"][0]["results"][0]["samples_ms"] = samples;
    }
    runs[3]["contenders"][0]["kind"] = json!("bare");
    runs[4]["workloads"][0]["results"] = json!([]);
    runs[11]["groups"][0]["results"][1]["ratio"] = json!(0);
    for command in ["check", "page", "picture"] {
        let answer = ask(lines(&runs), &[command]);
        assert_eq!(answer.status, 0, "{}", answer.stderr);
        assert!(!answer.stdout.contains("NaN"));
    }
}

#[test]
fn each_variable_leads_to_the_history() {
    let home = tempfile::tempdir().unwrap();
    let data = home.path().join(".local/share");
    let file = data.join("plyfs/bench/history.jsonl");
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(&file, lines(&stretches(&[(1, 200., 100.)]))).unwrap();
    let places = [("HOME", home.path()), ("XDG_DATA_HOME", &data), ("PLYFS_BENCH_HISTORY", &file)];
    for (name, value) in places {
        let mut command = dashboard();
        command.arg("check").env_clear().env("HOME", home.path().join("other")).env(name, value);
        assert!(command.output().unwrap().status.success(), "{name}");
    }
}
