//! Reading an image. Nothing in it is trusted, and nothing is kept in memory.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::num::NonZeroU32;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use plyfs_host::{Device, Error, FileKind, Handle, Metadata, Result, Timestamp, is_plain_name};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::directory::Block;
use crate::format::*;
use crate::{Blob, Body, Extent, Inode, InodeId, Tree};

/// No real filesystem has this number.
const FILESYSTEM: Device = Device { major: u32::MAX, minor: 0 };

/// No block has room for more.
const ENTRIES_PER_BLOCK: u64 = BLOCK_SIZE / size_of::<Dirent>() as u64;

pub struct Image {
    file: Handle,
    path: PathBuf,
    size: u64,
    superblock: Superblock,
    /// That of a patch.
    base: Option<Box<Image>>,
}

/// An inode as it was read.
#[derive(Clone, Copy)]
pub struct Record {
    number: u64,
    kind: FileKind,
    raw: RawInode,
}

/// Where a directory's or a symlink's data lies. That is all that an open directory keeps.
#[derive(Clone, Copy)]
pub struct Span {
    inode: u64,
    size: u64,
    block: u32,
    /// How far behind the inode's start a last, partial block lies, if it is stored there.
    inline_at: Option<NonZeroU32>,
}

impl Record {
    pub fn entries(&self) -> Result<Span> {
        match self.kind {
            FileKind::Directory => Ok(self.span()),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    fn span(&self) -> Span {
        let Self { number: inode, raw, .. } = *self;
        let inline_at = NonZeroU32::new(self.length()).filter(|_| raw.format.get() == INLINE);
        Span { inode, size: raw.size.get(), block: raw.data.get(), inline_at }
    }

    /// With its attributes.
    fn length(&self) -> u32 {
        (size_of::<RawInode>() + self.raw.xattr_bytes()) as u32
    }

    pub fn metadata(&self) -> Metadata {
        let Self { number, kind, raw } = *self;
        let nanoseconds = raw.nanoseconds.get().min(999_999_999);
        let time = Timestamp { seconds: raw.seconds.get() as i64, nanoseconds };
        let is_device = matches!(kind, FileKind::CharDevice | FileKind::BlockDevice);
        Metadata {
            filesystem: FILESYSTEM,
            ino: number,
            kind,
            permissions: u32::from(raw.mode.get()) & 0o7777,
            nlink: raw.nlink.get(),
            uid: raw.uid.get(),
            gid: raw.gid.get(),
            rdev: Device::from_packed(if is_device { raw.data.get() } else { 0 }),
            size: raw.size.get(),
            blocks: raw.size.get().div_ceil(BLOCK_SIZE) * (BLOCK_SIZE / 512),
            block_size: BLOCK_SIZE as u32,
            atime: time,
            mtime: time,
            ctime: time,
        }
    }
}

impl Image {
    /// Opens an image, or a patch with its base.
    pub fn open(path: &Path) -> Result<Self> {
        let mut image = Self::open_with(path, FEATURE_PATCH)?;
        if image.superblock.required_features.get() & FEATURE_PATCH != 0 {
            let name =
                plain_tag(&image.read(0)?).ok_or_else(|| image.damaged("its base has no name"))?;
            image.base = Some(Self::open_with(&path.with_file_name(name + ".erofs"), 0)?.into());
        }
        Ok(image)
    }

    fn open_with(path: &Path, more_features: u32) -> Result<Self> {
        let opened = Handle::open_file(path).and_then(|file| Ok((file.metadata()?.size, file)));
        let (size, file) = opened.map_err(|errno| {
            Error::from(errno).during(format_args!("cannot open the image {path:?}"))
        })?;
        let mut image = Self {
            file,
            path: path.into(),
            size,
            superblock: zerocopy::FromZeros::new_zeroed(),
            base: None,
        };
        let superblock: Superblock = image.read(SUPERBLOCK_AT)?;
        if superblock.magic.get() != MAGIC || superblock.block_bits != BLOCK_BITS {
            return Err(image.damaged("its superblock is not one that plyfs writes"));
        }
        if superblock.required_features.get() & !(FEATURE_CHUNKS | FEATURE_DEVICES | more_features)
            != 0
        {
            let cause = "has an unknown EROFS feature; use a newer plyfs, or import it again";
            return Err(Error::because(Errno::IO, format!("the image {path:?} {cause}")));
        }
        if u64::from(superblock.blocks.get()) * BLOCK_SIZE > size {
            return Err(image.damaged("it is cut short"));
        }
        image.superblock = superblock;
        Ok(image)
    }

    pub fn file(&self) -> &Handle {
        &self.file
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What this is a patch on, if it is one.
    pub fn base(&self) -> Option<&Self> {
        self.base.as_deref()
    }

    /// In bytes. Joined with its blobs, they start here.
    pub fn size(&self) -> u64 {
        u64::from(self.superblock.blocks.get()) * BLOCK_SIZE
    }

    pub fn root(&self) -> Result<Record> {
        let root = self.record(self.first_number() + u64::from(self.superblock.root.get()))?;
        match root.kind {
            FileKind::Directory => Ok(root),
            _ => Err(self.damaged("its root is not a directory")),
        }
    }

    pub fn blob_count(&self) -> u16 {
        self.superblock.devices.get()
    }

    /// The blob of an [`Extent::device`].
    pub fn blob(&self, device: u16) -> Result<Blob> {
        if !(1..=self.blob_count()).contains(&device) {
            return Err(self.damaged("a file lies in a layer that it lacks"));
        }
        let slot = u64::from(self.superblock.device_table_slot.get()) + u64::from(device) - 1;
        let slot: DeviceSlot = self.read(slot * size_of::<DeviceSlot>() as u64)?;
        let tag = plain_tag(&slot.tag).ok_or_else(|| self.damaged("a layer has no valid name"))?;
        Ok(Blob { tag, blocks: slot.blocks.get() })
    }

    pub fn blobs(&self) -> Result<Vec<Blob>> {
        (1..=self.blob_count()).map(|device| self.blob(device)).collect()
    }

    pub fn lookup(&self, dir: &Record, name: &OsStr) -> Result<Option<Record>> {
        Ok(self.locate(&dir.entries()?, name)?.map(|(record, _)| record))
    }

    pub fn owner_of(&self, span: &Span) -> Result<Record> {
        self.record(span.inode)
    }

    /// Also says where the entry stands in `dir`, unless that takes more than 32 bits.
    pub fn locate(&self, dir: &Span, name: &OsStr) -> Result<Option<(Record, Option<u32>)>> {
        let damaged = || self.damaged("a directory is malformed");
        let (mut blocks, mut buffer) = (0..dir.size.div_ceil(BLOCK_SIZE), [0; BLOCK]);
        while !blocks.is_empty() {
            let middle = blocks.start.midpoint(blocks.end);
            let block =
                Block::parse(self.own_block(dir, middle, &mut buffer)?).ok_or_else(damaged)?;
            let mut entries = 0..block.len();
            while !entries.is_empty() {
                let probe = entries.start.midpoint(entries.end);
                let (other, number) = block.entry(probe).ok_or_else(damaged)?;
                match name.as_bytes().cmp(other) {
                    Ordering::Equal => {
                        let position = (middle * ENTRIES_PER_BLOCK + probe as u64).try_into().ok();
                        return Ok(Some((self.child(dir, number)?, position)));
                    }
                    Ordering::Less => entries.end = probe,
                    Ordering::Greater => entries.start = probe + 1,
                }
            }
            match entries.start {
                0 => blocks.end = middle,
                end if end == block.len() => blocks.start = middle + 1,
                _ => break,
            }
        }
        Ok(None)
    }

    /// Runs `action` on the name and inode at a position that [`locate`](Self::locate) gave.
    pub fn at<T>(
        &self,
        dir: &Span,
        position: u32,
        action: impl FnOnce(&OsStr, Record) -> T,
    ) -> Result<T> {
        let (position, mut buffer) = (u64::from(position), [0; BLOCK]);
        let block = Block::parse(self.own_block(dir, position / ENTRIES_PER_BLOCK, &mut buffer)?);
        let entry = block.and_then(|block| block.entry((position % ENTRIES_PER_BLOCK) as usize));
        let (name, number) = entry.ok_or_else(|| self.damaged("a directory is malformed"))?;
        Ok(action(OsStr::from_bytes(name), self.child(dir, number)?))
    }

    /// Calls `visit` with each name and its inode's number.
    pub fn list(&self, dir: &Span, mut visit: impl FnMut(&OsStr, u64)) -> Result<()> {
        self.list_with_kinds(dir, |name, number, _| visit(name, number))
    }

    fn list_with_kinds(
        &self,
        dir: &Span,
        mut visit: impl FnMut(&OsStr, u64, Option<FileKind>),
    ) -> Result<()> {
        let damaged = || self.damaged("a directory is malformed");
        let mut buffer = [0; BLOCK];
        for number in 0..dir.size.div_ceil(BLOCK_SIZE) {
            let block =
                Block::parse(self.own_block(dir, number, &mut buffer)?).ok_or_else(damaged)?;
            for entry in 0..block.len() {
                match block.entry(entry).ok_or_else(damaged)? {
                    (b"." | b"..", _) => {}
                    (name, inode)
                        if name.len() <= 255 && is_plain_name(OsStr::from_bytes(name)) =>
                    {
                        visit(OsStr::from_bytes(name), inode, block.kind(entry))
                    }
                    _ => return Err(damaged()),
                }
            }
        }
        Ok(())
    }

    pub fn link_target(&self, link: &Record) -> Result<OsString> {
        if link.kind != FileKind::Symlink {
            return Err(Errno::INVAL.into());
        }
        if !(1..BLOCK_SIZE).contains(&link.raw.size.get()) {
            return Err(self.damaged("a symlink has an impossible length"));
        }
        Ok(OsString::from_vec(self.own_block(&link.span(), 0, &mut [0; BLOCK])?.into()))
    }

    pub fn xattrs(&self, record: &Record) -> Result<BTreeMap<OsString, Vec<u8>>> {
        let mut bytes = vec![0; record.raw.xattr_bytes()];
        let (holder, at) = self.place(record.number);
        holder.fill(&mut bytes, at + size_of::<RawInode>() as u64)?;
        let (mut rest, mut xattrs) =
            (bytes.get(XATTR_HEADER..).unwrap_or_default(), BTreeMap::new());
        while !rest.is_empty() {
            let (name, value) =
                take_xattr(&mut rest).ok_or_else(|| self.damaged("an attribute is malformed"))?;
            xattrs.insert(name, value);
        }
        Ok(xattrs)
    }

    /// Where a regular file's data lies.
    pub fn extent(&self, file: &Record) -> Result<Extent> {
        let (size, data) = (file.raw.size.get(), file.raw.data.get());
        match (file.kind, file.raw.format.get()) {
            (FileKind::File, PLAIN) => Ok(Extent { device: 0, block: data, size }),
            (FileKind::File, CHUNKED) if data & !CHUNK_BITS_MASK == CHUNKS_NAME_DEVICES => {
                let (holder, at) = self.place(file.number);
                let tail = at + u64::from(file.length());
                let first: Chunk = holder.read(tail.next_multiple_of(size_of::<Chunk>() as u64))?;
                Ok(Extent { device: first.device.get(), block: first.block.get(), size })
            }
            (FileKind::File, _) => Err(self.damaged("a file has an unknown layout")),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// The whole tree, to be changed and written again.
    pub fn to_tree(&self) -> Result<Tree> {
        self.load(|_| true)
    }

    /// The tree, in which the inodes that are not `wanted` stay [in the base](Body::InBase).
    pub(crate) fn load(&self, wanted: impl Fn(u64) -> bool) -> Result<Tree> {
        let (mut tree, root) = (Tree::default(), self.root()?);
        tree[Tree::ROOT] = self.inode(&root)?;
        let mut known: HashMap<u64, InodeId> = HashMap::new();
        let mut pending = vec![(root.entries()?, Tree::ROOT)];
        while let Some((dir, dir_id)) = pending.pop() {
            let (mut listed, mut entries) = (Vec::new(), BTreeMap::new());
            self.list_with_kinds(&dir, |name, number, kind| {
                listed.push((name.to_owned(), number, kind))
            })?;
            for (name, number, kind) in listed {
                let id = match known.get(&number) {
                    None if !wanted(number) => {
                        let kind = kind.ok_or_else(|| self.damaged("a directory is malformed"))?;
                        tree.add(Inode::new(Body::InBase { number, kind }, 0))
                    }
                    Some(&id) if tree.entries(id).is_none() => id,
                    Some(_) => return Err(self.damaged("a directory has two names")),
                    None => {
                        let record = self.child(&dir, number)?;
                        let id = tree.add(self.inode(&record)?);
                        pending.extend(record.entries().map(|span| (span, id)));
                        *known.entry(number).or_insert(id)
                    }
                };
                entries.insert(name, id);
            }
            tree[dir_id].body = Body::Directory(entries);
        }
        Ok(tree)
    }

    pub fn damaged(&self, detail: &str) -> Error {
        let cause = format!("the image {:?} is damaged: {detail}; import it again", self.path);
        Error::because(Errno::IO, cause)
    }

    fn inode(&self, record: &Record) -> Result<Inode> {
        let Metadata { permissions, uid, gid, mtime, rdev, .. } = record.metadata();
        let body = match record.kind {
            FileKind::Directory => Body::Directory(BTreeMap::new()),
            FileKind::File => Body::File(self.extent(record)?),
            FileKind::Symlink => Body::Symlink(self.link_target(record)?),
            FileKind::Fifo => Body::Fifo,
            FileKind::Socket => Body::Socket,
            FileKind::CharDevice => Body::CharDevice(rdev),
            FileKind::BlockDevice => Body::BlockDevice(rdev),
        };
        Ok(Inode { permissions, uid, gid, mtime, xattrs: self.xattrs(record)?, body })
    }

    /// The writer puts each directory after its parent, so a damaged image cannot lead in a circle.
    /// A patch comes before its base.
    pub(crate) fn child(&self, dir: &Span, number: u64) -> Result<Record> {
        let (record, order) =
            (self.record(number)?, |number| (number < self.first_number(), number));
        match record.kind == FileKind::Directory && order(number) <= order(dir.inode) {
            true => Err(self.damaged("a directory lies inside itself")),
            false => Ok(record),
        }
    }

    fn record(&self, number: u64) -> Result<Record> {
        let damaged = || self.damaged("an inode is malformed");
        if number > self.first_number() + self.size / SLOT {
            return Err(damaged());
        }
        let (holder, at) = self.place(number);
        let raw: RawInode = holder.read(at)?;
        let kind = FileKind::from_mode(raw.mode.get().into()).ok_or_else(damaged)?;
        let is_sound = [PLAIN, INLINE, CHUNKED].contains(&raw.format.get())
            && raw.size.get() / BLOCK_SIZE < u32::MAX.into();
        is_sound.then_some(Record { number, kind, raw }).ok_or_else(damaged)
    }

    fn first_number(&self) -> u64 {
        self.base().map_or(0, |base| base.size() / SLOT)
    }

    /// Which file has an inode, and where.
    fn place(&self, number: u64) -> (&Self, u64) {
        let (holder, slot) = match (self.base(), number.checked_sub(self.first_number())) {
            (Some(base), None) => (base, number),
            (_, own) => (self, own.unwrap_or(number)),
        };
        (holder, u64::from(holder.superblock.metadata_block.get()) * BLOCK_SIZE + slot * SLOT)
    }

    fn own_block<'a>(
        &self,
        span: &Span,
        number: u64,
        buffer: &'a mut [u8; BLOCK],
    ) -> Result<&'a [u8]> {
        let length = span.size.saturating_sub(number * BLOCK_SIZE).min(BLOCK_SIZE) as usize;
        let (holder, inode_at) = self.place(span.inode);
        let at = match span.inline_at {
            Some(at) if length < BLOCK => inode_at + u64::from(at.get()),
            _ => (u64::from(span.block) + number) * BLOCK_SIZE,
        };
        holder.fill(&mut buffer[..length], at)?;
        Ok(&buffer[..length])
    }

    fn read<T: FromBytes + IntoBytes>(&self, at: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.fill(value.as_mut_bytes(), at)?;
        Ok(value)
    }

    fn fill(&self, buffer: &mut [u8], at: u64) -> Result<()> {
        match self.file.read_at(buffer, at)? == buffer.len() {
            true => Ok(()),
            false => Err(self.damaged("it points past its end")),
        }
    }
}

fn plain_tag(field: &[u8; 64]) -> Option<String> {
    let tag = field.split(|&byte| byte == 0).next().filter(|tag| !tag.is_empty())?;
    tag.iter().all(u8::is_ascii_alphanumeric).then(|| String::from_utf8_lossy(tag).into())
}

fn take_xattr(rest: &mut &[u8]) -> Option<(OsString, Vec<u8>)> {
    let (entry, after) = XattrEntry::ref_from_prefix(rest).ok()?;
    let (name, after) = after.split_at_checked(entry.name_length.into())?;
    let value = after.get(..entry.value_length.get().into())?;
    let (_, prefix) = XATTR_PREFIXES.iter().find(|(number, _)| *number == entry.prefix)?;
    *rest = rest.get((size_of::<XattrEntry>() + name.len() + value.len()).next_multiple_of(4)..)?;
    (!name.contains(&0))
        .then(|| (OsString::from_vec([prefix.as_bytes(), name].concat()), value.into()))
}
