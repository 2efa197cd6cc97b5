//! A temporary place for an upper that will be discarded.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::{Config, PORTABLE};
use rustix::fs::{XattrFlags, setxattr};

use super::Memory;
use crate::sys;

const PREFIX: &str = "plyfs-run-";
/// The folder that a view is mounted on, where that is not its lower.
pub(super) const VIEW: &str = "view";

/// A folder that is removed, with all in it, when dropped.
pub(super) struct Scratch {
    path: PathBuf,
    is_tmpfs: bool,
    is_kept: bool,
}

impl Scratch {
    /// Finds a place outside the layers of `config` that can hold an upper.
    pub(super) fn outside(config: &Config, memory: Memory) -> Result<Self> {
        // Unless asked for, a tmpfs of our own comes last, since it keeps the changes in memory.
        let kinds = [None, Some(memory)];
        Self::find(config, if PORTABLE { &[None] } else { &kinds[memory.memory.iter().len()..] })
    }

    /// Each of `kinds` is a tmpfs, or with `None` a plain folder.
    fn find(config: &Config, kinds: &[Option<Memory>]) -> Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
        let places = [env::temp_dir(), "/var/tmp".into(), "/tmp".into()];
        let places: Vec<_> = (places.into_iter().chain(cache))
            .chain(["/dev/shm".into()])
            .filter_map(|place| place.canonicalize().ok())
            .collect();
        let mut reasons = Vec::new();
        for &tmpfs in kinds {
            reasons.clear();
            for place in &places {
                match Self::create(config, place, tmpfs) {
                    Ok(scratch) => return Ok(scratch),
                    Err(error) => reasons.push(format!("\n  {place:?}: {error:#}")),
                }
            }
        }
        reasons.dedup();
        ensure!(
            kinds.iter().any(Option::is_none),
            "found no place for a tmpfs that can hold the changes; --memory needs Linux 6.6 or \
             later, and TMPDIR outside the layers{}",
            reasons.concat()
        );
        bail!(
            "found no temporary place for the changes; set TMPDIR to a folder outside the layers \
             on ext4, xfs, btrfs or tmpfs, or give --upper{}",
            reasons.concat()
        )
    }

    fn create(config: &Config, place: &Path, tmpfs: Option<Memory>) -> Result<Self> {
        // Before creating anything, which inside a lower would be a write to it.
        with_upper_in(config, &place.join(PREFIX))?;
        let mut builder = tempfile::Builder::new();
        let private = PermissionsExt::from_mode(0o700);
        let folder = builder.prefix(PREFIX).permissions(private);
        let mut scratch =
            Self { path: folder.tempdir_in(place)?.keep(), is_tmpfs: false, is_kept: false };
        if let Some(memory) = tmpfs {
            sys::mount_tmpfs(&scratch.path, &memory.tmpfs_options())?;
            scratch.is_tmpfs = true;
        }
        (scratch.probe()).context("cannot hold extended attributes and whiteouts")?;
        Ok(scratch)
    }

    fn probe(&self) -> io::Result<()> {
        setxattr(&self.path, "user.plyfs", b"y", XattrFlags::empty())?;
        #[cfg(target_os = "linux")]
        if !PORTABLE {
            sys::make_whiteout(&self.path.join("whiteout"))?;
        }
        Ok(())
    }

    /// `config` with its upper in here.
    pub(super) fn with_upper(&self, config: &Config) -> Result<Config> {
        with_upper_in(config, &self.path)
    }

    /// A new, empty folder.
    pub(super) fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::create_dir(&path).with_context(|| format!("cannot create {path:?}"))?;
        Ok(path)
    }

    /// Lets the upper of `config`, which is in here, outlive this process, and says where it is.
    pub(super) fn keep_upper(&mut self, config: &Config) -> Result<PathBuf> {
        if !self.is_tmpfs {
            self.is_kept = true;
            return Ok(self.path.join("upper"));
        }
        let mut lasting = Self::find(config, &[None])?;
        let mut copy = Command::new("cp");
        copy.args(["-a", "--preserve=xattr"]).arg(self.path.join("upper")).arg(&lasting.path);
        ensure!(copy.status().context("cannot run cp")?.success(), "cp failed");
        lasting.keep_upper(config)
    }

    fn remove(&self) -> io::Result<()> {
        if self.is_tmpfs {
            sys::unmount(&self.path, true)?;
        }
        if PORTABLE {
            // This fails while the view is mounted, through which nothing must be removed.
            match fs::remove_dir(self.path.join(VIEW)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            }
            open_up(&self.path)?;
        }
        // In a namespace of its own, this process may override modes.
        fs::remove_dir_all(&self.path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.is_kept
            && let Err(error) = self.remove()
        {
            crate::output::note(format_args!("cannot remove {:?}: {error}", self.path));
        }
    }
}

/// Lets the owner into every folder.
fn open_up(root: &Path) -> io::Result<()> {
    let mut pending = vec![root.to_owned()];
    while let Some(folder) = pending.pop() {
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            pending.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    Ok(())
}

fn with_upper_in(config: &Config, folder: &Path) -> Result<Config> {
    let mut config = config.clone();
    (config.upper, config.work) = (Some(folder.join("upper")), None);
    config.create_upper = true;
    // What will be discarded need not reach the disk.
    config.volatile = true;
    Ok(config.checked()?)
}
