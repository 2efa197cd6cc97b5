//! Each request as an [`Operation`]. What no Linux would send is refused here.

use plyfs_fusefs::protocol::{Bytes, Kind, Operation, Request, Write};
use plyfs_overlay::{AttributeChange, Device, NewTime, NodeId, Result, Timestamp};
use rustix::io::Errno;

use super::abi::*;
use super::message::Message;
use super::session::Session;

const FSYNC_FDATASYNC: u32 = 1;
const SETXATTR_ACL_KILL_SGID: u32 = 1;
const LARGEST_XATTR: usize = 1 << 16;

impl Message<'_> {
    pub(super) fn decode(&mut self, session: &Session, request: &mut Request) -> Result<Operation> {
        // Nothing may change, and no node be handed out, unless the guest will hear of it.
        self.require_room(match request.kind {
            Kind::Lookup | Kind::Link | Kind::Mkdir | Kind::Mknod | Kind::Symlink => {
                size_of::<EntryOut>()
            }
            Kind::Create | Kind::TmpFile => size_of::<EntryOut>() + size_of::<OpenOut>(),
            Kind::Write => size_of::<WriteOut>(),
            _ => 0,
        })?;
        Ok(match request.kind {
            Kind::Lookup => Operation::Lookup(self.text()?),
            Kind::Forget => Operation::Forget(self.forgotten(request.node)?),
            Kind::Mknod => {
                let MknodIn { mode, rdev, umask, .. } = self.take()?;
                let rdev = Device::from_packed(rdev);
                Operation::Mknod { name: self.text()?, mode, umask, rdev }
            }
            Kind::Mkdir => {
                let MkdirIn { mode, umask } = self.take()?;
                Operation::Mkdir { name: self.text()?, mode, umask }
            }
            Kind::Symlink => Operation::Symlink { name: self.text()?, target: self.text()? },
            Kind::Link => Operation::Link { file: NodeId(self.take()?), name: self.text()? },
            Kind::Create => {
                let CreateIn { mode, umask, flags, .. } = self.take()?;
                Operation::Create { name: self.text()?, mode, umask, flags }
            }
            Kind::TmpFile => {
                let CreateIn { mode, umask, .. } = self.take()?;
                Operation::TmpFile { mode, umask }
            }
            Kind::Unlink => Operation::Unlink(self.text()?),
            Kind::Rmdir => Operation::Rmdir(self.text()?),
            Kind::Rename => {
                let to = NodeId(self.take()?);
                let has_flags = self.opcode == RENAME2;
                let flags = if has_flags { self.take::<[u32; 2]>()?[0] } else { 0 };
                Operation::Rename { name: self.text()?, to, new_name: self.text()?, flags }
            }
            Kind::ReadDirPlus => {
                let ReadIn { offset, size, .. } = self.take()?;
                self.listing.1 = self.require_room(size as usize)?;
                Operation::ReadDirPlus { position: offset }
            }
            Kind::ReadLink => Operation::ReadLink,
            Kind::GetAttr => Operation::GetAttr,
            Kind::SetAttr => set_attributes(self.take()?)?,
            Kind::GetXattr => {
                Operation::GetXattr { room: self.take::<GetxattrIn>()?.size, name: self.text()? }
            }
            Kind::ListXattr => Operation::ListXattr { room: self.take::<GetxattrIn>()?.size },
            Kind::SetXattr => self.set_xattr(session, request)?,
            Kind::RemoveXattr => Operation::RemoveXattr(self.text()?),
            Kind::StatFs => Operation::StatFs,
            Kind::Open => Operation::Open { flags: self.take()? },
            Kind::OpenDir => Operation::OpenDir { flags: self.take()? },
            Kind::Release => Operation::Release,
            Kind::Read => {
                let ReadIn { offset, size, flags, .. } = self.take()?;
                Operation::Read { offset, size: self.require_room(size as usize)?, flags }
            }
            Kind::Write => {
                let WriteIn { offset, size, fuse_flags, flags, .. } = self.take()?;
                self.rest = self.data(size as usize)?;
                Operation::Write(Write {
                    offset,
                    write_flags: fuse_flags,
                    flags,
                    is_uncached: false,
                })
            }
            Kind::CopyFileRange => {
                let CopyFileRangeIn { offset_in, nodeid_out, offset_out, len, .. } = self.take()?;
                let to = (NodeId(nodeid_out), offset_out);
                Operation::CopyFileRange { offset: offset_in, to, length: len }
            }
            Kind::Fallocate => {
                let FallocateIn { offset, length, mode, .. } = self.take()?;
                Operation::Fallocate { offset, length, mode }
            }
            Kind::Lseek => {
                let LseekIn { offset, whence, .. } = self.take()?;
                Operation::Lseek { offset: offset as i64, whence }
            }
            Kind::Fsync => Operation::Fsync { data_only: self.syncs_data_only()? },
            Kind::FsyncDir => Operation::FsyncDir { data_only: self.syncs_data_only()? },
            Kind::SyncFs => Operation::SyncFs,
            Kind::Ioctl => Operation::Ioctl,
            Kind::Flush => Operation::Flush,
            Kind::Statx => Operation::Statx,
            // A guest checks permissions itself, and lists with `READDIRPLUS`.
            Kind::Access | Kind::ReadDir | Kind::Init | Kind::Destroy | Kind::Other => {
                Operation::Other
            }
        })
    }

    fn forgotten(&mut self, node: NodeId) -> Result<Vec<(NodeId, u64)>> {
        if self.opcode == FORGET {
            return Ok(vec![(node, self.take()?)]);
        }
        let count = self.take::<BatchForgetIn>()?.count;
        let next = |_| self.take().map(|gone: ForgetOne| (NodeId(gone.nodeid), gone.nlookup));
        (0..count).map(next).collect()
    }

    fn syncs_data_only(&mut self) -> Result<bool> {
        Ok(self.take::<FsyncIn>()?.fsync_flags & FSYNC_FDATASYNC != 0)
    }

    fn set_xattr(&mut self, session: &Session, request: &mut Request) -> Result<Operation> {
        let SetxattrIn { size, flags } = self.take()?;
        // Only the guest knows its caller's further groups. Root stands for a member of them all.
        if session.extended_setxattr && self.take::<[u32; 2]>()?[0] & SETXATTR_ACL_KILL_SGID == 0 {
            request.caller.uid = 0;
        }
        if size as usize > LARGEST_XATTR {
            return Err(Errno::TOOBIG.into());
        }
        let (name, value) = (self.text()?, Bytes(self.bytes(size as usize)?));
        Ok(Operation::SetXattr { name, value, flags })
    }
}

