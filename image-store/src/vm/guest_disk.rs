//! The way back from a VM: the upper layer on its writable disk, as a folder that anyone can own.
//!
//! The folder gets only directories and regular files, all the user's. Owners, modes and other
//! types go into attributes, and so nothing that a guest wrote has any effect on the host.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use mkext4::spec::{Inode, ROOT_INO};
use plyfs_layer_index::markers::{METACOPY, OPAQUE, REDIRECT, WHITEOUT};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Device, FileKind, ImageFiles, Namespace, Rules, StatOverride};
use rustix::fs::{Timespec, Timestamps, XattrFlags, fsetxattr, futimens};

use super::ext4::{Ext4, damaged};
use super::upper::{IMAGE_MARK, image_mark};
use crate::error::{Context, refuse};
use crate::layer::owners::HOST_LABEL;

const SETID: u32 = 0o6000;

/// What becomes of a guest's devices, setuid and setgid programs, and privileged attributes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Privileges {
    /// They are stored, as for an image.
    Kept,
    /// They are left out with a warning, as for a folder of the host.
    Dropped,
}

/// The changes that a guest made, unpacked. Read them with `userxattr` and `xattr_permissions`.
#[derive(Default)]
#[non_exhaustive]
pub struct GuestDisk {
    /// Whether the guest renamed with redirects.
    pub has_redirects: bool,
    /// Whether it copied up only the metadata of some files.
    pub has_metacopy: bool,
    /// The relative paths of the directories, each before those in it.
    pub folders: Vec<PathBuf>,
}

struct Unpacker<'a> {
    disk: Ext4,
    root: &'a Path,
    privileges: Privileges,
    /// The first name of each inode.
    names: HashMap<u32, PathBuf>,
    found: GuestDisk,
}

impl GuestDisk {
    /// Copies the upper layer on `disk`, which was made for `image`, to the new folder `to`. That
    /// must lie in a private one. The disk is only read, and must have been shut down cleanly.
    pub fn unpack(
        disk: &Path,
        image: &ImageFiles,
        to: &Path,
        privileges: Privileges,
    ) -> io::Result<Self> {
        let unpack = || {
            let mut disk = Ext4::open(File::open(disk)?)?;
            let upper = find_upper(&mut disk, &crate::Store::finished(image)?)?;
            let (names, found) = Default::default();
            Unpacker { disk, root: to, privileges, names, found }.run(upper)
        };
        unpack().about(format_args!("the disk {disk:?}"))
    }
}

fn find_upper(disk: &mut Ext4, image: &ImageFiles) -> io::Result<u32> {
    let top: HashMap<_, _> = disk.entries(ROOT_INO)?.into_iter().collect();
    let [Some(&upper), Some(&work)] = ["upper", "work"].map(|name| top.get(OsStr::new(name)))
    else {
        return Err(refuse("it lacks the folders `upper` and `work` that `plyfs vm-disk` makes"));
    };
    if disk.xattrs(work)?.get(OsStr::new(IMAGE_MARK)).is_some_and(|it| *it != image_mark(image)) {
        return Err(refuse(format_args!(
            "it was made for other layers than {:?} has now; give the image that `plyfs vm-disk` had",
            image.name
        )));
    }
    // There, the other names of a hard-linked file have changed too, and the upper does not say so.
    if let Some((_, index)) = disk.entries(work)?.into_iter().find(|(name, _)| name == "index")
        && !disk.entries(index)?.is_empty()
    {
        return Err(refuse(
            "its guest changed hard-linked files under index=on, which plyfs cannot read",
        ));
    }
    Ok(upper)
}

