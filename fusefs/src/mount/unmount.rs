//! Taking a mount away, without sending its server a request.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::io::Errno;

use crate::sys::{self, IfBusy};

/// Unmounts, through `fusermount3` if the process may not do so itself.
pub fn unmount(mountpoint: &Path, if_busy: IfBusy) -> io::Result<()> {
    match sys::unmount(mountpoint, if_busy) {
        Err(Errno::PERM) if cfg!(target_os = "macos") => {
            Err(io::Error::other("another user mounted it"))
        }
        Err(Errno::PERM) => fusermount(mountpoint, if_busy),
        other => Ok(other?),
    }
}

fn fusermount(mountpoint: &Path, if_busy: IfBusy) -> io::Result<()> {
    let mut command = Command::new("fusermount3");
    command.arg("-u").args((if_busy == IfBusy::Detach).then_some("-z")).arg("--").arg(mountpoint);
    let output = command.env("LC_ALL", "C").stdin(Stdio::null()).output().map_err(|error| {
        io::Error::other(format!("cannot run fusermount3; install the fuse3 package: {error}"))
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(()),
        false if complaint.contains("resource busy") => Err(ErrorKind::ResourceBusy.into()),
        false => Err(io::Error::other(complaint.trim_end())),
    }
}
