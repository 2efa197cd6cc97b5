//! The private mount namespace that a view lives in.

use std::ffi::CStr;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{
    MountPropagationFlags, UnmountFlags, mount_bind_recursive, mount_change, unmount,
};
use rustix::process::{chdir, chroot, getegid, geteuid, pivot_root};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::image_root::KERNEL_FOLDERS;
use super::subordinate::Mapper;
use crate::sys;

const NO_USER_NAMESPACES: &str = "cannot set up a user namespace, which `plyfs run` needs without \
    root. The sysctls user.max_user_namespaces, kernel.unprivileged_userns_clone and \
    kernel.apparmor_restrict_unprivileged_userns can forbid it, and so can a container's seccomp \
    profile; `plyfs mount` needs none";

/// Moves this process, which has no threads yet, to where it can mount unseen. A plain user stays
/// the same user there, or with `as_root` becomes root, and has their subordinate ids too.
pub(crate) fn enter(as_root: bool) -> Result<()> {
    if sys::unshare_mounts(false).is_err() {
        enter_user_namespace(as_root).context(NO_USER_NAMESPACES)?;
    }
    // Mounts made outside still come in, and ours stay here.
    let one_way = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", one_way).context("cannot make the mount namespace private")
}

/// This process keeps its capabilities in there. Unless it is root, the command loses them.
fn enter_user_namespace(as_root: bool) -> std::io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let mapper = as_root.then(|| Mapper::start(uid, gid)).flatten();
    sys::unshare_mounts(true)?;
    mapper.map_or(Ok(()), Mapper::finish)?;
    sys::map_own_ids(uid, gid, as_root)
}

/// Makes `root` the root of a child that is about to execute. It allocates nothing.
pub(super) fn change_root(root: &CStr) -> std::io::Result<()> {
    // After chroot(2) the kernel would refuse the command user namespaces of its own.
    sys::unshare_mounts(false)?;
    chdir(root)?;
    match pivot_root(c".", c".") {
        Ok(()) => Ok(unmount(c".", UnmountFlags::DETACH)?),
        // The present root is an initramfs, or no mount.
        Err(_) => Ok(chroot(c".")?),
    }
}

/// Makes this thread and those that it starts store other owners in attributes, also for symlinks.
/// A subordinate id on a real file would mean nothing outside the namespace.
pub(super) fn give_up_chown() -> std::io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective.remove(CapabilitySet::CHOWN);
    Ok(set_capabilities(None, sets)?)
}

/// Gives a view of the whole system the kernel's own filesystems, which no layer can hold.
pub(super) fn share_kernel_folders(root: &Path) -> Result<()> {
    for name in KERNEL_FOLDERS {
        let (outside, inside) = (Path::new("/").join(name), root.join(name));
        if outside.is_dir() {
            mount_bind_recursive(&outside, inside)
                .with_context(|| format!("cannot bind {outside:?} into the view"))?;
        }
    }
    Ok(())
}
