//! The lower layers: files, mostly this machine's C headers and Python library, dealt out like cards
//! so that a directory merges as many layers as it has files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use crate::args::STANDARD_FILES;
use crate::calls::MIB;
use crate::programs::output_of;
use crate::trees::{self, Tree};

/// Raise this when the layout changes, so that a cached corpus is not reused.
const LAYOUT_VERSION: u32 = 1;

/// The one large file, in the bottom layer.
pub(crate) const BIG_FILE: &str = "big";

/// What the layers are called in a store.
pub(crate) const IMAGE: &str = "corpus";

/// How large a run is.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    pub(crate) files: usize,
}

impl Scale {
    /// An amount that is stated for the standard corpus, for this one.
    pub(crate) fn of(self, amount: usize) -> usize {
        (amount * self.files).div_ceil(STANDARD_FILES)
    }
}

pub(crate) struct Corpus {
    /// Holds the layers, named `0` (the top) and up.
    pub(crate) root: PathBuf,
    pub(crate) layers: usize,
    /// Every file but the large one, by its path in the merged tree, sorted.
    pub(crate) files: Vec<PathBuf>,
    /// The store that holds the same layers, if plyfs is to mount them from there.
    pub(crate) image: Option<PathBuf>,
}

impl Corpus {
    /// Finds or builds `tree` under `cache`, and reads it into the page cache.
    pub(crate) fn open(cache: &Path, tree: Tree, scale: Scale, layers: usize) -> Result<Self> {
        let headers = match tree {
            Tree::Small => Some((layers, 0)),
            Tree::Full => Some((scale.files, scale.of(128) * MIB)),
            _ => None,
        };
        let name = match headers {
            Some((files, big)) => format!("corpus{LAYOUT_VERSION}-{files}-{layers}-{big}"),
            None => format!("{tree:?}{LAYOUT_VERSION}-{}-{layers}", scale.files).to_lowercase(),
        };
        let root = cache.join(&name);
        if !root.exists() {
            eprintln!("making {name}");
            let staged = tempfile::tempdir_in(cache)?;
            for layer in 0..layers {
                fs::create_dir(staged.path().join(layer.to_string()))?;
            }
            match headers {
                Some((files, big)) => build(staged.path(), files, layers, big),
                None => build_and_deal(staged.path(), tree, scale, layers),
            }
            .with_context(|| format!("cannot make {name}"))?;
            fs::rename(staged.keep(), &root)?;
        }
        let mut corpus = Self { root, layers, files: Vec::new(), image: None };
        for (path, source) in corpus.origins()? {
            io::copy(&mut File::open(source)?, &mut io::sink())?;
            corpus.files.extend((path != Path::new(BIG_FILE)).then_some(path));
        }
        let (found, wanted) = (corpus.files.len(), headers.map(|(files, _)| files));
        ensure!(
            wanted.is_none_or(|wanted| found == wanted),
            "{} holds {found} files, which is not what its name says; delete it",
            corpus.root.display()
        );
        Ok(corpus)
    }

    /// Each file's path in the merged tree, and where it is stored.
    pub(crate) fn origins(&self) -> Result<BTreeMap<PathBuf, PathBuf>> {
        let mut found = BTreeMap::new();
        for layer in 0..self.layers {
            let layer = self.root.join(layer.to_string());
            for path in regular_files(&layer)? {
                found.insert(path.strip_prefix(&layer)?.to_owned(), path);
            }
        }
        Ok(found)
    }

    /// Has `plyfs` store the layers as an image with as many layers.
    pub(crate) fn import(&mut self, plyfs: &Path, store: PathBuf) -> Result<()> {
        for layer in (0..self.layers).rev() {
            let mut command = Command::new(plyfs);
            if layer == self.layers - 1 {
                command.args(["image", "import", &format!("dir:{layer}")]);
            } else {
                command.args(["commit", "--image", IMAGE, "--lower", &layer.to_string()]);
            }
            output_of(command.arg(IMAGE).arg("--store").arg(&store).current_dir(&self.root))?;
        }
        self.image = Some(store);
        Ok(())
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

fn build_and_deal(root: &Path, tree: Tree, scale: Scale, layers: usize) -> Result<()> {
    let whole = tempfile::tempdir_in(root)?;
    trees::fill(whole.path(), tree, scale)?;
    for (index, source) in regular_files(whole.path())?.iter().enumerate() {
        let target = root.join((index % layers).to_string()).join(source.strip_prefix(&whole)?);
        fs::create_dir_all(target.parent().context("a file without a parent")?)?;
        fs::rename(source, target)?;
    }
    Ok(whole.close()?)
}

pub(crate) fn sources() -> Result<Vec<PathBuf>> {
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

pub(crate) fn regular_files(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(root).sort_by_file_name() {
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
pub(crate) fn scramble(index: usize) -> u64 {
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
