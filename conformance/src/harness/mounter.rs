//! The things that can mount an overlay.

use std::ffi::CString;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::mount::{FsPickFlags, MountFlags, UnmountFlags, fsconfig_reconfigure, fspick};
use serde::{Deserialize, Serialize};

use crate::script::{JOBS, Privilege, Script};

const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Mounter {
    Kernel,
    Plyfs(PathBuf),
    /// plyfs built with the feature `portable`, with its upper on the filesystem of `foldfs`.
    Portable {
        plyfs: PathBuf,
        foldfs: PathBuf,
        /// It is built to serve NFS, and mounted in the guest that this program boots.
        nfs_launcher: Option<PathBuf>,
    },
    /// `plyfs virtiofs`, mounted in the guest that `launcher` boots.
    Virtiofs {
        plyfs: PathBuf,
        launcher: PathBuf,
    },
    /// Called as `PROGRAM -o OPTIONS DIR`, as container engines call a mount program.
    Program(PathBuf),
}

/// A way to run plyfs that may have intended differences of its own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Profile {
    Plain,
    Guest,
    Portable,
    /// The portable build's differences hold here too.
    Nfs,
}

impl Profile {
    pub(crate) fn is_portable(self) -> bool {
        matches!(self, Self::Portable | Self::Nfs)
    }
}

/// A column of the matrix.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) name: String,
    pub(crate) mounter: Mounter,
    pub(crate) privilege: Privilege,
}

impl Target {
    /// Reads `kernel`, `plyfs`, `portable`, `nfs`, `virtiofs` or `NAME=PROGRAM`, perhaps with `-rootless`.
    pub(crate) fn parse(text: &str, plyfs: &Path, guest: Option<&Path>) -> Result<Self> {
        let (name, program) = text.split_once('=').unwrap_or((text, ""));
        let (base, privilege) = match name.strip_suffix("-rootless") {
            Some(base) => (base, Privilege::Rootless),
            // macOS has no `trusted.*` attributes, and plyfs runs there as a plain user.
            None if matches!(text, "portable" | "nfs") => (name, Privilege::Rootless),
            None => (name, Privilege::Root),
        };
        let mounter = match (base, program) {
            ("kernel", "") => Mounter::Kernel,
            ("plyfs", "") => Mounter::Plyfs(plyfs.into()),
            ("portable" | "nfs", "") => Mounter::Portable {
                plyfs: plyfs.into(),
                nfs_launcher: match base {
                    "nfs" => {
                        Some(guest.context("nfs needs a guest: use conformance/nfs/run")?.into())
                    }
                    _ => None,
                },
                foldfs: std::env::current_exe()?.with_file_name("plyfs-foldfs"),
            },
            ("virtiofs", "") => {
                let launcher = guest.context("virtiofs needs a guest: use conformance/guest")?;
                Mounter::Virtiofs { plyfs: plyfs.into(), launcher: launcher.into() }
            }
            (_, "") => {
                bail!(
                    "unknown target `{text}`: use kernel, plyfs, portable, nfs, virtiofs or NAME=PROGRAM"
                )
            }
            _ => Mounter::Program(program.into()),
        };
        Ok(Self { name: name.into(), mounter, privilege })
    }

    pub(crate) fn is_plyfs(&self) -> bool {
        !matches!(self.mounter, Mounter::Kernel | Mounter::Program(_))
    }

    pub(crate) fn profile(&self) -> Profile {
        match self.mounter {
            Mounter::Virtiofs { .. } => Profile::Guest,
            Mounter::Portable { nfs_launcher: Some(_), .. } => Profile::Nfs,
            Mounter::Portable { .. } => Profile::Portable,
            _ => Profile::Plain,
        }
    }

    pub(crate) fn has_jobs(&self) -> bool {
        matches!(self.mounter, Mounter::Kernel | Mounter::Plyfs(_))
    }

    /// A guest's mount cannot lie among the host's layers, to be stacked on or to cover one.
    pub(crate) fn can_run(&self, script: &Script) -> bool {
        let among_layers = |step: &String| step.contains(" at=") && !step.contains(" by=kernel");
        let out_of_reach = matches!(self.profile(), Profile::Guest | Profile::Nfs)
            && script.steps.iter().any(among_layers);
        let needs_linux = self.profile().is_portable() && script.needs_linux()
            || self.profile() == Profile::Nfs && script.needs_more_than_nfs();
        let lacks_job = !self.has_jobs() && script.steps.iter().any(|it| JOBS.contains(&&**it));
        script.runs_as(self.privilege) && !out_of_reach && !needs_linux && !lacks_job
    }
}

