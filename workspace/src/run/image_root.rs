//! What a command needs beside an image's files to have them as its root.

use std::fs::{self, File, FileTimes, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use plyfs_overlay::{ChangeSet, Config, FileKind, Side};
use plyfs_sandbox::{KERNEL_FOLDERS, NETWORK_FILES, Scratch};
use rustix::io::Errno;

use super::container::Container;
use crate::layers;

/// Makes `config` keep the image's owners, and gives it a layer with the missing mount points.
pub(super) fn prepare(
    container: &Container,
    allowed: &[PathBuf],
    scratch: &Scratch,
    config: &mut Config,
) -> Result<()> {
    layers::image::keep_owners(config);
    let layer = scratch.folder("mount-points")?;
    add_mount_points(&layer, container, allowed, config)
        .context("cannot add mount points to the image")?;
    config.lowers.push(layer);
    Ok(())
}

/// Fills the empty `layer` with the mount points that the image lacks. As a lower layer, it keeps
/// them out of the changes.
fn add_mount_points(
    layer: &Path,
    container: &Container,
    allowed: &[PathBuf],
    config: &Config,
) -> Result<()> {
    layers::image::disinherit(layer)?;
    let mut lowers = config.clone();
    lowers.upper = None;
    let view = ChangeSet::open(&lowers)?;
    let tree = view.tree(Side::Before);
    let working_folder = container.folder_to_make();
    let mut wanted = Vec::from_iter(working_folder.map(|path| (path.into(), FileKind::Directory)));
    wanted.extend(KERNEL_FOLDERS.map(|path| (path.into(), FileKind::Directory)));
    wanted.extend(NETWORK_FILES.map(|path| (path.into(), FileKind::File)));
    let kind_of = |path: &Path| if path.is_dir() { FileKind::Directory } else { FileKind::File };
    wanted.extend(allowed.iter().map(|path| (path.clone(), kind_of(path))));
    wanted.extend(container.volumes.iter().map(|it| (it.path.clone(), kind_of(&it.host))));
    let mut covered = Vec::new();
    for (path, kind) in wanted {
        covered.extend(provide(layer, &view, &path, kind)?);
    }
    if let Some(folder) = working_folder.filter(|_| container.user.owner() != (0, 0)) {
        give_if_made(layer, &view, folder, container.user.owner(), config)?;
    }
    // These hide the attributes of the image's own folders.
    covered.sort();
    covered.dedup();
    for folder in covered.iter().rev() {
        let Some((entry, _)) = tree.resolve(folder)? else { continue };
        let Some(entry) = entry.beneath(config.lowers.len()) else { continue };
        let model = tree.metadata(&entry)?;
        let (path, mtime) = (layer.join(folder), model.mtime);
        for key in tree.xattr_names(&entry)? {
            let value = tree.xattr(&entry, &key)?.unwrap_or_default();
            let flags = rustix::fs::XattrFlags::empty();
            if let Err(error) = rustix::fs::setxattr(&path, &key, &value, flags) {
                tracing::warn!("{folder:?} shows without its attribute {key:?}: {error}");
            }
        }
        layers::image::resemble(&path, &model, config)?;
        let time = Duration::new(mtime.seconds.try_into().unwrap_or(0), mtime.nanoseconds);
        let time = UNIX_EPOCH.checked_add(time).unwrap_or(UNIX_EPOCH);
        File::open(path)?.set_times(FileTimes::new().set_accessed(time).set_modified(time))?;
    }
    layers::image::resemble(layer, &tree.metadata(&tree.root())?, config)
}

/// A working folder that the image lacks is its user's, as under podman.
fn give_if_made(
    layer: &Path,
    view: &ChangeSet<'_>,
    folder: &Path,
    owner: (u32, u32),
    config: &Config,
) -> Result<()> {
    let real = view.real_path(Side::Before, folder)?;
    if view.metadata(Side::Before, &real)?.is_some() || !layer.join(&real).is_dir() {
        return Ok(());
    }
    let mut model = view.tree(Side::Before).metadata(&view.tree(Side::Before).root())?;
    ((model.uid, model.gid), model.permissions) = (owner, 0o755);
    layers::image::resemble(&layer.join(real), &model, config)
}

/// Makes `path` in `layer` unless `view` has it, and returns the parents that it has there. It goes
/// where the image's symlinks lead.
fn provide(
    layer: &Path,
    view: &ChangeSet<'_>,
    path: &Path,
    kind: FileKind,
) -> Result<Vec<PathBuf>> {
    let real = match (kind, path.parent(), path.file_name()) {
        // A link in place of such a file mostly leads to a service of the system that the image was
        // built on, so the file covers it.
        (FileKind::File, Some(parent), Some(name)) => {
            view.real_path(Side::Before, parent).map(|parent| parent.join(name))
        }
        _ => view.real_path(Side::Before, path),
    };
    let path = match real {
        Err(error) if error.is(Errno::LOOP) => return Ok(Vec::new()),
        real => real?,
    };
    let kind_at = |path| view.metadata(Side::Before, path).map(|found| Some(found?.kind));
    let mut parents: Vec<_> = path.ancestors().skip(1).filter(|up| up.parent().is_some()).collect();
    parents.reverse();
    for parent in &parents {
        if kind_at(parent)?.is_some_and(|kind| kind != FileKind::Directory) {
            return Ok(Vec::new());
        }
    }
    match (kind, kind_at(&path)?) {
        (FileKind::File, None | Some(FileKind::Symlink)) | (FileKind::Directory, None) => {}
        _ => return Ok(Vec::new()),
    }
    for parent in &parents {
        make(&layer.join(parent), FileKind::Directory)?;
    }
    make(&layer.join(&path), kind)?;
    Ok(parents.into_iter().map(Path::to_owned).collect())
}

/// With the mode that podman gives, whatever the caller's umask.
fn make(path: &Path, kind: FileKind) -> io::Result<()> {
    let (made, mode) = match kind {
        FileKind::Directory => (fs::create_dir(path), 0o755),
        _ => (File::create_new(path).map(drop), 0o644),
    };
    match made {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
}
