//! The stage: a tmpfs on which the parts of a view are mounted, before they are put together.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use plyfs_kernel_overlay::Claim;
use plyfs_overlay::Config;
use rustix::fs::CWD;
use rustix::mount::{
    MountAttrFlags, MountFlags, MountPropagationFlags, OpenTreeFlags, mount, mount_change,
    open_tree,
};

use super::{devices, volumes};
use crate::services::reachable_sockets;
use crate::{NETWORK_FILES, Sandbox, View, sys};

/// Through these root would change the machine. Nobody else may write to them anyway.
const MACHINE_SETTINGS: [&str; 7] = ["sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi"];

const READ_ONLY: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_RDONLY.union(MountAttrFlags::MOUNT_ATTR_NODEV);

/// A mount, with those beneath it, that is attached nowhere yet.
pub(super) struct Tree(pub OwnedFd);

impl Tree {
    /// Shows what `path` shows.
    pub(super) fn of(path: &Path) -> Result<Self> {
        Self::open(path, OpenTreeFlags::AT_RECURSIVE)
    }

    fn open(path: &Path, depth: OpenTreeFlags) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | depth;
        Ok(Self(open_tree(CWD, path, flags).with_context(|| format!("cannot bind {path:?}"))?))
    }

    /// Nothing can be changed through it, and its devices do not work. Its sockets do.
    pub(super) fn read_only(path: &Path) -> Result<Self> {
        Self::of(path)?.with(READ_ONLY)
    }

    /// The same, without the mounts beneath `path`.
    pub(super) fn alone_read_only(path: &Path) -> Result<Self> {
        Self::open(path, OpenTreeFlags::empty())?.with(READ_ONLY)
    }

    pub(super) fn is_folder(&self) -> rustix::io::Result<bool> {
        is_folder(&self.0)
    }

    pub(super) fn with(self, flags: MountAttrFlags) -> Result<Self> {
        let restricted = sys::restrict_mounts(&self.0, flags);
        restricted.context("cannot restrict a mount, which takes Linux 5.12 or later")?;
        Ok(self)
    }
}

pub(super) struct Stage {
    path: PathBuf,
    names_used: usize,
    /// Each with the path that it gets in the view.
    pub parts: Vec<(PathBuf, Tree)>,
    /// The real trees of the allowed paths.
    pub allowed: Vec<(PathBuf, Tree)>,
    pub volumes: Vec<(PathBuf, Tree)>,
    pub claims: Vec<Claim>,
    /// The socket of a shared view's server, which `/dev` shows.
    pub socket: Option<PathBuf>,
}

impl Stage {
    pub(super) fn new(sandbox: &Sandbox<'_>) -> Result<Self> {
        // A later mount of the machine would otherwise come in writable, under a read-only part.
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        // First, so that they do not take in the stage.
        let allowed = sandbox.allowed.iter().map(|path| Ok((path.clone(), Tree::of(path)?)));
        let allowed = allowed.collect::<Result<_>>()?;
        let volumes = volumes::real_trees(sandbox)?;
        let [path, _] = sandbox.scratch.mountpoints();
        fs::create_dir_all(&path)?;
        sys::mount_tmpfs(&path, c"mode=700").context("cannot mount a tmpfs")?;
        Ok(Self {
            path,
            names_used: 0,
            parts: Vec::new(),
            allowed,
            volumes,
            claims: Vec::new(),
            socket: None,
        })
    }

    fn new_name(&mut self) -> PathBuf {
        self.names_used += 1;
        self.path.join(self.names_used.to_string())
    }

    pub(super) fn new_folder(&mut self) -> io::Result<PathBuf> {
        let path = self.new_name();
        fs::create_dir(&path)?;
        set_mode(&path, 0o755)?;
        Ok(path)
    }

    pub(super) fn add(&mut self, path: impl Into<PathBuf>, tree: Tree) {
        self.parts.push((path.into(), tree));
    }

    /// A file of the user's own, which is not part of any layer.
    pub(super) fn new_file(&mut self, text: &[u8]) -> io::Result<PathBuf> {
        let path = self.new_name();
        fs::write(&path, text)?;
        set_mode(&path, 0o644)?;
        Ok(path)
    }

    /// Only process 1 of the new namespace can do this.
    pub(super) fn add_kernel_folders(&mut self, view: View<'_>) -> Result<()> {
        let dev = devices::make(self).context("cannot set up /dev")?;
        self.parts.extend(dev);
        if let View::Image(_) = view {
            let shared_memory = self.new_folder()?;
            sys::mount_tmpfs(&shared_memory, c"mode=1777")?;
            self.add("/dev/shm", Tree::of(&shared_memory)?.with(MountAttrFlags::MOUNT_ATTR_NODEV)?);
        }
        if Path::new("/sys").is_dir() {
            self.add("/sys", Tree::read_only("/sys".as_ref())?);
        }
        let proc = self.new_folder()?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // The kernel refuses a new one where parts of the present one are covered, as in containers.
        let proc = mount("proc", &proc, "proc", flags, None).map_or("/proc".into(), |()| proc);
        self.add("/proc", Tree::of(&proc)?);
        // A user namespace shows the real root's files as root's only if it maps the real root.
        let is_root = proc.metadata()?.uid() == 0;
        for name in MACHINE_SETTINGS.iter().filter(|name| is_root && proc.join(name).exists()) {
            self.add(Path::new("/proc").join(name), Tree::read_only(&proc.join(name))?);
        }
        Ok(())
    }

    /// Copies of the machine's, unless the upper has its own.
    pub(super) fn add_network_files(&mut self, config: &Config) -> Result<()> {
        for name in NETWORK_FILES {
            let path = Path::new("/").join(name);
            if config.upper.as_ref().is_some_and(|upper| upper.join(name).exists()) {
                continue;
            }
            match fs::read(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                text => {
                    let copy =
                        self.new_file(&text.with_context(|| format!("cannot read {path:?}"))?)?;
                    self.add(path, Tree::of(&copy)?);
                }
            }
        }
        Ok(())
    }

    /// Seen through an overlay, a socket does not connect.
    pub(super) fn add_sockets(&mut self, sandbox: &Sandbox<'_>) -> Result<()> {
        for socket in reachable_sockets(sandbox) {
            let tree = Tree::read_only(&socket)?;
            self.add(socket, tree);
        }
        Ok(())
    }
}

pub(super) fn is_folder(file: &OwnedFd) -> rustix::io::Result<bool> {
    rustix::fs::fstat(file).map(|found| found.st_mode & 0o170000 == 0o040000)
}

pub(super) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, PermissionsExt::from_mode(mode))
}
