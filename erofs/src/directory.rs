//! A directory's data: blocks of entries sorted by name, each with its records before its names.

use plyfs_host::FileKind;
use zerocopy::{FromBytes, IntoBytes};

use crate::format::{BLOCK, Dirent, dirent_kind};

pub(crate) struct Listed<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) inode: u64,
    pub(crate) kind: FileKind,
}

/// The last block is not padded.
pub(crate) fn encode(mut entries: &[Listed<'_>]) -> Vec<u8> {
    let mut data = Vec::new();
    while !entries.is_empty() {
        data.resize(data.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fitting = entries.iter().take_while(|entry| {
            used += size_of::<Dirent>() + entry.name.len();
            used <= BLOCK
        });
        let (block, rest) = entries.split_at(fitting.count());
        let mut name_at = block.len() * size_of::<Dirent>();
        for entry in block {
            let (inode, kind) = (entry.inode.into(), dirent_kind(entry.kind));
            data.extend(
                Dirent { inode, name_at: (name_at as u16).into(), kind, unused: 0 }.as_bytes(),
            );
            name_at += entry.name.len();
        }
        data.extend(block.iter().flat_map(|entry| entry.name));
        entries = rest;
    }
    data
}

/// One block, which has at least one entry.
pub(crate) struct Block<'a> {
    bytes: &'a [u8],
    records: &'a [Dirent],
}

impl<'a> Block<'a> {
    /// `None` here and below means that the block is damaged.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let names_at = Dirent::ref_from_prefix(bytes).ok()?.0.name_at.get();
        let records = <[Dirent]>::ref_from_bytes(bytes.get(..names_at.into())?).ok()?;
        (!records.is_empty()).then_some(Self { bytes, records })
    }

    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn kind(&self, number: usize) -> Option<FileKind> {
        let kind = self.records.get(number)?.kind;
        FileKind::ALL.into_iter().find(|&known| dirent_kind(known) == kind)
    }

    pub(crate) fn entry(&self, number: usize) -> Option<(&'a [u8], u64)> {
        let record = self.records.get(number)?;
        let rest = self.bytes.get(record.name_at.get().into()..)?;
        let name = match self.records.get(number + 1) {
            Some(next) => {
                rest.get(..next.name_at.get().checked_sub(record.name_at.get())?.into())?
            }
            None => rest.split(|&byte| byte == 0).next()?,
        };
        Some((name, record.inode.get()))
    }
}
