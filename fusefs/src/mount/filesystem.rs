//! Each FUSE request as a call of the engine.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, Forget, INodeNo,
    IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyStatx, ReplyWrite, ReplyXattr, Request, StatxMask, TimeOrNow,
    WriteFlags,
};
use plyfs_overlay::protocol::{
    EXECUTE, Intent, Kind, LONGEST_COPY, granted_to_root, new_file, rename_mode, sync_after_write,
    work_for, xattr_list, xattr_mode,
};
use plyfs_overlay::{
    AttributeChange, Caller, FileKind, Found, NewFile, NewTime, Overlay, PORTABLE, is_real_root,
};
use rustix::io::Errno as Os;

use super::adapter::Adapter;
use super::convert::{caller, creator, new_time, node};
use crate::sys;

const LARGEST_REQUEST: u32 = 1 << 20;

impl Adapter {
    fn add(
        &self,
        overlay: &Overlay,
        caller: Caller,
        (parent, name): (INodeNo, &OsStr),
        file: &NewFile<'_>,
        owner: Owner,
    ) -> plyfs_overlay::Result<Found> {
        let _held = self.admit(caller, parent, Intent::Add)?;
        overlay.create(node(parent), name, file, &creator(caller, owner))
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        sys::negotiate(config, self.enforces_acls, self.writeback)?;
        config.set_max_write(LARGEST_REQUEST).map_err(|_| Os::INVAL)?;
        config.set_max_background(64).map_err(|_| Os::INVAL)?;
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.serve_entry(request, Kind::Lookup, (parent, reply), |overlay| {
            let _held = self.admit(request, parent, Intent::Access(EXECUTE))?;
            overlay.lookup(node(parent), name)
        });
    }

    fn forget(&self, request: &Request, ino: INodeNo, count: u64) {
        if PORTABLE {
            return;
        }
        let work = |overlay: &Overlay| {
            overlay.forget(node(ino), count);
            Ok(())
        };
        self.serve(request, Kind::Forget, work, drop);
    }

    fn batch_forget(&self, request: &Request, nodes: &[Forget]) {
        if PORTABLE {
            return;
        }
        let work = |overlay: &Overlay| {
            nodes.iter().for_each(|gone| overlay.forget(node(gone.ino()), gone.nlookup()));
            Ok(())
        };
        self.serve(request, Kind::Forget, work, drop);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve_attr(request, Kind::GetAttr, node(ino), reply, |overlay| {
            let _held = self.admit(request, ino, Intent::Use)?;
            overlay.metadata(node(ino))
        });
    }

