//! The marker that leads from a copy to its source, whose inode number it keeps.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plyfs_host::Object;
use plyfs_layer_index::markers::{Markers, SOURCE};
use plyfs_layer_index::{Entry, Metadata, Result};
use rustix::io::Errno;

use super::Tree;
use crate::upper::Upper;

// A marker's first byte says what follows the copy's own inode number. Other values are ignored.
const SOURCE_BY_PATH: u8 = 1;
const SOURCE_BY_NUMBER: u8 = 2;
/// A hard-linked file: its ctime, which any new name moves, and then its path.
const SOURCE_WITH_LINKS: u8 = 3;
const STAMP: usize = 12;
const LONGEST_SOURCE: usize = 1024;
impl Tree {
    /// Lets `copy` keep the number `ino` of its `source`. Returns false if it can carry no marker.
    ///
    /// The marker names the source by path where that fits, because a number from an earlier mount may belong to
    /// another file by now. It holds the copy's own inode number too, which voids it on any
    /// duplicate that is made while unmounted.
    pub(crate) fn keep_number(
        &self,
        upper: &Upper,
        copy: Object<'_>,
        real: &Metadata,
        source: &Entry,
        ino: u64,
    ) -> Result<bool> {
        let (path, own, number) = (source.path()?, real.ino.to_le_bytes(), ino.to_le_bytes());
        let linked = self.policy.index.then(|| self.index.metadata(source)).transpose()?;
        let value = match (path.as_os_str().as_bytes(), linked.filter(Metadata::is_hard_linked)) {
            (path, _) if path.len() > LONGEST_SOURCE => {
                [&[SOURCE_BY_NUMBER][..], &own, &number].concat()
            }
            (path, Some(linked)) => {
                [&[SOURCE_WITH_LINKS][..], &own, &stamp(&linked), path].concat()
            }
            (path, None) => [&[SOURCE_BY_PATH][..], &own, path].concat(),
        };
        // Only files and directories take user attributes, and those of the user come first.
        let no_room = [Errno::PERM, Errno::NOSPC, Errno::TOOBIG];
        match upper.set_marker(copy, SOURCE, &value) {
            Err(error) if no_room.iter().any(|&errno| error.is(errno)) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// The number that an upper file keeps from the lower entry that it was copied from.
    pub(super) fn kept_number(
        &self,
        upper: &Upper,
        object: Object<'_>,
        real: &Metadata,
        markers: &Markers,
    ) -> Result<Option<u64>> {
        if !markers.has_source {
            return Ok(None);
        }
        let value = upper.marker(object, SOURCE)?.unwrap_or_default();
        if let Some(number) =
            payload(&value, SOURCE_BY_NUMBER, real).and_then(|bytes| bytes.try_into().ok())
        {
            return Ok(Some(u64::from_le_bytes(number))
                .filter(|&number| !self.inodes.numbering.is_spare(number)));
        }
        let Some(path) = source_path(&value, real) else { return Ok(None) };
        // A source that is gone or refused costs the copy its old number, and nothing else.
        let source = match self.index.resolve(Path::new(OsStr::from_bytes(path))) {
            Err(error) if error.is_refusal() => None,
            other => other?,
        };
        // A name that the source has got since it was copied shows the source itself.
        let has_all_names = |source: &Metadata| {
            let seen = payload(&value, SOURCE_WITH_LINKS, real).filter(|_| self.policy.index);
            !source.is_hard_linked() || seen.is_some_and(|seen| seen.starts_with(&stamp(source)))
        };
        let source = source.filter(|(_, source)| source.kind == real.kind && has_all_names(source));
        Ok(source.map(|(_, source)| self.inodes.numbering.of(&source)))
    }
}

/// The marker for the file `real` of a layer that is written anew, unless `path` is too long.
pub(crate) fn source_marker(real: &Metadata, path: &Path) -> Option<Vec<u8>> {
    let path = Some(path.as_os_str().as_bytes()).filter(|path| path.len() < LONGEST_SOURCE)?;
    Some([&[SOURCE_BY_PATH][..], &real.ino.to_le_bytes(), b"/", path].concat())
}

/// The lower path in the source marker of the upper file `real`.
pub(crate) fn source_path<'a>(marker: &'a [u8], real: &Metadata) -> Option<&'a [u8]> {
    let after_stamp = || payload(marker, SOURCE_WITH_LINKS, real)?.get(STAMP..);
    payload(marker, SOURCE_BY_PATH, real).or_else(after_stamp)
}

fn stamp(file: &Metadata) -> Vec<u8> {
    [&file.ctime.seconds.to_le_bytes()[..], &file.ctime.nanoseconds.to_le_bytes()].concat()
}

fn payload<'a>(marker: &'a [u8], form: u8, real: &Metadata) -> Option<&'a [u8]> {
    marker.strip_prefix(&[form])?.strip_prefix(&real.ino.to_le_bytes())
}
