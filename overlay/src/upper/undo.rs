//! Steps that disturb the attributes of a file that programs can see.
//!
//! Each leaves a note in the work folder while it lasts. The note's name holds the file's inode
//! number, so the next mount finds the file under any name and puts the attributes back.

use std::ffi::{OsStr, OsString};

use plyfs_host::{Access, At, Handle, Object, is_plain_name};
use plyfs_layer_index::markers::METACOPY;
use plyfs_layer_index::{FileKind, Metadata, Result};
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use super::Upper;
use super::plain_rename::VACANT;
use super::portable_rename::REPLACED;
use crate::posix::CAPABILITY;
use crate::sys;
use crate::work::{LIFTED, Shape, Staged, note_name, owner_access};

/// Starts `#filling:INO:MODE:SIZE`, a file with the times and capabilities of a metacopy file
/// whose data is being written.
const FILLING: &str = "#filling";

fn numbers_in<const N: usize>(name: &OsStr, kind: &str) -> Option<[u64; N]> {
    let numbers = name.to_str()?.strip_prefix(kind)?.strip_prefix(':')?.split(':');
    numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn inode_in(name: &OsStr) -> Option<u64> {
    let lifted = numbers_in(name, LIFTED).map(|[ino, _]| ino);
    let replaced = || numbers_in(name, REPLACED).map(|[directory, _]| directory);
    let of = |kind| numbers_in(name, kind).map(|[ino, _, _]| ino);
    lifted.or_else(replaced).or_else(|| of(FILLING)).or_else(|| of(VACANT))
}

impl Upper {
    /// Leaves `KIND:DIRECTORY:NUMBERS`, a symlink to a name in that directory.
    pub(super) fn note_entry(
        &self,
        kind: &str,
        (dir, target): At<'_>,
        numbers: &[u64],
    ) -> Result<Staged> {
        let (mut note, _) = self.work.stage(Shape { target, ..Shape::plain(FileKind::Symlink) })?;
        note.rename(note_name(kind, &[&[dir.metadata()?.ino], numbers].concat()))?;
        Ok(note)
    }

    pub(super) fn noted_entry(&self, note: &OsStr) -> Result<OsString> {
        let name = self.work.dir().open(note, Access::Inspect)?.link_target()?;
        if is_plain_name(&name) { Ok(name) } else { Err(Errno::INVAL.into()) }
    }

    /// Notes all that writing would change in the metacopy `file`.
    pub(crate) fn note_filling(&self, file: &Handle, before: &Metadata) -> Result<Staged> {
        let (mut note, saved) = self.work.stage(Shape::plain(FileKind::File))?;
        copy_capability(file, &saved)?;
        sys::restore_times(&saved, before)?;
        note.rename(note_name(FILLING, &[before.ino, before.permissions.into(), before.size]))?;
        Ok(note)
    }

    /// Gives `file` the attributes in `note`.
    pub(crate) fn put_back(&self, file: &Handle, note: &OsStr) -> Result<()> {
        let Some([_, permissions, size]) = numbers_in(note, FILLING) else { return Ok(()) };
        let saved = self.work.dir().open(note, Access::Inspect)?;
        if file.metadata()?.size != size {
            fs::ftruncate(file, size)?;
        }
        copy_capability(&saved, file)?;
        self.set_permissions(file, permissions as u32)?;
        Ok(sys::restore_times(file, &saved.metadata()?)?)
    }

    /// Acts on the notes among `names`, which a crash left in the work folder.
    pub(super) fn undo_noted(&self, names: &[OsString]) -> Result<()> {
        // The other notes may be about the file that a vacant name lacks.
        let (vacancies, others): (Vec<_>, Vec<_>) =
            names.iter().partition(|name| numbers_in::<3>(name, VACANT).is_some());
        self.undo_each(&vacancies)?;
        self.undo_each(&others)
    }

    fn undo_each(&self, names: &[&OsString]) -> Result<()> {
        let notes: Vec<_> = names.iter().filter_map(|name| Some((inode_in(name)?, name))).collect();
        if notes.is_empty() {
            return Ok(());
        }
        let notes_on = |ino| notes.iter().filter(move |note| note.0 == ino).map(|note| note.1);
        notes_on(self.root.metadata()?.ino).try_for_each(|note| self.undo(&self.root, note))?;
        self.walk("recover", |(dir, name), _, found| {
            notes_on(found.ino).try_for_each(|note| {
                self.undo(&self.open(dir, name, found.kind, Access::Inspect)?, note)
            })
        })
    }

    /// A note may outlive its step in a power cut, so the file must still be in that step's state.
    fn undo(&self, file: &Handle, note: &OsStr) -> Result<()> {
        if let Some([_, replaced]) = numbers_in(note, REPLACED) {
            return self.finish_rename(file, note, replaced);
        }
        if let Some([_, number, _]) = numbers_in(note, VACANT) {
            return self.fill_vacancy(file, note, number);
        }
        let now = file.metadata()?;
        match numbers_in(note, LIFTED).map(|[_, permissions]| permissions as u32) {
            Some(permissions) if now.permissions == owner_access::lift(now.kind, permissions) => {
                // Synced through a descriptor from before, since the true mode may allow none.
                let readable = file.reopen(Access::Read)?;
                self.set_permissions(file, permissions)?;
                self.sync(&readable)
            }
            None if self.marker(Object::Open(file), METACOPY)?.is_some() => {
                let file = self.reopen(file, Access::Write)?;
                self.put_back(&file, note)?;
                self.sync(&file)
            }
            _ => Ok(()),
        }
    }
}

fn copy_capability(from: &Handle, to: &Handle) -> Result<()> {
    if let Some(capability) = Object::Open(from).xattr(CAPABILITY.as_ref())? {
        Object::Open(to).set_xattr(CAPABILITY.as_ref(), &capability, XattrFlags::empty())?;
    }
    Ok(())
}
