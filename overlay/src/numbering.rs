//! Inode numbers: unique over all the layers' filesystems, and kept across a copy-up.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use plyfs_layer_index::host::Object;
use plyfs_layer_index::markers::{Markers, SOURCE};
use plyfs_layer_index::{Device, Entry, Metadata, Result};
use rustix::io::Errno;

use crate::Overlay;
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
const LONGEST_SOURCE: usize = 1024;

type RealFile = (Device, u64);

pub(crate) struct Numbering {
    layout: Layout,
    filesystems: RwLock<Vec<Device>>,
    /// Numbers that hold for this mount alone: of files whose own is too large, and of copies that
    /// cannot carry a marker.
    assigned: Mutex<HashMap<RealFile, u64>>,
    next_spare: AtomicU64,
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
        let bits = self.layout.ino_bits;
        match self.place_of(real.filesystem) {
            Some(place) if real.ino >> bits == 0 => (place as u64) << bits | real.ino,
            _ => *self
                .assigned
                .lock()
                .entry((real.filesystem, real.ino))
                .or_insert_with(|| self.spare()),
        }
    }

    /// A number that no file has.
    pub(crate) fn spare(&self) -> u64 {
        self.next_spare.fetch_add(1, Relaxed)
    }

    /// The number of an upper file that was just made. Its inode may have been a copy's before.
    pub(crate) fn of_new(&self, real: &Metadata) -> u64 {
        self.assigned.lock().remove(&(real.filesystem, real.ino));
        self.of(real)
    }

    /// Gives an upper file the number `ino` until the end of this mount.
    pub(crate) fn assign(&self, real: &Metadata, ino: u64) {
        self.assigned.lock().insert((real.filesystem, real.ino), ino);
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
    /// Lets `copy` keep the number `ino` of its `source`.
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
    ) -> Result<()> {
        let (path, own, number) = (source.path()?, real.ino.to_le_bytes(), ino.to_le_bytes());
        let value = match path.as_os_str().as_bytes() {
            path if path.len() <= LONGEST_SOURCE => [&[SOURCE_BY_PATH][..], &own, path].concat(),
            _ => [&[SOURCE_BY_NUMBER][..], &own, &number].concat(),
        };
        match upper.set_marker(copy, SOURCE, &value) {
            // Only files and directories take user attributes, and those of the user come first.
            Err(error)
                if [Errno::PERM, Errno::NOSPC, Errno::TOOBIG]
                    .iter()
                    .any(|&errno| error.is(errno)) => {}
            other => return other,
        }
        self.numbering.assign(real, ino);
        Ok(())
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
            return Ok(self.numbering.assigned.lock().get(&(real.filesystem, real.ino)).copied());
        }
        let value = upper.marker(object, SOURCE)?.unwrap_or_default();
        if let Some(number) =
            payload(&value, SOURCE_BY_NUMBER, real).and_then(|bytes| bytes.try_into().ok())
        {
            return Ok(Some(u64::from_le_bytes(number))
                .filter(|&number| number < self.numbering.layout.first_spare()));
        }
        // A source that is gone or refused costs the copy its old number, and nothing else.
        let source = source_path(&value, real)
            .and_then(|path| self.index.resolve(Path::new(OsStr::from_bytes(path))).ok()?);
        let source =
            source.filter(|(_, source)| source.kind == real.kind && self.copy_keeps_number(source));
        Ok(source.map(|(_, source)| self.numbering.of(&source)))
    }

    /// A copy of just one name of a hard-linked file is another file, and must not share its number.
    pub(crate) fn copy_keeps_number(&self, source: &Metadata) -> bool {
        self.policy.index || !source.is_hard_linked()
    }
}

/// The lower path in the source marker of the upper file `real`.
pub(crate) fn source_path<'a>(marker: &'a [u8], real: &Metadata) -> Option<&'a [u8]> {
    payload(marker, SOURCE_BY_PATH, real)
}

fn payload<'a>(marker: &'a [u8], form: u8, real: &Metadata) -> Option<&'a [u8]> {
    marker.strip_prefix(&[form])?.strip_prefix(&real.ino.to_le_bytes())
}
