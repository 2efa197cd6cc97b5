//! eStargz: a tar in gzip that any tool can read, in which each piece of a file starts a gzip member.
//! The tar's last file is its table of contents, and an empty member at the end says where that is.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use plyfs_erofs::{BLOCK_SIZE, Body, Tree};
use plyfs_layer_index::Timestamp;
use tar::EntryType;

use super::apply::clean;
use super::pack::{blank, write_header};
use super::reorder::{body_of, first_entries};
use super::sparse::Layout;
use super::table::{self, Entry, Kind, LANDMARK, Table};
use super::tar_reader::{Content, Source, TarEntry, TarReader};
use super::{BLOCK, pax, recipe};
use crate::error::refuse;
use crate::oci::{Digest, Hashing};

/// The annotation of a layer that holds its table's digest.
pub(crate) const TABLE_DIGEST: &str = "containerd.io/snapshot/stargz/toc.digest";
pub(crate) const TAR_SIZE: &str = "io.containers.estargz.uncompressed-size";
pub(crate) const FOOTER: usize = 51;

const TABLE_FILE: &str = "stargz.index.json";
const NO_LANDMARK: &str = ".no.prefetch.landmark";
const LANDMARK_DATA: [u8; 1] = [0xf];
/// A read of one byte fetches this much of a file. Smaller ones compress worse and swell the table.
const CHUNK: u64 = 512 << 10;
/// A gzip header with one extra field, `SG`, of 22 bytes.
const FOOTER_START: &[u8] = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x1a\0SG\x16\0";
/// The rest of that field, an empty stored block, and its checksum and length.
const FOOTER_END: &[u8] = b"STARGZ\x01\0\0\xff\xff\0\0\0\0\0\0\0\0";
/// The end of the year 9999.
const LAST_SECOND: u64 = 253_402_300_799;

/// Where the table starts, by the last bytes of a blob.
pub(crate) fn table_offset(tail: &[u8]) -> Option<u64> {
    let field = &tail.last_chunk::<FOOTER>()?[FOOTER_START.len()..];
    let digits = field[..22].strip_suffix(b"STARGZ")?;
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// The table in `tar`, which is what the blob gives from `offset` on.
pub(crate) fn read_table(tar: &[u8], offset: u64, digest: Digest) -> io::Result<Table> {
    let (header, rest) = tar.split_at_checked(BLOCK).unwrap_or_default();
    let size = (!header.is_empty()).then(|| tar::Header::from_byte_slice(header).size().ok());
    let json = size.flatten().and_then(|size| rest.get(..usize::try_from(size).ok()?));
    let json = json.ok_or_else(|| refuse("its table is cut short"))?;
    Digest::of(json).expect(digest, "digest of its table")?;
    let mut table = Table::parse(json)?;
    // Whoever unpacks the tar gets this file too. No digest covers its header, so that is not read.
    let (name, size, inner_offset) = (TABLE_FILE.into(), json.len() as u64, BLOCK as u64);
    let own = Entry { name, size, offset, inner_offset, digest: digest.into(), ..Entry::default() };
    table.entries.push(own);
    Ok(table)
}

/// A stored layer, ready to be written as eStargz.
pub(crate) struct Conversion {
    items: Vec<Item>,
    /// How many of them come before the landmark.
    first: usize,
    /// So no file was moved.
    pub(crate) depends_on_order: bool,
}

struct Item {
    headers: Vec<u8>,
    entry: Entry,
    /// Where the stored blob has its data.
    at: u64,
}

pub(crate) struct Written {
    pub(crate) diff_id: Digest,
    pub(crate) tar_size: u64,
    pub(crate) table_digest: Digest,
}

impl Conversion {
    /// The files that start at `blocks` go first, if that means the same on the tree `below`. The
    /// inner error is why no table fits the layer.
    pub(crate) fn of(
        recipe: &File,
        blocks: &[u32],
        below: Option<&Tree>,
    ) -> io::Result<Result<Self, &'static str>> {
        let mut listed = list(recipe)?;
        listed.retain(|(_, entry)| !is_own_file(entry));
        let entries: Vec<_> = listed.iter().map(|(_, entry)| entry).collect();
        let first = first_entries(&entries, blocks, below);
        let (depends_on_order, first) = (first.is_none(), first.unwrap_or_default());
        let mut ranks = vec![usize::MAX; listed.len()];
        first.iter().enumerate().for_each(|(rank, &at)| ranks[at] = rank);
        let mut ranked: Vec<_> = ranks.into_iter().zip(listed).collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        let items = ranked.into_iter().map(|(_, (headers, entry))| {
            let at = match body_of(&entry) {
                Some(Body::File(extent)) => u64::from(extent.block) * BLOCK_SIZE,
                _ => 0,
            };
            Ok(Item { headers, entry: describe(entry)?, at })
        });
        Ok(items.collect::<Result<_, _>>().map(|items| Self {
            items,
            first: first.len(),
            depends_on_order,
        }))
    }

    /// `blob` is the stored one. The same conversion always gives the same bytes.
    pub(crate) fn write(self, blob: &File, out: &mut dyn Write) -> io::Result<Written> {
        let (tar, entries) = (Hashing::new(io::sink()), Vec::new());
        let mut writer = Writer { out, written: 0, member: new_member(), tar, entries };
        let mut items = self.items.into_iter();
        items.by_ref().take(self.first).try_for_each(|item| writer.add(item, blob))?;
        writer.add_landmark(if self.first > 0 { LANDMARK } else { NO_LANDMARK })?;
        items.try_for_each(|item| writer.add(item, blob))?;
        writer.finish()
    }
}

