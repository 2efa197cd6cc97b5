//! Taking over from a kernel mount with `index=on`.
//!
//! The kernel links a copy under the name used and in `WORKDIR/index`, where the file's other names
//! find it by the lower file's handle. This links it under those names too and retires the entry,
//! which leaves an upper layer that reads the same with or without an index.

use std::ffi::OsStr;
use std::fmt::Write;
use std::sync::Arc;

use plyfs_host::{Access, At, Object};
use plyfs_layer_index::markers::{METACOPY, NLINK, ORIGIN, REDIRECT};
use plyfs_layer_index::{Entry, Result};
use rustix::io::Errno;

use super::Writer;
use super::file::Need;
use crate::inode::Node;
use crate::sys;

/// In an entry's name, in hexadecimal digits: the handle's type, then a UUID, then the handle.
const TYPE: std::ops::Range<usize> = 8..10;
const HANDLE_START: usize = 42;

impl Writer<'_> {
    pub(crate) fn absorb_kernel_index(&self) -> Result<()> {
        if !self.tree.policy.index {
            return Ok(());
        }
        let index = match self.upper.work_parent().open_dir("index".as_ref()) {
            Err(Errno::NOENT) => return Ok(()),
            opened => opened?,
        };
        let names = self.upper.list(&index)?;
        let entries: foldhash::HashMap<_, _> =
            names.iter().filter_map(|name| Some((key_of_entry(name)?, name))).collect();
        if entries.is_empty() {
            return Ok(());
        }
        for node in self.hard_linked_lower_files()? {
            let Some(lower) = self.tree.lower_only(&node) else { continue };
            if let Some(name) = self.key_of_file(&lower)?.and_then(|key| entries.get(&key)) {
                self.link_remaining_names(&node, &lower, (&index, name))?;
            }
        }
        for name in entries.values() {
            let Some(entry) = self.upper.metadata_of(&index, name)?.filter(|entry| !entry.is_dir())
            else {
                continue;
            };
            // With its origin the kernel would miss the entry, and with the count it would be one off.
            self.upper.remove_marker(Object::At(&index, name), ORIGIN)?;
            self.upper.remove_marker(Object::At(&index, name), NLINK)?;
            self.upper.remove((&index, name), entry.kind)?;
        }
        self.upper.sync(&index)
    }

    fn link_remaining_names(
        &self,
        node: &Arc<Node>,
        lower: &Entry,
        (index, name): At<'_>,
    ) -> Result<()> {
        let copy = index.open(name, Access::Inspect)?;
        let (object, real) = (Object::Open(&copy), copy.metadata()?);
        // An entry of another type is the kernel's record that all names were deleted.
        if real.kind != node.kind {
            return Ok(());
        }
        if self.upper.marker(object, METACOPY)?.is_some() {
            self.upper.set_marker(
                object,
                REDIRECT,
                lower.path()?.as_os_str().as_encoded_bytes(),
            )?;
        }
        let (ino, places) = {
            let state = node.state();
            (state.ino, state.places.clone())
        };
        self.tree.keep_number(self.upper, object, &real, lower, ino)?;
        for place in places.iter() {
            self.copy_up(&place.parent, Need::Attributes)?;
            self.link_unnoticed(&copy, place)?;
        }
        self.sync_parents(&places)
    }

    fn key_of_file(&self, lower: &Entry) -> Result<Option<String>> {
        let handle = self.tree.index.inspect(lower, |object| match object {
            Object::At(dir, name) => Ok(sys::file_handle(dir, name)?),
            Object::Open(_) => Err(Errno::NOTSUP.into()),
        });
        let (kind, bytes) = match handle {
            Err(error) if error.is(Errno::NOTSUP) => return Ok(None),
            other => other?,
        };
        let digits = [kind].iter().chain(&bytes).fold(String::new(), |mut digits, byte| {
            write!(digits, "{byte:02x}").expect("a string takes any text");
            digits
        });
        Ok(Some(digits))
    }
}

fn key_of_entry(name: &OsStr) -> Option<String> {
    let name = name.to_str().filter(|name| name.starts_with("00fb"))?;
    Some([name.get(TYPE)?, name.get(HANDLE_START..)?].concat())
}

#[test]
fn fuzzed_names_in_the_index() {
    let sound = format!("00fb1d0001{}0c00000000000000", "ab".repeat(16));
    plyfs_fuzz::Fuzzer::text("the kernel's index", &[sound]).run(|name| {
        let key = key_of_entry(std::os::unix::ffi::OsStrExt::from_bytes(name));
        key.inspect(|key| assert!(name.ends_with(&key.as_bytes()[TYPE.len()..]))).is_some()
    });
}
