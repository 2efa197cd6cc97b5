//! The lower layers: this machine's C headers and Python library, dealt out like cards so that a
//! directory merges as many layers as it has files.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

/// Raise this when the layout changes, so that a cached corpus is not reused.
const LAYOUT_VERSION: u32 = 1;

/// The one large file, in the bottom layer.
pub(crate) const BIG_FILE: &str = "big";

pub(crate) struct Corpus {
    /// Holds the layers, named `0` (the top) and up.
    pub(crate) root: PathBuf,
    pub(crate) layers: usize,
    /// Every file but the large one, by its path in the merged tree, sorted.
    pub(crate) files: Vec<PathBuf>,
}

impl Corpus {
    /// Finds or builds the corpus under `cache`, and reads it into the page cache.
    pub(crate) fn open(cache: &Path, files: usize, layers: usize, big: usize) -> Result<Self> {
        let root = cache.join(format!("corpus{LAYOUT_VERSION}-{files}-{layers}-{big}"));
        if !root.exists() {
            eprintln!("spreading {files} files over {layers} layers");
            let staged = tempfile::tempdir_in(cache)?;
            build(staged.path(), files, layers, big).context("cannot build the corpus")?;
            fs::rename(staged.keep(), &root)?;
        }
        let mut found = Vec::new();
        for layer in 0..layers {
            let layer = root.join(layer.to_string());
            for path in regular_files(&layer)? {
                io::copy(&mut File::open(&path)?, &mut io::sink())?;
                found.push(path.strip_prefix(&layer)?.to_owned());
            }
        }
        found.retain(|path| path != Path::new(BIG_FILE));
        found.sort();
        ensure!(
            found.len() == files,
            "{} holds {} files instead of {files}; delete it",
            root.display(),
            found.len()
        );
        Ok(Self { root, layers, files: found })
    }

    /// The `lowerdir` value, relative to `root` so that 500 layers fit into one page of options.
    pub(crate) fn lowerdir(&self) -> String {
        let names: Vec<_> = (0..self.layers).map(|layer| layer.to_string()).collect();
        names.join(":")
    }
}

fn build(root: &Path, files: usize, layers: usize, big: usize) -> Result<()> {
    let sources = sources()?;
    // A machine with too few files supplies them again, under another top directory.
    let copies = (0..files.div_ceil(sources.len()))
        .flat_map(|copy| sources.iter().map(move |source| (copy, source)))
        .collect::<Vec<_>>();
    for layer in 0..layers {
        fs::create_dir(root.join(layer.to_string()))?;
    }
    for (index, (copy, source)) in evenly(&copies, files).enumerate() {
        let target =
            root.join(format!("{}/usr{copy}", index % layers)).join(source.strip_prefix("/usr")?);
        fs::create_dir_all(target.parent().context("a file without a parent")?)?;
        // Not `fs::copy`: a reflink or a read-only mode would change the work.
        let content = fs::read(source).with_context(|| source.display().to_string())?;
        fs::write(target, content)?;
    }
    Ok(fs::write(root.join(format!("{}/{BIG_FILE}", layers - 1)), noise(big))?)
}

fn sources() -> Result<Vec<PathBuf>> {
    let mut roots = vec![PathBuf::from("/usr/include")];
    for entry in fs::read_dir("/usr/lib")? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("python3") {
            roots.push(entry.path());
        }
    }
    let mut files = Vec::new();
    for root in roots.iter().filter(|root| root.is_dir()) {
        files.extend(regular_files(root)?);
    }
    ensure!(
        !files.is_empty(),
        "no files in /usr/include or /usr/lib/python3*; install libc6-dev and python3"
    );
    files.sort();
    Ok(files)
}

fn regular_files(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(root) {
        let entry = entry?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

/// `count` of `items`, in order, from the whole range. The gaps vary in a fixed way: a constant gap
/// could fall in step with the dealing and pick all its files from one layer.
pub(crate) fn evenly<T>(items: &[T], count: usize) -> impl Iterator<Item = &T> {
    (0..count).map(move |index| {
        let start = index * items.len() / count;
        let end = (index + 1) * items.len() / count;
        &items[start + (scramble(index) % (end - start).max(1) as u64) as usize]
    })
}

/// Bytes that are the same on every run, and that no filesystem can compress or leave out.
pub(crate) fn noise(length: usize) -> Vec<u8> {
    (0..).flat_map(|index| scramble(index).to_le_bytes()).take(length).collect()
}

/// The SplitMix64 sequence.
fn scramble(index: usize) -> u64 {
    let mut bits = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_selection_has_no_repeats_and_reaches_every_layer() {
        let files: Vec<usize> = (0..10_000).collect();
        for count in [500, 1000, 4000, 10_000] {
            let picked: BTreeSet<_> = evenly(&files, count).collect();
            let layers: BTreeSet<_> = picked.iter().map(|&file| file % 10).collect();
            assert_eq!((picked.len(), layers.len()), (count, 10));
        }
    }
}