struct Writer<'a> {
    out: &'a mut dyn Write,
    written: u64,
    member: GzEncoder<Vec<u8>>,
    tar: Hashing<io::Sink>,
    entries: Vec<Entry>,
}

fn new_member() -> GzEncoder<Vec<u8>> {
    GzEncoder::new(Vec::new(), Compression::default())
}

impl Writer<'_> {
    fn add(&mut self, Item { headers, entry, at }: Item, blob: &File) -> io::Result<()> {
        self.write(&headers)?;
        let (own, name, size) = (self.entries.len(), entry.name.clone(), entry.size);
        let (mut whole, mut buffer) = (Hashing::new(io::sink()), vec![0; size.min(CHUNK) as usize]);
        self.entries.push(entry);
        for done in (0..size).step_by(CHUNK as usize) {
            let bytes = &mut buffer[..(size - done).min(CHUNK) as usize];
            blob.read_exact_at(bytes, at + done)?;
            whole.write_all(bytes)?;
            if done > 0 {
                let (name, kind) = (name.clone(), Kind::Chunk);
                self.entries.push(Entry { name, kind, chunk_offset: done, ..Entry::default() });
            }
            self.write_chunk(bytes)?;
        }
        if self.entries[own].kind == Kind::Reg {
            self.entries[own].digest = whole.result().0.into();
        }
        self.pad()
    }

    fn add_landmark(&mut self, name: &str) -> io::Result<()> {
        self.write_own_header(name, LANDMARK_DATA.len())?;
        let (name, digest) = (name.into(), Digest::of(LANDMARK_DATA).into());
        self.entries.push(Entry { name, size: 1, digest, ..Entry::default() });
        self.write_chunk(&LANDMARK_DATA)?;
        self.pad()
    }

    fn finish(mut self) -> io::Result<Written> {
        let entries = std::mem::take(&mut self.entries);
        let json = serde_json::to_vec(&Table { version: table::VERSION, entries })?;
        let offset = self.start_member()?;
        self.write_own_header(TABLE_FILE, json.len())?;
        self.write(&json)?;
        self.pad()?;
        self.write(&[0; 2 * BLOCK])?;
        self.start_member()?;
        self.out
            .write_all(&[FOOTER_START, format!("{offset:016x}").as_bytes(), FOOTER_END].concat())?;
        let (diff_id, tar_size) = self.tar.result();
        Ok(Written { diff_id, tar_size, table_digest: Digest::of(json) })
    }

    /// The data of the last entry.
    fn write_chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        let offset = self.start_member()?;
        if let Some(entry) = self.entries.last_mut() {
            (entry.offset, entry.chunk_digest) = (offset, Digest::of(bytes).into());
            entry.chunk_size = if bytes.len() as u64 == CHUNK { CHUNK } else { 0 };
        }
        self.write(bytes)
    }

    fn write_own_header(&mut self, name: &str, size: usize) -> io::Result<()> {
        let (mut header, mut bytes) = (blank(EntryType::Regular), Vec::new());
        header.set_size(size as u64);
        write_header(&mut bytes, header, Vec::new(), name.as_bytes(), b"")?;
        self.write(&bytes)
    }

    fn pad(&mut self) -> io::Result<()> {
        self.write(&[0; BLOCK][..(self.tar.size().wrapping_neg() % BLOCK as u64) as usize])
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.tar.write_all(bytes).and_then(|()| self.member.write_all(bytes))
    }

    /// Returns where in the blob the new one starts.
    fn start_member(&mut self) -> io::Result<u64> {
        let bytes = std::mem::replace(&mut self.member, new_member()).finish()?;
        self.written += bytes.len() as u64;
        self.out.write_all(&bytes).map(|()| self.written)
    }
}

