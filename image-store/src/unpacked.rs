//! Images as plain folders, for kernel overlayfs where it cannot mount EROFS.
//!
//! A folder appears by one rename, and is shared by all later mounts. It is named after its index,
//! so it goes when that has gone.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use plyfs_layer_index::{Entry, FileKind, ImageFiles, Index, Layers, Metadata, Rules};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

const FOLDER: &str = "unpacked";
const DESCRIPTORS: usize = 64;

/// An image's tree in the store. It is not pruned while this is held.
pub struct Unpacked {
    /// The image's root.
    pub root: PathBuf,
    _image: Index,
}

impl Unpacked {
    /// Finds the tree of `image`, or calls `announce` and writes it. Without `real_owners` all its
    /// files are the caller's, and it lacks devices and the attributes that need privileges.
    pub fn of(image: &ImageFiles, real_owners: bool, announce: impl FnOnce()) -> io::Result<Self> {
        let mut layers = Layers::default();
        layers.image = Some(image.clone());
        let index =
            Index::open(&layers, Rules::default(), DESCRIPTORS).map_err(io::Error::other)?;
        let store = image.blobs.parent().ok_or(ErrorKind::InvalidInput)?;
        let home = store.join(FOLDER).join(image.index.file_name().unwrap_or_default());
        let root = home.join(if real_owners { "owned" } else { "squashed" });
        if !root.exists() {
            fs::create_dir_all(&home)?;
            // It holds setuid files and devices.
            fs::set_permissions(&home, Permissions::from_mode(0o700))?;
            let lock = File::open(&home)?;
            lock.lock()?;
            if !root.exists() {
                announce();
                let partial = home.join("partial");
                remove_tree(&partial)?;
                let written = write_tree(&index, &partial, real_owners)
                    .and_then(|()| sys::sync_filesystem(&lock))
                    .and_then(|()| fs::rename(&partial, &root));
                written.or_else(|error| remove_tree(&partial).and(Err(error)))?;
            }
        }
        Ok(Self { root, _image: index })
    }
}

/// Removes the trees whose index has left the folder `indexes`, except under a kernel mount.
pub(crate) fn prune(store: &Path, indexes: &Path) -> io::Result<()> {
    let homes = match fs::read_dir(store.join(FOLDER)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        homes => homes?,
    };
    for home in homes {
        let home = home?;
        if !indexes.join(home.file_name()).exists() && !is_mounted(&home.file_name()) {
            // First out of sight, so that no mount takes half of it for the whole.
            for tree in ["partial", "owned", "squashed"].map(|name| home.path().join(name)) {
                match fs::rename(tree, home.path().join("partial")) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    moved => moved.and_then(|()| remove_tree(&home.path().join("partial")))?,
                }
            }
            fs::remove_dir(home.path())?;
        }
    }
    Ok(())
}

/// A kernel mount has no process to hold a lock, but every mount table that has it names its layers.
fn is_mounted(name: &OsStr) -> bool {
    let name = format!("/{FOLDER}/{}/", name.display());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes
        .filter_map(|process| fs::read(process.path().join("mountinfo")).ok())
        .any(|table| String::from_utf8_lossy(&table).contains(&name))
}

/// Also where modes forbid it.
fn remove_tree(root: &Path) -> io::Result<()> {
    let mut pending = Vec::from_iter(root.exists().then(|| root.to_owned()));
    if pending.is_empty() {
        return Ok(());
    }
    while let Some(folder) = pending.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            pending.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    fs::remove_dir_all(root)
}

fn write_tree(index: &Index, root: &Path, real_owners: bool) -> io::Result<()> {
    let mut writer = Writer { index, real_owners, links: HashMap::new(), buffer: vec![0; 1 << 20] };
    fs::create_dir(root)?;
    let metadata = index.metadata(&index.root()).map_err(io::Error::other)?;
    let (mut pending, mut folders) = (vec![(root.to_owned(), index.root(), metadata)], Vec::new());
    while let Some((path, dir, metadata)) = pending.pop() {
        for (_, name) in index.names(&dir, 0).map_err(io::Error::other)? {
            let Some((entry, metadata)) = index.lookup(&dir, name).map_err(io::Error::other)?
            else {
                continue;
            };
            let path = path.join(name);
            writer.create(&path, &entry, &metadata).map_err(at(&path))?;
            pending.extend(metadata.is_dir().then_some((path, entry, metadata)));
        }
        folders.push((path, dir, metadata));
    }
    // Last and from the leaves, since modes, default ACLs and times all meet the writing of entries.
    folders.iter().rev().try_for_each(|(path, dir, metadata)| {
        writer.describe(path, dir, metadata).map_err(at(path))
    })
}

fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write {path:?}: {error}"))
}

struct Writer<'a> {
    index: &'a Index,
    real_owners: bool,
    /// The first name of each hard-linked file, by inode number.
    links: HashMap<u64, PathBuf>,
    buffer: Vec<u8>,
}

impl Writer<'_> {
    fn create(&mut self, path: &Path, entry: &Entry, metadata: &Metadata) -> io::Result<()> {
        if let Some(first) = self.links.get(&metadata.ino) {
            return fs::hard_link(first, path);
        }
        match metadata.kind {
            FileKind::Directory => return fs::create_dir(path),
            FileKind::File => self.copy_data(entry, &File::create_new(path)?, metadata.size)?,
            FileKind::Symlink => {
                symlink(self.index.read_link(entry).map_err(io::Error::other)?, path)?;
            }
            FileKind::CharDevice | FileKind::BlockDevice if !self.real_owners => return Ok(()),
            _ => sys::make_special(path, metadata)?,
        }
        if metadata.is_hard_linked() {
            self.links.insert(metadata.ino, path.into());
        }
        self.describe(path, entry, metadata)
    }

    fn copy_data(&mut self, entry: &Entry, file: &File, size: u64) -> io::Result<()> {
        let data = self.index.open_data(entry).map_err(io::Error::other)?;
        for offset in (0..size).step_by(self.buffer.len()) {
            let wanted = (size - offset).min(self.buffer.len() as u64) as usize;
            let chunk = &mut self.buffer[..wanted];
            if data.read_at(chunk, offset).map_err(io::Error::other)? < wanted {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if chunk.iter().any(|&byte| byte != 0) {
                file.write_all_at(chunk, offset)?;
            }
        }
        file.set_len(size)
    }

    /// The owner comes first, because changing it clears setuid bits and capabilities.
    fn describe(&self, path: &Path, entry: &Entry, metadata: &Metadata) -> io::Result<()> {
        if self.real_owners {
            lchown(path, Some(metadata.uid), Some(metadata.gid))?;
        }
        for key in self.index.xattr_names(entry).map_err(io::Error::other)? {
            let value = self.index.xattr(entry, &key).map_err(io::Error::other)?;
            match rustix::fs::lsetxattr(path, &key, &value.unwrap_or_default(), XattrFlags::empty())
            {
                Err(Errno::PERM | Errno::INVAL) if !self.real_owners => {}
                set => set?,
            }
        }
        if metadata.kind != FileKind::Symlink {
            fs::set_permissions(path, Permissions::from_mode(metadata.permissions))?;
        }
        let time =
            Timespec { tv_sec: metadata.mtime.seconds, tv_nsec: metadata.mtime.nanoseconds.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

#[cfg(target_os = "linux")]
mod sys {
    use rustix::fs::{FileType, Mode};

    use super::*;

    pub(super) fn sync_filesystem(any: &File) -> io::Result<()> {
        Ok(rustix::fs::syncfs(any)?)
    }

    pub(super) fn make_special(path: &Path, metadata: &Metadata) -> io::Result<()> {
        let device = rustix::fs::makedev(metadata.rdev.major, metadata.rdev.minor);
        let kind = FileType::from_raw_mode(metadata.kind.mode_bits());
        Ok(rustix::fs::mknodat(CWD, path, kind, Mode::RUSR, device)?)
    }
}

/// Only kernel overlayfs needs these trees.
#[cfg(not(target_os = "linux"))]
mod sys {
    use super::*;

    pub(super) fn sync_filesystem(_: &File) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(super) fn make_special(_: &Path, _: &Metadata) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}
