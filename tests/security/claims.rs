//! Each row of a table whose last column is "Tests" names tests that exist.

use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn rust_below(folder: &Path) -> String {
    let text_of = |entry: fs::DirEntry| match entry.path() {
        path if path.extension() == Some("rs".as_ref()) => fs::read_to_string(path).unwrap(),
        path if path.ends_with("target") || path.ends_with(".git") => String::new(),
        path if entry.file_type().unwrap().is_dir() => rust_below(&path),
        _ => String::new(),
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).map(text_of).collect()
}

/// `TOPIC::NAME` is a scenario, and any other name a Rust test.
fn exists(test: &str, rust: &str) -> bool {
    match test.split_once("::") {
        Some((topic, name)) => {
            fs::read_to_string(format!("{ROOT}/tests/commands/scenarios/{topic}.sh"))
                .is_ok_and(|text| text.contains(&format!("\ntest_{name}() {{ # as ")))
        }
        None => rust.contains(&format!("#[test]\nfn {test}()")),
    }
}

fn unproven_rows<'a>(page: &'a str, rust: &str) -> Vec<&'a str> {
    let tables = page.split("| Tests |\n").skip(1);
    let rows = tables.flat_map(|rest| rest.lines().skip(1).take_while(|it| it.starts_with('|')));
    let mut rows: Vec<_> = rows.collect();
    assert!(!rows.is_empty(), "the page has no claims");
    rows.retain(|row| {
        let mut tests = row.rsplit('|').nth(1).unwrap().split(',');
        !tests.all(|test| exists(test.trim_matches([' ', '`']), rust))
    });
    rows
}

#[test]
fn each_claim_names_tests_that_exist() {
    let rust = rust_below(ROOT.as_ref());
    for page in ["security", "formats"] {
        let text = fs::read_to_string(format!("{ROOT}/docs/reference/{page}.md")).unwrap();
        assert_eq!(unproven_rows(&text, &rust), [""; 0], "in docs/reference/{page}.md");
    }
}

#[test]
fn a_claim_without_its_test_is_noticed() {
    let unproven = ["| a | |", "| b | `real`, `helper` |", "| c | `run::gone` |"];
    let page = format!(
        "| Claim | Tests |\n|---|---|\n| d | `real`, `run::exit_status` |\n{}",
        unproven.join("\n")
    );
    assert_eq!(unproven_rows(&page, "#[test]\nfn real() {}\nfn helper() {}"), unproven);
}
