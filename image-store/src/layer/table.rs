//! The table of contents of an eStargz or zstd:chunked layer. Both have the same JSON, which lists
//! the tar's entries and says where in the compressed blob each piece of a file lies.
//!
//! A table becomes tar headers again, so that the one reader and the one set of rules apply to it.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::slice;
use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use plyfs_erofs::{BLOCK_SIZE, Inode, Tree};
use plyfs_layer_index::Timestamp;
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::apply::{Applier, Onto};
use super::pack::{blank, write_header};
use super::sparse::Layout;
use super::tar_reader::{Content, Source, TarEntry, TarReader};
use super::{BLOCK, in_entry, limits, pax, recipe};
use crate::error::refuse;
use crate::oci::go_json::or_empty;
use crate::oci::{Digest, Hashing};

pub(super) const VERSION: u32 = 1;
/// A chunk is held in memory while it is checked, and so is a table.
pub(crate) const LARGEST_CHUNK: u64 = 256 << 20;
/// What comes before this file is what a start is expected to read.
pub(super) const LANDMARK: &str = ".prefetch.landmark";

#[derive(Serialize, Deserialize)]
pub(crate) struct Table {
    pub(super) version: u32,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    #[default]
    Reg,
    /// A further piece of the file before it.
    Chunk,
    Dir,
    Symlink,
    Hardlink,
    Char,
    Block,
    Fifo,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Entry {
    pub(super) name: String,
    #[serde(rename = "type")]
    pub(super) kind: Kind,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) size: u64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) modtime: Option<String>,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) link_name: String,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) mode: i64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) uid: i64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) gid: i64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) dev_major: u32,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) dev_minor: u32,
    /// In base64.
    #[serde(skip_serializing_if = "is_unset", deserialize_with = "or_empty")]
    pub(super) xattrs: BTreeMap<String, Option<String>>,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) digest: String,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) offset: u64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) inner_offset: u64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) chunk_offset: u64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) chunk_size: u64,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) chunk_digest: String,
    #[serde(skip_serializing_if = "is_unset")]
    pub(super) chunk_type: String,
}

fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A piece of a file that can be checked by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    /// Where it goes, in a file that is laid out as a layer's blob is.
    pub(crate) at: u64,
    pub(crate) size: u64,
    /// The compressed bytes that hold it. Small neighbours may share them.
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// How much those give before it.
    pub(crate) inner: u64,
    pub(crate) digest: Digest,
}

impl Table {
    pub(crate) fn parse(json: &[u8]) -> io::Result<Self> {
        let table: Self = serde_json::from_slice(json).map_err(|error| {
            refuse(format_args!("its table is malformed at line {}", error.line()))
        })?;
        // Go writes this for each byte that is not UTF-8, so the table has lost the real name.
        let is_lost = |entry: &Entry| {
            let mut texts = [&entry.name, &entry.link_name].into_iter().chain(entry.xattrs.keys());
            texts.any(|text| text.contains(char::REPLACEMENT_CHARACTER))
        };
        match table.version {
            VERSION if table.entries.iter().any(is_lost) => {
                Err(refuse("it has a name that is not UTF-8, which its table cannot hold"))
            }
            VERSION => Ok(table),
            other => Err(refuse(format_args!("its table has the unknown version {other}"))),
        }
    }

    /// How many bytes at the blob's start hold the files that a recorded run read.
    pub(crate) fn first_bytes(&self) -> u64 {
        self.entries.iter().find(|entry| entry.name == LANDMARK).map_or(0, |entry| entry.offset)
    }

    /// The size of the file that the chunks go into.
    pub(crate) fn data_size(&self) -> io::Result<u64> {
        self.entries.iter().filter(|it| it.kind == Kind::Reg).try_fold(BLOCK_SIZE, |at, file| {
            limits::UNPACKED.check(at.saturating_add(file.size))?;
            Ok(at + file.size.next_multiple_of(BLOCK_SIZE))
        })
    }

    /// All chunks but those that are only zeros, in order. None ends later in the blob than `end`.
    pub(crate) fn chunks(&self, end: u64) -> io::Result<Vec<Chunk>> {
        self.data_size()?;
        let mut starts: Vec<_> = self.entries.iter().map(|entry| entry.offset).collect();
        starts.sort_unstable();
        let end_after = |start| {
            let next = starts.get(starts.partition_point(|&other| other <= start));
            next.map_or(end, |&next| next.min(end))
        };
        let (mut chunks, mut at) = (Vec::new(), BLOCK_SIZE);
        for pieces in self.entries.chunk_by(|_, next| next.kind == Kind::Chunk) {
            let file = &pieces[0];
            if file.kind == Kind::Reg && file.size > 0 {
                add_chunks(pieces, at, end_after, &mut chunks)
                    .map_err(|error| in_entry(file.name.as_bytes(), error))?;
                at += file.size.next_multiple_of(BLOCK_SIZE);
            }
        }
        Ok(chunks)
    }

    /// Puts the layer on top of `tree`. Its files lie on `device`.
    pub(crate) fn apply(&self, tree: &mut Tree, device: u16) -> io::Result<()> {
        let mut headers = self.headers()?;
        Applier::new(tree, Onto::EarlierLayers, device).run(&mut TarReader::new(&mut headers))
    }

