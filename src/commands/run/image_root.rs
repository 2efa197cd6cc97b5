//! What a command needs beside an image's files to have them as its root.

use std::ffi::OsString;
use std::fs::{self, File, FileTimes};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use plyfs_image_store::Image;
use plyfs_layer_index::Index;
use plyfs_overlay::{Config, FileKind};
use rustix::mount::{MountFlags, mount, mount_bind, mount_bind_recursive};

use crate::image_layer;

const KERNEL_FOLDERS: [&str; 3] = ["dev", "proc", "sys"];
const NETWORK_FILES: [&str; 2] = ["etc/resolv.conf", "etc/hosts"];
const DEVICES: [&str; 7] = ["null", "zero", "full", "random", "urandom", "tty", "fuse"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// `given`, or else the image's entrypoint and arguments.
pub(super) fn command(image: &Image, given: &[OsString]) -> Result<Vec<OsString>> {
    let own = image.process.entrypoint.iter().chain(&image.process.cmd).map(OsString::from);
    let words = if given.is_empty() { own.collect() } else { given.to_vec() };
    ensure!(
        !words.is_empty(),
        "the image {:?} names no command; give one after `--`",
        image.files.name
    );
    Ok(words)
}

/// A later value replaces an earlier one.
pub(super) fn environment(image: &Image) -> Vec<(OsString, OsString)> {
    let own = image.process.env.iter().filter_map(|item| item.split_once('='));
    let all = [("PATH", DEFAULT_PATH), ("HOME", "/root")].into_iter().chain(own);
    let all = all.map(|(name, value)| (name.into(), value.into()));
    all.chain(env::var_os("TERM").map(|value| ("TERM".into(), value))).collect()
}

pub(super) fn working_folder(image: &Image) -> PathBuf {
    Path::new("/").join(&image.process.working_dir)
}

/// Fills the empty `layer` with the mount points that `image` lacks. As a lower layer, it keeps
/// them out of the changes.
pub(super) fn add_mount_points(layer: &Path, image: &Image, config: &Config) -> Result<()> {
    let tree = image_layer::open(&image.files)?;
    let mut wanted = vec![(working_folder(image), FileKind::Directory)];
    wanted.extend(KERNEL_FOLDERS.map(|path| (path.into(), FileKind::Directory)));
    wanted.extend(NETWORK_FILES.map(|path| (path.into(), FileKind::File)));
    let mut covered = Vec::new();
    for (path, kind) in wanted {
        covered.extend(provide(layer, &tree, &path, kind)?);
    }
    // These hide the attributes of the image's own folders.
    covered.sort();
    for folder in covered.iter().rev() {
        let Some((entry, model)) = tree.resolve(folder)? else { continue };
        let (path, mtime) = (layer.join(folder), model.mtime);
        for key in tree.xattr_names(&entry)? {
            let value = tree.xattr(&entry, &key)?.unwrap_or_default();
            let flags = rustix::fs::XattrFlags::empty();
            if let Err(error) = rustix::fs::setxattr(&path, &key, &value, flags) {
                tracing::warn!("{folder:?} shows without its attribute {key:?}: {error}");
            }
        }
        image_layer::resemble(&path, &model, config)?;
        let time = Duration::new(mtime.seconds.try_into().unwrap_or(0), mtime.nanoseconds);
        let time = UNIX_EPOCH.checked_add(time).unwrap_or(UNIX_EPOCH);
        File::open(path)?.set_times(FileTimes::new().set_accessed(time).set_modified(time))?;
    }
    image_layer::resemble(layer, &tree.metadata(&tree.root())?, config)
}

/// Makes `path` in `layer` unless `tree` has it, and returns the parents that it has there.
fn provide(layer: &Path, tree: &Index, path: &Path, kind: FileKind) -> Result<Vec<PathBuf>> {
    let path = path.strip_prefix("/").unwrap_or(path);
    if path.components().any(|part| !matches!(part, Component::Normal(_))) {
        return Ok(Vec::new());
    }
    let kind_at = |path| Ok::<_, anyhow::Error>(tree.resolve(path)?.map(|(_, found)| found.kind));
    let parents: Vec<_> = path.ancestors().skip(1).filter(|up| up.parent().is_some()).collect();
    for parent in &parents {
        if kind_at(parent)?.is_some_and(|kind| kind != FileKind::Directory) {
            return Ok(Vec::new());
        }
    }
    match (kind, kind_at(path)?) {
        // Such a link mostly leads to a service of the system that the image was built on.
        (FileKind::File, None | Some(FileKind::Symlink)) => {
            fs::create_dir_all(layer.join(parents[0]))?;
            File::create(layer.join(path))?;
        }
        (FileKind::Directory, None) => fs::create_dir_all(layer.join(path))?,
        _ => return Ok(Vec::new()),
    }
    Ok(parents.into_iter().map(Path::to_owned).collect())
}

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
            match name == "dev" {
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
