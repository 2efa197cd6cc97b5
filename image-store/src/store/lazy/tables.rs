//! Finding a layer's table of contents by what the manifest says, and keeping it in the store.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::chunks;
use super::partial::Partial;
use super::plan::{CHUNKS, LazyLayer, TABLE};
use crate::Store;
use crate::disk::replace_with;
use crate::error::{Context, refuse};
use crate::layer::estargz;
use crate::layer::table::{LARGEST_CHUNK, Table};
use crate::lock::FolderLock;
use crate::oci::Digest;
use crate::oci::manifest::Descriptor;
use crate::source::decompress;
use crate::store::LAZY;

/// Of the annotations. Older tools write the second.
const ZSTD_PREFIXES: [&str; 2] =
    ["io.github.containers.zstd-chunked.", "io.containers.zstd-chunked."];
/// Asked for with an eStargz footer, since it mostly holds the whole table of a small layer.
const TAIL: u64 = 64 << 10;

/// Where a table is, and its digest.
pub(super) enum Locator {
    /// The footer says where, and the digest is that of the JSON.
    Estargz(Digest),
    /// The digest is that of these compressed bytes.
    Zstd(Digest, Range<u64>),
}

/// Gives a range of the blob.
pub(super) type Fetch<'a> = &'a dyn Fn(Range<u64>) -> io::Result<Vec<u8>>;

impl Locator {
    pub(super) fn of(blob: &Descriptor) -> io::Result<Self> {
        let digest =
            |key: &str| blob.annotations.get(key).cloned().map(Digest::try_from).transpose();
        if blob.media_type.ends_with("+encrypted") {
            return Err(refuse("it is encrypted"));
        }
        for prefix in ZSTD_PREFIXES {
            let Some(digest) = digest(&format!("{prefix}manifest-checksum"))? else { continue };
            let position = blob.annotations.get(&format!("{prefix}manifest-position"));
            let range = position.and_then(|position| {
                let mut numbers = position.split(':').map(str::parse::<u64>);
                let (start, length) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
                Some(
                    start
                        ..start
                            .checked_add(length)
                            .filter(|&end| length > 0 && end <= blob.size)?,
                )
            });
            let range =
                range.ok_or_else(|| refuse("the manifest gives its table no place in it"))?;
            return Ok(Self::Zstd(digest, range));
        }
        match digest(estargz::TABLE_DIGEST)? {
            Some(digest) if blob.size > estargz::FOOTER as u64 => Ok(Self::Estargz(digest)),
            _ => Err(refuse("it has no table of contents")),
        }
    }

    /// Two manifests share a lazy layer only if they agree on all of this.
    fn key(&self, blob: &Descriptor) -> Digest {
        let table = match self {
            Self::Estargz(digest) => format!("estargz {digest}"),
            Self::Zstd(digest, Range { start, end }) => format!("zstd {digest} {start} {end}"),
        };
        Digest::of(format!("{} {} {table}", blob.digest, blob.size))
    }

    /// The end of the blob, or the part of it, that has the table. With where that starts, and how
    /// much of it comes before the table.
    fn fetch(&self, blob: &Descriptor, fetch: Fetch<'_>) -> io::Result<(u64, Vec<u8>, usize)> {
        let get = |range: Range<u64>| match range.end - range.start {
            ..=LARGEST_CHUNK => fetch(range),
            _ => Err(too_large()),
        };
        if let Self::Zstd(_, range) = self {
            return Ok((range.start, get(range.clone())?, 0));
        }
        let tail_at = blob.size.saturating_sub(TAIL);
        let tail = get(tail_at..blob.size)?;
        match estargz::table_offset(&tail).filter(|&offset| offset < blob.size) {
            None => Err(refuse("its eStargz footer is damaged")),
            Some(offset) if offset < tail_at => {
                Ok((offset, [get(offset..tail_at)?, tail].concat(), 0))
            }
            Some(offset) => Ok((tail_at, tail, (offset - tail_at) as usize)),
        }
    }

    /// Checks and reads a table's compressed bytes. With where the blob's chunks end.
    fn read(&self, blob: &Descriptor, packed: &[u8]) -> io::Result<(Table, u64)> {
        let unpack = || {
            let mut bytes = Vec::new();
            let read = decompress(packed)?.take(LARGEST_CHUNK + 1).read_to_end(&mut bytes);
            let length = read.about("its table is damaged")? as u64;
            if length > LARGEST_CHUNK { Err(too_large()) } else { Ok(bytes) }
        };
        match self {
            Self::Estargz(digest) => {
                let offset = blob.size.saturating_sub(packed.len() as u64);
                Ok((estargz::read_table(&unpack()?, offset, *digest)?, blob.size))
            }
            Self::Zstd(digest, range) => {
                /// Of the frame that hides the table from a decompressor.
                const HEADER: u64 = 8;
                Digest::of(packed).expect(*digest, "digest of its table")?;
                Ok((Table::parse(&unpack()?)?, range.start.saturating_sub(HEADER)))
            }
        }
    }
}

fn too_large() -> io::Error {
    refuse(format_args!("its table has over {LARGEST_CHUNK} bytes"))
}

impl Store {
    /// Whether `blob`, which the store has whole, has a table that says what the layer's tar does.
    pub(super) fn has_true_table(&self, diff_id: Digest, blob: &Descriptor) -> io::Result<bool> {
        let path = self.original_path(blob.digest);
        let (Ok(locator), Some(file)) =
            (Locator::of(blob), File::open(&path).if_there().at(&path)?)
        else {
            return Ok(false);
        };
        let fetch = |range: Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut bytes, range.start).map(|()| bytes)
        };
        let read = locator.fetch(blob, &fetch).and_then(|(_, came, before)| {
            let (table, end) = locator.read(blob, &came[before..])?;
            Ok((table.chunks(end)?, table))
        });
        let Some((chunks, table)) = chunks::unless_malformed(read).at(&path)? else {
            return Ok(false);
        };
        let [data, recipe] = self.layer_paths(diff_id).map(|path| File::open(&path).at(&path));
        table.agrees_with(&chunks, &data?, &recipe?)
    }

    /// The table of `blob`, from the store or else by `fetch`.
    pub(super) fn table_of(
        &self,
        blob: &Descriptor,
        fetch: Fetch<'_>,
        scratch: &Path,
    ) -> io::Result<(Table, LazyLayer)> {
        let locator = Locator::of(blob)?;
        let key = locator.key(blob);
        let [table_path, chunks_path] = [TABLE, CHUNKS].map(|kind| self.lazy_path(key, kind));
        // So that pulls at the same time fetch it once.
        let _lock = FolderLock::wait_for_part(&self.folder(LAZY)?, &key.hex(), || ())?;
        let stored = std::fs::read(&table_path).if_there().at(&table_path)?;
        let (table, end) = match stored.as_ref().map(|packed| locator.read(blob, packed)) {
            Some(Ok(read)) => read,
            _ => {
                let (at, came, before) = locator.fetch(blob, fetch)?;
                let read = locator.read(blob, &came[before..])?;
                // Without a table there is no plan, and so the fetcher does not have it open.
                if stored.is_none() {
                    Partial::open(self, key)?.add(at, &came)?;
                }
                replace_with(&table_path, &came[before..], scratch).map(|()| read)?
            }
        };
        if chunks::read(&chunks_path).is_err() {
            replace_with(&chunks_path, &chunks::encode(&table.chunks(end)?), scratch)?;
        }
        let (data_size, first_bytes) = (table.data_size()?, table.first_bytes().min(blob.size));
        Ok((table, LazyLayer { key, data_size, first_bytes }))
    }
}
