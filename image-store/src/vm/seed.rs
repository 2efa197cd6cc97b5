//! What a new upper disk holds, in the form that the guest's overlayfs reads as root.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use mkext4::{FsBuilder, InodeHandle, Meta, ROOT, SparseSeg, SpecialKind};
use plyfs_erofs::Image;
use plyfs_host::Contents;
use plyfs_layer_index::{Device, Entry, FileKind, Index, Metadata, Namespace, Rules};
use plyfs_overlay::{ChangeSet, Side, Step};

use super::data_ranges;
use crate::error::{Context, refuse};
use crate::layer::owners::{with_image_owner, xattrs_of};

pub(super) struct Seeder<'a, 'b> {
    builder: &'b mut FsBuilder,
    directories: HashMap<PathBuf, InodeHandle>,
    linked: HashMap<(Device, u64), InodeHandle>,
    root_owner: (u32, u32),
    guest: Rules,
    data: Vec<Data<'a>>,
}

/// A file whose data is still to be written.
pub(super) struct Data<'a> {
    pub(super) file: InodeHandle,
    index: &'a Index,
    entry: Entry,
    ranges: Vec<Range<u64>>,
}

impl<'a, 'b> Seeder<'a, 'b> {
    /// The merged root shows the attributes of `upper`, so that gets those of the image's root.
    pub(super) fn new(builder: &'b mut FsBuilder, image: &Image) -> io::Result<Self> {
        let root = image.root()?;
        let (metadata, mut guest) = (root.metadata(), Rules::default());
        guest.namespace = Namespace::Trusted;
        let upper = builder.mkdir(ROOT, "upper", meta(&metadata)).map_err(refuse)?;
        for (key, value) in image.xattrs(&root)? {
            set_xattr(builder, upper, &key, &value)?;
        }
        let (directories, root_owner) =
            ([(PathBuf::new(), upper)].into(), (metadata.uid, metadata.gid));
        Ok(Self {
            builder,
            directories,
            linked: HashMap::new(),
            root_owner,
            guest,
            data: Vec::new(),
        })
    }

    pub(super) fn add_all(&mut self, changes: &'a ChangeSet<'_>) -> io::Result<()> {
        let mut steps = changes.steps(None)?.into_iter().peekable();
        while let Some(step) = steps.next() {
            match (step, steps.peek()) {
                (Step::Delete(path), Some(Step::Put(next, ..))) if path == *next => {}
                (Step::Delete(path), _) => self.add_whiteout(&path).at(&path)?,
                (Step::Put(path, entry, metadata), _) => {
                    self.add(changes.tree(Side::After), &path, entry, metadata).at(&path)?
                }
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Vec<Data<'a>> {
        self.data
    }

    fn add_whiteout(&mut self, path: &Path) -> io::Result<()> {
        let ((dir, name), kind) = (self.place(path)?, SpecialKind::Char { major: 0, minor: 0 });
        self.builder.mknod(dir, name, Meta::new(0, 0, 0, (0, 0)), kind).map(drop).map_err(refuse)
    }

    fn add(
        &mut self,
        index: &'a Index,
        path: &Path,
        entry: Entry,
        metadata: Metadata,
    ) -> io::Result<()> {
        let mut metadata = with_image_owner(index, &entry, metadata)?;
        let identity = (metadata.filesystem, metadata.ino);
        let inode = if let Some(&root) = self.directories.get(path) {
            // A host folder's root is its maker's, whoever owns the image's.
            (metadata.uid, metadata.gid) = self.root_owner;
            self.builder.set_meta(root, meta(&metadata)).map(|()| root).map_err(refuse)?
        } else if let Some(&first) = self.linked.get(&identity) {
            let (dir, name) = self.place(path)?;
            return self.builder.hardlink(dir, name, first).map_err(refuse);
        } else {
            self.make(index, path, &entry, &metadata)?
        };
        if metadata.is_dir() {
            self.directories.insert(path.into(), inode);
        } else if metadata.is_hard_linked() {
            self.linked.insert(identity, inode);
        }
        for (name, value) in xattrs_of(index, &entry)? {
            set_xattr(self.builder, inode, &self.guest.stored_name(&name), &value)?;
        }
        Ok(())
    }

    fn make(
        &mut self,
        index: &'a Index,
        path: &Path,
        entry: &Entry,
        metadata: &Metadata,
    ) -> io::Result<InodeHandle> {
        let ((dir, name), meta, Device { major, minor }) =
            (self.place(path)?, meta(metadata), metadata.rdev);
        let made = match metadata.kind {
            FileKind::Directory => self.builder.mkdir(dir, name, meta),
            FileKind::Symlink => {
                self.builder.symlink(dir, name, text(&index.read_link(entry)?)?, meta)
            }
            FileKind::Fifo => self.builder.mknod(dir, name, meta, SpecialKind::Fifo),
            FileKind::Socket => self.builder.mknod(dir, name, meta, SpecialKind::Socket),
            FileKind::CharDevice => {
                self.builder.mknod(dir, name, meta, SpecialKind::Char { major, minor })
            }
            FileKind::BlockDevice => {
                self.builder.mknod(dir, name, meta, SpecialKind::Block { major, minor })
            }
            FileKind::File => {
                let ranges = data_ranges(&index.open_data(entry)?, metadata.size)?;
                let made =
                    self.builder.file_sparse(dir, name, meta, &segments(&ranges, metadata.size));
                if let (Ok(file), false) = (&made, ranges.is_empty()) {
                    self.data.push(Data { file: *file, index, entry: entry.clone(), ranges });
                }
                made
            }
        };
        made.map_err(refuse)
    }

    fn place<'p>(&self, path: &'p Path) -> io::Result<(InodeHandle, &'p str)> {
        let dir = path.parent().and_then(|parent| self.directories.get(parent));
        let dir = dir.ok_or_else(|| refuse("its directory is not among the changes"))?;
        Ok((*dir, text(path.file_name().unwrap_or_default())?))
    }
}

impl Data<'_> {
    /// The data of all ranges, back to back.
    pub(super) fn reader(&self) -> io::Result<impl Read + use<>> {
        let ranges = self.ranges.iter().rev().cloned().collect();
        Ok(Ranges { contents: self.index.open_data(&self.entry)?, ranges })
    }
}

