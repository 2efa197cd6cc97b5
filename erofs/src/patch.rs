//! Patches: a few changed inodes, over the image that has the rest. The kernel cannot mount one.
//!
//! A patch is laid out as an image is, and starts with the name of its base. Its inodes are numbered
//! from the base's end, so a lower number in a directory leads into the base.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use plyfs_host::{FileKind, Result};

use crate::format::SLOT;
use crate::writer::write_from;
use crate::{Blob, Image, Record, Tree};

/// What is about to happen at a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    /// It gets a directory, into which one that is there merges.
    Enter,
    /// Whatever is there goes.
    Replace,
}

impl Image {
    /// The tree for a patch that touches `paths`, which must include every directory on their way.
    /// All else stays in the base. `None` if a file with several names would lose one, since its
    /// other names could be anywhere.
    pub fn to_patch<'a>(
        &self,
        paths: impl Iterator<Item = (&'a Path, Touch)>,
    ) -> Result<Option<Tree>> {
        let mut entered = HashSet::new();
        for (path, touch) in paths {
            match self.resolve(path)? {
                Some(old) if touch == Touch::Enter && old.metadata().is_dir() => {
                    entered.insert(old.metadata().ino);
                }
                Some(old) if self.has_hard_links(old)? => return Ok(None),
                _ => {}
            }
        }
        let first_own = self.base().unwrap_or(self).size() / SLOT;
        self.load(|number| number >= first_own || entered.contains(&number)).map(Some)
    }

    /// Writes `tree`, which came from [`to_patch`](Self::to_patch), as a patch on the same base.
    /// It must lie beside that. Returns its size in blocks.
    pub fn write_patch(&self, tree: &Tree, blobs: &[Blob], out: &File) -> io::Result<u32> {
        let base = self.base().unwrap_or(self);
        let blocks = write_from(base.size() / SLOT, tree, blobs, out, 1)?;
        out.write_all_at(base.path().file_stem().unwrap_or_default().as_encoded_bytes(), 0)?;
        Ok(blocks)
    }

    fn resolve(&self, path: &Path) -> Result<Option<Record>> {
        path.iter().try_fold(Some(self.root()?), |dir, name| {
            dir.filter(|dir| dir.metadata().is_dir())
                .map_or(Ok(None), |dir| self.lookup(&dir, name))
        })
    }

    fn has_hard_links(&self, top: Record) -> Result<bool> {
        let (mut pending, mut seen) = (vec![top], HashSet::new());
        while let Some(record) = pending.pop() {
            let metadata = record.metadata();
            if metadata.is_hard_linked() || !seen.insert(metadata.ino) {
                return Ok(true);
            }
            if metadata.kind == FileKind::Directory {
                let (dir, mut numbers) = (record.entries()?, Vec::new());
                self.list(&dir, |_, number| numbers.push(number))?;
                for number in numbers {
                    pending.push(self.child(&dir, number)?);
                }
            }
        }
        Ok(false)
    }
}
