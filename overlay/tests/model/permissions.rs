//! What a user may do with the files of an owner whom the client cannot name. The kernel cannot
//! judge those, so the engine must, by the rules of unlink(2), link(2), chmod(2) and xattr(7).
//!
//! The owners are stored in attributes, so that a plain user can make such layers.

use std::path::Path;

use plyfs_overlay::{ClientIds, RenameMode, StatOverride, XattrMode};
use rustix::fs::{XattrFlags, setxattr};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid};

use crate::calls::{Call, Change, File};
use crate::disk::{self, Scratch};
use crate::engine::Client;
use crate::model::Content;

const STRANGER: u32 = 54321;

#[derive(Clone, Copy, Debug)]
struct Owned {
    uid: u32,
    gid: u32,
    mode: u32,
}

impl Owned {
    fn is_mine(self) -> bool {
        self.uid != STRANGER
    }

    fn allows(self, wanted: u32) -> bool {
        let granted = if self.gid == STRANGER { self.mode } else { self.mode >> 3 };
        self.is_mine() || granted & wanted == wanted
    }

    fn create(self, path: &Path, content: &Content) {
        disk::create(path, content, 0o700).unwrap();
        let stored = format!("{}:{}:0{:o}", self.uid, self.gid, self.mode);
        setxattr(path, "user.containers.override_stat", stored.as_bytes(), XattrFlags::empty())
            .unwrap();
    }
}

/// Each call on the file `a/a`, with its right answer. The directory `b` is the user's own.
fn expectations(directory: Owned, file: Owned) -> Vec<(Call, Result<()>)> {
    let require = |allowed, errno| if allowed { Ok(()) } else { Err(errno) };
    let add = require(directory.allows(2), Errno::ACCESS);
    let is_sticky = directory.mode & 0o1000 != 0;
    let remove = add.and(require(!is_sticky || directory.is_mine() || file.is_mine(), Errno::PERM));
    let write = require(file.allows(2), Errno::ACCESS);
    let own = require(file.is_mine(), Errno::PERM);
    let link = require(file.allows(6), Errno::PERM);
    let change = |change| Call::Change(File::At("a/a".into()), change);
    let rename = |from: &str, to: &str, mode| Call::Rename(from.into(), to.into(), mode);
    vec![
        (Call::Create("a/b".into(), Content::Directory, 0o755), add),
        (Call::Unlink("a/a".into()), remove),
        (Call::Link("a/a".into(), "b/b".into()), link),
        (Call::Link("b/a".into(), "a/b".into()), add),
        (rename("a/a", "b/b", RenameMode::Replace), remove),
        (rename("b/a", "a/a", RenameMode::Replace), remove),
        (rename("b/a", "a/a", RenameMode::Exchange), remove),
        (rename("b/a", "a/b", RenameMode::Replace), add),
        (change(Change::Write(0, b"new".into())), write),
        (change(Change::Truncate(1)), write),
        (change(Change::Chmod(0o640)), own),
        (change(Change::SetTime(1)), own),
        (change(Change::SetXattr("user.one", b"1".into(), XattrMode::Set)), write),
    ]
}

fn check(directory: Owned, file: Owned, own: Owned) {
    for (call, expected) in expectations(directory, file) {
        let scratch = Scratch::new();
        let mut config = scratch.config(1);
        (config.client_ids, config.stat_override) =
            (ClientIds::Own, Some(StatOverride::Containers));
        for (name, directory, file) in [("a", directory, file), ("b", own, own)] {
            directory.create(&config.lowers[0].join(name), &Content::Directory);
            file.create(
                &config.lowers[0].join(name).join("a"),
                &Content::File(name.repeat(3).into()),
            );
        }
        let mut client = Client::open(&config);
        assert_eq!(client.run(&call), expected, "{call:?} with {directory:?} and {file:?}");
        assert_eq!(client.changes().is_empty(), expected.is_err(), "{call:?}");
    }
}

#[test]
fn a_strangers_files_give_the_rights_of_group_or_others() {
    let own = Owned { uid: geteuid().as_raw(), gid: getegid().as_raw(), mode: 0o755 };
    let theirs = |mode| Owned { uid: STRANGER, gid: STRANGER, mode };
    let shared = |mode| Owned { gid: own.gid, ..theirs(mode) };
    for directory in
        [own, theirs(0o775), theirs(0o757), theirs(0o1777), shared(0o775), shared(0o757)]
    {
        for file in [own, theirs(0o664), theirs(0o646), theirs(0o662), shared(0o664), shared(0o646)]
        {
            check(directory, file, own);
        }
    }
}
