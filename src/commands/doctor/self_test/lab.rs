//! The self-test's temporary folder, and the programs that it starts there.

use std::ffi::OsStr;
use std::fmt::Debug;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use plyfs_fusefs::IfBusy;
use plyfs_host::{mount_table, remove_tree};
use rustix::fs::Mode;
use rustix::process::{Pid, Signal, kill_process, umask};

use crate::output;

pub(super) struct Lab {
    folder: PathBuf,
    program: PathBuf,
    /// The programs and servers that have not been seen to end.
    running: Mutex<Vec<u32>>,
}

impl Lab {
    pub(super) fn new() -> Result<Self> {
        // The kernel's results were recorded with it.
        umask(Mode::WGRP | Mode::WOTH);
        let program = env::current_exe()?;
        let folder = tempfile::Builder::new().prefix("plyfs-test-").tempdir();
        let folder = folder.context("cannot create a temporary folder; set TMPDIR")?.keep();
        let folder = folder.canonicalize()?;
        fs::create_dir(folder.join("home"))?;
        Ok(Self { folder, program, running: Mutex::default() })
    }

    fn running(&self) -> MutexGuard<'_, Vec<u32>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn log(&self) -> PathBuf {
        self.folder.join("server.log")
    }

    pub(super) fn log_tail(&self, count: usize) -> String {
        let log = String::from_utf8_lossy(&fs::read(self.log()).unwrap_or_default()).into_owned();
        let lines: Vec<_> = log.lines().collect();
        self.anonymous(&lines[lines.len().saturating_sub(count)..].join("\n"))
    }

    /// `text` without the paths that could say who the user is.
    pub(super) fn anonymous(&self, text: &str) -> String {
        let mut places = vec![(self.folder.clone(), "$TEST"), (self.program.clone(), "plyfs")];
        let personal = [
            (Some(env::temp_dir()), "$TMPDIR"),
            (env::home_dir(), "~"),
            (env::current_dir().ok(), "$PWD"),
            (env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from), "$XDG_RUNTIME_DIR"),
        ];
        for (place, name) in personal.into_iter().filter_map(|(place, name)| Some((place?, name))) {
            places.extend(place.canonicalize().map(|real| (real, name)));
            places.push((place.components().collect(), name));
        }
        let on_path = env::var_os("PATH").unwrap_or_default();
        let is_own =
            |folder: &PathBuf| !["/bin", "/sbin", "/usr"].iter().any(|it| folder.starts_with(it));
        places.extend(env::split_paths(&on_path).filter(is_own).map(|folder| (folder, "$PATH")));
        places.retain(|(place, _)| place.is_absolute() && place.parent().is_some());
        places.sort_by_key(|(place, _)| std::cmp::Reverse(place.as_os_str().len()));
        let hidden = places.iter().fold(text.to_owned(), |text, (place, name)| {
            // Messages give most paths in quotes, with escapes.
            let quoted = format!("{place:?}");
            text.replace(&quoted[1..quoted.len() - 1], name)
                .replace(&*place.to_string_lossy(), name)
        });
        hidden.replace(|it: char| it.is_control() && it != '\n', "?")
    }

    /// Ends what a failed check has left running or mounted.
    pub(super) fn stop_all(&self) {
        let left = std::mem::take(&mut *self.running());
        for pid in left.iter().filter_map(|&pid| Pid::from_raw(pid.cast_signed())) {
            // It fails only for one that has ended meanwhile.
            let _ = kill_process(pid, Signal::KILL);
        }
        if !left.is_empty() {
            thread::sleep(Duration::from_millis(100));
        }
        for mountpoint in self.mounts().iter().rev() {
            if let Err(error) = plyfs_fusefs::unmount(mountpoint, IfBusy::Detach) {
                output::note(self.anonymous(&format!("cannot unmount {mountpoint:?}: {error}")));
            }
        }
    }

    fn mounts(&self) -> Vec<PathBuf> {
        let mountpoints = mount_table().into_iter().flatten().map(|entry| entry.mountpoint);
        mountpoints.filter(|mountpoint| mountpoint.starts_with(&self.folder)).collect()
    }

    pub(super) fn clear(&self) {
        if !self.mounts().is_empty() || remove_tree(&self.folder).is_err() {
            output::note(self.anonymous("cannot remove $TMPDIR/plyfs-test-*; do so by hand"));
        }
    }
}

