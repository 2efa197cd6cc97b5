//! Each call of fuser's as an [`Operation`].

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use fuser::*;
use plyfs_overlay::{AttributeChange, NodeId};

use super::adapter::Adapter;
use super::convert::new_time;
use super::read::Reading;
use crate::handlers::POSIX_ACL;
use crate::protocol::{Bytes, LARGEST_DATA, MOST_IN_BACKGROUND, Operation, Write};
use crate::sys;

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::from_bits_retain(self.handlers.capabilities().into());
        // Asking for ACLs turns the kernel's permission check on.
        if !self.checks_permissions {
            wanted.remove(InitFlags::from_bits_retain(POSIX_ACL.into()));
        }
        sys::negotiate(config, wanted)?;
        config.set_max_write(LARGEST_DATA as u32).map_err(|_| io::ErrorKind::InvalidInput)?;
        config.set_max_background(MOST_IN_BACKGROUND).map_err(|_| io::ErrorKind::InvalidInput)?;
        Ok(())
    }

    fn lookup(&self, sent: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.serve(sent, dir, Operation::Lookup(name.into()), reply);
    }

    fn forget(&self, sent: &Request, ino: INodeNo, count: u64) {
        self.serve(sent, ino, Operation::Forget(vec![(NodeId(ino.0), count)]), ());
    }

    fn batch_forget(&self, sent: &Request, nodes: &[Forget]) {
        let nodes = nodes.iter().map(|gone| (NodeId(gone.ino().0), gone.nlookup()));
        self.serve(sent, INodeNo(0), Operation::Forget(nodes.collect()), ());
    }

    fn getattr(&self, sent: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(sent, ino, Operation::GetAttr, reply);
    }

    fn access(&self, sent: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::Access { mask: mask.bits() as u32 }, reply);
    }

    fn statx(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: Option<FileHandle>,
        _: u32,
        _: StatxMask,
        reply: ReplyStatx,
    ) {
        self.serve(sent, ino, Operation::Statx, reply);
    }

    fn setattr(
        &self,
        sent: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let mut change = AttributeChange::default();
        (change.permissions, change.uid, change.gid, change.size) = (mode, uid, gid, size);
        (change.atime, change.mtime) = (atime.map(new_time), mtime.map(new_time));
        change.drop_privileges = kill_suid_gid;
        let (is_open, has_ctime) = (handle.is_some(), ctime.is_some());
        self.serve(sent, ino, Operation::SetAttr { change, is_open, has_ctime }, reply);
    }

    fn readlink(&self, sent: &Request, ino: INodeNo, reply: ReplyData) {
        self.serve(sent, ino, Operation::ReadLink, reply);
    }

    // An `Owner` differs from the caller only on an idmapped mount, which is not offered.
    fn mknod(
        &self,
        sent: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let rdev = sys::unpack_device(rdev);
        self.serve(sent, dir, Operation::Mknod { name: name.into(), mode, umask, rdev }, reply);
    }

    fn mkdir(
        &self,
        sent: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.serve(sent, dir, Operation::Mkdir { name: name.into(), mode, umask }, reply);
    }

    fn symlink(
        &self,
        sent: &Request,
        dir: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let (name, target) = (name.into(), target.into());
        self.serve(sent, dir, Operation::Symlink { name, target }, reply);
    }

    fn create(
        &self,
        sent: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.serve(sent, dir, Operation::Create { name: name.into(), mode, umask }, reply);
    }

    fn tmpfile(
        &self,
        sent: &Request,
        dir: INodeNo,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.serve(sent, dir, Operation::TmpFile { mode, umask }, reply);
    }

    fn link(&self, sent: &Request, ino: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.serve(sent, dir, Operation::Link { file: NodeId(ino.0), name: name.into() }, reply);
    }

    fn unlink(&self, sent: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.serve(sent, dir, Operation::Unlink(name.into()), reply);
    }

    fn rmdir(&self, sent: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.serve(sent, dir, Operation::Rmdir(name.into()), reply);
    }

    fn rename(
        &self,
        sent: &Request,
        dir: INodeNo,
        name: &OsStr,
        to: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (name, to, new_name, flags) =
            (name.into(), NodeId(to.0), new_name.into(), flags.bits());
        self.serve(sent, dir, Operation::Rename { name, to, new_name, flags }, reply);
    }

    fn open(&self, sent: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve(sent, ino, Operation::Open { flags: sys::open_flags(flags.0) }, reply);
    }

    fn opendir(&self, sent: &Request, ino: INodeNo, flags: OpenFlags, reply: ReplyOpen) {
        self.serve(sent, ino, Operation::OpenDir { flags: sys::open_flags(flags.0) }, reply);
    }

    fn flush(&self, sent: &Request, ino: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::Flush, reply);
    }

    fn release(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(sent, ino, Operation::Release, reply);
    }

    fn releasedir(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.serve(sent, ino, Operation::Release, reply);
    }

    fn ioctl(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        self.serve(sent, ino, Operation::Ioctl, reply);
    }

    fn read(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let size = size as usize;
        let read = Operation::Read { offset, size, flags: sys::open_flags(flags.0) };
        self.serve(sent, ino, read, Reading::new(reply, size, flags));
    }

    fn write(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let write = Write { offset, write_flags: how.bits(), flags: sys::open_flags(flags.0) };
        self.serve_with(sent, ino, Operation::Write(write), data, reply);
    }

    fn copy_file_range(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        to: INodeNo,
        _: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let to = (NodeId(to.0), to_offset);
        self.serve(sent, ino, Operation::CopyFileRange { offset, to, length }, reply);
    }

    fn fallocate(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.serve(sent, ino, Operation::Fallocate { offset, length, mode: mode as u32 }, reply);
    }

    fn lseek(
        &self,
        sent: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        self.serve(sent, ino, Operation::Lseek { offset, whence: whence as u32 }, reply);
    }

    fn fsync(&self, sent: &Request, ino: INodeNo, _: FileHandle, data: bool, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::Fsync { data_only: data }, reply);
    }

    fn fsyncdir(&self, sent: &Request, ino: INodeNo, _: FileHandle, data: bool, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::FsyncDir { data_only: data }, reply);
    }

    fn syncfs(&self, sent: &Request, ino: INodeNo, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::SyncFs, reply);
    }

    fn readdir(&self, sent: &Request, dir: INodeNo, _: FileHandle, at: u64, reply: ReplyDirectory) {
        self.serve(sent, dir, Operation::ReadDir { position: at }, reply);
    }

    fn readdirplus(
        &self,
        sent: &Request,
        dir: INodeNo,
        _: FileHandle,
        position: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.serve(sent, dir, Operation::ReadDirPlus { position }, reply);
    }

    fn statfs(&self, sent: &Request, ino: INodeNo, reply: ReplyStatfs) {
        self.serve(sent, ino, Operation::StatFs, reply);
    }

    fn getxattr(&self, sent: &Request, ino: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        self.serve(sent, ino, Operation::GetXattr { name: name.into(), room }, reply);
    }

    fn listxattr(&self, sent: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        self.serve(sent, ino, Operation::ListXattr { room }, reply);
    }

    fn setxattr(
        &self,
        sent: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value, flags) = (name.into(), Bytes(value.into()), sys::xattr_flags(flags));
        self.serve(sent, ino, Operation::SetXattr { name, value, flags }, reply);
    }

    fn removexattr(&self, sent: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.serve(sent, ino, Operation::RemoveXattr(name.into()), reply);
    }
}
