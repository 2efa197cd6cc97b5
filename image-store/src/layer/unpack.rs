//! Writing an image's tree as plain files.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use plyfs_host::sys;
use plyfs_layer_index::{Entry, FileKind, Index, Metadata};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;

use crate::error::Context;

/// Whose the files of an unpacked image are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owners {
    /// The image's users', which takes real root.
    Real,
    /// The caller's. Devices, and the attributes that need privileges, are left out.
    Squashed,
}

pub(crate) fn write_tree(index: &Index, root: &Path, owners: Owners) -> io::Result<()> {
    let mut writer = Writer { index, owners, links: HashMap::new(), buffer: vec![0; 1 << 20] };
    let mut folders = Vec::new();
    super::walk(index, |path, entry, metadata| {
        let path = root.join(path);
        writer.create(&path, entry, &metadata).at(&path)?;
        folders.extend(metadata.is_dir().then(|| (path, entry.clone(), metadata)));
        Ok(())
    })?;
    // Last and from the leaves, since modes, default ACLs and times all meet the writing of entries.
    folders
        .iter()
        .rev()
        .try_for_each(|(path, dir, metadata)| writer.describe(path, dir, metadata).at(path))
}

struct Writer<'a> {
    index: &'a Index,
    owners: Owners,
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
            FileKind::Symlink => symlink(self.index.read_link(entry)?, path)?,
            FileKind::CharDevice | FileKind::BlockDevice if self.owners == Owners::Squashed => {
                return Ok(());
            }
            _ => sys::make_node(path, metadata.kind, metadata.rdev)?,
        }
        if metadata.is_hard_linked() {
            self.links.insert(metadata.ino, path.into());
        }
        self.describe(path, entry, metadata)
    }

    fn copy_data(&mut self, entry: &Entry, file: &File, size: u64) -> io::Result<()> {
        let data = self.index.open_data(entry)?;
        let mut offset = 0;
        while let Some(stretch) = data.data_within(offset..size)? {
            let wanted = (stretch.end - stretch.start).min(self.buffer.len() as u64);
            let chunk = &mut self.buffer[..wanted as usize];
            if data.read_at(chunk, stretch.start)? < chunk.len() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if chunk.iter().any(|&byte| byte != 0) {
                file.write_all_at(chunk, stretch.start)?;
            }
            offset = stretch.start + wanted;
        }
        file.set_len(size)
    }

    /// The owner comes first, because changing it clears setuid bits and capabilities.
    fn describe(&self, path: &Path, entry: &Entry, metadata: &Metadata) -> io::Result<()> {
        if self.owners == Owners::Real {
            lchown(path, Some(metadata.uid), Some(metadata.gid))?;
        }
        for key in self.index.xattr_names(entry)? {
            let value = self.index.xattr(entry, &key)?;
            match rustix::fs::lsetxattr(path, &key, &value.unwrap_or_default(), XattrFlags::empty())
            {
                Err(Errno::PERM | Errno::INVAL) if self.owners == Owners::Squashed => {}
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
