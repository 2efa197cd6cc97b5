//! Who `USER[:GROUP]` is in an image, by podman's rules.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::terminal;
use plyfs_sandbox::Credentials;

pub(super) struct User {
    /// As it was written.
    name: String,
    ids: Credentials,
    /// `None` if the image does not know the user.
    pub home: Option<PathBuf>,
}

impl User {
    /// `passwd` and `group` are the texts of those files. An empty `name` means root.
    pub(super) fn find(name: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, own_group) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
        let user = if user.is_empty() { "0" } else { user };
        let entry = entry_in(passwd, user);
        // Root needs no entry, so that `--user root` works in any image.
        let uid = entry.as_ref().map_or(if user == "root" { "0" } else { user }, |entry| entry[2]);
        let uid = number(uid).with_context(|| format!("its /etc/passwd has no user {user:?}"))?;
        let gid = match own_group.filter(|name| !name.is_empty()) {
            Some(name) => number(entry_in(group, name).map_or(name, |entry| entry[2]))
                .with_context(|| format!("its /etc/group has no group {name:?}"))?,
            None => entry.as_ref().and_then(|entry| number(entry[3])).unwrap_or(0),
        };
        // Naming a group leaves out all the others.
        let member = entry.as_ref().map(|entry| entry[0]).filter(|_| own_group.is_none());
        let others = entries(group).filter(|it| it[3].split(',').any(|name| Some(name) == member));
        let mut groups: Vec<_> = others.filter_map(|entry| number(entry[2])).chain([gid]).collect();
        groups.sort_unstable();
        groups.dedup();
        let home = entry.map(|entry| entry[5]).or((uid == 0).then_some("/root")).map(Into::into);
        Ok(Self { name: name.into(), ids: Credentials { uid, gid, groups: Some(groups) }, home })
    }

    pub(super) fn owner(&self) -> (u32, u32) {
        (self.ids.uid, self.ids.gid)
    }

    /// The ids to run with, in the user namespace that this process has entered.
    pub(super) fn credentials(&self) -> Result<Credentials> {
        let read = |name| fs::read_to_string(format!("/proc/self/{name}"));
        let (users, groups, mut ids) = (read("uid_map")?, read("gid_map")?, self.ids.clone());
        for (kind, id, map) in [("user", ids.uid, &users), ("group", ids.gid, &groups)] {
            if !maps(map, id) {
                bail!(
                    "cannot run as {:?}, since the {kind} id {id} is not mapped for you; install \
                     newuidmap and get enough subordinate ids in /etc/subuid and /etc/subgid, or \
                     give --user root",
                    self.name
                );
            }
        }
        let mut wanted = ids.groups.take().unwrap_or_default();
        let lacking: Vec<_> = wanted.extract_if(.., |id| !maps(&groups, *id)).collect();
        if !lacking.is_empty() && ids.uid != 0 {
            terminal::note(format_args!(
                "going on without the groups {lacking:?}, which are not mapped"
            ));
        }
        let may_set = read("setgroups")?.trim() != "deny";
        ensure!(
            may_set || ids.uid == 0,
            "cannot run as {:?}, since this user namespace forbids changing groups; give --user root",
            self.name
        );
        Ok(Credentials { groups: may_set.then_some(wanted), ..ids })
    }
}

/// The first six fields of each line, of which the first is a name and the third its id.
fn entries(table: &str) -> impl Iterator<Item = [&str; 6]> {
    let lines =
        table.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| {
        let mut fields = line.split(':');
        [(); 6].map(|()| fields.next().unwrap_or_default())
    })
}

/// A number means that id, even if it is also a name.
fn entry_in<'a>(table: &'a str, wanted: &str) -> Option<[&'a str; 6]> {
    let id = number(wanted);
    entries(table)
        .find(|entry| if id.is_some() { number(entry[2]) == id } else { entry[0] == wanted })
}

/// To the kernel, the highest id means "leave it as it is".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// Each line of `map` has the first id inside, the first outside, and a count.
fn maps(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}
