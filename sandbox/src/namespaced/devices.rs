//! The view's `/dev`: the devices that hold no files, on a tmpfs that cannot be changed.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::mount::{MountAttrFlags, MountFlags, mount, mount_bind_recursive};

use super::stage::{Stage, Tree, set_mode};
use crate::services::DEVICES;
use crate::sys;

/// Where `/dev` has the socket of a shared view's server.
pub(super) const SOCKET: &str = "plyfs";

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Returns `/dev` and `/dev/pts`. `/dev/shm` is left to be mounted on.
pub(super) fn make(stage: &mut Stage) -> Result<[(PathBuf, Tree); 2]> {
    let dev = stage.new_folder()?;
    sys::mount_tmpfs(&dev, c"mode=755")?;
    for folder in ["shm", "pts", "net"] {
        fs::create_dir(dev.join(folder))?;
        set_mode(&dev.join(folder), 0o755)?;
    }
    for pattern in DEVICES {
        for device in glob::glob(pattern)? {
            let device = device?;
            bind(&device, &dev.join(device.strip_prefix("/dev")?))?;
        }
    }
    // The caller's terminal is not among the new ones, and ttyname(3) must find it somewhere.
    let streams = [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()];
    if let Some(name) = streams.iter().find_map(|fd| rustix::termios::ttyname(fd, Vec::new()).ok())
    {
        bind(std::ffi::OsStr::from_bytes(name.as_bytes()).as_ref(), &dev.join("console"))?;
    }
    stage.socket.iter().try_for_each(|socket| bind(socket, &dev.join(SOCKET)))?;
    for (name, target) in LINKS {
        symlink(target, dev.join(name))?;
    }
    let terminals = stage.new_folder()?;
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount("devpts", &terminals, "devpts", flags, c"newinstance,ptmxmode=666,mode=620")?;
    // A device works on a read-only mount, where its mode cannot be changed.
    let dev = Tree::of(&dev)?.with(MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    Ok([("/dev".into(), dev), ("/dev/pts".into(), Tree::of(&terminals)?)])
}

fn bind(device: &Path, place: &Path) -> io::Result<()> {
    match device.is_dir() {
        true => fs::create_dir(place)?,
        false => drop(File::create(place)?),
    }
    Ok(mount_bind_recursive(device, place)?)
}
