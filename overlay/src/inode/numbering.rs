//! Inode numbers: unique over all the layers' filesystems, and kept across a copy-up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use plyfs_layer_index::{Device, Metadata};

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

    pub(crate) fn is_spare(&self, number: u64) -> bool {
        number >= self.layout.first_spare()
    }

    /// Forgets which real file has `number`, if that was assigned and the file `is_gone`.
    pub(crate) fn release(&self, number: u64, is_gone: impl FnOnce(RealFile) -> bool) {
        if !self.is_spare(number) {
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
