//! The backing files that the kernel knows, and the spelling that each name stands for.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io::Result;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fuser::INodeNo;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use unicode_normalization::UnicodeNormalization;

type Spellings = HashMap<OsString, OsString>;

struct Node {
    fd: OwnedFd,
    lookups: u64,
    /// Of a directory, by folded name.
    spellings: Option<Spellings>,
}

/// A node's id is its backing inode number, which is not reused while its descriptor is open.
pub(crate) struct Tree(HashMap<INodeNo, Node>);

fn fold(name: &OsStr) -> OsString {
    match name.to_str().filter(|text| !text.is_ascii()) {
        Some(text) => text.to_uppercase().to_lowercase().nfd().collect::<String>().into(),
        None => name.to_ascii_lowercase(),
    }
}

fn link_to(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

impl Tree {
    pub(crate) fn open(backing: &Path) -> Result<Self> {
        let fd = fs::open(backing, OFlags::DIRECTORY, Mode::empty())?;
        Ok(Self([(INodeNo::ROOT, Node { fd, lookups: 1, spellings: None })].into()))
    }

    pub(crate) fn fd(&self, ino: INodeNo) -> Result<&OwnedFd> {
        Ok(&self.0.get(&ino).ok_or(Errno::STALE)?.fd)
    }

    /// A path that leads to the file itself, even if that is a symlink or has no name.
    pub(crate) fn path(&self, ino: INodeNo) -> Result<PathBuf> {
        self.fd(ino).map(link_to)
    }

    fn spellings(&mut self, dir: INodeNo) -> Result<&mut Spellings> {
        let node = self.0.get_mut(&dir).ok_or(Errno::STALE)?;
        if node.spellings.is_none() {
            let names = link_to(&node.fd).read_dir()?.map(|entry| Ok(entry?.file_name()));
            let pairs = names.map(|name: Result<OsString>| name.map(|name| (fold(&name), name)));
            node.spellings = Some(pairs.collect::<Result<_>>()?);
        }
        Ok(node.spellings.get_or_insert_default())
    }

    /// Where the entry that `name` stands for is, or else would be.
    pub(crate) fn entry(&mut self, dir: INodeNo, name: &OsStr) -> Result<PathBuf> {
        let path = self.path(dir)?;
        Ok(path.join(self.spellings(dir)?.get(&fold(name)).map_or(name, |known| known)))
    }

    pub(crate) fn note(&mut self, dir: INodeNo, name: &OsStr, is_there: bool) -> Result<()> {
        let spellings = self.spellings(dir)?;
        if is_there {
            spellings.entry(fold(name)).or_insert_with(|| name.into());
        } else {
            spellings.remove(&fold(name));
        }
        Ok(())
    }

    pub(crate) fn look_up(&mut self, dir: INodeNo, name: &OsStr) -> Result<Metadata> {
        let fd = fs::open(self.entry(dir, name)?, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        let metadata = link_to(&fd).metadata()?;
        let node = Node { fd, lookups: 0, spellings: None };
        self.0.entry(INodeNo(metadata.ino())).or_insert(node).lookups += 1;
        Ok(metadata)
    }

    pub(crate) fn forget(&mut self, ino: INodeNo, count: u64) {
        let Some(node) = self.0.get_mut(&ino) else { return };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0 {
            self.0.remove(&ino);
        }
    }
}
