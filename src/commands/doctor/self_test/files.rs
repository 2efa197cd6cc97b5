//! Checks of what a client's kernel does in its own way, which the recording cannot hold.

use std::fs::{self, File};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::io::Errno;

use super::Skipped;
use super::lab::{Room, same};

const ATTRIBUTE: &str = "user.colour";

/// It takes many replies, and the names come from both layers.
pub(super) fn long_listing(room: &Room) -> Result<()> {
    let mut names = Vec::from_iter((0..2000).map(|number| format!("{number:04}")));
    let (lower, upper) = names.split_at(1900);
    lower.iter().try_for_each(|name| room.write(&format!("base/{name}"), ""))?;
    room.mount("base")?;
    upper.iter().try_for_each(|name| room.write(&format!("merged/{name}"), ""))?;
    fs::remove_file(room.path("merged").join(names.remove(7)))?;
    let listing = fs::read_dir(room.path("merged"))?.map(|entry| Ok(entry?.file_name()));
    let mut listed = listing.collect::<Result<Vec<_>>>()?;
    listed.sort();
    same("the number of names", listed.len(), names.len())?;
    listed.iter().zip(&names).try_for_each(|(seen, name)| same("a name", seen, name.as_str()))?;
    room.unmount()
}

pub(super) fn locks_and_programs(room: &Room) -> Result<()> {
    room.write("base/lock", "")?;
    room.mount("base")?;
    let open = || File::options().read(true).write(true).open(room.path("merged/lock"));
    let (first, second) = (open()?, open()?);
    first.try_lock().context("cannot lock a file")?;
    ensure!(second.try_lock().is_err(), "a file can be locked twice");
    first.unlock()?;
    second.try_lock().context("cannot lock a file that was unlocked")?;
    first.sync_all().context("cannot sync a file")?;
    drop((first, second));
    let script = r"printf '#!/bin/sh\necho runs\n' >new && chmod +x new && ./new";
    same("a new program's output", room.shell("merged", script)?.output()?, "runs\n")?;
    room.unmount()
}

pub(super) fn attributes(room: &Room) -> Result<()> {
    let set = |name, value: &str| {
        setxattr(room.path(name), ATTRIBUTE, value.as_bytes(), XattrFlags::empty())
    };
    let get = |name| {
        let mut value = [0; 16];
        let length = getxattr(room.path(name), ATTRIBUTE, &mut value[..])?;
        rustix::io::Result::Ok(String::from_utf8_lossy(&value[..length]).into_owned())
    };
    let expect = |name, value| same(name, get(name).context(name)?, value);
    room.write("base/old", "old\n")?;
    set("base/old", "red").context("the temporary folder cannot hold attributes; set TMPDIR")?;
    room.mount("base")?;
    if cfg!(feature = "nfs-on-linux") && get("merged/old") == Err(Errno::NOTSUP) {
        room.unmount()?;
        return Err(anyhow!(Skipped("Linux has no attributes over NFSv4.1")));
    }
    expect("merged/old", "red")?;
    room.shell("merged", "echo new >>old && echo new >made")?.output()?;
    set("merged/made", "blue").context("cannot set an attribute in the mount")?;
    fs::rename(room.path("merged/made"), room.path("merged/moved"))?;
    expect("merged/moved", "blue")?;
    same("the changes", room.plyfs("diff merged")?, "A  moved\nM  old\n")?;
    room.plyfs("apply merged")?;
    room.unmount()?;
    same("the applied files", room.shell("base", "ls -A")?.output()?, "moved\nold\n")?;
    expect("base/old", "red").and(expect("base/moved", "blue"))
}
