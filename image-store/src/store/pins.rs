//! Keeping an image's files for a file outside the store that points to them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::disk::replace_with;
use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::store::{PINS, SCRATCH};
use crate::{Image, Store};

impl Store {
    /// Keeps the files of `image` for as long as `holder` exists, which it must already do.
    /// A holder pins one image: the last.
    pub(crate) fn pin(&self, image: &Image, holder: &Path) -> io::Result<()> {
        let _lock = self.lock_to_add()?;
        let name = &image.files.name;
        fs::metadata(&image.files.index)
            .about(format_args!("the image {name} was just removed"))?;
        let holder = holder.canonicalize().at(holder)?;
        let holder = holder.as_os_str().as_bytes();
        let pin = [image.chain.hex().as_bytes(), b"\n", holder].concat();
        let path = self.root.join(PINS).join(Digest::of(holder).hex());
        replace_with(&path, &pin, &self.root.join(SCRATCH))
    }

    /// The pinned indexes. Pins whose holders are gone go too.
    pub(crate) fn pinned(&self) -> io::Result<HashSet<PathBuf>> {
        let mut indexes = HashSet::new();
        for path in self.files_in(PINS)? {
            let pin = fs::read(&path).at(&path)?;
            let chain = pin.get(..64).and_then(|hex| Digest::from_hex(str::from_utf8(hex).ok()?));
            let (chain, holder) = chain.zip(pin.get(65..)).ok_or_else(|| {
                refuse(format_args!("the pin {path:?} is damaged; delete it to go on"))
            })?;
            match fs::metadata(OsStr::from_bytes(holder)).map_err(|error| error.kind()) {
                Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    fs::remove_file(&path).at(&path)?
                }
                _ => drop(indexes.insert(self.index_path(chain))),
            }
        }
        Ok(indexes)
    }
}
