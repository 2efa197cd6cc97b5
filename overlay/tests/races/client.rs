//! A client of the engine that takes no lock and forgets each node as soon as it can.

use std::sync::Arc;

use plyfs_overlay::{
    AttributeChange, Caller, Error, FileKind, NewFile, NewTime, NodeId, Overlay, RenameMode,
};
use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid};

use crate::race::{At, Tree};

pub(crate) struct Client(pub(crate) Arc<Overlay>);

pub(crate) struct Held(Arc<Overlay>, NodeId);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.forget(self.1, 1);
    }
}

fn errno(error: Error) -> Errno {
    if error.cause().is_some() {
        eprintln!("{error}");
    }
    Errno::from_raw_os_error(error.errno())
}

fn caller() -> Caller {
    Caller::new(geteuid().as_raw(), getegid().as_raw())
}

impl Client {
    pub(crate) fn hold(&self, id: NodeId) -> Held {
        Held(self.0.clone(), id)
    }

    fn open(&self, (dir, name): At<'_, Self>, kind: FileKind, other: Errno) -> Result<Held> {
        let found = self.0.lookup(dir.1, name.as_ref()).map_err(errno)?.ok_or(Errno::NOENT)?;
        Some(self.hold(found.id)).filter(|_| found.metadata.kind == kind).ok_or(other)
    }

    fn create(&self, (dir, name): At<'_, Self>, kind: FileKind) -> Result<Held> {
        let found = self.0.create(dir.1, name.as_ref(), &NewFile::new(kind, 0o755), &caller());
        Ok(self.hold(found.map_err(errno)?.id))
    }
}

impl Tree for Client {
    type Open = Held;

    fn open_dir(&self, at: At<'_, Self>) -> Result<Held> {
        self.open(at, FileKind::Directory, Errno::NOTDIR)
    }

    fn open_file(&self, at: At<'_, Self>, _writable: bool) -> Result<Held> {
        self.open(at, FileKind::File, Errno::ISDIR)
    }

    fn create_file(&self, at: At<'_, Self>) -> Result<Held> {
        self.create(at, FileKind::File)
    }

    fn create_dir(&self, at: At<'_, Self>) -> Result<()> {
        self.create(at, FileKind::Directory).map(drop)
    }

    fn link(&self, file: &Held, (dir, name): At<'_, Self>) -> Result<()> {
        let found = self.0.link(file.1, dir.1, name.as_ref()).map_err(errno)?;
        self.0.forget(found.id, 1);
        Ok(())
    }

    fn remove(&self, (dir, name): At<'_, Self>, is_dir: bool) -> Result<()> {
        let remove = if is_dir { Overlay::remove_dir } else { Overlay::unlink };
        remove(&self.0, dir.1, name.as_ref()).map_err(errno)
    }

    fn rename(&self, from: At<'_, Self>, to: At<'_, Self>, flags: RenameFlags) -> Result<()> {
        let mode = match flags {
            RenameFlags::EXCHANGE => RenameMode::Exchange,
            RenameFlags::NOREPLACE => RenameMode::NoReplace,
            _ => RenameMode::Replace,
        };
        self.0.rename((from.0.1, from.1.as_ref()), (to.0.1, to.1.as_ref()), mode).map_err(errno)
    }

    /// Two entries a request, so that changes fall between the requests.
    fn list(&self, dir: &Held) -> Result<Vec<String>> {
        let (mut names, mut position) = (Vec::new(), 0);
        loop {
            let mut taken = Vec::new();
            let listed = self.0.read_dir(dir.1, position, |entry| {
                let fits = taken.len() < 2;
                if fits {
                    taken.push(entry.found.map(|found| self.hold(found.id)));
                    names.push(entry.name.to_string_lossy().into_owned());
                    position = entry.position;
                }
                fits
            });
            listed.map_err(errno)?;
            if taken.is_empty() {
                return Ok(names.split_off(2));
            }
        }
    }

    fn read(&self, file: &Held, buffer: &mut [u8]) -> Result<usize> {
        self.0.read(file.1, 0, buffer).map_err(errno)
    }

    fn write(&self, file: &Held, offset: u64, data: &[u8]) -> Result<usize> {
        self.0.write(file.1, offset, data, None).map_err(errno)
    }

    fn touch(&self, file: &Held) -> Result<()> {
        let mut change = AttributeChange::default();
        change.mtime = Some(NewTime::Now);
        self.0.set_attributes(file.1, &change, &caller()).expect("touch an open file");
        Ok(())
    }
}
