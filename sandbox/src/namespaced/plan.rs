//! Which parts of the machine the kernel shows, and how. This is decided outside the namespaces,
//! where the real owners show.
//!
//! A kernel overlay shows one filesystem, so the machine takes many. Each has the folder of its
//! own path in the machine's upper as its upper, and together they write one layer over `/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::mount_table;
use plyfs_overlay::{Config, RedirectDir, is_real_root};
use rustix::fs::{Access, access};

use super::skeleton::{Skeleton, is_own};
use crate::{Backend, KERNEL_FOLDERS, Sandbox, View};

/// Most of what programs read lies here. Even under FUSE the kernel serves it, from the machine's
/// own page cache.
const PROGRAMS: &str = "/usr";
/// These hold no sockets, so a read-only bind does for whoever may not write to them.
const SYSTEM_FOLDERS: [&str; 8] =
    [PROGRAMS, "/etc", "/boot", "/bin", "/sbin", "/lib", "/lib64", "/snap"];

pub(super) struct Part {
    pub path: PathBuf,
    pub source: Source,
}

pub(super) enum Source {
    /// The real thing, read-only.
    Bind,
    /// A kernel overlay without an upper. Unlike a bind, it cuts sockets and pipes off.
    ReadOnly(Lower),
    /// A kernel overlay that writes to the machine's upper.
    Writable(Lower),
    /// The same path of the machine's FUSE overlay, where another part covers that.
    Served,
}

pub(super) enum Lower {
    Real,
    Skeleton(Skeleton),
}

/// Inner parts come first, since the kernel warns of an upper inside one that is in use.
pub(super) fn plan(sandbox: &Sandbox<'_>, backend: Backend) -> Result<Vec<Part>> {
    let View::Machine { machine, folder, own } = sandbox.view else { return Ok(Vec::new()) };
    let table = mount_table().context("cannot read the mount table")?;
    let table = table.into_iter().filter(|entry| entry.kind != "autofs");
    let mut mounts: BTreeSet<_> = table.map(|entry| entry.mountpoint).collect();
    mounts.retain(|path| !path.starts_with(sandbox.scratch.path()));
    let covered = machine.hidden.iter().map(AsRef::as_ref).chain(own.map(|_| folder)).collect();
    let mut planner = Planner { mounts, covered, seen: BTreeSet::new(), parts: Vec::new() };

    let named = ["HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"];
    let named = named.map(|name| sandbox.command.place(name));
    let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(|path| fs::canonicalize(path).ok());
    let workplaces = named.into_iter().chain(usual).flatten().chain([folder.into()]).collect();
    if let Backend::Fuse(_) = backend {
        planner.bypass_server(machine, workplaces);
        return Ok(planner.parts);
    }
    if let Some(inner) = own.and_then(|_| planner.mount_beneath(folder)) {
        bail!(
            "kernel overlayfs cannot show {inner:?}, which is mounted inside the folder; use the \
             fuse backend"
        );
    }
    ensure!(
        can_be_split(machine),
        "over `/`, kernel overlayfs takes no further lower, index, metacopy or redirect_dir; use \
         the fuse backend"
    );
    match is_real_root() {
        true => planner.cover_mounts(),
        false => planner.cover_for_user(&workplaces)?,
    }
    Ok(planner.parts)
}

/// With these options, each kernel overlay would record paths from its own root.
fn can_be_split(machine: &Config) -> bool {
    machine.lowers.len() == 1
        && machine.data_lowers.is_empty()
        && !machine.index
        && !matches!(machine.redirect_dir, Some(RedirectDir::On | RedirectDir::Follow))
}

struct Planner<'a> {
    mounts: BTreeSet<PathBuf>,
    /// Something else is mounted on these.
    covered: Vec<&'a Path>,
    seen: BTreeSet<PathBuf>,
    parts: Vec<Part>,
}