    /// Whether it says what the tar of a stored layer does, but for times that it has rounded.
    /// `chunks` are its own.
    pub(crate) fn agrees_with(
        &self,
        chunks: &[Chunk],
        blob: &File,
        recipe: &File,
    ) -> io::Result<bool> {
        let (mut headers, mut recipe) = (self.headers()?, recipe::Reader::new(recipe)?);
        let (mut ours, mut theirs) = (TarReader::new(&mut headers), TarReader::new(&mut recipe));
        loop {
            match (ours.next(), theirs.next()?) {
                (Ok(None), None) => return has_data(blob, chunks, self.data_size()?),
                (Ok(Some(ours)), Some(theirs)) if are_alike(&ours, &theirs) => {}
                _ => return Ok(false),
            }
        }
    }

    fn headers(&self) -> io::Result<Headers<'_>> {
        self.data_size()?;
        Ok(Headers { entries: self.entries.iter(), pending: VecDeque::new(), block: 1 })
    }
}

fn are_alike(a: &TarEntry, b: &TarEntry) -> bool {
    a.path == b.path
        && match (&a.content, &b.content) {
            (Content::HardLink(a), Content::HardLink(b)) => a == b,
            (Content::Inode(a), Content::Inode(b)) => {
                a.mtime.seconds.abs_diff(b.mtime.seconds) <= 1
                    && *a == Inode { mtime: a.mtime, ..b.clone() }
            }
            _ => false,
        }
}

/// Whether the file data of `blob`, which ends at `end`, is `chunks` and otherwise zeros.
fn has_data(mut blob: &File, chunks: &[Chunk], end: u64) -> io::Result<bool> {
    let mut at = blob.seek(SeekFrom::Start(BLOCK_SIZE))?;
    let mut blob = BufReader::with_capacity(1 << 18, blob);
    let digest_of = |bytes: &mut dyn Read| {
        let mut seen = Hashing::new(io::sink());
        io::copy(bytes, &mut seen).map(|_| seen.result().0)
    };
    let last = Chunk { at: end, size: 0, start: 0, end: 0, inner: 0, digest: Digest::of("") };
    for chunk in chunks.iter().chain([&last]) {
        let gap = chunk.at - at;
        if digest_of(&mut blob.by_ref().take(gap))? != digest_of(&mut io::repeat(0).take(gap))?
            || digest_of(&mut blob.by_ref().take(chunk.size))? != chunk.digest
        {
            return Ok(false);
        }
        at = chunk.at + chunk.size;
    }
    Ok(true)
}

/// `pieces` are a file's entry and its further chunks, and the file goes to `at`.
fn add_chunks(
    pieces: &[Entry],
    at: u64,
    end_after: impl Fn(u64) -> u64,
    chunks: &mut Vec<Chunk>,
) -> io::Result<()> {
    let (file, mut done) = (&pieces[0], 0);
    let unfit = || refuse("its chunks in the table do not add up to it");
    for piece in pieces {
        let size = if piece.chunk_size == 0 { file.size - done } else { piece.chunk_size };
        if piece.chunk_offset != done || size == 0 || size > file.size - done {
            return Err(unfit());
        }
        if piece.chunk_type != "zeros" {
            let is_all = size == file.size && piece.chunk_digest.is_empty();
            let digest =
                Digest::try_from(if is_all { &file.digest } else { &piece.chunk_digest }.clone())?;
            let (start, end, inner) = (piece.offset, end_after(piece.offset), piece.inner_offset);
            if size.max(inner) > LARGEST_CHUNK {
                return Err(refuse(format_args!("it has a chunk of over {LARGEST_CHUNK} bytes")));
            }
            let overlaps = |last: &Chunk| last.start == start && last.inner + last.size > inner;
            if start >= end || chunks.last().is_some_and(overlaps) {
                return Err(refuse("the table gives it no place of its own in the blob"));
            }
            chunks.push(Chunk { at: at + done, size, start, end, inner, digest });
        }
        done += size;
    }
    if done == file.size { Ok(()) } else { Err(unfit()) }
}

/// A table, as a tar without its files' data.
struct Headers<'a> {
    entries: slice::Iter<'a, Entry>,
    pending: VecDeque<u8>,
    block: u64,
}

impl Source for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pending.len() < buffer.len()
            && let Some(entry) = self.entries.next()
        {
            let written = entry.write_header(&mut self.pending);
            written.map_err(|error| in_entry(entry.name.as_bytes(), error))?;
        }
        let count = buffer.len().min(self.pending.len());
        self.pending.read_exact(&mut buffer[..count]).map(|()| count)
    }

    fn file(&mut self, layout: &Layout) -> io::Result<u32> {
        let block = self.block;
        self.block += layout.size.div_ceil(BLOCK_SIZE);
        Ok(block as u32)
    }
}

