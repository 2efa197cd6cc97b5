//! Writing entries of a merged tree as a layer's tar. The same entries give the same bytes.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plyfs_layer_index::oci_markers::{is_marker, whiteout_of};
use plyfs_layer_index::{
    Device, Entry, FileKind, Index, Layers, Metadata, Namespace, Rules, StatOverride, Timestamp,
};
use tar::{EntryType, Header};

use super::header::BLOCK;
use super::{in_entry, pax, walk};
use crate::error::refuse;
use crate::layer::owners::{with_image_owner, xattrs_of};

pub(crate) struct Packer<'a> {
    index: &'a Index,
    out: &'a mut dyn Write,
    /// Later times are written as this one.
    latest: Option<Timestamp>,
    first_names: HashMap<(Device, u64), Vec<u8>>,
}

/// Writes all of `folder` as a layer.
pub(crate) fn pack_folder(folder: &Path, out: &mut dyn Write) -> io::Result<()> {
    const DESCRIPTORS: usize = 64;
    let (mut layers, mut rules) = (Layers::default(), Rules::default());
    layers.folders.push(folder.into());
    rules.namespace =
        if plyfs_overlay::is_real_root() { Namespace::Trusted } else { Namespace::User };
    rules.stat_override = StatOverride::announced_by(folder)?;
    let index = Index::open(&layers, rules, DESCRIPTORS)?;
    let mut packer = Packer::new(&index, out, None);
    walk(&index, |path, entry, metadata| packer.add(path, entry, metadata))?;
    packer.finish()
}

impl<'a> Packer<'a> {
    pub(crate) fn new(index: &'a Index, out: &'a mut dyn Write, latest: Option<Timestamp>) -> Self {
        Self { index, out, latest, first_names: HashMap::new() }
    }

    /// Adds `entry` without what it holds. `path` is relative, and empty for the root.
    pub(crate) fn add(&mut self, path: &Path, entry: &Entry, metadata: Metadata) -> io::Result<()> {
        let metadata = &with_image_owner(self.index, entry, metadata)?;
        let mut name = path.as_os_str().as_bytes().to_vec();
        if metadata.is_dir() {
            name.extend(if name.is_empty() { &b"./"[..] } else { b"/" });
        }
        if path.file_name().is_some_and(is_marker) {
            return Err(in_entry(
                &name,
                refuse("in a layer, such a name marks a deletion; rename it"),
            ));
        }
        self.add_named(&name, entry, metadata).map_err(|error| in_entry(&name, error))
    }

    /// Says that the earlier layers' entry at `path` is gone.
    pub(crate) fn delete(&mut self, path: &Path) -> io::Result<()> {
        let marker = path.with_file_name(whiteout_of(path.file_name().unwrap_or_default()));
        write_header(
            self.out,
            blank(EntryType::Regular),
            Vec::new(),
            marker.as_os_str().as_bytes(),
            b"",
        )
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.out.write_all(&[0; 2 * BLOCK])?;
        self.out.flush()
    }

    fn add_named(&mut self, name: &[u8], entry: &Entry, metadata: &Metadata) -> io::Result<()> {
        let mut link = Vec::new();
        let mut kind = match metadata.kind {
            FileKind::File => EntryType::Regular,
            FileKind::Directory => EntryType::Directory,
            FileKind::Symlink => EntryType::Symlink,
            FileKind::Fifo => EntryType::Fifo,
            FileKind::CharDevice => EntryType::Char,
            FileKind::BlockDevice => EntryType::Block,
            FileKind::Socket => {
                tracing::warn!(
                    "a layer cannot hold the socket {:?}, so it is left out",
                    entry.path()?
                );
                return Ok(());
            }
        };
        if metadata.is_hard_linked() {
            let first =
                self.first_names.entry((metadata.filesystem, metadata.ino)).or_insert(name.into());
            if first != name {
                (kind, link) = (EntryType::Link, first.clone());
            }
        }
        if kind == EntryType::Symlink {
            link = self.index.read_link(entry)?.into_encoded_bytes();
        }
        let (mut header, mut records) = (blank(kind), self.xattr_records(entry)?);
        let size = if kind == EntryType::Regular { metadata.size } else { 0 };
        let mtime = self.latest.map_or(metadata.mtime, |latest| latest.min(metadata.mtime));
        if mtime.nanoseconds != 0 || mtime.seconds < 0 {
            records.extend(pax::encode(b"mtime", pax::format_time(mtime).as_bytes()));
        }
        header.set_mtime(mtime.seconds.max(0) as u64);
        header.set_size(size);
        header.set_mode(metadata.permissions);
        header.set_uid(metadata.uid.into());
        header.set_gid(metadata.gid.into());
        header.set_device_major(metadata.rdev.major)?;
        header.set_device_minor(metadata.rdev.minor)?;
        write_header(self.out, header, records, name, &link)?;
        if size > 0 {
            self.index.open_data(entry)?.copy_to(self.out, size)?;
        }
        self.out.write_all(&[0; BLOCK][..(size.wrapping_neg() % BLOCK as u64) as usize])
    }

    fn xattr_records(&self, entry: &Entry) -> io::Result<Vec<u8>> {
        let mut records = Vec::new();
        for (name, value) in xattrs_of(self.index, entry)? {
            if name.as_bytes().contains(&b'=') {
                return Err(refuse(format_args!("a tar cannot hold its attribute {name:?}")));
            }
            records.extend(pax::encode(&[pax::XATTR_PREFIX, name.as_bytes()].concat(), &value));
        }
        Ok(records)
    }
}

pub(super) fn write_header(
    out: &mut dyn Write,
    mut header: Header,
    mut records: Vec<u8>,
    name: &[u8],
    link: &[u8],
) -> io::Result<()> {
    let fields = header.as_old_mut();
    for (key, value, field) in
        [("path", name, &mut fields.name), ("linkpath", link, &mut fields.linkname)]
    {
        match field.get_mut(..value.len()) {
            Some(field) => field.copy_from_slice(value),
            None => records.extend(pax::encode(key.as_bytes(), value)),
        }
    }
    if !records.is_empty() {
        let mut extension = blank(EntryType::XHeader);
        extension.set_path("PaxHeader")?;
        extension.set_size(records.len() as u64);
        extension.set_cksum();
        records.resize(records.len().next_multiple_of(BLOCK), 0);
        out.write_all(extension.as_bytes())?;
        out.write_all(&records)?;
    }
    header.set_cksum();
    out.write_all(header.as_bytes())
}

pub(super) fn blank(kind: EntryType) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}
