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

// A number is the filesystem's place above the real inode number. All stay below 2^53, so that
// programs which hold them as floating-point values still tell them apart.
const INO_BITS: u32 = 44;
const MOST_FILESYSTEMS: usize = 256;
const FIRST_SPARE: u64 = (MOST_FILESYSTEMS as u64) << INO_BITS;

// A marker's first byte says what follows the copy's own inode number. Other values are ignored.
const SOURCE_BY_PATH: u8 = 1;
const SOURCE_BY_NUMBER: u8 = 2;
const LONGEST_SOURCE: usize = 1024;

type RealFile = (Device, u64);

pub(crate) struct Numbering {
    filesystems: RwLock<Vec<Device>>,
    /// Numbers that hold for this mount alone: of files whose own is too large, and of copies that
    /// cannot carry a marker.
    assigned: Mutex<HashMap<RealFile, u64>>,
    next_spare: AtomicU64,
}

impl Numbering {
    /// The order of `filesystems` is what keeps the numbers the same from mount to mount.
    pub(crate) fn new(filesystems: impl IntoIterator<Item = Device>) -> Self {
        let numbering = Self {
            filesystems: RwLock::default(),
            assigned: Mutex::default(),
            next_spare: AtomicU64::new(FIRST_SPARE),
        };
        for filesystem in filesystems {
            numbering.place_of(filesystem);
        }
        numbering
    }

    /// The number of a real file in a layer.
    pub(crate) fn of(&self, real: &Metadata) -> u64 {
        match self.place_of(real.filesystem) {
            Some(place) if real.ino >> INO_BITS == 0 => (place as u64) << INO_BITS | real.ino,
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

    fn place_of(&self, filesystem: Device) -> Option<usize> {
        let find = |known: &[Device]| known.iter().position(|&other| other == filesystem);
        if let Some(place) = find(&self.filesystems.read()) {
            return Some(place);
        }
        let mut known = self.filesystems.write();
        if find(&known).is_none() && known.len() < MOST_FILESYSTEMS {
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
        let (path, own, number) = (source.path(), real.ino.to_le_bytes(), ino.to_le_bytes());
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
        self.numbering.assigned.lock().insert((real.filesystem, real.ino), ino);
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
        let payload = |form| value.strip_prefix(&[form])?.strip_prefix(&real.ino.to_le_bytes());
        if let Some(number) = payload(SOURCE_BY_NUMBER).and_then(|bytes| bytes.try_into().ok()) {
            return Ok(Some(u64::from_le_bytes(number)).filter(|&number| number < FIRST_SPARE));
        }
        // A source that is gone or refused costs the copy its old number, and nothing else.
        let source = payload(SOURCE_BY_PATH)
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