impl Entry {
    /// With the padding that follows a file's data.
    fn write_header(&self, out: &mut VecDeque<u8>) -> io::Result<()> {
        let mut header = blank(match self.kind {
            Kind::Chunk => return Ok(()),
            Kind::Reg => EntryType::Regular,
            Kind::Dir => EntryType::Directory,
            Kind::Symlink => EntryType::Symlink,
            Kind::Hardlink => EntryType::Link,
            Kind::Char => EntryType::Char,
            Kind::Block => EntryType::Block,
            Kind::Fifo => EntryType::Fifo,
        });
        let (size, mut records) = (if self.kind == Kind::Reg { self.size } else { 0 }, Vec::new());
        for (name, value) in &self.xattrs {
            let value = BASE64_STANDARD.decode(value.as_deref().unwrap_or_default());
            let key = [pax::XATTR_PREFIX, name.as_bytes()].concat();
            records.extend(pax::encode(&key, &value.map_err(refuse)?));
        }
        let time = self.modtime.as_deref().filter(|text| !text.is_empty());
        let time = time.map_or(Some(Timestamp::default()), parse_time);
        let time = time.ok_or_else(|| refuse("its time in the table is malformed"))?;
        if time.nanoseconds != 0 || time.seconds < 0 {
            records.extend(pax::encode(b"mtime", pax::format_time(time).as_bytes()));
        }
        header.set_mtime(time.seconds.max(0) as u64);
        header.set_size(size);
        header.set_mode((self.mode & 0o7777) as u32);
        header.set_uid(self.uid as u64);
        header.set_gid(self.gid as u64);
        header.set_device_major(self.dev_major)?;
        header.set_device_minor(self.dev_minor)?;
        write_header(out, header, records, self.name.as_bytes(), self.link_name.as_bytes())?;
        out.extend(&[0; BLOCK][..(size.wrapping_neg() % BLOCK as u64) as usize]);
        Ok(())
    }
}

/// RFC 3339. `humantime` takes neither a zone nor a time before 1970.
fn parse_time(text: &str) -> Option<Timestamp> {
    // After this long the calendar repeats.
    const CYCLE_YEARS: i64 = 400;
    const CYCLE_SECONDS: i64 = 146_097 * 86_400;
    let (local, east) = match text.strip_suffix('Z') {
        Some(local) => (local, 0),
        None => {
            let (local, zone) = text.split_at_checked(text.len().checked_sub(6)?)?;
            let (hours, minutes) = zone.split_once(':')?;
            let (hours, minutes) = (hours.parse::<i64>().ok()?, minutes.parse::<i64>().ok()?);
            (local, hours * 3600 + minutes * if zone.starts_with('-') { -60 } else { 60 })
        }
    };
    let (year, rest) = local.split_at_checked(4)?;
    let year: i64 = year.parse().ok()?;
    let moved = format!("{}{rest}Z", 2000 + year.rem_euclid(CYCLE_YEARS));
    let since = humantime::parse_rfc3339(&moved).ok()?.duration_since(UNIX_EPOCH).ok()?;
    let shift = (year - 2000).div_euclid(CYCLE_YEARS) * CYCLE_SECONDS;
    Some(Timestamp {
        seconds: since.as_secs() as i64 + shift - east,
        nanoseconds: since.subsec_nanos(),
    })
}

/// The texts are the examples of RFC 3339 and Go's zero time, and the numbers are from date(1).
#[test]
fn times_have_zones_and_may_be_old() {
    for (text, seconds, nanoseconds) in [
        ("1985-04-12T23:20:50.52Z", 482_196_050, 520_000_000),
        ("1996-12-19T16:39:57-08:00", 851_042_397, 0),
        ("1937-01-01T12:00:27.87+00:20", -1_041_337_173, 870_000_000),
        ("0001-01-01T00:00:00Z", -62_135_596_800, 0),
    ] {
        assert_eq!(parse_time(text), Some(Timestamp { seconds, nanoseconds }), "{text}");
    }
}

#[test]
fn fuzzed_tables_give_chunks_in_order() {
    let digest = Digest::of("");
    let sound = format!(
        r#"{{"version":1,"entries":[{{"name":"d/","type":"dir","modtime":"2020-01-01T00:00:00+01:00"}},
        {{"name":"d/f","type":"reg","size":9000,"offset":10,"chunkSize":5000,"chunkDigest":"{digest}",
        "xattrs":{{"user.a":"Yg=="}}}},{{"name":"d/f","type":"chunk","offset":50,"chunkOffset":5000,
        "chunkType":"zeros"}},{{"name":"g","type":"reg","size":7,"offset":70,"digest":"{digest}"}},
        {{"name":"l","type":"hardlink","linkName":"g"}}]}}"#
    );
    plyfs_fuzz::Fuzzer::text("tables", &[&sound]).run(|json| {
        let Ok(table) = Table::parse(json) else { return false };
        let Ok(chunks) = table.chunks(100) else { return false };
        let mut free = BLOCK_SIZE;
        for chunk in chunks {
            assert!(chunk.at >= free && chunk.start < chunk.end && chunk.end <= 100);
            free = chunk.at + chunk.size;
        }
        assert!(free <= table.data_size().unwrap());
        table.apply(&mut Tree::default(), 1).is_ok()
    });
}
