//! Checks of the commands: `mount`, `run` and `apply`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};

use super::lab::{Ran, Room, same};

const EDIT: &str = "echo new >>edited && rm removed && echo new >added";
const EDITS: &str = "A  added\nM  edited\nD  removed\n";

/// Ways in which a careless command changes files. `$1` is the real path of a folder that has `file`.
const SLIPS: &str = r#"
(echo new >>"$1/file"); (echo new >"$1/new"); mkdir "$1/folder"; ln -s file "$1/link"
chmod 600 "$1/file"; touch -t 200001010000 "$1/file"
ln "$1/file" "$TMPDIR/second" && (echo new >>"$TMPDIR/second")
mv "$1/file" "$1/moved"; rm -f "$1/file"
echo done
"#;

fn make_project(room: &Room) -> Result<()> {
    ["base/edited", "base/removed"].iter().try_for_each(|name| room.write(name, "old\n"))
}

fn expect_untouched(room: &Room) -> Result<()> {
    same("the real files", room.shell("base", "ls -A")?.output()?, "edited\nremoved\n")?;
    room.expect("base/edited", "old\n")
}

fn expect_edited(room: &Room, folder: &str) -> Result<()> {
    same(folder, room.shell(folder, "ls -A")?.output()?, "added\nedited\n")?;
    room.expect(&format!("{folder}/edited"), "old\nnew\n")
}

/// Runs `script` in a view of `base`. Its `$1` is the real path of `argument`.
fn run_script(room: &Room, options: &[&str], script: &str, argument: &str) -> Result<Ran> {
    let words = [&["run"], options, &["--", "/bin/sh", "-c", script, "sh"]].concat();
    let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
    words.push(room.path(argument).into());
    room.plyfs_in("base", &words)
}

pub(super) fn mount(room: &Room) -> Result<()> {
    make_project(room)?;
    room.mount("base")?;
    room.shell("merged", EDIT)?.output()?;
    expect_edited(room, "merged")?;
    room.plyfs("status merged")?;
    same("the changes", room.plyfs("diff merged")?, EDITS)?;
    room.unmount()?;
    same("the mount point afterwards", room.shell("merged", "ls -A")?.output()?, "")?;
    expect_untouched(room)
}

pub(super) fn run(room: &Room) -> Result<()> {
    make_project(room)?;
    let ran = run_script(room, &[], &format!("{EDIT} && cat edited && exit 3"), ".")?;
    ensure!(ran.status.code() == Some(3), "{}: {}", ran.status, ran.stderr.trim());
    same("the command's output", ran.stdout, "old\nnew\n")?;
    same("the changes", ran.stderr, format!("{EDITS}plyfs: 3 changes discarded\n"))?;
    expect_untouched(room)
}

pub(super) fn confinement(room: &Room) -> Result<()> {
    for folder in ["base", "outside"] {
        let file = format!("{folder}/file");
        room.write(&file, "old\n")?;
        let state = || {
            let found =
                fs::metadata(room.path(&file)).with_context(|| format!("{file} is gone"))?;
            anyhow::Ok((found.mode(), found.mtime(), found.nlink()))
        };
        let before = state()?;
        same("the command's output", run_script(room, &[], SLIPS, folder)?.output()?, "done\n")?;
        same("the real files", room.shell(folder, "ls -A")?.output()?, "file\n")?;
        room.expect(&file, "old\n")?;
        same("the real file's mode, time and links", state()?, before)?;
    }
    Ok(())
}

pub(super) fn allow(room: &Room) -> Result<()> {
    let folder = "a \"folder\" (of mine)";
    room.write(&format!("{folder}/file"), "old\n")?;
    let script = r#"echo new >"$TMPDIR/scratch" 2>/dev/null && cat "$TMPDIR/scratch" >>"$1/file""#;
    run_script(room, &["--allow", &format!("../{folder}")], script, folder)?.output()?;
    room.expect(&format!("{folder}/file"), "old\nnew\n")
}

pub(super) fn run_and_apply(room: &Room) -> Result<()> {
    make_project(room)?;
    let failed = run_script(room, &["--apply"], &format!("{EDIT} && exit 3"), ".")?;
    ensure!(failed.status.code() == Some(3), "{}: {}", failed.status, failed.stderr.trim());
    expect_untouched(room)?;
    run_script(room, &["--apply"], EDIT, ".")?.output()?;
    expect_edited(room, "base")
}

pub(super) fn apply(room: &Room) -> Result<()> {
    make_project(room)?;
    room.mount("base")?;
    room.shell("merged", EDIT)?.output()?;
    room.plyfs("apply merged")?;
    expect_edited(room, "base").and(expect_edited(room, "merged"))?;
    same("the changes afterwards", room.plyfs("diff merged")?, "")?;
    room.write("merged/edited", "later\n")?;
    room.unmount()?;
    expect_edited(room, "base")
}

pub(super) fn conflict(room: &Room) -> Result<()> {
    make_project(room)?;
    room.mount("base")?;
    room.shell("merged", EDIT)?.output()?;
    room.write("base/edited", "someone else's\n")?;
    let refused = room.plyfs_in(".", &["apply", "merged"])?;
    ensure!(!refused.status.success(), "apply overwrote a later change");
    ensure!(refused.stderr.contains("edited"), "apply said: {}", refused.stderr.trim());
    room.unmount()?;
    room.expect("base/edited", "someone else's\n").and(room.expect("base/removed", "old\n"))
}

pub(super) fn workspace(room: &Room) -> Result<()> {
    make_project(room)?;
    let step = |script| run_script(room, &["-W", "trial"], script, ".")?.output();
    let steps = || {
        step(EDIT)?;
        same("what the next step sees", step("cat edited && rm edited")?, "old\nnew\n")?;
        room.plyfs("undo -W trial")?;
        same("what an undo brings back", step("cat edited")?, "old\nnew\n")?;
        same("the changes", room.plyfs("diff -W trial")?, EDITS)?;
        expect_untouched(room)?;
        room.plyfs("apply -W trial")?;
        expect_edited(room, "base")
    };
    // This also ends its server.
    steps().and(room.plyfs("workspace remove --force trial").map(drop))
}
