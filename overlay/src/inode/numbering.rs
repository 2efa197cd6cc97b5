//! Inode numbers: unique over all the layers' filesystems, and kept across a copy-up.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use plyfs_layer_index::host::Object;
use plyfs_layer_index::markers::{Markers, SOURCE};
use plyfs_layer_index::{Device, Entry, Metadata, Result};
use rustix::io::Errno;

use super::node::Node;
use crate::overlay::Overlay;
use crate::upper::Upper;

/// A number is the filesystem's place above the real inode number, and spare ones follow those.
#[derive(Clone, Copy)]
struct Layout {
    ino_bits: u32,
    most_filesystems: usize,
}

/// Below 2^53, so that programs which hold numbers as floating-point values still tell them apart.
const WIDE: Layout = Layout { ino_bits: 44, most_filesystems: 256 };
const NARROW: Layout = Layout { ino_bits: 28, most_filesystems: 8 };

impl Layout {
    fn first_spare(self) -> u64 {
        (self.most_filesystems as u64) << self.ino_bits
    }
}

// A marker's first byte says what follows the copy's own inode number. Other values are ignored.
const SOURCE_BY_PATH: u8 = 1;
const SOURCE_BY_NUMBER: u8 = 2;
/// A hard-linked file: its ctime, which any new name moves, and then its path.
const SOURCE_WITH_LINKS: u8 = 3;
const STAMP: usize = 12;
const LONGEST_SOURCE: usize = 1024;

pub(crate) type RealFile = (Device, u64);

pub(crate) struct Numbering {
    layout: Layout,
    filesystems: RwLock<Vec<Device>>,
    assigned: Mutex<Assigned>,
    next_spare: AtomicU64,
}

/// The spare numbers of files whose own is too large. They hold for this mount alone.
#[derive(Default)]
struct Assigned {
    numbers: HashMap<RealFile, u64>,
    files: HashMap<u64, RealFile>,
}

impl Numbering {
    /// The order of `filesystems` is what keeps the numbers the same from mount to mount.
    pub(crate) fn new(filesystems: impl IntoIterator<Item = Device>, fit_32_bits: bool) -> Self {
        let layout = if fit_32_bits { NARROW } else { WIDE };
        let numbering = Self {
            layout,
            filesystems: RwLock::default(),
            assigned: Mutex::default(),
            next_spare: AtomicU64::new(layout.first_spare()),
        };
        for filesystem in filesystems {
            numbering.place_of(filesystem);
        }
        numbering
    }

    /// The number of a real file in a layer.
    pub(crate) fn of(&self, real: &Metadata) -> u64 {
        self.of_file((real.filesystem, real.ino))
    }

    pub(crate) fn of_file(&self, file @ (filesystem, ino): RealFile) -> u64 {
        let bits = self.layout.ino_bits;
        match self.place_of(filesystem) {
            Some(place) if ino >> bits == 0 => (place as u64) << bits | ino,
            _ => {
                let Assigned { numbers, files } = &mut *self.assigned.lock();
                *numbers.entry(file).or_insert_with(|| {
                    let number = self.spare();
                    files.insert(number, file);
                    number
                })
            }
        }
    }

    /// A number that no file has.
    pub(crate) fn spare(&self) -> u64 {
        self.next_spare.fetch_add(1, Relaxed)
    }

    /// Forgets which real file has `number`, if that was assigned and the file `is_gone`.
    pub(crate) fn release(&self, number: u64, is_gone: impl FnOnce(RealFile) -> bool) {
        if number < self.layout.first_spare() {
            return;
        }
        let file = self.assigned.lock().files.get(&number).copied();
        if let Some(file) = file.filter(|&file| is_gone(file)) {
            let mut assigned = self.assigned.lock();
            assigned.numbers.remove(&file);
            assigned.files.remove(&number);
        }
    }

    fn place_of(&self, filesystem: Device) -> Option<usize> {
        let find = |known: &[Device]| known.iter().position(|&other| other == filesystem);
        if let Some(place) = find(&self.filesystems.read()) {
            return Some(place);
        }
        let mut known = self.filesystems.write();
        if find(&known).is_none() && known.len() < self.layout.most_filesystems {
            known.push(filesystem);
        }
        find(&known)
    }
}

