//! Each request as a call of the engine.

use std::os::unix::ffi::OsStringExt;

use fuse_backend_rs::abi::fuse_abi::{
    AttrOut, BatchForgetIn, FallocateIn, ForgetIn, ForgetOne, FsyncIn, GetxattrIn, GetxattrOut,
    Kstatfs, Rename2In, RenameIn, SetattrIn, SetattrValid, SetxattrIn,
};
use plyfs_overlay::protocol::{rename_mode, xattr_list, xattr_mode};
use plyfs_overlay::{AttributeChange, Metadata, NewTime, NodeId, Result, Timestamp};
use rustix::io::Errno;

use super::message::{Reply, Request, op};
use super::names::attr;
use super::session::Session;
use super::{Adapter, Cache};

const ACL_KILL_SGID: u32 = 1;
const LARGEST_XATTR: usize = 1 << 16;

impl Adapter {
    pub(super) fn operate(&self, session: &Session, request: &mut Request<'_>) -> Result<Reply> {
        let (overlay, node) = (&self.overlay, request.node());
        match request.header.opcode {
            op::LOOKUP => self.lookup(request),
            op::MKNOD | op::MKDIR | op::SYMLINK | op::LINK => self.make(request),
            // The guest then sends `MKNOD`, which no `RELEASE` follows.
            op::CREATE if self.options.cache == Cache::Always => Err(Errno::NOSYS.into()),
            op::CREATE | op::TMPFILE => self.create(request),
            op::READDIRPLUS => self.list(request),
            op::OPEN | op::OPENDIR => self.open(request),
            op::READ => self.read(request),
            op::WRITE => self.write(request),
            op::COPY_FILE_RANGE => self.copy_range(request),
            op::LSEEK => self.seek(request),
            op::GETATTR => Ok(self.attributes(&overlay.metadata(node)?)),
            op::SETATTR => self.set_attributes(request),
            op::READLINK => Ok(Reply::Bytes(overlay.read_link(node)?.into_vec())),
            op::STATFS => self.space(),
            op::GETXATTR => {
                let room = request.take()?;
                sized(overlay.xattr(node, &request.text()?)?.ok_or(Errno::NODATA)?, room)
            }
            op::LISTXATTR => {
                sized(xattr_list(&overlay.xattr_names(node, &request.caller())?), request.take()?)
            }
            _ => self.operate_silently(session, request).map(|()| Reply::EMPTY),
        }
    }

    /// The requests whose reply says no more than that they worked.
    fn operate_silently(&self, session: &Session, request: &mut Request<'_>) -> Result<()> {
        let (overlay, node) = (&self.overlay, request.node());
        match request.header.opcode {
            op::FORGET => request.take().map(|ForgetIn { nlookup }| overlay.forget(node, nlookup)),
            op::BATCH_FORGET => (0..request.take::<BatchForgetIn>()?.count).try_for_each(|_| {
                request
                    .take()
                    .map(|gone: ForgetOne| overlay.forget(NodeId(gone.nodeid), gone.nlookup))
            }),
            op::UNLINK => overlay.unlink(node, &request.text()?),
            op::RMDIR => overlay.remove_dir(node, &request.text()?),
            op::RENAME => {
                let RenameIn { newdir } = request.take()?;
                self.rename(request, newdir, 0)
            }
            op::RENAME2 => {
                let Rename2In { newdir, flags, .. } = request.take()?;
                self.rename(request, newdir, flags)
            }
            op::SETXATTR => self.set_xattr(session, request),
            op::REMOVEXATTR => {
                let name = request.text()?;
                if request.header.uid == 0 {
                    self.privileges.note_removal(node, &name, request.header.pid);
                }
                overlay.remove_xattr(node, &name)
            }
            op::FALLOCATE => {
                let FallocateIn { offset, length, mode, .. } = request.take()?;
                overlay.allocate(node, offset, length, mode)
            }
            op::FSYNC | op::FSYNCDIR => {
                overlay.sync(node, request.take::<FsyncIn>()?.fsync_flags & 1 != 0)
            }
            op::SYNCFS => overlay.sync_all(),
            op::RELEASE | op::RELEASEDIR | op::INTERRUPT => Ok(()),
            op::IOCTL => Err(Errno::NOTTY.into()),
            // The guest does without these from now on. `STATX` only adds the birth time, which a
            // listing cannot cache: every `ls -l` would ask.
            _ => Err(Errno::NOSYS.into()),
        }
    }

    fn rename(&self, request: &mut Request<'_>, to: u64, flags: u32) -> Result<()> {
        let (name, new_name) = (request.text()?, request.text()?);
        self.overlay.rename((request.node(), &name), (NodeId(to), &new_name), rename_mode(flags)?)
    }

    fn attributes(&self, metadata: &Metadata) -> Reply {
        let ttl = self.attr_ttl(metadata);
        Reply::of(AttrOut {
            attr_valid: ttl.as_secs(),
            attr_valid_nsec: ttl.subsec_nanos(),
            dummy: 0,
            attr: attr(metadata),
        })
    }

    fn set_attributes(&self, request: &mut Request<'_>) -> Result<Reply> {
        use SetattrValid as Set;
        let (new, node): (SetattrIn, _) = (request.take()?, request.node());
        let has = |field| Set::from_bits_truncate(new.valid).contains(field);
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
        change.permissions = has(Set::MODE).then_some(new.mode);
        (change.uid, change.gid) = (owner(Set::UID, new.uid)?, owner(Set::GID, new.gid)?);
        change.size = has(Set::SIZE).then_some(new.size);
        change.atime = time(Set::ATIME, Set::ATIME_NOW, new.atime, new.atimensec)?;
        change.mtime = time(Set::MTIME, Set::MTIME_NOW, new.mtime, new.mtimensec)?;
        change.drop_privileges = has(Set::KILL_SUIDGID)
            || change == AttributeChange::default()
                && self.privileges.empty_change_drops_bits(node, request.header.pid);
        Ok(self.attributes(&self.overlay.set_attributes(node, &change, &request.caller())?))
    }

    fn set_xattr(&self, session: &Session, request: &mut Request<'_>) -> Result<()> {
        let SetxattrIn { size, flags } = request.take()?;
        let mut caller = request.caller();
        // Only the guest knows its caller's further groups.
        if session.extended_setxattr && request.take::<[u32; 2]>()?[0] & ACL_KILL_SGID == 0 {
            caller = request.caller_in_every_group();
        }
        if size as usize > LARGEST_XATTR {
            return Err(Errno::TOOBIG.into());
        }
        let (name, value) = (request.text()?, request.bytes(size as usize)?);
        self.overlay.set_xattr(request.node(), &name, &value, xattr_mode(flags)?, &caller)
    }

    fn space(&self) -> Result<Reply> {
        let space = self.overlay.space()?;
        Ok(Reply::of(Kstatfs {
            blocks: space.blocks,
            bfree: space.blocks_free,
            bavail: space.blocks_available,
            files: space.inodes,
            ffree: space.inodes_free,
            bsize: space.block_size as u32,
            namelen: space.name_max as u32,
            frsize: space.fragment_size as u32,
            ..Kstatfs::default()
        }))
    }
}

/// A guest that gives no room asks for the size.
fn sized(value: Vec<u8>, room: GetxattrIn) -> Result<Reply> {
    match room.size as usize {
        0 => Ok(Reply::of(GetxattrOut { size: value.len() as u32, padding: 0 })),
        room if room < value.len() => Err(Errno::RANGE.into()),
        _ => Ok(Reply::Bytes(value)),
    }
}
