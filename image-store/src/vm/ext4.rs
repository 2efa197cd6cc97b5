//! Reading an ext4 that a guest wrote. Nothing in it is trusted.
//!
//! mkext4 decodes it. What is added here keeps time and memory in proportion to the disk's size.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use mkext4::reader::{FileExtent, Fs, ReadAt};
use mkext4::spec::{Inode, Superblock, incompat};
use plyfs_erofs::BLOCK_SIZE;
use plyfs_host::is_plain_name;

use crate::error::refuse;

const SUPERBLOCK_AT: u64 = 1024;
/// The superblock's state while nothing is wrong.
const VALID: u16 = 1;
/// Of a directory, or of the map of one file's blocks.
const LARGEST_STRUCTURE: u64 = 256 << 20;
/// mkext4 takes time by the square of this.
const MOST_DIRECTORY_PIECES: usize = 1 << 14;

pub(super) struct Ext4 {
    fs: Fs<Rationed>,
    disk: Rc<Disk>,
    /// The blocks that files have claimed so far: where each run starts, and where it ends.
    claimed: BTreeMap<u64, u64>,
}

struct Disk {
    file: File,
    size: u64,
    /// The bytes that may still be read for the present question, and for all of them.
    allowance: Cell<[u64; 2]>,
}

struct Rationed(Rc<Disk>);

impl ReadAt for Rationed {
    fn read_exact_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let (Self(disk), length) = (self, buffer.len() as u64);
        let [Some(now), Some(ever)] = disk.allowance.get().map(|it| it.checked_sub(length)) else {
            return Err(damaged("it has more structure than its size allows"));
        };
        disk.allowance.set([now, ever]);
        match offset.checked_add(length).is_some_and(|end| end <= disk.size) {
            true => FileExt::read_exact_at(&disk.file, buffer, offset),
            false => Err(damaged("it points past its end")),
        }
    }
}

impl Ext4 {
    pub(super) fn open(mut file: File) -> io::Result<Self> {
        let size = file.seek(SeekFrom::End(0))?;
        let superblock = clean_superblock(&file)?;
        if superblock.blocks_count > size / BLOCK_SIZE || superblock.log_block_size > 6 {
            return Err(damaged("it is cut short, or has blocks of another size than 4 KiB"));
        }
        if u64::from(superblock.first_data_block) >= superblock.blocks_count {
            return Err(damaged("its first block lies past its last"));
        }
        let allowance = Cell::new([LARGEST_STRUCTURE, size.saturating_mul(4)]);
        let disk = Rc::new(Disk { file, size, allowance });
        let fs = guarded(|| Fs::open(Rationed(disk.clone())))?;
        Ok(Self { fs, disk, claimed: BTreeMap::new() })
    }

    /// Fails if a guest has mounted the disk since it was opened.
    pub(super) fn require_unchanged(&self) -> io::Result<()> {
        match clean_superblock(&self.disk.file)? == *self.fs.superblock() {
            true => Ok(()),
            false => Err(refuse("a guest used it meanwhile; try again")),
        }
    }

    fn ask<T>(&self, question: impl FnOnce(&Fs<Rationed>) -> mkext4::Result<T>) -> io::Result<T> {
        self.disk.allowance.set([LARGEST_STRUCTURE, self.disk.allowance.get()[1]]);
        guarded(|| question(&self.fs))
    }

    pub(super) fn inode(&self, number: u32) -> io::Result<Inode> {
        self.ask(|fs| fs.inode(number))
    }

    /// The names in a directory, sorted. Asking for one twice is taken for damage.
    pub(super) fn entries(&mut self, number: u32) -> io::Result<Vec<(OsString, u32)>> {
        let inode = self.inode(number)?;
        if self.claim(number, &inode)?.len() > MOST_DIRECTORY_PIECES {
            return Err(refuse("a folder lies in too many pieces; run `e2fsck -fD` on the disk"));
        }
        let entries = self.ask(|fs| fs.read_dir(number))?.into_iter();
        let entries = entries.filter(|it| it.inode != 0 && it.name != b"." && it.name != b"..");
        let mut entries: Vec<_> =
            entries.map(|it| (OsString::from_vec(it.name), it.inode)).collect();
        entries.sort_unstable();
        let has_twins = entries.windows(2).any(|pair| pair[0].0 == pair[1].0);
        match !has_twins && entries.iter().all(|(name, _)| is_plain_name(name)) {
            true => Ok(entries),
            false => Err(damaged("a folder has an impossible name, or one name twice")),
        }
    }

    pub(super) fn link_target(&self, number: u32) -> io::Result<Vec<u8>> {
        let target = self.ask(|fs| fs.symlink_target(number))?;
        match target.is_empty() || target.contains(&0) {
            true => Err(damaged("a symlink has an impossible target")),
            false => Ok(target),
        }
    }

