//! What the lower layers hold for each kind of work.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::calls::{KIB, MIB};
use crate::corpus::{BIG_FILE, Scale, evenly, noise, regular_files};
use crate::mix::{FILES_OF_A_SIZE, SIZES, stem_of_size};
use crate::programs;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Tree {
    /// One file in each layer.
    Small,
    Full,
    /// The Python library, and a regular tree of folders.
    Sandbox,
    Sizes,
    Programs,
    /// A file of 1 GiB.
    Huge,
}

/// Makes the merged form of `tree` in `root`.
pub(crate) fn fill(root: &Path, tree: Tree, scale: Scale) -> Result<()> {
    match tree {
        Tree::Small | Tree::Full => unreachable!("these are dealt out as they are copied"),
        Tree::Sandbox => {
            let library = programs::python_library()?;
            let files = regular_files(&library)?;
            for source in evenly(&files, scale.of(files.len()).min(files.len())) {
                copy(source, &root.join("python").join(source.strip_prefix(&library)?))?;
            }
            folders(&root.join("folders"), scale.of(585))
        }
        Tree::Sizes => SIZES.into_iter().try_for_each(|size| {
            generate(&root.join(stem_of_size(size)), scale.of(FILES_OF_A_SIZE), size)
        }),
        Tree::Programs => programs::fill(root, scale),
        Tree::Huge => {
            let (mut file, block) = (File::create(root.join(BIG_FILE))?, noise(MIB));
            (0..scale.of(1024)).try_for_each(|_| file.write_all(&block))?;
            generate(&root.join("small"), 1, KIB)
        }
    }
}

/// Five files and eight folders in each folder, so that 585 make four full levels.
fn folders(root: &Path, count: usize) -> Result<()> {
    let mut folders: Vec<PathBuf> = vec![root.to_owned()];
    for index in 0..count - 1 {
        folders.push(folders[index / 8].join(format!("folder-{}", index % 8)));
    }
    folders.iter().try_for_each(|folder| generate(&folder.join("file"), 5, KIB))
}

/// Writes `STEM-0`, `STEM-1` and so on.
fn generate(stem: &Path, count: usize, size: usize) -> Result<()> {
    fs::create_dir_all(stem.parent().context("a file without a parent")?)?;
    let content = noise(size + count);
    for index in 0..count {
        fs::write(format!("{}-{index}", stem.display()), &content[index..][..size])?;
    }
    Ok(())
}

/// Copies a file with its mode and its time, which Python and git go by. Not `fs::copy`: a reflink
/// would change the work, and leave the copy out of the page cache.
pub(crate) fn copy(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target.parent().context("a file without a parent")?)?;
    let from = File::open(source).with_context(|| source.display().to_string())?;
    let (metadata, mut to) = (from.metadata()?, File::create_new(target)?);
    let mut from = BufReader::with_capacity(MIB, from);
    while !from.fill_buf()?.is_empty() {
        to.write_all(from.buffer())?;
        from.consume(from.buffer().len());
    }
    to.set_permissions(metadata.permissions())?;
    Ok(to.set_modified(metadata.modified()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_walk_has_2925_files_in_four_levels() {
        let root = tempfile::tempdir().unwrap();
        folders(root.path(), 585).unwrap();
        let files = regular_files(root.path()).unwrap();
        let depths = files.iter().map(|path| path.strip_prefix(&root).unwrap().iter().count());
        assert_eq!((files.len(), depths.max()), (2925, Some(4)));
    }
}