fn set_attributes(new: SetattrIn) -> Result<Operation> {
    let has = |bit: u32| new.valid & bit != 0;
    let time = |given, now, seconds: u64, nanoseconds| match has(given) {
        false => Ok(None),
        true if has(now) => Ok(Some(NewTime::Now)),
        true if nanoseconds >= 1_000_000_000 => Err(Errno::INVAL),
        true => Ok(Some(NewTime::At(Timestamp { seconds: seconds as i64, nanoseconds }))),
    };
    let owner = |given, id| match has(given) {
        true if id == u32::MAX => Err(Errno::INVAL),
        given => Ok(given.then_some(id)),
    };
    let mut change = AttributeChange::default();
    change.permissions = has(set::MODE).then_some(new.mode);
    (change.uid, change.gid) = (owner(set::UID, new.uid)?, owner(set::GID, new.gid)?);
    change.size = has(set::SIZE).then_some(new.size);
    change.atime = time(set::ATIME, set::ATIME_NOW, new.atime, new.atimensec)?;
    change.mtime = time(set::MTIME, set::MTIME_NOW, new.mtime, new.mtimensec)?;
    change.drop_privileges = has(set::KILL_SUIDGID);
    Ok(Operation::SetAttr { change, is_open: has(set::HANDLE), has_ctime: has(set::CTIME) })
}
