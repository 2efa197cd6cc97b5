//! Errors with their circumstances, durable files and a pool of threads.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use tempfile::NamedTempFile;

pub(crate) const TEMPORARY_PREFIX: &str = ".plyfs-tmp-";

pub(crate) fn refuse(cause: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.to_string())
}

pub(crate) trait Context<T> {
    /// Says what the error is about.
    fn about(self, subject: impl Display) -> io::Result<T>;
    fn at(self, path: &Path) -> io::Result<T>;
    /// `None` if the error is that there is no such thing.
    fn if_there(self) -> io::Result<Option<T>>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn about(self, subject: impl Display) -> io::Result<T> {
        let blame = |error: io::Error| io::Error::new(error.kind(), format!("{subject}: {error}"));
        self.map_err(Into::into).map_err(blame)
    }

    fn at(self, path: &Path) -> io::Result<T> {
        self.about(format_args!("{path:?}"))
    }

    fn if_there(self) -> io::Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

/// The path in an environment variable, unless it is empty.
pub(crate) fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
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

pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).at(folder)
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

/// Runs `work` on each item, several at a time. The first error sets the flag that `work` gets.
pub(crate) fn in_parallel<T: Sync, R: Send + Sync>(
    items: &[T],
    work: impl Fn(&T, &AtomicBool) -> io::Result<R> + Sync,
) -> io::Result<Vec<R>> {
    // More than the cores of a small machine, because they wait for disks and networks.
    let threads = thread::available_parallelism().map_or(1, usize::from).clamp(4, 8);
    let (next, stop, failure) = (AtomicUsize::new(0), AtomicBool::new(false), OnceLock::new());
    let results: Vec<_> = items.iter().map(|_| OnceLock::new()).collect();
    let worker = || {
        while !stop.load(Relaxed) {
            let number = next.fetch_add(1, Relaxed);
            match items.get(number).map(|item| work(item, &stop)) {
                None => return,
                Some(Ok(result)) => drop(results[number].set(result)),
                Some(Err(error)) => {
                    failure.get_or_init(|| error);
                    stop.store(true, Relaxed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(items.len()) {
            // With fewer threads it only takes longer.
            drop(thread::Builder::new().spawn_scoped(scope, worker));
        }
        worker();
    });
    match failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(results.into_iter().filter_map(OnceLock::into_inner).collect()),
    }
}
