//! The page and the picture, as Chromium reads them without a network.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::{ask, lines, run, stretches};

const MARKUP: &str =
    "</svg></text><img src=x><script>document.write(6*7+'ran')</script>&lt;\"'\u{1b}";

/// 108 workloads in 12 runs. The kernel changes at `c2`, and the fourth workload slows at `c9`.
fn large_history() -> Vec<Value> {
    let groups = ["cold", "warm", "write", "sandbox", "fio", "life cycle"];
    let names = groups.iter().flat_map(|group| (0..18).map(move |each| format!("{group}/w{each}")));
    let names: Vec<_> = names.collect();
    let one = |index| {
        let times = names.iter().enumerate().map(|(place, name)| {
            let kernel = 0.3 * 1.1f64.powi(place as i32);
            (name.as_str(), kernel * if place == 3 && index >= 9 { 3.0 } else { 2.0 }, kernel)
        });
        let mut run = run(index, &times.collect::<Vec<_>>());
        run["environment"]["kernel"] = json!(if index < 2 { "6.1" } else { "6.12" });
        run
    };
    (0..12).map(one).collect()
}

/// The document that Chromium makes of a command's output. `DASHBOARD_SHOTS` keeps the screenshots.
fn browse(runs: &[Value], command: &str, name: &str) -> Option<String> {
    if Command::new("chromium").arg("--version").output().is_err() {
        assert!(env::var_os("CI").is_none(), "chromium is not installed");
        eprintln!("SKIPPED: chromium is not installed");
        return None;
    }
    let scratch = tempfile::tempdir().unwrap();
    let dir = env::var_os("DASHBOARD_SHOTS").unwrap_or_else(|| scratch.path().into());
    let (file, shot) = (Path::new(&dir).join(name), Path::new(&dir).join(format!("{name}.png")));
    let answer = ask(lines(runs), &[command, "-o", file.to_str().unwrap()]);
    assert_eq!(answer.status, 0, "{}", answer.stderr);
    let output = Command::new("timeout")
        .args(["60", "unshare", "--map-root-user", "--net", "chromium", "--headless"])
        .args(["--no-sandbox", "--disable-gpu", "--window-size=1400,1400", "--dump-dom"])
        .arg(format!("--user-data-dir={}", scratch.path().join("profile").display()))
        .arg(format!("--screenshot={}", shot.display()))
        .arg(&file)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(fs::metadata(shot).unwrap().len() > 15_000, "the screenshot is all but blank");
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_page_leads_with_the_regression_and_charts_every_workload() {
    let Some(dom) = browse(&large_history(), "page", "large.html") else { return };
    let (_, body) = dom.split_once("<h2 id=\"regressions\"").unwrap();
    let (regressions, rest) = body.split_once("<h2 id=\"overview\"").unwrap();
    for part in ["1 regression in 108 workloads.", "cold/w3</a>", "since <code>c9</code>", "<svg"] {
        assert!(regressions.contains(part), "{part}");
    }
    let (overview, workloads) = rest.split_once("<h2 id=\"workloads\"").unwrap();
    for part in [">2.00<", ">9.00<", "meets 3", "<td>kernel</td><td>6.1</td><td>6.12</td>"] {
        assert!(overview.contains(part), "{part}");
    }
    // In each chart: two marks of the change, a band for the ratio, and one for each time.
    let counts = ["<svg", "new kernel", "<polygon"].map(|it| workloads.matches(it).count());
    assert_eq!(counts, [108, 108 * 2, 108 * 4]);
    assert_eq!(dom.matches("href=").count(), dom.matches("href=\"#").count());
    assert!(!["<script", "src=", "url(", "@import"].iter().any(|outside| dom.contains(outside)));
}

#[test]
fn names_stay_text() {
    let marked = |run: Value| {
        let mut text = run.to_string();
        let quoted = json!(MARKUP).to_string();
        for name in ["cold/read", "cold", "peer", "Some CPU", "ext4", "layers", "c8", "c10"] {
            text = text.replace(&format!("\"{name}\""), &format!("\"{name}{}", &quoted[1..]));
        }
        serde_json::from_str(&text).unwrap()
    };
    let runs = stretches(&[(8, 200., 100.), (3, 400., 100.)]);
    let runs: Vec<_> = runs.into_iter().map(marked).collect();
    assert!(!ask(lines(&runs), &["check"]).stdout.contains('\u{1b}'));
    for (command, name) in [("page", "markup.html"), ("picture", "markup.svg")] {
        let Some(dom) = browse(&runs, command, name) else { return };
        assert!(!["<img", "<script", "42ran", "parsererror"].iter().any(|it| dom.contains(it)));
        assert!(dom.contains("peer&lt;/svg&gt;&lt;/text&gt;&lt;img src=x&gt;"), "{name}");
    }
}

#[test]
fn the_picture_is_of_the_newest_standard_run_with_peers() {
    let mut runs = stretches(&[(1, 200., 100.), (1, 75., 100.), (2, 400., 100.)]);
    runs[2]["groups"][0]["results"][1]["met"] = Value::Null;
    runs[3]["contenders"][2]["kind"] = json!("bare");
    let svg = ask(lines(&runs), &["picture"]).stdout;
    assert!(["0.75×", "9.00×", "Commit c1."].iter().all(|part| svg.contains(part)), "{svg}");
    assert_eq!(ask(lines(&runs[2..3]), &["picture"]).status, 2);
}
