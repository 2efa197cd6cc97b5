//! Finding files, and writing them durably.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempDir};

use crate::error::{Context, refuse};

pub(crate) const TEMPORARY_PREFIX: &str = ".plyfs-tmp-";

/// The path in an environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `path` with `~` as the home folder. A shell leaves that alone after `oci:` or `--store=`.
pub(crate) fn with_home(path: &Path) -> io::Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path.into()) };
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    let home = home.ok_or_else(|| refuse("there is no home folder for ~; write the whole path"))?;
    Ok(home.iter().chain(rest).collect())
}

/// What is at `path`, following symlinks. A failure to find out is an error.
pub(crate) fn find(path: &Path) -> io::Result<Option<Metadata>> {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    match path.metadata() {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => {
            Ok(None)
        }
        found => found.map(Some).at(path),
    }
}

pub(crate) fn exists(path: &Path) -> io::Result<bool> {
    Ok(find(path)?.is_some())
}

pub(crate) fn is_folder(path: &Path) -> io::Result<bool> {
    Ok(find(path)?.is_some_and(|found| found.is_dir()))
}

/// What `folder` holds, which is nothing if it is missing.
pub(crate) fn paths_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).if_there().at(folder)?.into_iter().flatten();
    entries.map(|entry| Ok(entry.at(folder)?.path())).collect()
}

/// Whether `folder` holds nothing that is somebody's.
pub(crate) fn is_vacant(folder: &Path) -> io::Result<bool> {
    Ok(paths_in(folder)?.iter().filter_map(|path| path.file_name()?.to_str().or(Some(""))).all(
        |name| name.starts_with(TEMPORARY_PREFIX) || ["lost+found", ".DS_Store"].contains(&name),
    ))
}

pub(crate) fn disk_space(path: &Path) -> io::Result<u64> {
    Ok(path.symlink_metadata().if_there().at(path)?.map_or(0, |file| file.blocks() * 512))
}

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    plyfs_host::sync_folder(folder).at(folder)
}

/// Makes a new folder's name durable, if the folder above it may be read.
pub(crate) fn sync_parent(folder: &Path) -> io::Result<()> {
    match folder.parent().map_or(Ok(()), sync_folder) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        other => other,
    }
}

/// A file that goes away unless it is given a name. Its mode is that of any new file.
pub(crate) fn temporary_in(folder: &Path) -> io::Result<NamedTempFile> {
    let mode = Permissions::from_mode(0o666);
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).permissions(mode).tempfile_in(folder)
}

/// For an image's data in a place where others can look.
pub(crate) fn private_folder_in(folder: &Path) -> io::Result<TempDir> {
    let mode = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).permissions(mode).tempdir_in(folder)
}

/// The same for one file. Whoever can read a disk or an index can read all in it, whatever its mode.
pub(crate) fn private_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, folder).at(folder)
}

/// Makes `file` the new `path`, durably and in one step.
pub(crate) fn replace(path: &Path, file: NamedTempFile) -> io::Result<()> {
    file.as_file().sync_all().at(path)?;
    file.persist(path).at(path)?;
    path.parent().map_or(Ok(()), sync_folder)
}

/// As [`replace`], by way of a new file in `scratch`.
pub(crate) fn replace_with(path: &Path, bytes: &[u8], scratch: &Path) -> io::Result<()> {
    replace(path, holding(bytes, scratch)?)
}

pub(crate) fn holding(bytes: &[u8], scratch: &Path) -> io::Result<NamedTempFile> {
    let mut file = temporary_in(scratch)?;
    file.write_all(bytes).map(|()| file)
}
