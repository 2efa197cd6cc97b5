//! The fallback: kernel overlayfs in a private namespace, exported by virtiofsd.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::sys::signal::{SigSet, Signal};
use plyfs_host::sys;
use plyfs_overlay::Config;
use plyfs_sandbox::Identity;
use plyfs_server::Backend;
use plyfs_virtiofs::device::Socket;
use plyfs_workspace::enter_namespace;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{self, Pid, kill_process, set_parent_process_death_signal};

use super::args::{Sandbox, VirtiofsArgs};

/// Where distributions put it, off the `PATH`. That in /usr/lib/qemu is an older program.
const USUAL_FOLDERS: [&str; 2] = ["/usr/libexec", "/usr/lib"];

pub(super) fn export(
    args: &VirtiofsArgs,
    config: &Config,
    mut signals: SigSet,
    listen: impl FnOnce() -> Result<Socket>,
) -> Result<()> {
    let program = find_virtiofsd()?;
    enter_namespace(Identity::Root)
        .context("--backend kernel needs a namespace, and the default none")?;
    let config = config.checked()?;
    sys::restore_default(Signal::SIGCHLD);
    signals.add(Signal::SIGCHLD);
    signals.thread_block()?;
    // Kept, because a `TempDir` would remove all that is mounted on it.
    let folder = tempfile::Builder::new().prefix("plyfs-virtiofs-").tempdir();
    let merged = folder.context("cannot make a mount point")?.keep().canonicalize()?;
    let served = plyfs_server::mount(&[Backend::Kernel], &config, &merged).and_then(|_claim| {
        let served = listen().and_then(|socket| run(&program, args, &merged, &socket, &signals));
        served.and(unmount(&merged, UnmountFlags::DETACH).context("cannot unmount the layers"))
    });
    served.and(std::fs::remove_dir(merged).context("cannot remove the mount point"))
}

fn find_virtiofsd() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(USUAL_FOLDERS.map(PathBuf::from));
    folders.map(|folder| folder.join("virtiofsd")).find(|file| file.is_file()).context(
        "--backend kernel needs virtiofsd, which is not on the PATH; install the package of that \
         name (`apt install virtiofsd`, `dnf install virtiofsd`), or `cargo install virtiofsd`",
    )
}

fn run(
    program: &Path,
    args: &VirtiofsArgs,
    merged: &Path,
    socket: &Socket,
    signals: &SigSet,
) -> Result<()> {
    let cache = args.cache.to_possible_value().context("no such cache mode")?;
    let sandbox = if args.sandbox == Sandbox::None { "none" } else { "chroot" };
    fcntl_setfd(socket.listener(), FdFlags::empty())?;
    let mut command = Command::new(program);
    command.arg("--shared-dir").arg(merged);
    command.arg(format!("--fd={}", socket.listener().as_raw_fd()));
    command.arg(format!("--thread-pool-size={}", args.thread_pool_size));
    command.args(["--cache", cache.get_name(), "--sandbox", sandbox, "--xattr", "--posix-acl"]);
    command.arg("--inode-file-handles=never");
    command.args(args.tag.iter().map(|tag| format!("--tag={tag}")));
    sys::before_exec(&mut command, || {
        SigSet::empty().thread_set_mask()?;
        Ok(set_parent_process_death_signal(Some(process::Signal::TERM))?)
    });
    let mut child = command.spawn().with_context(|| format!("cannot start {program:?}"))?;
    let mut stopped = false;
    loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success() || stopped, "{program:?} failed: {status}");
            return Ok(());
        }
        if !matches!(signals.wait()?, Signal::SIGCHLD | Signal::SIGUSR1) {
            stopped = true;
            kill_process(Pid::from_child(&child), process::Signal::TERM)?;
        }
    }
}
