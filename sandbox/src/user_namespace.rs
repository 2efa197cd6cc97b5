//! Getting the right to mount, in a mount namespace that nobody else sees.

use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::UnshareFlags;

use crate::subordinate::Mapper;
use crate::{Identity, sys};

const NO_USER_NAMESPACES: &str = "a user namespace is refused (see the sysctls \
    user.max_user_namespaces and kernel.unprivileged_userns_clone; on Ubuntu install the AppArmor \
    profile of plyfs's .deb; in a container allow `unshare` in its seccomp profile)";

/// Moves this process, which has no threads yet, to where it can mount unseen. It keeps its
/// capabilities in there. Returns what the user should be told, if anything.
pub fn enter_namespace(identity: Identity) -> Result<Option<String>> {
    let remark = match sys::unshare(UnshareFlags::NEWNS) {
        Ok(()) => None,
        Err(_) => enter_user_namespace(identity).context(NO_USER_NAMESPACES)?,
    };
    // Mounts made outside still come in, and ours stay here. AppArmor lets the steps above pass.
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", one_way).context(NO_USER_NAMESPACES)?;
    Ok(remark)
}

fn enter_user_namespace(identity: Identity) -> io::Result<Option<String>> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let mapper = (identity == Identity::Root).then(|| Mapper::start(uid, gid)).flatten();
    sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    let remark = mapper.map_or(Ok(None), Mapper::finish)?;
    map_own_ids(uid, gid, identity)?;
    Ok(remark)
}

/// Makes a plain user the root of a user namespace that has no other id.
pub fn become_root() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    map_own_ids(uid, gid, Identity::Root)
}

/// Maps the ids that this process had outside its new user namespace, unless a table is filled.
fn map_own_ids(uid: u32, gid: u32, identity: Identity) -> io::Result<()> {
    if fs::read("/proc/self/gid_map")?.is_empty() {
        fs::write("/proc/self/setgroups", "deny")?;
    }
    for (table, id) in [("/proc/self/uid_map", uid), ("/proc/self/gid_map", gid)] {
        if fs::read(table)?.is_empty() {
            fs::write(
                table,
                format!("{} {id} 1", if identity == Identity::Root { 0 } else { id }),
            )?;
        }
    }
    Ok(())
}