impl Unpacker<'_> {
    fn run(mut self, upper: u32) -> io::Result<GuestDisk> {
        let (mut pending, mut folders) = (vec![(PathBuf::new(), upper)], Vec::new());
        while let Some((path, number)) = pending.pop() {
            let inode = self.disk.inode(number).at(&path)?;
            if FileKind::from_mode(inode.mode.into()) != Some(FileKind::Directory) {
                self.add_file(&path, number, &inode).at(&path)?;
                continue;
            }
            DirBuilder::new().mode(0o700).create(self.root.join(&path)).at(&path)?;
            let entries = self.disk.entries(number).at(&path)?;
            pending
                .extend(entries.into_iter().rev().map(|(name, number)| (path.join(name), number)));
            folders.push((path, number));
        }
        // Last, since default ACLs and times both meet the making of entries.
        for (path, number) in &folders {
            let (folder, inode) = (File::open(self.root.join(path))?, self.disk.inode(*number)?);
            self.describe(&folder, path, *number, &inode).at(path)?;
        }
        self.disk.require_unchanged()?;
        self.found.folders = folders.into_iter().map(|(path, _)| path).collect();
        Ok(self.found)
    }

    fn add_file(&mut self, path: &Path, number: u32, inode: &Inode) -> io::Result<()> {
        let (place, stat) = (self.root.join(path), stat_of(inode)?);
        let create = || File::options().write(true).create_new(true).mode(0o600).open(&place);
        if stat.kind == Some(FileKind::CharDevice) && stat.rdev == Device::default() {
            return set(&create()?, &Namespace::User.key(WHITEOUT), b"");
        }
        let is_device = matches!(stat.kind, Some(FileKind::CharDevice | FileKind::BlockDevice));
        if is_device && self.drops(path, "the device") {
            return Ok(());
        }
        if let Some(first) = self.names.get(&number) {
            return fs::hard_link(first, &place);
        }
        let mut file = create()?;
        match stat.kind {
            Some(FileKind::File) => self.disk.copy_data(number, inode, &file)?,
            Some(FileKind::Symlink) => file.write_all(&self.disk.link_target(number)?)?,
            _ => {}
        }
        self.names.insert(number, place);
        self.describe(&file, path, number, inode)
    }

    fn describe(&mut self, file: &File, path: &Path, number: u32, inode: &Inode) -> io::Result<()> {
        let (mut stat, xattrs) = (stat_of(inode)?, self.disk.xattrs(number)?);
        let is_dir = stat.kind == Some(FileKind::Directory);
        if !is_dir
            && stat.permissions & SETID != 0
            && self.drops(path, "the setuid or setgid bit of")
        {
            stat.permissions &= !SETID;
        }
        set(file, StatOverride::Containers.key().as_ref(), stat.to_string().as_bytes())?;
        self.copy_markers(file, &xattrs)?;
        self.copy_xattrs(file, path, &xattrs)?;
        let needed = if is_dir { 0o700 } else { 0o600 };
        file.set_permissions(Permissions::from_mode(stat.permissions & 0o1777 | needed))?;
        let (seconds, nanoseconds) = Inode::timestamp(inode.mtime, inode.mtime_extra);
        let time = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.min(999_999_999).into() };
        Ok(futimens(file, &Timestamps { last_access: time, last_modification: time })?)
    }

    /// The others hold handles and numbers, which mean something only in the guest.
    fn copy_markers(
        &mut self,
        file: &File,
        xattrs: &BTreeMap<OsString, Vec<u8>>,
    ) -> io::Result<()> {
        for marker in [OPAQUE, REDIRECT, METACOPY, WHITEOUT] {
            if let Some(value) = xattrs.get(&Namespace::Trusted.key(marker)) {
                set(file, &Namespace::User.key(marker), value)?;
                self.found.has_redirects |= marker == REDIRECT;
                self.found.has_metacopy |= marker == METACOPY;
            }
        }
        Ok(())
    }

    /// Each gets a name under which it marks nothing here.
    fn copy_xattrs(
        &self,
        file: &File,
        path: &Path,
        xattrs: &BTreeMap<OsString, Vec<u8>>,
    ) -> io::Result<()> {
        let (mut guest, mut host) = (Rules::default(), Rules::default());
        (guest.namespace, host.stat_override) =
            (Namespace::Trusted, Some(StatOverride::Containers));
        let mut shown: Vec<_> = xattrs
            .iter()
            .filter_map(|(key, value)| Some((guest.shown_name(key)?, value)))
            .collect();
        // An access ACL sets the mode, which may forbid the other attributes.
        shown.sort_by_key(|(name, _)| name == "system.posix_acl_access");
        for (name, value) in shown.into_iter().filter(|(name, _)| name != HOST_LABEL) {
            let starts = |prefix: &&[u8]| name.as_bytes().starts_with(prefix);
            let is_privileged = [&b"security."[..], b"trusted."].iter().any(starts);
            if !(is_privileged && self.drops(path, &format!("the attribute {name:?} of"))) {
                set(file, &host.stored_name(&name), value)?;
            }
        }
        Ok(())
    }

    /// Whether a privilege is to be left out, which the user is then told.
    fn drops(&self, path: &Path, what: &str) -> bool {
        if self.privileges == Privileges::Dropped {
            tracing::warn!("leaving out {what} {path:?}, which a guest made");
        }
        self.privileges == Privileges::Dropped
    }
}

