//! Applies take turns. Each locks the folder that holds its changes, and shares those above it.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use plyfs_host::{Access, Handle, Object};
use plyfs_layer_index::{FileKind, Result};
use rustix::fs::{self, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::refusals::refuse;
use crate::copy_up::Writer;
use crate::sys;

/// Any program can lock a folder, and need never let go.
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) struct FolderLocks {
    _locked: Vec<OwnedFd>,
}

/// A folder's device and inode, and its descriptor if it may be read, as a lock needs.
type Link = ((u64, u64), Option<OwnedFd>);

impl FolderLocks {
    /// For changes in and beneath `folders`. The locks go from the root down, so none waits in a circle.
    pub(super) fn take(folders: impl IntoIterator<Item = Handle>) -> Result<Self> {
        let mut common: Option<Vec<Link>> = None;
        for folder in folders {
            let mut chain = chain_to(&folder)?;
            if let Some(other) = common {
                chain.truncate(chain.iter().zip(&other).take_while(|(a, b)| a.0 == b.0).count());
            }
            common = Some(chain);
        }
        let locked: Vec<_> = common.into_iter().flatten().filter_map(|(_, dir)| dir).collect();
        for (at, dir) in locked.iter().enumerate() {
            match at + 1 == locked.len() {
                true => lock(dir, FlockOperation::NonBlockingLockExclusive)?,
                false => lock(dir, FlockOperation::NonBlockingLockShared)?,
            }
        }
        Ok(Self { _locked: locked })
    }
}

/// From the root to `folder`, each once. It goes by descriptors, since a path may lead through our own mount.
fn chain_to(folder: &Handle) -> Result<Vec<Link>> {
    let (mut chain, mut name) = (Vec::<Link>::new(), ".");
    let mut last = folder.as_fd().try_clone_to_owned()?;
    let mut below = None;
    loop {
        let open =
            |how| fs::openat(&last, name, OFlags::DIRECTORY | OFlags::CLOEXEC | how, Mode::empty());
        let (dir, is_readable) = match open(OFlags::RDONLY).map(|dir| (dir, true)) {
            Err(Errno::ACCESS) => match open(sys::SEARCH) {
                Err(Errno::ACCESS) => break,
                opened => (opened?, false),
            },
            opened => opened?,
        };
        let found = fs::fstat(&dir)?;
        #[allow(clippy::unnecessary_cast, reason = "the types differ between platforms")]
        let identity = (found.st_dev as u64, found.st_ino as u64);
        if below.replace(identity) == Some(identity) {
            break;
        }
        // A bind mount can put a folder beneath itself.
        if chain.iter().all(|(seen, _)| *seen != identity) {
            chain.push((identity, is_readable.then(|| dir.try_clone()).transpose()?));
        }
        (last, name) = (dir, "..");
    }
    chain.reverse();
    Ok(chain)
}

fn lock(dir: &OwnedFd, how: FlockOperation) -> Result<()> {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(1));
    loop {
        match fs::flock(dir, how) {
            Err(Errno::WOULDBLOCK) if start.elapsed() > PATIENCE => {
                return refuse(
                    "another apply or program has kept the folder, or one above it, locked for five \
                     minutes; `lslocks` shows which",
                );
            }
            Err(Errno::WOULDBLOCK | Errno::INTR) => std::thread::sleep(pause),
            // NFS may want a descriptor for writing, which a folder cannot have. Conflicts are
            // still found, unless both applies check before either changes anything.
            Err(errno @ (Errno::BADF | Errno::NOLCK | Errno::NOTSUP)) => {
                tracing::debug!("cannot lock a folder against other applies: {errno}");
                return Ok(());
            }
            locked => return Ok(locked?),
        }
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

impl Writer<'_> {
    /// The real folder to lock. Over `/`, that is the deepest one that holds all changes, if any.
    pub(super) fn changed_folder(&self) -> Result<Option<Handle>> {
        let mut to = self.recorder.top_lower()?.duplicate()?;
        if self.lower_path().parent().is_some() {
            return Ok(Some(to));
        }
        let mut from = self.upper.root().duplicate()?;
        if self.upper.list(&from)?.is_empty() {
            return Ok(None);
        }
        while let [name] = &self.upper.list(&from)?[..]
            && let Some(mut real) = self.upper.metadata_of(&from, name)?.filter(|it| it.is_dir())
            && !self.upper.markers(Object::At(&from, name), &mut real)?.opaque
            && to.metadata_of(name)?.is_some_and(|there| there.is_dir())
        {
            from = self.upper.open(&from, name, FileKind::Directory, Access::Inspect)?;
            to = to.open_dir(name)?;
        }
        Ok(Some(to))
    }
}
