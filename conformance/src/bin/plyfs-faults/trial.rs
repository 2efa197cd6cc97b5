//! One change under one fault, and the judgement of what it leaves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::calls::Call;
use crate::cases::{Case, LOWER};
use crate::disk::{self, DISK};
use crate::inject::Fault;
use crate::mount::Mount;
use crate::tree::Tree;

/// An upper layer and its work folder, over the one lower layer.
struct Layers {
    folder: PathBuf,
    user: u32,
}

fn lower(user: u32) -> PathBuf {
    format!("/run/lower-{user}").into()
}

impl Layers {
    fn vacate(folder: &Path) -> Result<()> {
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
        Ok(())
    }

    fn fresh(user: u32) -> Result<Self> {
        let folder = Path::new(DISK).join("layers");
        Self::vacate(&folder)?;
        for part in ["", "upper", "work"] {
            fs::create_dir(folder.join(part))?;
            std::os::unix::fs::chown(folder.join(part), Some(user), Some(user))?;
        }
        Ok(Self { folder, user })
    }

    fn copy(&self) -> Result<Self> {
        let folder = PathBuf::from("/run/copy");
        Self::vacate(&folder)?;
        disk::run(Command::new("cp").arg("-a").args([&self.folder, &folder]))?;
        Ok(Self { folder, user: self.user })
    }

    fn options(&self, more: &str) -> String {
        let (lower, folder) = (lower(self.user), self.folder.display());
        let all =
            format!("lowerdir={},upperdir={folder}/upper,workdir={folder}/work", lower.display());
        if more.is_empty() { all } else { format!("{all},{more}") }
    }

    fn by_kernel(&self, case: &Case) -> Result<Mount> {
        let more = match (self.user, case.options) {
            (0, "" | "index=on") => "index=off",
            (0, options) => options,
            _ => "userxattr",
        };
        Mount::kernel(&self.options(more), self.user)
    }

    fn require_clean(&self) -> Result<()> {
        match fs::read_dir(self.folder.join("work/work"))?.next().transpose()? {
            Some(left) => bail!("{:?} is left in the work folder", left.file_name()),
            None => Ok(()),
        }
    }
}

/// A case for one user, with the trees that the kernel shows before and after it.
pub(crate) struct Trials<'a> {
    case: &'a Case,
    user: u32,
    volatile: bool,
    lower: Tree,
    old: Tree,
    new: Tree,
}

impl<'a> Trials<'a> {
    pub(crate) fn new(case: &'a Case, user: u32, volatile: bool) -> Result<Self> {
        let lower = lower(user);
        if !lower.exists() {
            fs::create_dir(&lower)?;
            disk::run(disk::shell(LOWER).args(["sh", &user.to_string()]).current_dir(&lower))?;
        }
        let options = Layers::fresh(user)?.options(case.options) + ",redirect_dir=on";
        let oracle = Mount::kernel(&options, user)?;
        oracle.script(case.before)?;
        oracle.within(|| Ok(case.write_unsynced()?))?;
        let old = oracle.tree()?;
        oracle.within(|| Ok((case.change)()?))?;
        let new = oracle.tree()?;
        ensure!(old != new, "the case changes nothing");
        Ok(Self { case, user, volatile, lower: Tree::read(&lower)?, old, new })
    }

    pub(crate) fn upper(&self) -> PathBuf {
        Path::new(DISK).join("layers/upper")
    }

    /// Returns the server's calls. A power cut at call 0 comes after the change has returned.
    pub(crate) fn run(&self, fault: Option<(Fault, usize)>) -> Result<Vec<Call>> {
        let (case, layers) = (self.case, Layers::fresh(self.user)?);
        let options = layers.options(case.options);
        let first = if self.volatile { format!("{options},volatile") } else { options.clone() };
        let (mount, injector) = Mount::watched(&first, self.user, &layers.folder)?;
        mount.script(case.before)?;
        let is_cut = matches!(fault, Some((Fault::PowerCut, _)));
        if is_cut {
            rustix::fs::syncfs(fs::File::open(DISK)?)?;
        }
        mount.within(|| Ok(case.write_unsynced()?))?;
        injector.restart(fault);
        let mut done = mount.within(|| Ok((case.change)()))?.is_ok();
        let calls = injector.restart(None);
        match fault {
            None => ensure!(done, "the change fails without a fault"),
            Some((_, 0)) => disk::cut_power(false)?,
            Some((_, at)) => ensure!(calls.len() >= at, "the server made fewer calls this time"),
        }
        if let Some((Fault::Fail(errno), _)) = fault {
            let is_new = self.judge("in the same mount", &mount.tree()?, done, &[])?;
            // ENOSPC leaves the failed state to the next mount, and EIO is tried again.
            if !is_new && errno == libc::EIO {
                if let Err(error) = mount.within(|| Ok((case.change)()))? {
                    bail!("a second try fails: {error}");
                }
                done = true;
            }
        }
        drop(mount);
        injector.finish()?;
        if is_cut {
            disk::restore_power()?;
            done &= case.ends_in_fsync();
        }
        if self.volatile {
            Layers::vacate(&layers.folder.join("work/work/incompat"))?;
        }

        // No filesystem commits a write's time together with its data.
        let ignored: &[&str] = if is_cut { &["mtime"] } else { &[] };
        let unrepaired = match fault {
            Some((Fault::Kill | Fault::PowerCut, _)) => [ignored, case.repaired].concat(),
            _ => Vec::new(),
        };
        let copy = layers.copy()?;
        self.judge("on the kernel", &copy.by_kernel(case)?.tree()?, done, &unrepaired)?;
        copy.require_clean()?;
        let remounted = Mount::plyfs(&options, self.user)?.tree()?;
        self.judge("after a remount", &remounted, done, ignored)?;
        layers.require_clean()?;
        let differences = layers.by_kernel(case)?.tree()?.differences(&remounted, &[]);
        ensure!(differences.is_empty(), "on the kernel after plyfs: {differences:?}");
        ensure!(Tree::read(&lower(self.user))? == self.lower, "the lower layer was changed");
        Ok(calls)
    }

    /// Returns whether `tree` is the new one, which it must be if the change was `done`.
    fn judge(&self, place: &str, tree: &Tree, done: bool, ignored: &[&str]) -> Result<bool> {
        let [old, new] = [&self.old, &self.new].map(|wanted| tree.differences(wanted, ignored));
        match (old.is_empty(), new.is_empty()) {
            (_, true) => Ok(true),
            _ if done => bail!("{place}, an acknowledged change does not hold: {}", new.join("; ")),
            (true, _) => Ok(false),
            _ => bail!(
                "{place}, the tree is neither old nor new: {}",
                std::cmp::min_by_key(old, new, Vec::len).join("; ")
            ),
        }
    }
}
