//! Storing a tar as it streams by, in memory that does not grow with its files' data.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;

use plyfs_erofs::{self as erofs, BLOCK_SIZE, Tree};

use super::apply::{Applier, Onto};
use super::sparse::Layout;
use super::tar_reader::{Source, TarReader, cut_short};
use super::{limits, recipe};
use crate::oci::{Digest, Hashing};

const CHUNK: usize = 1 << 18;

struct Ingest<'a> {
    tar: BufReader<&'a mut dyn Read>,
    seen: Hashing<io::Sink>,
    recipe: recipe::Writer<'a>,
    blob: &'a File,
    next_block: u64,
    /// Small files are written together. This is what goes to the blob at `pending_at`.
    pending: Vec<u8>,
    pending_at: u64,
}

/// Reads `tar` to its end into the empty files `blob` and `recipe`, and syncs neither. Gives
/// its diff ID.
pub(crate) fn ingest(tar: &mut dyn Read, blob: &File, recipe: &File) -> io::Result<Digest> {
    let mut ingest = Ingest {
        tar: BufReader::with_capacity(1 << 16, tar),
        seen: Hashing::new(io::sink()),
        recipe: recipe::Writer::new(recipe)?,
        blob,
        next_block: 1,
        pending: Vec::new(),
        pending_at: 0,
    };
    let mut tree = Tree::default();
    Applier::new(&mut tree, Onto::Nothing, 0).run(&mut TarReader::new(&mut ingest))?;
    let (mut trailer, mut length) = ([0; 1 << 14], 0);
    while let count @ 1.. = ingest.read(&mut trailer)? {
        length += count as u64;
        limits::TRAILER.check(length)?;
    }
    ingest.flush()?;
    ingest.recipe.finish()?;
    erofs::write(&tree, &[], blob, ingest.next_block as u32)?;
    Ok(ingest.seen.result().0)
}

impl Ingest<'_> {
    fn take(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.tar.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.seen.write_all(&buffer[..filled])?;
        Ok(filled)
    }

    /// Moves `length` bytes, at most a chunk, from the tar to the blob at `at`.
    fn store(&mut self, at: u64, length: usize) -> io::Result<()> {
        let end = self.pending_at + self.pending.len() as u64;
        if at > end.next_multiple_of(BLOCK_SIZE) || self.pending.len() + length > CHUNK {
            self.flush()?;
            self.pending_at = at;
        }
        let (mut pending, start) =
            (std::mem::take(&mut self.pending), (at - self.pending_at) as usize);
        pending.resize(start + length, 0);
        let complete = self.take(&mut pending[start..])? == length;
        self.pending = pending;
        if complete { Ok(()) } else { Err(cut_short()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        static ZEROS: [u8; CHUNK] = [0; CHUNK];
        // A tar has no holes unless it says so, and such a run of zeros most likely was one.
        if self.pending != ZEROS {
            self.blob.write_all_at(&self.pending, self.pending_at)?;
        }
        self.pending.clear();
        Ok(())
    }
}

impl Source for Ingest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let filled = self.take(buffer)?;
        self.recipe.bytes(&buffer[..filled])?;
        Ok(filled)
    }

    fn file(&mut self, layout: &Layout) -> io::Result<u32> {
        let block = self.next_block;
        self.next_block += layout.size.div_ceil(BLOCK_SIZE);
        limits::UNPACKED.check((self.next_block - 1) * BLOCK_SIZE)?;
        self.recipe.file(block as u32, &layout.pieces)?;
        for &(offset, length) in &layout.pieces {
            for done in (0..length).step_by(CHUNK) {
                self.store(
                    block * BLOCK_SIZE + offset + done,
                    (length - done).min(CHUNK as u64) as usize,
                )?;
            }
        }
        Ok(block as u32)
    }

    fn remark(&self, text: std::fmt::Arguments<'_>) {
        tracing::warn!("{text}");
    }
}