struct Ranges {
    contents: Contents,
    /// Last first.
    ranges: Vec<Range<u64>>,
}

impl Read for Ranges {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(range) = self.ranges.last_mut() else { return Ok(0) };
        let length = (range.end - range.start).min(buffer.len() as u64) as usize;
        let count = self.contents.read_at(&mut buffer[..length], range.start)?;
        range.start += count as u64;
        self.ranges.pop_if(|range| range.is_empty());
        Ok(count)
    }
}

fn segments(ranges: &[Range<u64>], size: u64) -> Vec<SparseSeg> {
    let (mut segments, mut end) = (Vec::new(), 0);
    for range in ranges {
        segments.extend((range.start > end).then(|| SparseSeg::Hole(range.start - end)));
        segments.push(SparseSeg::Data(range.end - range.start));
        end = range.end;
    }
    segments.extend((size > end).then(|| SparseSeg::Hole(size - end)));
    segments
}

fn meta(metadata: &Metadata) -> Meta {
    // The kernel clamps to ext4's range too.
    let seconds = metadata.mtime.seconds.clamp(i32::MIN.into(), (1 << 34) - 1 - (1 << 31));
    let mtime = (seconds, metadata.mtime.nanoseconds);
    Meta::new(metadata.permissions as u16, metadata.uid, metadata.gid, mtime)
}

fn set_xattr(
    builder: &mut FsBuilder,
    inode: InodeHandle,
    name: &OsStr,
    value: &[u8],
) -> io::Result<()> {
    let acl = name.as_bytes().starts_with(b"system.posix_acl_").then(|| ext4_acl(value));
    builder.set_xattr(inode, text(name)?, acl.as_deref().unwrap_or(value)).map_err(refuse)
}

/// ext4 has a version of its own, and stores an id only in the entries of named users and groups.
fn ext4_acl(acl: &[u8]) -> Vec<u8> {
    const NAMED: [u8; 2] = [0x02, 0x08];
    let entries = acl.get(4..).unwrap_or_default().chunks_exact(8);
    let entries =
        entries.flat_map(|entry| if NAMED.contains(&entry[0]) { entry } else { &entry[..4] });
    1_u32.to_le_bytes().iter().chain(entries).copied().collect()
}

fn text(name: &OsStr) -> io::Result<&str> {
    let unfit = || {
        refuse(format_args!(
            "a new disk takes only UTF-8 names, not {name:?}; `plyfs commit` takes any"
        ))
    };
    name.to_str().ok_or_else(unfit)
}
