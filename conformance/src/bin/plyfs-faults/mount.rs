//! An overlay mounted by plyfs or by the kernel, and work in it as a given user.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Gid, Uid};
use rustix::thread;

use crate::disk::{self, PLYFS};
use crate::inject::Injector;
use crate::tree::Tree;

const MERGED: &str = "/run/merged";
const LOG: &str = "/run/log";

pub(crate) struct Mount {
    server: Option<Child>,
    user: u32,
}

impl Mount {
    pub(crate) fn kernel(options: &str, user: u32) -> Result<Self> {
        let data = CString::new(options)?;
        rustix::mount::mount("overlay", MERGED, "overlay", MountFlags::empty(), &*data)
            .with_context(|| format!("the kernel refuses {options}"))?;
        Ok(Self { server: None, user })
    }

    pub(crate) fn plyfs(options: &str, user: u32) -> Result<Self> {
        Self::served(server(options, user)?.spawn()?, user)
    }

    /// With the server's changes to `layers` under an injector.
    pub(crate) fn watched(options: &str, user: u32, layers: &Path) -> Result<(Self, Injector)> {
        let (injector, child) = Injector::spawn(server(options, user)?, vec![layers.into()], None)?;
        Ok((Self::served(child, user)?, injector))
    }

    fn served(mut server: Child, user: u32) -> Result<Self> {
        let covered = fs::metadata("/run")?.dev();
        while fs::metadata(MERGED).is_ok_and(|found| found.dev() == covered) {
            ensure!(server.try_wait()?.is_none(), "plyfs refuses: {}", fs::read_to_string(LOG)?);
            std::thread::sleep(Duration::from_micros(500));
        }
        let mount = Self { server: Some(server), user };
        // Answered only once the server has started.
        mount.within(|| Ok(fs::metadata(".")?))?;
        Ok(mount)
    }

    /// Runs `work` as the mount's user, with the mount as the current directory.
    pub(crate) fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let (uid, gid) = (Uid::from_raw(self.user), Gid::from_raw(self.user));
        let as_user = || {
            thread::set_thread_res_gid(gid, gid, gid)?;
            thread::set_thread_res_uid(uid, uid, uid)?;
            std::env::set_current_dir(MERGED)?;
            work()
        };
        let outcome = std::thread::scope(|scope| scope.spawn(as_user).join());
        std::env::set_current_dir("/run")?;
        outcome.map_err(|_| anyhow!("the work in the mount panicked"))?
    }

    pub(crate) fn script(&self, script: &str) -> Result<()> {
        if script.is_empty() { Ok(()) } else { self.within(|| disk::run(&mut disk::shell(script))) }
    }

    pub(crate) fn tree(&self) -> Result<Tree> {
        self.within(|| Tree::read(".".as_ref()))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        rustix::mount::unmount(MERGED, UnmountFlags::DETACH).expect("the overlay is mounted");
        if let Some(server) = &mut self.server {
            server.wait().expect("the server is our child");
        }
    }
}

fn server(options: &str, user: u32) -> Result<Command> {
    let mut command = Command::new(PLYFS);
    command.args(["mount", "-f", "--backend", "fuse", "-o", options, MERGED]);
    command.env_clear().env("PATH", "/usr/bin:/bin").uid(user).gid(user);
    command.stdout(File::create(LOG)?).stderr(File::options().append(true).open(LOG)?);
    Ok(command)
}
