//! The private mount namespace that a view lives in.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{MountPropagationFlags, mount_bind_recursive, mount_change};
use rustix::process::{getegid, geteuid};

use crate::sys;

const NO_USER_NAMESPACES: &str = "cannot set up a user namespace, which `plyfs run` needs without \
    root. The sysctls user.max_user_namespaces, kernel.unprivileged_userns_clone and \
    kernel.apparmor_restrict_unprivileged_userns can forbid it, and so can a container's seccomp \
    profile; `plyfs mount` needs none";

/// Moves this process, which has no threads yet, to where it can mount unseen as the same user.
pub(super) fn enter() -> Result<()> {
    if sys::unshare_mounts(false).is_err() {
        enter_user_namespace().context(NO_USER_NAMESPACES)?;
    }
    // Mounts made outside still come in, and ours stay here.
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", one_way).context("cannot make the mount namespace private")
}

/// This process keeps its capabilities in there. The command loses them when it is executed.
fn enter_user_namespace() -> std::io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    sys::unshare_mounts(true)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))
}

/// Gives a view of the whole system the kernel's own filesystems, which no layer can hold.
pub(super) fn share_kernel_folders(root: &Path) -> Result<()> {
    for name in ["dev", "proc", "sys"] {
        let (outside, inside) = (Path::new("/").join(name), root.join(name));
        if outside.is_dir() {
            mount_bind_recursive(&outside, inside)
                .with_context(|| format!("cannot bind {outside:?} into the view"))?;
        }
    }
    Ok(())
}