    /// Only asked where the kernel checks no permissions. Without a steward, the caller has root's rights.
    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        self.serve_empty(request, Kind::GetAttr, reply, |overlay| {
            let wanted = mask.bits() as u32 & 0o7;
            let _held = self.admit(request, ino, Intent::Access(wanted))?;
            let refused = wanted & !granted_to_root(&overlay.metadata(node(ino))?);
            if refused == 0 { Ok(()) } else { Err(Os::ACCESS.into()) }
        });
    }

    fn statx(
        &self,
        request: &Request,
        _: INodeNo,
        _: Option<FileHandle>,
        _: u32,
        _: StatxMask,
        reply: ReplyStatx,
    ) {
        // It only adds the birth time, which a listing cannot cache: every `ls -l` would ask.
        self.decline(request, Kind::Statx, move |errno| reply.error(errno));
    }

    fn setattr(
        &self,
        request: &Request,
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
        let is_empty = !PORTABLE && change == AttributeChange::default();
        change.drop_privileges = kill_suid_gid
            || is_empty && self.privileges.empty_change_drops_bits(node(ino), request.pid());
        self.change(request, &(), move |adapter, caller, ()| {
            adapter.serve_attr(caller, Kind::SetAttr, node(ino), reply, |overlay| {
                let _held =
                    adapter.admit(caller, ino, Intent::Change(&mut change, handle.is_some()))?;
                // Under `writeback` the kernel sends its times after an `unlink`, for the ctime's sake.
                if adapter.writeback && ctime.is_some() {
                    let (now, mut idle) =
                        (overlay.metadata(node(ino))?, AttributeChange::default());
                    idle.mtime = Some(NewTime::At(now.mtime));
                    if change == idle {
                        return Ok(now);
                    }
                }
                overlay.set_attributes(node(ino), &change, &caller)
            });
        });
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        self.serve(
            request,
            Kind::ReadLink,
            |overlay| {
                let _held = self.admit(request, ino, Intent::Use)?;
                overlay.read_link(node(ino))
            },
            move |outcome| match outcome {
                Ok(target) => reply.data(target.as_bytes()),
                Err(errno) => reply.error(errno),
            },
        );
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_entry(caller, Kind::Mknod, (parent, reply), |overlay| {
                let mut file = new_file(FileKind::from_mode(mode).ok_or(Os::INVAL)?, mode, umask);
                file.rdev = sys::unpack_device(rdev);
                match adapter.add(overlay, caller, (parent, name), &file, owner) {
                    // A live lower has just got the name. This makes the kernel look it up and open it.
                    Err(error) if error.is(Os::EXIST) && adapter.invalidations.is_live => {
                        Err(Os::STALE.into())
                    }
                    added => added.map(Some),
                }
            });
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let file = new_file(FileKind::Directory, mode, umask);
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_entry(caller, Kind::Mkdir, (parent, reply), |overlay| {
                adapter.add(overlay, caller, (parent, name), &file, owner).map(Some)
            });
        });
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.to_owned();
        self.change(request, name, move |adapter, caller, name| {
            let mut file = NewFile::new(FileKind::Symlink, 0o777);
            file.target = target.as_os_str();
            adapter.serve_entry(caller, Kind::Symlink, (parent, reply), |overlay| {
                adapter.add(overlay, caller, (parent, name), &file, owner).map(Some)
            });
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        // A separate `OPEN` would be refused where the new file's mode forbids it.
        if PORTABLE {
            let file = new_file(FileKind::File, mode, umask);
            return self.change(request, name, move |adapter, caller, name| {
                adapter.serve_create(caller, Kind::Create, reply, |overlay| {
                    adapter.add(overlay, caller, (parent, name), &file, owner)
                });
            });
        }
        // The kernel then sends `MKNOD`, which no `RELEASE` follows.
        self.decline(request, Kind::Create, move |errno| reply.error(errno));
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        _: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        if PORTABLE {
            return self.decline(request, Kind::TmpFile, move |errno| reply.error(errno));
        }
        let file = new_file(FileKind::File, mode, umask);
        self.change(request, &(), move |adapter, caller, ()| {
            adapter.serve_create(caller, Kind::TmpFile, reply, |overlay| {
                let mut found =
                    overlay.create_unnamed(node(parent), &file, &creator(caller, owner))?;
                // The kernel takes one link away, as from a file that was created and then unlinked.
                found.metadata.nlink = 1;
                Ok(found)
            });
        });
    }

    fn link(
        &self,
        request: &Request,
        ino: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_entry(caller, Kind::Link, (parent, reply), |overlay| {
                let _held = adapter.admit(caller, parent, Intent::Add)?;
                let _held = adapter.admit(caller, ino, Intent::Use)?;
                overlay.link(node(ino), node(parent), name).map(Some)
            });
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_empty(caller, Kind::Unlink, reply, |overlay| {
                let _held = adapter.admit(caller, parent, Intent::Remove(name))?;
                overlay.unlink(node(parent), name)
            });
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_empty(caller, Kind::Rmdir, reply, |overlay| {
                let _held = adapter.admit(caller, parent, Intent::Remove(name))?;
                overlay.remove_dir(node(parent), name)
            });
        });
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let new_name = new_name.to_owned();
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_empty(caller, Kind::Rename, reply, |overlay| {
                let _held = adapter.admit(
                    caller,
                    parent,
                    Intent::Rename(name, node(new_parent), &new_name),
                )?;
                let mode = rename_mode(flags.bits())?;
                overlay.rename((node(parent), name), (node(new_parent), &new_name), mode)
            });
        });
    }

    fn open(&self, request: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve_open(request, Kind::Open, ino, flags, reply);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, flags: OpenFlags, reply: ReplyOpen) {
        self.serve_open(request, Kind::OpenDir, ino, flags, reply);
    }

    fn flush(&self, request: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.decline(request, Kind::Flush, move |errno| reply.error(errno));
    }

    fn release(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_release(request, ino, reply);
    }

    fn releasedir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.serve_release(request, ino, reply);
    }

    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        self.serve(request, Kind::Ioctl, |_| Ok(()), move |_| reply.error(Errno::ENOTTY));
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve_read(request, ino, (offset, size as usize), flags, reply);
    }

    fn write(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        opened: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let unprivileged =
            flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID).then(|| caller(request));
        self.change(request, data, move |adapter, caller, data| {
            adapter.serve_written(caller, Kind::Write, reply, |overlay| {
                let _held = adapter.admit(caller, ino, Intent::Use)?;
                // Pages of the cache must arrive whatever becomes of the process that sent them.
                let is_cached = flags.contains(WriteFlags::FUSE_WRITE_CACHE);
                if is_cached {
                    work_for(None);
                }
                let appends = !is_cached && opened.0 & libc::O_APPEND != 0;
                let offset = if appends { overlay.true_end(node(ino), offset)? } else { offset };
                let count = overlay.write(node(ino), offset, data, unprivileged.as_ref())?;
                if let Some(data_only) = sync_after_write(opened.0 as u32, false) {
                    overlay.sync(node(ino), data_only)?;
                }
                Ok(count)
            });
        });
    }

    fn copy_file_range(
        &self,
        request: &Request,
        from: INodeNo,
        _: FileHandle,
        from_offset: u64,
        to: INodeNo,
        _: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let length = length.min(LONGEST_COPY) as usize;
        self.change(request, &(), move |adapter, caller, ()| {
            adapter.serve_written(caller, Kind::CopyFileRange, reply, |overlay| {
                overlay.copy_range((node(from), from_offset), (node(to), to_offset), length)
            });
        });
    }

    fn fallocate(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.change(request, &(), move |adapter, caller, ()| {
            adapter.serve_empty(caller, Kind::Fallocate, reply, |overlay| {
                let _held = adapter.admit(caller, ino, Intent::Use)?;
                overlay.allocate(node(ino), offset, length, mode as u32)
            });
        });
    }

    fn lseek(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        self.serve_seek(caller(request), ino, (offset, whence as u32), reply);
    }

    fn fsync(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_sync(request, Kind::Fsync, ino, data_only, reply);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        data_only: bool,
        reply: ReplyEmpty,
    ) {
        self.serve_sync(request, Kind::FsyncDir, ino, data_only, reply);
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        self.serve_empty(request, Kind::SyncFs, reply, Overlay::sync_all);
    }

    fn readdir(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        position: u64,
        reply: ReplyDirectory,
    ) {
        self.serve_names(request, ino, position, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        position: u64,
        reply: ReplyDirectoryPlus,
    ) {
        self.serve_listing(request, node(ino), position, reply);
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.serve(request, Kind::StatFs, Overlay::space, move |outcome| match outcome {
            Ok(space) => reply.statfs(
                space.blocks,
                space.blocks_free,
                space.blocks_available,
                space.inodes,
                space.inodes_free,
                space.block_size as u32,
                space.name_max as u32,
                space.fragment_size as u32,
            ),
            Err(errno) => reply.error(errno),
        });
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        self.serve_xattr(request, Kind::GetXattr, room, reply, |overlay| {
            let _held = self.admit(request, ino, Intent::ReadXattr(name))?;
            Ok(overlay.xattr(node(ino), name)?.ok_or(sys::NO_XATTR)?)
        });
    }

    fn listxattr(&self, request: &Request, ino: INodeNo, room: u32, reply: ReplyXattr) {
        self.serve_xattr(request, Kind::ListXattr, room, reply, |overlay| {
            let _held = self.admit(request, ino, Intent::Use)?;
            Ok(xattr_list(&overlay.xattr_names(node(ino), &caller(request))?))
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let value = value.to_owned();
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_empty(caller, Kind::SetXattr, reply, |overlay| {
                let _held = adapter.admit(caller, ino, Intent::WriteXattr(name))?;
                let mode = xattr_mode(sys::xattr_flags(flags))?;
                overlay.set_xattr(node(ino), name, &value, mode, &caller)
            });
        });
    }

    fn removexattr(&self, request: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        if caller(request).uid == 0 && is_real_root() {
            self.privileges.note_removal(node(ino), name, request.pid());
        }
        self.change(request, name, move |adapter, caller, name| {
            adapter.serve_empty(caller, Kind::RemoveXattr, reply, |overlay| {
                let _held = adapter.admit(caller, ino, Intent::WriteXattr(name))?;
                overlay.remove_xattr(node(ino), name)
            });
        });
    }
}