impl Planner<'_> {
    fn add(&mut self, path: impl Into<PathBuf>, source: Source) {
        self.parts.push(Part { path: path.into(), source });
    }

    fn add_overlay(&mut self, path: &Path, lower: Lower) {
        self.add(
            path,
            if may_write(path) { Source::Writable(lower) } else { Source::ReadOnly(lower) },
        );
    }

    fn bypass_server(&mut self, machine: &Config, mut served: Vec<PathBuf>) {
        let programs = Path::new(PROGRAMS);
        let is_changed = machine.upper.as_ref().is_some_and(|upper| upper.join("usr").exists());
        let is_plain = programs.is_dir() && !programs.is_symlink() && can_be_split(machine);
        if is_plain && may_write(programs) {
            // The server and the kernel must not both write to one part of the upper.
            let is_served = served.iter().any(|place| place.starts_with(programs));
            if !is_served && self.mount_beneath(programs).is_none() {
                self.add(programs, Source::Writable(Lower::Real));
            }
        } else if is_plain && !is_changed {
            self.add(programs, Source::Bind);
            let local = programs.join("local");
            let inside = fs::read_dir(&local).into_iter().flatten().flatten();
            let local = inside.map(|entry| entry.path()).chain([local]);
            // Services that were built by hand keep their sockets in `var`.
            let is_held = |path: &PathBuf| may_write(path) || path.ends_with("var");
            served.extend(local.filter(|path| is_held(path) && !path.is_symlink()));
        }
        served.retain(|place| place.starts_with(programs) || place.starts_with("/dev/shm"));
        served.into_iter().for_each(|place| self.add(place, Source::Served));
    }

    /// Root's overlay of a mount sees through the mounts on it, so there is one for each.
    fn cover_mounts(&mut self) {
        let mut paths = self.mounts.clone();
        paths.extend(["/".into(), "/dev/shm".into()]);
        for path in paths.into_iter().rev() {
            match (!self.is_covered(&path)).then(|| path.symlink_metadata()) {
                Some(Ok(found)) if found.is_dir() => self.add_overlay(&path, Lower::Real),
                Some(Ok(found)) if found.is_file() => self.add(path, Source::Bind),
                // A socket or a device stays out, and a dead or hidden mount shows nothing anyway.
                _ => {}
            }
        }
    }

    /// A user's overlay cannot copy up a folder of another owner, such as `/var`. So one must start
    /// wherever such a folder lies on the way to a place that the user works in.
    fn cover_for_user(&mut self, workplaces: &[PathBuf]) -> Result<()> {
        let is_inherited = |path: &Path| {
            path.metadata().is_ok_and(|found| is_own(&found))
                && path.parent().is_some_and(|parent| may_write(parent) && !self.is_covered(parent))
        };
        let starts = workplaces.iter().flat_map(|place| place.ancestors());
        let starts = starts.filter(|path| may_write(path) && !is_inherited(path));
        let starts: BTreeSet<_> = starts.chain(["/".as_ref()]).collect();
        starts.iter().rev().try_for_each(|path| self.cover(path, workplaces))
    }

    fn cover(&mut self, folder: &Path, workplaces: &[PathBuf]) -> Result<()> {
        if self.is_covered(folder) || !self.seen.insert(folder.into()) {
            return Ok(());
        }
        if SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system)) && !may_write(folder) {
            self.add(folder, Source::Bind);
        } else if self.mount_beneath(folder).is_none() {
            self.add_overlay(folder, Lower::Real);
        } else {
            let skeleton = Skeleton::of(folder, workplaces)
                .with_context(|| format!("cannot read {folder:?}"))?;
            skeleton.subfolders().try_for_each(|subfolder| self.cover(subfolder, workplaces))?;
            skeleton.uncopied_files().for_each(|file| self.add(file, Source::Bind));
            self.add_overlay(folder, Lower::Skeleton(skeleton));
        }
        Ok(())
    }

    fn is_covered(&self, path: &Path) -> bool {
        let top = path.iter().nth(1).unwrap_or_default();
        KERNEL_FOLDERS.iter().any(|name| top == *name) && !path.starts_with("/dev/shm")
            || self.covered.iter().any(|covered| path.starts_with(covered))
    }

    fn mount_beneath(&self, folder: &Path) -> Option<&PathBuf> {
        self.mounts.iter().find(|path| path.starts_with(folder) && *path != folder)
    }
}

/// Asked with the user's own ids, which a namespace's capabilities do not widen.
pub(super) fn may_write(folder: &Path) -> bool {
    access(folder, Access::WRITE_OK | Access::EXEC_OK).is_ok()
}