fn stat_of(inode: &Inode) -> io::Result<StoredStat> {
    let kind =
        FileKind::from_mode(inode.mode.into()).ok_or_else(|| damaged("a file has no type"))?;
    let (major, minor) = inode.dev_numbers().unwrap_or_default();
    let (permissions, rdev) = (u32::from(inode.mode) & 0o7777, Device { major, minor });
    Ok(StoredStat { uid: inode.uid, gid: inode.gid, permissions, kind: Some(kind), rdev })
}

fn set(file: &File, key: &OsStr, value: &[u8]) -> io::Result<()> {
    fsetxattr(file, key, value, XattrFlags::empty()).about(format_args!("its attribute {key:?}"))
}

/// Without checksums, so that the edits reach the decoders.
#[test]
fn fuzzed_disks_unpack_to_plain_files() {
    use std::os::unix::fs::FileExt;

    use mkext4::spec::{Superblock, ro_compat};
    use mkext4::{FsBuilder, Meta, Options, ROOT};

    const SIZE: u64 = 16 << 20;
    const PIECE: usize = 256;
    let (home, meta) = (tempfile::tempdir().unwrap(), || Meta::new(0o4755, 1, 2, (0, 0)));
    let mut builder = FsBuilder::new(Options::new(SIZE, [1; 16], 0)).unwrap();
    builder.mkdir(ROOT, "work", meta()).unwrap();
    let upper = builder.mkdir(ROOT, "upper", meta()).unwrap();
    let folder = builder.mkdir(upper, "folder", meta()).unwrap();
    builder.set_xattr(folder, "trusted.overlay.opaque", b"y").unwrap();
    let link = builder.symlink(folder, "link", "../..", meta()).unwrap();
    builder.hardlink(upper, "again", link).unwrap();
    let data = builder.file(upper, "file", meta(), 4).unwrap();
    let (path, layout) = (home.path().join("disk"), builder.seal().unwrap());
    let disk = File::create(&path).unwrap();
    disk.set_len(SIZE).unwrap();
    let mut sink = super::upper::SparseFile(&disk);
    let mut writer = layout.writer(&mut sink).unwrap();
    writer.fill(data, &mut &b"data"[..]).unwrap();
    writer.finish().unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let mut superblock = Superblock::decode(&bytes[1024..2048]).unwrap();
    superblock.feature_ro_compat &= !ro_compat::METADATA_CSUM;
    superblock.encode(&mut bytes[1024..2048]);

    let is_used = |(_, piece): &(u64, &[u8])| **piece != [0; PIECE] && **piece != [0xff; PIECE];
    let (places, sound): (Vec<_>, Vec<_>) =
        (0..).step_by(PIECE).zip(bytes.chunks(PIECE)).filter(is_used).unzip();
    let image = ImageFiles::new("image".into(), "index".into(), "blobs".into());
    plyfs_fuzz::Fuzzer::blocks("guests' disks", &[sound.concat()]).rounds(500).run(move |input| {
        places
            .iter()
            .zip(input.chunks(PIECE))
            .for_each(|(&at, piece)| disk.write_all_at(piece, at).unwrap());
        let out = tempfile::tempdir_in(&home).unwrap();
        let found = GuestDisk::unpack(&path, &image, &out.path().join("upper"), Privileges::Kept);
        let mut pending = crate::disk::paths_in(out.path()).unwrap();
        assert!(pending.len() <= 1);
        while let Some(path) = pending.pop() {
            let real = path.symlink_metadata().unwrap();
            assert!((real.is_dir() || real.is_file()) && real.permissions().mode() & SETID == 0);
            pending.extend(
                real.is_dir().then(|| crate::disk::paths_in(&path).unwrap()).into_iter().flatten(),
            );
        }
        found.is_ok()
    });
}
