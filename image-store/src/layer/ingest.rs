//! Storing a tar as it streams by, in memory that does not grow with its files' data.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;

use plyfs_layer_index::erofs::{self, BLOCK_SIZE, Tree};
use sha2::{Digest, Sha256};

use super::apply::{Applier, Onto};
use super::sparse::Layout;
use super::tar_reader::{Source, TarReader, cut_short};
use super::{limits, recipe};

const CHUNK: usize = 1 << 18;

pub(crate) struct Ingested {
    /// The SHA-256 of the tar.
    pub(crate) diff_id: [u8; 32],
}

struct Ingest<'a> {
    tar: BufReader<&'a mut dyn Read>,
    hash: Sha256,
    tar_size: u64,
    recipe: recipe::Writer<'a>,
    blob: &'a File,
    next_block: u64,
    /// Small files are written together. This is what goes to the blob at `pending_at`.
    pending: Vec<u8>,
    pending_at: u64,
}

/// Reads `tar` to its end into the empty files `blob` and `recipe`, and syncs neither.
pub(crate) fn ingest(tar: &mut dyn Read, blob: &File, recipe: &File) -> io::Result<Ingested> {
    let mut ingest = Ingest {
        tar: BufReader::with_capacity(1 << 16, tar),
        hash: Sha256::new(),
        tar_size: 0,
        recipe: recipe::Writer::new(recipe)?,
        blob,
        next_block: 1,
        pending: Vec::new(),
        pending_at: 0,
    };
    let mut tree = Tree::default();
    Applier::new(&mut tree, Onto::Nothing, 0).run(&mut TarReader::new(&mut ingest))?;
    let (end, mut trailer) = (ingest.tar_size, [0; 1 << 14]);
    while ingest.read(&mut trailer)? > 0 {
        limits::TRAILER.check(ingest.tar_size - end)?;
    }
    ingest.flush()?;
    ingest.recipe.finish()?;
    erofs::write(&tree, &[], blob, ingest.next_block as u32)?;
    Ok(Ingested { diff_id: ingest.hash.finalize().into() })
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
        self.hash.update(&buffer[..filled]);
        self.tar_size += filled as u64;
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
}
