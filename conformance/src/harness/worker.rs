//! The outside of a worker: starts it, sends it jobs, and ends it when a job takes too long.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use tempfile::{NamedTempFile, TempDir};

use super::mounter::{Mounter, Target};
use super::stage::{self, Job};
use crate::script::{Backing, Privilege, Script};
use crate::sys;
use crate::transcript::Transcript;

/// The first of the 65536 ids that a rootless worker's users have outside its namespace.
const FIRST_SUBORDINATE_ID: u32 = 200_000;

/// This process's private mount namespace and temporary folders.
pub(crate) struct Scratch {
    disk: TempDir,
    memory: PathBuf,
    /// Before Linux 6.6 it does not, and the disk takes its place.
    tmpfs_holds_user_attributes: bool,
    own_program: PathBuf,
    time_limit: Duration,
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

impl Scratch {
    /// Must be called before any thread starts. Points `targets` at copies of their programs,
    /// which a rootless worker can reach and a rebuild cannot change.
    pub(crate) fn new(targets: &mut [Target], time_limit: Duration) -> Result<Self> {
        let root = rustix::process::geteuid().is_root();
        ensure!(root, "only root can mount the oracle: run this with sudo");
        sys::unshare(UnshareFlags::NEWNS).context("cannot make a mount namespace")?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", private)?;

        let disk = TempDir::with_prefix("plyfs-conformance-")?;
        set_mode(disk.path(), 0o755)?;
        let memory = disk.path().join("memory");
        fs::create_dir(&memory)?;
        stage::mount_tmpfs(&memory)?;
        let probe = rustix::fs::setxattr(&memory, "user.probe", b"", XattrFlags::empty());
        let scratch = Self {
            own_program: memory.join("plyfs-conformance"),
            tmpfs_holds_user_attributes: probe.is_ok(),
            disk,
            memory,
            time_limit,
        };
        copy_program(Path::new("/proc/self/exe"), &scratch.own_program)?;
        for (index, target) in targets.iter_mut().enumerate() {
            let programs = match &mut target.mounter {
                Mounter::Kernel => vec![],
                Mounter::Plyfs(program)
                | Mounter::Program(program)
                | Mounter::Virtiofs { plyfs: program, .. } => vec![program],
                Mounter::Portable { plyfs, foldfs, .. } => vec![plyfs, foldfs],
            };
            for program in programs {
                let folder = scratch.memory.join(format!("target{index}"));
                fs::create_dir_all(&folder)?;
                set_mode(&folder, 0o755)?;
                let copy = folder.join(program.file_name().unwrap_or_default());
                copy_program(program, &copy)?;
                *program = copy;
            }
        }
        scratch.open_fuse_to_all()?;
        Ok(scratch)
    }

    /// Some machines keep `/dev/fuse` to root. This covers it in this namespace only.
    fn open_fuse_to_all(&self) -> Result<()> {
        let Ok(fuse) = rustix::fs::stat("/dev/fuse") else {
            return Ok(());
        };
        let node = self.memory.join("fuse");
        let kind = FileType::CharacterDevice;
        rustix::fs::mknodat(CWD, &node, kind, Mode::empty(), fuse.st_rdev)?;
        set_mode(&node, 0o666)?;
        Ok(mount::mount_bind(&node, "/dev/fuse")?)
    }
}

fn copy_program(program: &Path, copy: &Path) -> Result<()> {
    fs::copy(program, copy).with_context(|| format!("cannot read {}", program.display()))?;
    set_mode(copy, 0o755)
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(errno) = mount::unmount(&self.memory, UnmountFlags::DETACH) {
            eprintln!("cannot unmount {}: {errno}", self.memory.display());
        }
    }
}

struct Worker {
    process: Child,
    jobs: ChildStdin,
    replies: Receiver<String>,
    progress: NamedTempFile,
}

impl Worker {
    fn start(scratch: &Scratch, privilege: Privilege) -> Result<Self> {
        let progress = NamedTempFile::new_in(&scratch.memory)?;
        set_mode(progress.path(), 0o666)?;
        let rootless = privilege == Privilege::Rootless;
        let mut process = Command::new(&scratch.own_program)
            .args(["worker", if rootless { "rootless" } else { "root" }])
            .arg(progress.path())
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let jobs = process.stdin.take().context("no pipe to the worker")?;
        let output = process.stdout.take().context("no pipe from the worker")?;
        let (sender, replies) = mpsc::channel();
        std::thread::spawn(move || {
            let lines = BufReader::with_capacity(1 << 16, output).lines();
            lines.map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        let mut worker = Self { process, jobs, replies, progress };
        if rootless {
            worker.replies.recv().context("no rootless worker")?;
            for map in ["uid_map", "gid_map"] {
                let path = format!("/proc/{}/{map}", worker.process.id());
                fs::write(&path, format!("0 {FIRST_SUBORDINATE_ID} 65536")).context(path)?;
            }
            writeln!(worker.jobs)?;
        }
        Ok(worker)
    }

    fn run(&mut self, job: &Job, time_limit: Duration) -> Result<Transcript> {
        let line = serde_json::to_string(job)? + "\n";
        let sent = self.jobs.write_all(line.as_bytes());
        sent.context("the worker has ended")?;
        let why = match self.replies.recv_timeout(time_limit) {
            Ok(reply) => return Ok(serde_json::from_str(&reply)?),
            Err(RecvTimeoutError::Timeout) => format!("not done in {} s", time_limit.as_secs()),
            Err(RecvTimeoutError::Disconnected) => "the worker died".into(),
        };
        let step = fs::read_to_string(&self.progress)?.trim().parse();
        Ok(Transcript {
            records: Vec::new(),
            aborted: Some((step.context("the worker did not start")?, why)),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if it has already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// One thread's workers, started when first needed.
pub(crate) struct Runner<'a> {
    scratch: &'a Scratch,
    workers: [Option<Worker>; 2],
}

impl<'a> Runner<'a> {
    pub(crate) fn new(scratch: &'a Scratch) -> Self {
        Self { scratch, workers: [None, None] }
    }

    pub(crate) fn run(
        &mut self,
        script: &Script,
        mounter: &Mounter,
        privilege: Privilege,
    ) -> Result<Transcript> {
        let Scratch { disk, memory, tmpfs_holds_user_attributes, .. } = self.scratch;
        let on_disk = script.backing == Backing::Disk || !tmpfs_holds_user_attributes;
        let folder = TempDir::new_in(if on_disk { disk.path() } else { memory })?;
        set_mode(folder.path(), 0o755)?;
        if privilege == Privilege::Rootless {
            let owner = Some(FIRST_SUBORDINATE_ID);
            chown(folder.path(), owner, owner)?;
        }
        let job = Job {
            script: script.clone(),
            mounter: mounter.clone(),
            privilege,
            folder: folder.path().into(),
            on_disk,
        };
        let slot = &mut self.workers[privilege as usize];
        let mut worker = match slot.take() {
            Some(worker) => worker,
            None => Worker::start(self.scratch, privilege)?,
        };
        let mut transcript = worker.run(&job, self.scratch.time_limit)?;
        match &mut transcript.aborted {
            Some((_, why)) => *why = why.replace(&format!("{}/", job.folder.display()), "@"),
            None => *slot = Some(worker),
        }
        Ok(transcript)
    }
}
