//! ssh refuses a configuration file that is neither root's nor the user's, and in a user namespace
//! root's files show as nobody's. So the command gets copies that are the user's own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::stage::{Stage, Tree};
use crate::Command;

/// ssh does not check this one, only those that it includes.
const SYSTEM_FILE: &str = "/etc/ssh/ssh_config";
const NOBODY: u32 = 65534;

pub(super) fn add_own_copies(command: &Command, stage: &mut Stage) -> Result<()> {
    let home = command.variable("HOME").unwrap_or_default();
    let users_folder = home.join(".ssh");
    // Each with the folder that its relative includes start from.
    let mut pending = vec![
        (PathBuf::from(SYSTEM_FILE), Path::new("/etc/ssh")),
        (users_folder.join("config"), &users_folder),
    ];
    let mut seen = Vec::new();
    while let Some((given, base)) = pending.pop() {
        // What cannot be read is left as it is, for ssh to report.
        let Some((path, found, text)) = read(&given).filter(|(path, ..)| !seen.contains(path))
        else {
            continue;
        };
        for pattern in includes(&String::from_utf8_lossy(&text)) {
            let pattern = pattern.strip_prefix("~/").map_or(base.join(pattern), |it| home.join(it));
            let files = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
            pending.extend(files.map(|file| (file, base)));
        }
        if found.uid() == NOBODY && found.mode() & 0o022 == 0 && given != Path::new(SYSTEM_FILE) {
            let copy = stage.new_file(&text)?;
            stage.add(&path, Tree::read_only(&copy)?);
        }
        seen.push(path);
    }
    Ok(())
}

fn read(given: &Path) -> Option<(PathBuf, fs::Metadata, Vec<u8>)> {
    let found = given.metadata().ok().filter(fs::Metadata::is_file)?;
    Some((given.canonicalize().ok()?, found, fs::read(given).ok()?))
}

fn includes(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| {
        let mut words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
        let is_include = words.next().is_some_and(|word| word.eq_ignore_ascii_case("include"));
        words.filter(move |_| is_include)
    })
}

#[test]
fn includes_are_found_as_ssh_config_describes_them() {
    let text = "# Include no\n  include a.d/*.conf \"b\"\r\nInclude=/c\nIdentityFile d\n";
    assert_eq!(includes(text).collect::<Vec<_>>(), ["a.d/*.conf", "b", "/c"]);
}
