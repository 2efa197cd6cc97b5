//! Replaying what kernel overlayfs was recorded to do, by `conformance/record`.
//!
//! A case is a line `== NAME`, each step after `$ ` with its output, and then the entries that the
//! tree has lost and gained.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use anyhow::{Context, Result, ensure};

use super::lab::Room;

const RECORDING: &str = include_str!("recording.txt");
const FILES: [&str; 10] = [
    "top/both",
    "top/case",
    "top/dir/high",
    "top/\u{e9}",
    "base/both",
    "base/CASE",
    "base/low",
    "base/dir/deep",
    "base/dir/sub/f",
    "base/only/f",
];

/// A line about each entry, by its path.
type Survey = BTreeMap<String, String>;

/// Each one's name, and the rest of its recording.
pub(super) fn cases() -> impl Iterator<Item = (&'static str, &'static str)> {
    RECORDING.trim_start_matches("== ").split("\n== ").filter_map(|case| case.split_once('\n'))
}

pub(super) fn compare(room: &Room, name: &str, recorded: &str) -> Result<()> {
    FILES.iter().try_for_each(|file| room.write(file, &format!("{file}\n")))?;
    fs::create_dir(room.path("top/empty"))?;
    symlink("low", room.path("base/link"))?;
    let lowers = || anyhow::Ok([survey(room, "top")?, survey(room, "base")?]);
    let untouched = lowers()?;

    room.mount("top:base")?;
    let (before, mut played) = (survey(room, "merged")?, String::new());
    if name == "untouched" {
        before.values().try_for_each(|line| writeln!(played, "{line}"))?;
    }
    let mut complaints = String::new();
    for step in recorded.lines().filter_map(|line| line.strip_prefix("$ ")) {
        let ran = room.shell("merged", step)?;
        let refused = if ran.status.success() { "" } else { "refused\n" };
        write!(played, "$ {step}\n{}{refused}", ran.stdout)?;
        complaints += &ran.stderr;
    }
    let after = survey(room, "merged")?;
    for (sign, one, other) in [('-', &before, &after), ('+', &after, &before)] {
        let mut changed = one.iter().filter(|(path, line)| other.get(*path) != Some(line));
        changed.try_for_each(|(_, line)| writeln!(played, "{sign} {line}"))?;
    }
    let differences = differences(recorded, &played);
    ensure!(differences.is_empty(), "{differences}the steps said:\n{complaints}");

    room.unmount()?;
    room.mount("top:base")?;
    ensure!(survey(room, "merged")? == after, "the tree is another after a remount");
    room.unmount()?;
    ensure!(lowers()? == untouched, "the lower folders have changed");
    Ok(())
}

/// The lines between the first and the last that differ, after the one before them.
fn differences(recorded: &str, played: &str) -> String {
    let [kernel, plyfs] = [recorded, played].map(|text| Vec::from_iter(text.lines()));
    if kernel == plyfs {
        return String::new();
    }
    let start = kernel.iter().zip(&plyfs).take_while(|(a, b)| a == b).count();
    let ends = kernel[start..].iter().rev().zip(plyfs[start..].iter().rev());
    let end = ends.take_while(|(a, b)| a == b).count();
    let parts = [
        ("both:  ", &kernel[start.saturating_sub(1)..start]),
        ("kernel:", &kernel[start..kernel.len() - end]),
        ("plyfs: ", &plyfs[start..plyfs.len() - end]),
    ];
    let lines =
        parts.iter().flat_map(|(who, lines)| lines.iter().map(move |it| format!("{who} {it}\n")));
    lines.collect()
}

/// As `ls -l` and `cksum` describe each entry.
fn survey(room: &Room, top: &str) -> Result<Survey> {
    let (mut entries, mut files, mut pending) = (Survey::new(), Vec::new(), vec![".".to_owned()]);
    while let Some(folder) = pending.pop() {
        let listing = fs::read_dir(room.path(top).join(&folder));
        for entry in listing.with_context(|| format!("cannot list {top}/{folder}"))? {
            let entry = entry?;
            let path = format!("{folder}/{}", entry.file_name().to_string_lossy());
            let found = entry.metadata().with_context(|| format!("cannot look at {top}/{path}"))?;
            let bits = "rwxrwxrwx".char_indices();
            let bits: String = bits
                .map(|(at, bit)| if found.mode() & 0o400 >> at != 0 { bit } else { '-' })
                .collect();
            let line = if found.is_symlink() {
                format!("{path} -> {}", fs::read_link(entry.path())?.display())
            } else if found.is_dir() {
                pending.push(path.clone());
                format!("{path} d{bits}")
            } else {
                files.push(path.clone());
                format!("{path} -{bits} {}", found.nlink())
            };
            entries.insert(path, line);
        }
    }
    let sums = room.start(top, "cksum".as_ref(), &files)?.output().context("cksum")?;
    for (path, line) in files.iter().zip(sums.lines()) {
        let sum = line.split(' ').take(2).fold(String::new(), |sum, word| sum + " " + word);
        entries.entry(path.clone()).and_modify(|entry| *entry += &sum);
    }
    Ok(entries)
}