/// One check's own folder in the lab.
pub(super) struct Room {
    lab: Arc<Lab>,
    folder: PathBuf,
    server: Mutex<Option<u32>>,
}

pub(super) struct Ran {
    pub(super) status: ExitStatus,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

impl Ran {
    /// What it printed, if it succeeded.
    pub(super) fn output(self) -> Result<String> {
        ensure!(self.status.success(), "{}: {}", self.status, self.stderr.trim());
        Ok(self.stdout)
    }
}

pub(super) fn same<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    seen: T,
    wanted: U,
) -> Result<()> {
    ensure!(seen == wanted, "{what}: {seen:?} instead of {wanted:?}");
    Ok(())
}

impl Room {
    pub(super) fn new(lab: Arc<Lab>, number: usize) -> Result<Self> {
        let folder = lab.folder.join(number.to_string());
        ["base", "merged"].iter().try_for_each(|name| fs::create_dir_all(folder.join(name)))?;
        Ok(Self { lab, folder, server: Mutex::default() })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(super) fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path(name);
        let written = fs::create_dir_all(path.parent().unwrap_or(&path));
        written.and_then(|()| fs::write(path, text)).with_context(|| format!("cannot write {name}"))
    }

    pub(super) fn expect(&self, name: &str, text: &str) -> Result<()> {
        let read = fs::read_to_string(self.path(name));
        same(name, read.with_context(|| format!("cannot read {name}"))?, text)
    }

    /// Runs a program in the room's folder `inside`, with none of the user's settings for plyfs.
    pub(super) fn start(
        &self,
        inside: &str,
        program: &Path,
        words: &[impl AsRef<OsStr>],
    ) -> Result<Ran> {
        let lab = &self.lab;
        // Files and not pipes, which a server in the background might hold open.
        let [mut stdout, mut stderr] =
            [tempfile::tempfile_in(&lab.folder)?, tempfile::tempfile_in(&lab.folder)?];
        let mut command = Command::new(program);
        command.args(words).current_dir(self.path(inside)).env_clear();
        command.envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "PLYFS_LOG"));
        command.env("HOME", lab.folder.join("home")).env("TMPDIR", &lab.folder);
        command
            .env("PLYFS_LOG_FILE", lab.log())
            .env("LC_ALL", "C")
            .env("PLYFS_WORKSPACE_IDLE", "1");
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let mut child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
        lab.running().push(child.id());
        let status = child.wait()?;
        lab.running().retain(|&pid| pid != child.id());
        let text = |file: &mut fs::File| -> Result<String> {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Ran { status, stdout: text(&mut stdout)?, stderr: text(&mut stderr)? })
    }

    pub(super) fn shell(&self, inside: &str, script: &str) -> Result<Ran> {
        self.start(inside, "/bin/sh".as_ref(), &["-c", script])
    }

    pub(super) fn plyfs_in(&self, inside: &str, words: &[impl AsRef<OsStr>]) -> Result<Ran> {
        self.start(inside, &self.lab.program, words)
    }

    /// `line` has no quotes, and must succeed.
    pub(super) fn plyfs(&self, line: &str) -> Result<String> {
        let ran = self.plyfs_in(".", &Vec::from_iter(line.split(' ')))?;
        ran.output().with_context(|| format!("plyfs {line}"))
    }

    /// Mounts `lowers` and the folder `upper` on `merged`.
    pub(super) fn mount(&self, lowers: &str) -> Result<()> {
        let line = format!("mount --json --backend fuse -o lowerdir={lowers} --upper upper merged");
        let report: serde_json::Value = serde_json::from_str(&self.plyfs(&line)?)?;
        let pid = report["pid"].as_u64().context("the mount has no server")? as u32;
        self.lab.running().push(pid);
        *self.server.lock().unwrap_or_else(PoisonError::into_inner) = Some(pid);
        Ok(())
    }

    pub(super) fn unmount(&self) -> Result<()> {
        self.plyfs("unmount merged")?;
        let server = self.server.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.lab.running().retain(|&pid| Some(pid) != server);
        Ok(())
    }
}