    /// As programs in the guest would see them on ext4 itself.
    pub(super) fn xattrs(&self, number: u32) -> io::Result<BTreeMap<OsString, Vec<u8>>> {
        let mut xattrs = BTreeMap::new();
        for entry in self.ask(|fs| fs.xattrs(number))? {
            let Some(name) = entry.full_name() else { continue };
            let value = match name.starts_with(b"system.posix_acl_") {
                true => posix_acl(&entry.value).ok_or_else(|| damaged("an ACL is malformed"))?,
                false => entry.value,
            };
            if plyfs_erofs::can_hold_xattr(&OsString::from_vec(name.clone()), &value) {
                xattrs.insert(OsString::from_vec(name), value);
            }
        }
        Ok(xattrs)
    }

    /// Copies a regular file into the empty `to`, with its holes.
    pub(super) fn copy_data(&mut self, number: u32, inode: &Inode, to: &File) -> io::Result<()> {
        const CHUNK: u64 = 1 << 20;
        for extent in self.claim(number, inode)?.iter().filter(|extent| !extent.unwritten) {
            let start = u64::from(extent.logical) * BLOCK_SIZE;
            let length = (u64::from(extent.len) * BLOCK_SIZE).min(inode.size.saturating_sub(start));
            for done in (0..length).step_by(CHUNK as usize) {
                let mut chunk = vec![0; CHUNK.min(length - done) as usize];
                FileExt::read_exact_at(
                    &self.disk.file,
                    &mut chunk,
                    extent.physical * BLOCK_SIZE + done,
                )?;
                if chunk.iter().any(|&byte| byte != 0) {
                    to.write_all_at(&chunk, start + done)?;
                }
            }
        }
        to.set_len(inode.size)
    }

    /// Each block has one owner, so no disk unpacks to more than its size, and none leads in a circle.
    fn claim(&mut self, number: u32, inode: &Inode) -> io::Result<Vec<FileExtent>> {
        if inode.extent_root().is_none() && inode.size > 0 {
            return Err(refuse("a file has no extents; `e2fsck -f -E bmap2extent` gives it some"));
        }
        let (extents, mut next) = (self.ask(|fs| fs.extents(number, inode))?, 0);
        for extent in &extents {
            let (start, length) = (extent.physical, u64::from(extent.len));
            let before = self.claimed.range(..start + length).next_back();
            if u64::from(extent.logical) < next
                || start + length > self.fs.superblock().blocks_count
                || before.is_some_and(|(_, &end)| end > start)
            {
                return Err(damaged("a block is used twice, or lies past its end"));
            }
            self.claimed.insert(start, start + length);
            next = u64::from(extent.logical) + length;
        }
        Ok(extents)
    }
}

fn clean_superblock(file: &File) -> io::Result<Superblock> {
    let mut bytes = [0; Superblock::LEN];
    let is_whole = match FileExt::read_exact_at(file, &mut bytes, SUPERBLOCK_AT) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => false,
        read => read.map(|()| true)?,
    };
    let superblock = Superblock::decode(&bytes).ok().filter(|_| is_whole).ok_or_else(|| {
        refuse("it is neither a folder nor the upper.ext4 that `plyfs vm-disk` writes")
    })?;
    if superblock.feature_incompat & incompat::RECOVER != 0 || superblock.state != VALID {
        return Err(refuse(
            "it is in use, or was not shut down cleanly; have the guest unmount it or, once the VM \
             is off, mend it with `e2fsck -p`",
        ));
    }
    Ok(superblock)
}

/// Where overflows are checked, mkext4 can panic at absurd numbers.
fn guarded<T>(read: impl FnOnce() -> mkext4::Result<T>) -> io::Result<T> {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)) {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(mkext4::Error::Io(error))) => Err(error),
        Ok(Err(mkext4::Error::Unsupported(what))) => {
            Err(refuse(format_args!("it has an ext4 feature that plyfs does not read: {what}")))
        }
        Ok(Err(error)) => Err(damaged(error)),
        Err(_) => Err(damaged("it holds an absurd number")),
    }
}

pub(super) fn damaged(detail: impl std::fmt::Display) -> io::Error {
    refuse(format_args!("the disk is damaged: {detail}; `e2fsck -f` may mend it"))
}

/// ext4 has a version of its own, and stores an id only in the entries of named users and groups.
fn posix_acl(stored: &[u8]) -> Option<Vec<u8>> {
    const NAMED: [u8; 2] = [0x02, 0x08];
    let (mut rest, mut acl) =
        (stored.strip_prefix(&1_u32.to_le_bytes())?, 2_u32.to_le_bytes().to_vec());
    while let Some(tag) = rest.first() {
        let entry;
        (entry, rest) = rest.split_at_checked(if NAMED.contains(tag) { 8 } else { 4 })?;
        acl.extend(entry.iter().chain(&[0xff; 4]).take(8));
    }
    Some(acl)
}
