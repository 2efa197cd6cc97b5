//! Extended attributes for macOS, which over NFS keeps those of a file `NAME` in a file `._NAME`.
//!
//! No layer holds such a sidecar and no listing shows one. It is made from the file's real
//! attributes, and what the client writes to it changes those. So they follow the file through
//! renames, `diff`, `apply` and `commit` as on Linux. A real file of that name comes first, and
//! anything else that is written under it becomes one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use foldhash::HashMap;
use parking_lot::Mutex;
use plyfs_overlay::{
    AttributeChange, EXECUTE, Error, FileKind, Metadata, NodeId, READ, Result, Timestamp, WRITE,
};
use rustix::io::Errno;

use super::apple_double::{self, Attributes};
use crate::handlers::Handlers;
use crate::protocol::{Bytes, Entry, Operation, Reply, Request, Write};
use crate::sys;

/// A sidecar's id is its file's with this bit, which no inode number has.
const SIDECAR: u64 = 1 << 62;
const LARGEST: u64 = 64 << 20;
/// Closed sidecars are kept up to about this many bytes, so that they stay as they were written.
const MOST_KEPT: usize = 16 << 20;
const OVERHEAD: usize = 1024;
/// What Linux wants before the name of an attribute.
const NAMESPACE: &[u8] = if cfg!(target_os = "macos") { b"" } else { b"user." };

/// Asks the handlers in the name of a request's caller, so that the caller's rights hold.
#[derive(Clone, Copy)]
pub(super) struct Asker<'a> {
    pub(super) handlers: &'a Handlers,
    pub(super) request: &'a Request,
}

#[derive(Default)]
pub(super) struct Sidecars {
    /// By the file that each belongs to.
    kept: Mutex<HashMap<NodeId, Arc<Mutex<Sidecar>>>>,
    added_bytes: AtomicUsize,
}

#[derive(Default)]
struct Sidecar {
    /// The directory and name by which it was last found.
    place: Option<(NodeId, OsString)>,
    /// Its file's, whose id a later file may get.
    generation: Option<u64>,
    bytes: Vec<u8>,
    changed: Timestamp,
    /// What the bytes said when they were last made or stored. The format cannot say everything.
    said: Attributes,
    /// What the file had then. Nothing, if the bytes must be made anew.
    real: Option<Attributes>,
    /// The client has made it, so it is there even if the file has no attribute.
    is_created: bool,
    is_unsaved: bool,
    opens: usize,
}

