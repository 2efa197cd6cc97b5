//! What is mounted into an image that becomes a command's root.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use plyfs_overlay::Config;
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive};

use super::image_root::{KERNEL_FOLDERS, NETWORK_FILES};

const DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "fuse"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Mounts the kernel's folders in `root`, and copies of the host's network files, kept in `scratch`.
pub(super) fn furnish(root: &Path, scratch: &Path, config: &Config) -> Result<()> {
    // A symlink would be followed on the host.
    let shows = |path: &Path, is_kind: fn(&fs::Metadata) -> bool| {
        let path = root.join(path);
        path.canonicalize().is_ok_and(|real| real == path)
            && path.metadata().is_ok_and(|found| is_kind(&found))
    };
    for name in KERNEL_FOLDERS.map(Path::new) {
        let (outside, inside) = (Path::new("/").join(name), root.join(name));
        if shows(name, fs::Metadata::is_dir) && outside.is_dir() {
            match name == Path::new("dev") {
                true => fill_dev(&inside),
                false => mount_bind_recursive(outside, &inside).map_err(Into::into),
            }
            .with_context(|| format!("cannot set up /{} in the image", name.display()))?;
        }
    }
    for (number, name) in NETWORK_FILES.map(Path::new).into_iter().enumerate() {
        let is_users_own = config.upper.as_ref().is_some_and(|upper| upper.join(name).exists());
        if let Ok(text) = fs::read(Path::new("/").join(name))
            && shows(name, fs::Metadata::is_file)
            && !is_users_own
        {
            let copy = scratch.join(format!("network-{number}"));
            (fs::write(&copy, text).and_then(|()| set_mode(&copy, 0o644)))
                .and_then(|()| Ok(mount_bind(&copy, root.join(name))?))
                .with_context(|| format!("cannot set up /{} in the image", name.display()))?;
        }
    }
    Ok(())
}

fn fill_dev(dev: &Path) -> io::Result<()> {
    mount("plyfs", dev, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    let hosts = DEVICES.map(|name| (Path::new("/dev").join(name), name));
    // The caller's terminal is not among the new ones, and ttyname(3) must find it somewhere.
    let terminal = rustix::termios::ttyname(io::stdin(), Vec::new()).ok();
    let terminal = terminal.and_then(|path| Some((path.into_string().ok()?.into(), "console")));
    for (device, name) in hosts.into_iter().chain(terminal).filter(|(path, _)| path.exists()) {
        File::create(dev.join(name))?;
        mount_bind(device, dev.join(name))?;
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, dev.join(name))?;
    }
    fs::create_dir(dev.join("shm"))?;
    set_mode(&dev.join("shm"), 0o1777)?;
    fs::create_dir(dev.join("pts"))?;
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    Ok(mount("devpts", dev.join("pts"), "devpts", flags, c"newinstance,ptmxmode=666,mode=620")?)
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
}
