//! An image's index and blobs, mounted with the kernel's EROFS driver to serve as a lower layer.
//!
//! The kernel opens every file while it mounts, so pruning the image later does no harm.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use plyfs_erofs::Image;
use plyfs_overlay::ImageFiles;
use rustix::fs::{CWD, FlockOperation, flock};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, unmount,
};
use tempfile::TempDir;

/// Starts the name of the folder around an image's root, which is named after the image.
const PREFIX: &str = "plyfs-image-";

/// An image's tree at a path that names the image. An overlay that is mounted over it keeps the
/// tree when this is dropped.
#[derive(Debug)]
pub struct ImageLower {
    root: PathBuf,
    parent: TempDir,
}

impl ImageLower {
    /// Mounts `image`, which takes real root, somewhere outside the folders `avoided`.
    pub fn mount(image: &ImageFiles, avoided: &[&Path]) -> io::Result<Self> {
        let temp = std::env::temp_dir();
        let is_covered = avoided.iter().any(|folder| temp.starts_with(folder));
        let place = if is_covered { Path::new("/dev/shm") } else { &temp };
        // Here the image's setuid programs and devices would work for anyone.
        let private = fs::Permissions::from_mode(0o700);
        let parent =
            tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(place)?;
        let root = parent.path().join(image.name.replace('/', "%"));
        fs::create_dir(&root)?;
        mount_image(image, &root)?;
        Ok(Self { root, parent })
    }

    /// The folder to give as the bottom layer.
    pub fn root(&self) -> &Path {
        &self.root
    }
}

impl Drop for ImageLower {
    fn drop(&mut self) {
        // Removing the folder would otherwise reach into the image.
        self.parent.disable_cleanup(unmount(&self.root, UnmountFlags::DETACH).is_err());
    }
}

/// Mounts `image` on `root`, which takes real root. Its setuid programs and devices work there.
pub fn mount_image(image: &ImageFiles, root: &Path) -> io::Result<()> {
    let index = Image::open(&image.index).map_err(io::Error::other)?;
    retry_on_intr(|| flock(index.file(), FlockOperation::LockShared))?;
    let blobs = index.blobs().map_err(io::Error::other)?;
    let mut files = vec![image.index.clone()];
    files.extend(blobs.iter().map(|blob| image.blobs.join(blob.file_name())));
    Ok(match mount_erofs(&files, root) {
        // Before Linux 6.12, or on a filesystem such as tmpfs.
        Err(Errno::NOTBLK) => mount_erofs(&LoopDevices::over(&files)?.0, root),
        other => other,
    }?)
}

/// The image that the path of a lower layer stands for.
pub(crate) fn name_in(lower: &Path) -> Option<String> {
    let (_, name) = lower.to_str()?.split_once(&format!("/{PREFIX}"))?;
    Some(name.split_once('/')?.1.replace('%', "/"))
}

/// The first of `files` is the index.
fn mount_erofs(files: &[PathBuf], root: &Path) -> rustix::io::Result<()> {
    let context = fsopen("erofs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (position, file) in files.iter().enumerate() {
        fsconfig_set_string(&context, if position == 0 { "source" } else { "device" }, file)?;
    }
    fsconfig_set_flag(&context, "ro")?;
    fsconfig_create(&context)?;
    let mount = fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
    move_mount(mount, "", CWD, root, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
}

/// Once dropped, each device lasts for as long as a mount uses it.
struct LoopDevices(Vec<PathBuf>);

impl LoopDevices {
    fn over(files: &[PathBuf]) -> io::Result<Self> {
        let mut devices = Self(Vec::new());
        for file in files {
            let device = losetup(&["--find", "--show", "--read-only"], [file])?;
            devices.0.push(device.trim_end().into());
        }
        Ok(devices)
    }
}

impl Drop for LoopDevices {
    fn drop(&mut self) {
        if let Some(Err(error)) = (!self.0.is_empty()).then(|| losetup(&["--detach"], &self.0)) {
            tracing::warn!("cannot release {:?}: {error}", self.0);
        }
    }
}

fn losetup<'a>(flags: &[&str], paths: impl IntoIterator<Item = &'a PathBuf>) -> io::Result<String> {
    let output = Command::new("losetup").args(flags).args(paths).stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| io::Error::other(format!("cannot run losetup: {error}")))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim_end())),
    }
}
