//! One request in guest memory, and the room for its reply. Nothing is taken from beyond either.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use plyfs_fusefs::protocol::LARGEST_DATA;
use plyfs_overlay::{Error, Result};
use rustix::io::Errno;
use vm_memory::ByteValued;

use super::abi::InHeader;
use crate::buffers::Buffers;

/// `PATH_MAX`, for a symlink's target.
const LONGEST_TEXT: usize = 4096;

pub(super) struct Message<'a> {
    pub(super) opcode: u32,
    /// What has not been taken yet.
    pub(super) rest: Buffers<'a>,
    /// Where the reply goes, after its header.
    pub(super) room: Buffers<'a>,
    /// The entries of a listing so far, and the most bytes that they may take.
    pub(super) listing: (Vec<u8>, usize),
}

impl<'a> Message<'a> {
    pub(super) fn new(header: InHeader, all: &Buffers<'a>, room: Buffers<'a>) -> Result<Self> {
        const HEADER: usize = size_of::<InHeader>();
        let length = header.len as usize;
        if !(HEADER..=all.len().min(LARGEST_DATA + LONGEST_TEXT)).contains(&length) {
            return Err(malformed());
        }
        let rest = all.range(HEADER, length - HEADER);
        Ok(Self { opcode: header.opcode, rest, room, listing: Default::default() })
    }

    pub(super) fn data(&mut self, length: usize) -> Result<Buffers<'a>> {
        let data = self.rest.range(0, length);
        self.rest = self.rest.range(length, usize::MAX);
        if data.len() == length { Ok(data) } else { Err(malformed()) }
    }

    pub(super) fn take<T: ByteValued + Default>(&mut self) -> Result<T> {
        self.data(size_of::<T>())?.first().ok_or_else(malformed)
    }

    pub(super) fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let data = self.data(length)?;
        let mut bytes = vec![0; length];
        data.copy_to(&mut bytes);
        Ok(bytes)
    }

    /// The bytes up to a NUL. The engine checks whether they are a name.
    pub(super) fn text(&mut self) -> Result<OsString> {
        let mut text = vec![0; self.rest.len().min(LONGEST_TEXT)];
        self.rest.copy_to(&mut text);
        text.truncate(text.iter().position(|&byte| byte == 0).ok_or_else(malformed)?);
        self.data(text.len() + 1)?;
        Ok(OsString::from_vec(text))
    }

    pub(super) fn require_room(&self, length: usize) -> Result<usize> {
        let cause = "the request leaves no room for its reply, or asks for too much";
        match length <= self.room.len().min(LARGEST_DATA) {
            true => Ok(length),
            false => Err(Error::because(Errno::INVAL, cause)),
        }
    }
}

fn malformed() -> Error {
    Error::because(Errno::INVAL, "the request is malformed")
}