impl Overlay {
    /// Lets `copy` keep the number `ino` of its `source`. Returns false if it can carry no marker.
    ///
    /// The marker names the source by path where that fits, because a number from an earlier mount may belong to
    /// another file by now. It holds the copy's own inode number too, which voids it on any
    /// duplicate that is made while unmounted.
    pub(crate) fn keep_number(
        &self,
        upper: &Upper,
        copy: Object<'_>,
        real: &Metadata,
        source: &Entry,
        ino: u64,
    ) -> Result<bool> {
        let (path, own, number) = (source.path()?, real.ino.to_le_bytes(), ino.to_le_bytes());
        let linked = self.policy.index.then(|| self.index.metadata(source)).transpose()?;
        let value = match (path.as_os_str().as_bytes(), linked.filter(Metadata::is_hard_linked)) {
            (path, _) if path.len() > LONGEST_SOURCE => {
                [&[SOURCE_BY_NUMBER][..], &own, &number].concat()
            }
            (path, Some(linked)) => {
                [&[SOURCE_WITH_LINKS][..], &own, &stamp(&linked), path].concat()
            }
            (path, None) => [&[SOURCE_BY_PATH][..], &own, path].concat(),
        };
        // Only files and directories take user attributes, and those of the user come first.
        let no_room = [Errno::PERM, Errno::NOSPC, Errno::TOOBIG];
        match upper.set_marker(copy, SOURCE, &value) {
            Err(error) if no_room.iter().any(|&errno| error.is(errno)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Lets go of what was kept for the number of `node`, if that has just lost its last name.
    pub(crate) fn retire_number(&self, node: &Arc<Node>) {
        let state = node.state();
        let (ino, is_named, hard_linked) = (state.ino, !state.places.is_empty(), state.hard_linked);
        drop(state);
        if !is_named {
            let own = self.nodes.unpin(node, ino);
            self.numbering.release(own, |file| !hard_linked && !self.links.has(file));
        }
    }

    /// The number that an upper file keeps from the lower entry that it was copied from.
    pub(crate) fn kept_number(
        &self,
        upper: &Upper,
        object: Object<'_>,
        real: &Metadata,
        markers: &Markers,
    ) -> Result<Option<u64>> {
        if !markers.has_source {
            return Ok(None);
        }
        let value = upper.marker(object, SOURCE)?.unwrap_or_default();
        if let Some(number) =
            payload(&value, SOURCE_BY_NUMBER, real).and_then(|bytes| bytes.try_into().ok())
        {
            return Ok(Some(u64::from_le_bytes(number))
                .filter(|&number| number < self.numbering.layout.first_spare()));
        }
        let Some(path) = source_path(&value, real) else { return Ok(None) };
        // A source that is gone or refused costs the copy its old number, and nothing else.
        let source = match self.index.resolve(Path::new(OsStr::from_bytes(path))) {
            Err(error) if error.is_refusal() => None,
            other => other?,
        };
        // A name that the source has got since it was copied shows the source itself.
        let has_all_names = |source: &Metadata| {
            let seen = payload(&value, SOURCE_WITH_LINKS, real).filter(|_| self.policy.index);
            !source.is_hard_linked() || seen.is_some_and(|seen| seen.starts_with(&stamp(source)))
        };
        let source = source.filter(|(_, source)| source.kind == real.kind && has_all_names(source));
        Ok(source.map(|(_, source)| self.numbering.of(&source)))
    }
}

/// The lower path in the source marker of the upper file `real`.
pub(crate) fn source_path<'a>(marker: &'a [u8], real: &Metadata) -> Option<&'a [u8]> {
    let after_stamp = || payload(marker, SOURCE_WITH_LINKS, real)?.get(STAMP..);
    payload(marker, SOURCE_BY_PATH, real).or_else(after_stamp)
}

fn stamp(file: &Metadata) -> Vec<u8> {
    [&file.ctime.seconds.to_le_bytes()[..], &file.ctime.nanoseconds.to_le_bytes()].concat()
}

fn payload<'a>(marker: &'a [u8], form: u8, real: &Metadata) -> Option<&'a [u8]> {
    marker.strip_prefix(&[form])?.strip_prefix(&real.ino.to_le_bytes())
}
