//! The requests that only the portable mode answers: opens, their ends, and plain listings.

use fuser::{FileHandle, INodeNo, OpenFlags, ReplyDirectory, ReplyEmpty, ReplyOpen, Request};
use plyfs_overlay::protocol::{EXECUTE, Intent, Kind, Pin, READ, WRITE};
use plyfs_overlay::{Overlay, Result};

use super::adapter::Adapter;
use super::convert::{Sender, blank_attr, node};
use crate::sys;

impl Adapter {
    /// Admits everything where the kernel does the checking.
    pub(crate) fn admit(
        &self,
        request: impl Sender,
        ino: INodeNo,
        intent: Intent<'_>,
    ) -> Result<Vec<Pin<'_>>> {
        match &self.steward {
            Some(steward) => steward.admit(request.caller(), node(ino), intent),
            None => Ok(Vec::new()),
        }
    }

    pub(crate) fn serve_open(
        &self,
        request: &Request,
        kind: Kind,
        ino: INodeNo,
        flags: OpenFlags,
        reply: ReplyOpen,
    ) {
        let Some(steward) = &self.steward else {
            return self.decline(request, kind, move |errno| reply.error(errno));
        };
        let wanted = match flags.0 & libc::O_ACCMODE {
            _ if sys::opens_to_execute(flags.0) => EXECUTE,
            libc::O_RDONLY => READ,
            libc::O_WRONLY => WRITE,
            _ => READ | WRITE,
        };
        let work = |_: &Overlay| {
            let _held = self.admit(request, ino, Intent::Access(wanted))?;
            steward.open(node(ino))
        };
        self.serve(request, kind, work, move |outcome| match outcome {
            Ok(()) => reply.opened(FileHandle(0), sys::OPENED),
            Err(errno) => reply.error(errno),
        });
    }

    pub(crate) fn serve_release(&self, request: &Request, ino: INodeNo, reply: ReplyEmpty) {
        self.serve_empty(request, Kind::Release, reply, |_| {
            self.steward.iter().for_each(|steward| steward.close(node(ino)));
            Ok(())
        });
    }

    /// The engine's positions need no handle, so they hold from one open to the next.
    pub(crate) fn serve_names(
        &self,
        request: &Request,
        ino: INodeNo,
        position: u64,
        mut reply: ReplyDirectory,
    ) {
        let work = |overlay: &Overlay| {
            let listed = overlay.read_dir(node(ino), position, |entry| {
                let kind = blank_attr(entry.ino, entry.kind).kind;
                let fitted = !reply.add(INodeNo(entry.ino), entry.position, kind, entry.name);
                entry.found.filter(|_| fitted).inspect(|found| overlay.forget(found.id, 1));
                fitted
            });
            Ok((listed.map_err(|error| self.errno_of(Kind::ReadDir, &error)), reply))
        };
        self.serve(request, Kind::ReadDir, work, |outcome| match outcome {
            Ok((Ok(()), reply)) => reply.ok(),
            Ok((Err(errno), reply)) => reply.error(errno),
            // After a panic the dropped reply has answered EIO.
            Err(_) => {}
        });
    }
}
