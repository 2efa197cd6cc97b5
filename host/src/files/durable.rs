//! Putting small files and their names on the disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// Puts the names in `folder` on the disk.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Makes `path` hold `bytes`, whole or not at all, by way of `draft`. A crash can bring the old
/// file back until its folder is synced.
pub fn replace_file(path: &Path, bytes: &[u8], draft: &Path) -> io::Result<()> {
    let mut file = File::create(draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(draft, path)
}
