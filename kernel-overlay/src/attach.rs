//! The two ways to make the mount: the new mount API, and mount(2) where that falls short.

use std::ffi::{CString, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use plyfs_overlay::Config;
use rustix::fs::{CWD, Mode, OFlags, open};
use rustix::io::{Errno, Result};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags, UnmountFlags,
    fsconfig_create, fsconfig_set_fd, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen,
    mount, move_mount, unmount,
};

use crate::options::{Feature, escaped, joined};
use crate::{Error, SOURCE};

/// Starts the name of the empty layer that pads a single lower.
pub(crate) const PADDING_PREFIX: &str = "plyfs-empty-";
/// The longest string that fsconfig(2) takes.
const MAX_VALUE: usize = 255;
/// mount(2) cuts its options off after a page, without an error.
const MAX_JOINED: usize = 4095;

pub(crate) fn attach(
    config: &Config,
    features: &[Feature],
    mountpoint: &Path,
) -> std::result::Result<(), Error> {
    if config.upper.is_none() && config.lowers.len() == 1 {
        return attach_padded(config, features, mountpoint);
    }
    let mut details = String::new();
    let attached = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        through_context(&context, config, features, mountpoint)
            .inspect_err(|_| details = messages(&context))
    });
    // Before Linux 6.8 there is no `lowerdir+`, and seccomp filters may block the new calls.
    let attached = match attached {
        Err(first @ (Errno::NOSYS | Errno::PERM | Errno::INVAL)) => {
            match CString::new(joined(config, features).into_vec()) {
                Ok(options) if options.count_bytes() <= MAX_JOINED => {
                    let flags = flags(config).fold(MountFlags::empty(), |all, (old, _)| all | old);
                    mount(SOURCE, mountpoint, "overlay", flags, &*options)
                }
                _ => {
                    details += "the layers' paths are too long for mount(2), so shorten them; ";
                    Err(first)
                }
            }
        }
        other => other,
    };
    attached.map_err(|errno| Error::Refused {
        cause: errno.into(),
        details: details + "`dmesg` may say more",
    })
}

/// Without an upper the kernel wants two lowers, so an empty tmpfs goes under a single one.
fn attach_padded(
    config: &Config,
    features: &[Feature],
    mountpoint: &Path,
) -> std::result::Result<(), Error> {
    // Nothing may be created in the lower or hidden by the new mount.
    let covered = |dir: &Path| dir.starts_with(mountpoint) || dir.starts_with(&config.lowers[0]);
    let temp = std::env::temp_dir();
    let parent = if covered(&temp) { Path::new("/dev/shm") } else { &temp };
    let empty = tempfile::Builder::new()
        .prefix(PADDING_PREFIX)
        .tempdir_in(parent)
        .map_err(Error::io("create a folder in", parent))?;
    mount(SOURCE, empty.path(), "tmpfs", MountFlags::RDONLY, None)
        .map_err(Error::io("mount a tmpfs on", empty.path()))?;
    let mut padded = config.clone();
    padded.lowers.push(empty.path().into());
    let attached = attach(&padded, features, mountpoint);
    unmount(empty.path(), UnmountFlags::DETACH).map_err(Error::io("unmount", empty.path()))?;
    attached
}

fn through_context(
    context: &OwnedFd,
    config: &Config,
    features: &[Feature],
    mountpoint: &Path,
) -> Result<()> {
    fsconfig_set_string(context, "source", SOURCE)?;
    for (key, layers) in [("lowerdir+", &config.lowers), ("datadir+", &config.data_lowers)] {
        for layer in layers {
            set_layer(context, key, layer, layer.as_os_str())?;
        }
    }
    for (key, folder) in [("upperdir", &config.upper), ("workdir", &config.work)] {
        if let Some(folder) = folder {
            set_layer(context, key, folder, &escaped(folder))?;
        }
    }
    for &(name, value) in features {
        match value {
            Some(value) => fsconfig_set_string(context, name, value)?,
            None => fsconfig_set_flag(context, name)?,
        }
    }
    let mut attributes = MountAttrFlags::empty();
    for (_, flag) in flags(config) {
        match flag {
            NewFlag::Superblock(name) => fsconfig_set_flag(context, name)?,
            NewFlag::Mount(attribute) => attributes |= attribute,
        }
    }
    fsconfig_create(context)?;
    let detached = fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    let by_descriptor = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
    move_mount(detached, "", CWD, mountpoint, by_descriptor)
}

fn set_layer(context: &OwnedFd, key: &str, path: &Path, spelling: &OsStr) -> Result<()> {
    if spelling.len() <= MAX_VALUE {
        return fsconfig_set_string(context, key, spelling);
    }
    let folder = open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    fsconfig_set_fd(context, key, folder)
}

/// How the new mount API takes a generic flag.
enum NewFlag {
    Superblock(&'static str),
    Mount(MountAttrFlags),
}

/// The generic flags of `config`, each in the old and the new form.
fn flags(config: &Config) -> impl Iterator<Item = (MountFlags, NewFlag)> {
    use NewFlag::{Mount, Superblock};
    use {MountAttrFlags as New, MountFlags as Old};
    let given = config.flags;
    #[rustfmt::skip]
    let all = [
        (given.read_only, Old::RDONLY, Superblock("ro")),
        (given.sync, Old::SYNCHRONOUS, Superblock("sync")),
        (given.dir_sync, Old::DIRSYNC, Superblock("dirsync")),
        (given.lazy_time, Old::LAZYTIME, Superblock("lazytime")),
        (given.read_only, Old::RDONLY, Mount(New::MOUNT_ATTR_RDONLY)),
        (given.suid == Some(false), Old::NOSUID, Mount(New::MOUNT_ATTR_NOSUID)),
        (given.dev == Some(false), Old::NODEV, Mount(New::MOUNT_ATTR_NODEV)),
        (given.no_exec, Old::NOEXEC, Mount(New::MOUNT_ATTR_NOEXEC)),
        (given.no_atime, Old::NOATIME, Mount(New::MOUNT_ATTR_NOATIME)),
        (given.strict_atime, Old::STRICTATIME, Mount(New::MOUNT_ATTR_STRICTATIME)),
        (given.no_dir_atime, Old::NODIRATIME, Mount(New::MOUNT_ATTR_NODIRATIME)),
    ];
    all.into_iter().filter_map(|(wanted, old, new)| wanted.then_some((old, new)))
}

/// What the kernel has queued on `context`, each message followed by a semicolon.
fn messages(context: &OwnedFd) -> String {
    let mut all = String::new();
    let mut buffer = [0; 8192];
    while let Ok(length @ 2..) = rustix::io::read(context, &mut buffer) {
        // The first two bytes give the severity.
        all += String::from_utf8_lossy(&buffer[2..length]).trim_end();
        all += "; ";
    }
    all
}