impl Mounter {
    pub(super) fn mount(&self, options: &str, at: &Path) -> Result<()> {
        let covered = rustix::fs::stat(at)?.st_dev;
        match self {
            Self::Kernel => {
                let options = CString::new(options)?;
                rustix::mount::mount("overlay", at, "overlay", MountFlags::empty(), &*options)?;
            }
            Self::Plyfs(plyfs) | Self::Portable { plyfs, .. } => {
                call(plyfs, &["mount", "--backend", "fuse", "-o", options], at, &[])?
            }
            Self::Program(program) => call(program, &["-o", options], at, &[])?,
            Self::Virtiofs { .. } => bail!("only a guest can mount virtiofs"),
        }
        // Another program may return before its server has mounted. plyfs must not.
        let patience = if matches!(self, Self::Program(_)) { PATIENCE } else { Duration::ZERO };
        let start = Instant::now();
        while rustix::fs::stat(at)?.st_dev == covered {
            ensure!(start.elapsed() < patience, "the program succeeded but mounted nothing");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Runs one of [`JOBS`] on the mount at `at`. With `force`, `apply` ignores conflicts.
    pub(super) fn run_job(&self, job: &str, at: &Path, store: &Path, force: bool) -> Result<()> {
        match (self, job) {
            (Self::Kernel, _) => Ok(()),
            // This makes the kernel drop every file that is not in use, as a lack of memory would.
            (_, "forget") => {
                let mount = fspick(rustix::fs::CWD, at, FsPickFlags::FSPICK_CLOEXEC)?;
                Ok(fsconfig_reconfigure(mount)?)
            }
            (Self::Plyfs(plyfs), "commit") => {
                call(plyfs, &[job, "--store", &store.to_string_lossy()], at, &["image"])
            }
            (Self::Plyfs(plyfs), "apply") if force => call(plyfs, &[job, "--force"], at, &[]),
            (Self::Plyfs(plyfs), _) => call(plyfs, &[job], at, &[]),
            _ => bail!("this target has no `{job}`"),
        }
    }

    pub(super) fn unmount(&self, at: &Path) -> Result<()> {
        match self {
            Self::Plyfs(plyfs) | Self::Portable { plyfs, .. } => call(plyfs, &["unmount"], at, &[]),
            Self::Virtiofs { .. } => bail!("only a guest can unmount virtiofs"),
            Self::Kernel => Ok(rustix::mount::unmount(at, UnmountFlags::empty())?),
            Self::Program(_) => {
                Self::Kernel.unmount(at)?;
                // A server that is still leaving may unmount whatever is mounted there next.
                let start = Instant::now();
                while is_served(at)? && start.elapsed() < PATIENCE {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            }
        }
    }
}

/// Whether a process of this worker has `mountpoint` among its arguments.
fn is_served(mountpoint: &Path) -> Result<bool> {
    let wanted = mountpoint.as_os_str().as_encoded_bytes();
    let processes = std::fs::read_dir("/proc")?.flatten();
    let mut commands =
        processes.filter_map(|entry| std::fs::read(entry.path().join("cmdline")).ok());
    Ok(commands.any(|command| command.split(|&byte| byte == 0).any(|word| word == wanted)))
}

fn call(program: &Path, before: &[&str], mountpoint: &Path, after: &[&str]) -> Result<()> {
    // A file and not a pipe, which a server in the background would hold open.
    let mut log: File = tempfile::tempfile_in(super::sandbox::PRIVATE_FOLDER)?;
    let status = Command::new(program)
        .args(before)
        .arg(mountpoint)
        .args(after)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log.try_clone()?)
        .status()
        .with_context(|| format!("cannot run {}", program.display()))?;
    if !status.success() {
        let mut message = String::new();
        log.rewind()?;
        log.read_to_string(&mut message)?;
        bail!("{status}: {}", message.trim());
    }
    Ok(())
}