impl Sidecars {
    /// Gives nothing for a request that is not about a sidecar.
    pub(super) fn answer(
        &self,
        asker: Asker<'_>,
        operation: &Operation,
        data: &[u8],
    ) -> Result<Option<Reply>> {
        use Operation::*;
        let node = asker.request.node;
        match operation {
            _ if node.0 & SIDECAR != 0 => {
                let file = NodeId(node.0 & !SIDECAR);
                self.with(file, |it| it.answer(asker, file, operation, data)).map(Some)
            }
            Link { file, .. } if file.0 & SIDECAR != 0 => Err(Errno::PERM.into()),
            Lookup(name) | Create { name, .. } | Unlink(name) | Rename { name, .. } => {
                let Some(file) = asker.file_of(node, name)? else { return Ok(None) };
                let answer = |sidecar: &mut Sidecar| {
                    sidecar.find(&file, (node, name.clone()));
                    sidecar.answer_by_name(asker, &file, operation)
                };
                self.with(file.id, answer).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn with<T>(&self, file: NodeId, work: impl FnOnce(&mut Sidecar) -> T) -> T {
        let mut kept = self.kept.lock();
        if self.added_bytes.load(Relaxed) > MOST_KEPT {
            self.added_bytes.store(0, Relaxed);
            kept.retain(|_, sidecar| Arc::strong_count(sidecar) > 1 || sidecar.lock().is_in_use());
        }
        let overhead = if kept.contains_key(&file) { 0 } else { OVERHEAD };
        let shared = kept.entry(file).or_default().clone();
        drop(kept);
        let mut sidecar = shared.lock();
        let before = sidecar.bytes.len();
        let outcome = work(&mut sidecar);
        // The bytes, and twice the attributes.
        self.added_bytes
            .fetch_add(overhead + 3 * sidecar.bytes.len().saturating_sub(before), Relaxed);
        outcome
    }
}

impl Sidecar {
    fn is_in_use(&self) -> bool {
        self.opens > 0 || self.is_unsaved
    }

    fn find(&mut self, file: &Entry, place: (NodeId, OsString)) {
        if self.generation.is_some_and(|known| known != file.generation) {
            *self = Self { opens: self.opens, ..Self::default() };
        }
        (self.generation, self.place) = (Some(file.generation), Some(place));
    }

    fn answer_by_name(
        &mut self,
        asker: Asker<'_>,
        file: &Entry,
        operation: &Operation,
    ) -> Result<Reply> {
        self.catch_up(asker, file.id)?;
        let exists = self.is_created || !self.said.is_empty();
        match operation {
            Operation::Create { .. } => {
                asker.require(file.id, WRITE)?;
                if !exists {
                    self.resize(0)?;
                }
                (self.is_created, self.opens) = (true, self.opens + 1);
                Ok(Reply::Created(self.entry(file), sys::OPENED.bits()))
            }
            _ if !exists => Err(Errno::NOENT.into()),
            Operation::Lookup(_) => Ok(Reply::Entry(self.entry(file))),
            Operation::Unlink(_) => {
                let removed = self.store(asker, file.id, Attributes::new());
                self.forget_bytes();
                removed.map(|()| Reply::Done)
            }
            // macOS renames a sidecar after its file, and by then this one has followed.
            _ => Err(Errno::PERM.into()),
        }
    }

    fn answer(
        &mut self,
        asker: Asker<'_>,
        file: NodeId,
        operation: &Operation,
        data: &[u8],
    ) -> Result<Reply> {
        use Operation::*;
        // While it is open, the client takes the bytes for its own.
        if self.opens == 0 || self.real.is_none() && !matches!(operation, Release) {
            self.catch_up(asker, file)?;
        }
        match *operation {
            Access { mask } => asker.require(file, mask).map(|()| Reply::Done),
            Open { flags } => {
                let writes = flags as i32 & libc::O_ACCMODE != libc::O_RDONLY;
                asker.require(file, if writes { WRITE } else { READ })?;
                self.opens += 1;
                Ok(Reply::Opened(sys::OPENED.bits()))
            }
            SetAttr { change: AttributeChange { size: Some(size), .. }, .. } => {
                asker.require(file, WRITE)?;
                self.resize(size)?;
                self.is_unsaved = true;
                Ok(Reply::Attributes(self.entry(&asker.entry(file, GetAttr)?)))
            }
            // macOS copies a file's new mode and owner to its sidecar, which shows them already.
            GetAttr | SetAttr { .. } => {
                Ok(Reply::Attributes(self.entry(&asker.entry(file, GetAttr)?)))
            }
            Read { offset, size, .. } => {
                let rest = self.bytes.get(offset as usize..).unwrap_or_default();
                Ok(Reply::Bytes(Bytes(rest[..size.min(rest.len())].into())))
            }
            Write(self::Write { offset, .. }) => {
                self.resize(offset.saturating_add(data.len() as u64).max(self.bytes.len() as u64))?;
                self.bytes[offset as usize..][..data.len()].copy_from_slice(data);
                self.is_unsaved = true;
                Ok(Reply::Written(data.len() as u32))
            }
            Fsync { .. } => {
                self.save(asker, file)?;
                asker.ask(file, Fsync { data_only: false })
            }
            Release => {
                self.opens = self.opens.saturating_sub(1);
                let saved = if self.opens == 0 { self.save(asker, file) } else { Ok(()) };
                // Nobody hears of it but the log.
                saved.map(|()| Reply::Done).map_err(|error| error.during("cannot keep a ._ file"))
            }
            StatFs => asker.ask(file, StatFs),
            Flush => Err(Errno::NOSYS.into()),
            _ => Err(Errno::NOTSUP.into()),
        }
    }

    fn resize(&mut self, size: u64) -> Result<()> {
        if size > LARGEST {
            return Err(Error::because(Errno::FBIG, "a file's attributes may take 64 MiB at most"));
        }
        self.bytes.resize(size as usize, 0);
        self.changed = now();
        Ok(())
    }

    fn forget_bytes(&mut self) {
        (self.real, self.is_created, self.is_unsaved) = (None, false, false);
    }

    /// Makes the bytes anew if the file's attributes have changed in another way.
    fn catch_up(&mut self, asker: Asker<'_>, file: NodeId) -> Result<()> {
        if self.is_unsaved {
            return Ok(());
        }
        let real = asker.attributes(file)?;
        if self.real.as_ref() != Some(&real) {
            (self.bytes, self.changed) = (apple_double::encode(&real), now());
            self.said = apple_double::decode(&self.bytes).unwrap_or_default();
            self.real = Some(real);
        }
        Ok(())
    }

    fn save(&mut self, asker: Asker<'_>, file: NodeId) -> Result<()> {
        if !self.is_unsaved {
            return Ok(());
        }
        let is_open = self.opens > 0;
        match apple_double::decode(&self.bytes) {
            Some(new) => self.store(asker, file, new).inspect_err(|_| self.forget_bytes()),
            None if is_open && apple_double::may_be_unfinished(&self.bytes) => Ok(()),
            None => {
                let kept = if self.bytes.is_empty() { Ok(()) } else { self.keep_as_file(asker) };
                if !is_open {
                    self.forget_bytes();
                }
                kept
            }
        }
    }

    /// Changes only what the client did, and removes last, so that a failure loses nothing.
    fn store(&mut self, asker: Asker<'_>, file: NodeId, new: Attributes) -> Result<()> {
        for (name, value) in new.iter().filter(|&(name, value)| self.said.get(name) != Some(value))
        {
            let (name, value) = (stored_name(name), Bytes(value.clone()));
            asker.ask(file, Operation::SetXattr { name, value, flags: 0 })?;
        }
        let mut real = asker.attributes(file)?;
        for name in self.said.keys().filter(|&name| !new.contains_key(name)) {
            if real.remove(name).is_some() {
                asker.ask(file, Operation::RemoveXattr(stored_name(name)))?;
            }
        }
        (self.said, self.real, self.is_unsaved) = (new, Some(real), false);
        Ok(())
    }

    fn keep_as_file(&self, asker: Asker<'_>) -> Result<()> {
        let (dir, name) = self.place.clone().ok_or(Errno::STALE)?;
        let flags = libc::O_WRONLY as u32;
        let id = match asker.lookup(dir, &name)? {
            Some(found) => asker.ask(found.id, Operation::Open { flags }).map(|_| found.id)?,
            None => {
                asker.entry(dir, Operation::Create { name, mode: 0o644, umask: 0, flags: 0 })?.id
            }
        };
        let fill = || {
            let mut rest = &self.bytes[..];
            while !rest.is_empty() {
                let write = Write {
                    offset: (self.bytes.len() - rest.len()) as u64,
                    write_flags: 0,
                    flags,
                    is_uncached: false,
                };
                match asker.send(id, Operation::Write(write), rest)? {
                    Reply::Written(count @ 1..) => rest = &rest[count as usize..],
                    _ => return Err(Errno::IO.into()),
                }
            }
            let mut change = AttributeChange::default();
            change.size = Some(self.bytes.len() as u64);
            asker.ask(id, Operation::SetAttr { change, is_open: true, has_ctime: false })?;
            asker.ask(id, Operation::Fsync { data_only: false })
        };
        fill().and(asker.ask(id, Operation::Release)).map(drop)
    }

    /// macOS heeds a sidecar only if it has its file's owner.
    fn entry(&self, file: &Entry) -> Entry {
        let (id, size) = (NodeId(file.id.0 | SIDECAR), self.bytes.len() as u64);
        let metadata = Metadata {
            ino: id.0,
            kind: FileKind::File,
            permissions: file.metadata.permissions & 0o666,
            nlink: 1,
            rdev: Default::default(),
            size,
            blocks: size.div_ceil(512),
            atime: self.changed,
            mtime: self.changed,
            ctime: self.changed,
            ..file.metadata
        };
        Entry { id, metadata, ..*file }
    }
}

impl Asker<'_> {
    fn send(self, node: NodeId, operation: Operation, mut data: &[u8]) -> Result<Reply> {
        let request = Request { kind: operation.kind(), node, ..*self.request };
        self.handlers.handle(&request, operation, &mut data)
    }

    fn ask(self, node: NodeId, operation: Operation) -> Result<Reply> {
        self.send(node, operation, &[])
    }

    fn entry(self, node: NodeId, operation: Operation) -> Result<Entry> {
        match self.ask(node, operation)? {
            Reply::Entry(entry) | Reply::Created(entry, _) | Reply::Attributes(entry) => Ok(entry),
            _ => Err(Errno::IO.into()),
        }
    }

    fn bytes(self, node: NodeId, operation: Operation) -> Result<Vec<u8>> {
        match self.ask(node, operation)? {
            Reply::Bytes(bytes) => Ok(bytes.0),
            _ => Err(Errno::IO.into()),
        }
    }

    fn lookup(self, dir: NodeId, name: &OsStr) -> Result<Option<Entry>> {
        match self.entry(dir, Operation::Lookup(name.into())) {
            Err(error) if error.is(Errno::NOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// The file whose sidecar `name` is, if it is one.
    fn file_of(self, dir: NodeId, name: &OsStr) -> Result<Option<Entry>> {
        let Some(plain) = name.as_bytes().strip_prefix(b"._") else { return Ok(None) };
        match plain {
            _ if self.lookup(dir, name)?.is_some() => Ok(None),
            b"." if dir == NodeId::ROOT => self.entry(dir, Operation::GetAttr).map(Some),
            b"" | b"." | b".." => Ok(None),
            _ => self.lookup(dir, OsStr::from_bytes(plain)),
        }
    }

    /// The kernel writes the sidecar of a new file whatever its mode, so the owner may always try.
    fn require(self, file: NodeId, mut mask: u32) -> Result<()> {
        if mask & EXECUTE != 0 {
            return Err(Errno::ACCESS.into());
        }
        if self.entry(file, Operation::GetAttr)?.metadata.uid == self.request.caller.uid {
            mask &= !WRITE;
        }
        self.ask(file, Operation::Access { mask }).map(drop)
    }

    fn attributes(self, file: NodeId) -> Result<Attributes> {
        let (room, mut attributes) = (u32::MAX, Attributes::new());
        let names = self.bytes(file, Operation::ListXattr { room })?;
        let names = names.split(|&byte| byte == 0).filter_map(|name| name.strip_prefix(NAMESPACE));
        for name in names.filter(|name| !name.is_empty()) {
            let value = self.bytes(file, Operation::GetXattr { name: stored_name(name), room })?;
            attributes.insert(name.into(), value);
        }
        Ok(attributes)
    }
}

fn stored_name(name: &[u8]) -> OsString {
    OsStr::from_bytes(&[NAMESPACE, name].concat()).into()
}

fn now() -> Timestamp {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Timestamp { seconds: time.as_secs() as i64, nanoseconds: time.subsec_nanos() }
}
