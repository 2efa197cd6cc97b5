//! The names of one merged directory, sorted, each with the layers that have it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::io::Errno;

use crate::Result;

/// A name appears once for each part of the directory that has it, topmost first.
pub(crate) struct Listing {
    /// Each is followed by a byte that says whether it was listed as a directory.
    names: Box<[u8]>,
    items: Box<[Item]>,
}

/// A listing in the making.
#[derive(Default)]
pub(crate) struct Unsorted {
    names: Vec<u8>,
    items: Vec<Item>,
    too_large: bool,
}

#[derive(Clone, Copy)]
struct Item {
    start: u32,
    length: u16,
    part: u16,
}

impl Item {
    fn name(self, names: &[u8]) -> &[u8] {
        &names[self.start as usize..][..self.length.into()]
    }
}

impl Unsorted {
    pub(crate) fn add(&mut self, name: &OsStr, is_dir: bool, part: usize) {
        let fields = (self.names.len().try_into(), name.len().try_into(), part.try_into());
        let (Ok(start), Ok(length), Ok(part)) = fields else {
            self.too_large = true;
            return;
        };
        self.names.extend_from_slice(name.as_bytes());
        self.names.push(is_dir.into());
        self.items.push(Item { start, length, part });
    }

    pub(crate) fn sorted(mut self) -> Result<Listing> {
        if self.too_large {
            return Err(Errno::OVERFLOW.into());
        }
        let names = &self.names;
        self.items.sort_unstable_by_key(|item| (item.name(names), item.part));
        Ok(Listing { names: self.names.into(), items: self.items.into() })
    }
}

impl Listing {
    pub(crate) fn name(&self, position: u32) -> &OsStr {
        OsStr::from_bytes(self.items[position as usize].name(&self.names))
    }

    pub(crate) fn part(&self, position: u32) -> usize {
        self.items[position as usize].part.into()
    }

    /// Only a hint: some filesystems list no types.
    pub(crate) fn is_dir(&self, position: u32) -> bool {
        let item = self.items[position as usize];
        self.names[item.start as usize + usize::from(item.length)] != 0
    }

    /// The positions of `name`, topmost first.
    pub(crate) fn positions(&self, name: &OsStr) -> impl Iterator<Item = u32> {
        let first = self.items.partition_point(|item| item.name(&self.names) < name.as_bytes());
        (first as u32..self.items.len() as u32).take_while(move |&at| self.name(at) == name)
    }

    /// Each name once, with its first position, from position `start` on.
    pub(crate) fn names_from(&self, start: u32) -> impl Iterator<Item = (u32, &OsStr)> {
        (start..self.items.len() as u32)
            .filter(|&at| at == 0 || self.name(at - 1) != self.name(at))
            .map(|at| (at, self.name(at)))
    }
}