/// A recipe, of which it keeps the bytes that come before each entry's data.
struct Keeping<'a> {
    recipe: recipe::Reader<'a>,
    /// With how many of them there were when the data came.
    kept: &'a RefCell<(Vec<u8>, Option<usize>)>,
}

impl Source for Keeping<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.recipe.read(buffer)?;
        self.kept.borrow_mut().0.extend(&buffer[..count]);
        Ok(count)
    }

    fn file(&mut self, layout: &Layout) -> io::Result<u32> {
        let mut kept = self.kept.borrow_mut();
        kept.1 = Some(kept.0.len());
        self.recipe.file(layout)
    }
}

/// Each entry with its headers as they came.
fn list(recipe: &File) -> io::Result<Vec<(Vec<u8>, TarEntry)>> {
    let (kept, mut listed) = (RefCell::default(), Vec::new());
    let mut source = Keeping { recipe: recipe::Reader::new(recipe)?, kept: &kept };
    let mut tar = TarReader::new(&mut source);
    while let Some(entry) = tar.next()? {
        let (mut headers, before_data) = kept.take();
        headers.truncate(before_data.unwrap_or(usize::MAX));
        listed.push((headers, entry));
    }
    source.recipe.finish().map(|()| listed)
}

/// What an earlier conversion added.
fn is_own_file(entry: &TarEntry) -> bool {
    let is_own = |name| [TABLE_FILE, LANDMARK, NO_LANDMARK].iter().any(|own| name == *own);
    matches!(body_of(entry), Some(Body::File(_)))
        && clean(&entry.path, true).is_ok_and(|names| matches!(names[..], [name] if is_own(name)))
}

/// The entry for a table, without its chunks.
fn describe(
    TarEntry { path, content, stated: (kind, records) }: TarEntry,
) -> Result<Entry, &'static str> {
    let text = |bytes: Vec<u8>| {
        let text = String::from_utf8(bytes).ok();
        let text = text.filter(|text| !text.contains(char::REPLACEMENT_CHARACTER));
        text.ok_or("it has a name that is not UTF-8")
    };
    if !b"\x0001234567".contains(&kind) {
        return Err("it has a sparse file, or an entry of an unusual type");
    }
    let mut entry = Entry { name: text(path)?, ..Entry::default() };
    for (key, value) in records.0 {
        if let Some(name) = key.strip_prefix(pax::XATTR_PREFIX) {
            entry.xattrs.insert(text(name.into())?, Some(BASE64_STANDARD.encode(value)));
        } else if key.starts_with(b"GNU.sparse.") {
            return Err("it has a sparse file");
        } else if key.starts_with(b"SCHILY.acl.") {
            return Err("it has an ACL in text form");
        }
    }
    let inode = match content {
        Content::Inode(inode) => inode,
        Content::HardLink(target) => {
            return Ok(Entry { kind: Kind::Hardlink, link_name: text(target)?, ..entry });
        }
    };
    (entry.mode, entry.uid, entry.gid) =
        (inode.permissions.into(), inode.uid.into(), inode.gid.into());
    entry.modtime =
        Some(format_time(inode.mtime).ok_or("it has a time before 1970 or after 9999")?);
    if let Body::CharDevice(device) | Body::BlockDevice(device) = inode.body {
        (entry.dev_major, entry.dev_minor) = (device.major, device.minor);
    }
    Ok(match inode.body {
        Body::File(extent) => Entry { size: extent.size, ..entry },
        Body::Symlink(target) => {
            Entry { kind: Kind::Symlink, link_name: text(target.into_encoded_bytes())?, ..entry }
        }
        Body::CharDevice(_) => Entry { kind: Kind::Char, ..entry },
        Body::BlockDevice(_) => Entry { kind: Kind::Block, ..entry },
        Body::Directory(_) => Entry { kind: Kind::Dir, ..entry },
        Body::Fifo | Body::Socket | Body::InBase { .. } => Entry { kind: Kind::Fifo, ..entry },
    })
}

fn format_time(time: Timestamp) -> Option<String> {
    let seconds = u64::try_from(time.seconds).ok().filter(|&seconds| seconds <= LAST_SECOND)?;
    Some(
        humantime::format_rfc3339(UNIX_EPOCH + Duration::new(seconds, time.nanoseconds))
            .to_string(),
    )
}
