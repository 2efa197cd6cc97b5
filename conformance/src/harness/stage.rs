//! One run of one script: builds its layers, mounts them, and hands the other steps to `exec`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use super::agent::Order;
use super::folding::{FOLDING, Folding};
use super::guest::Guest;
use super::layers::{self, Fingerprint};
use super::mounter::Mounter;
use crate::exec::Executor;
use crate::script::{Backing, JOBS, Privilege, Script, verb};
use crate::text::encode;
use crate::transcript::Transcript;

const LOWERS: [&str; 3] = ["l1", "l2", "l3"];
const UNTOUCHED: &str = "lowers=untouched";

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) script: Script,
    pub(super) mounter: Mounter,
    pub(super) privilege: Privilege,
    /// An empty folder for the layers and the mount points.
    pub(super) folder: PathBuf,
    /// No tmpfs is to cover that folder.
    pub(super) on_disk: bool,
}

/// The arguments of `mount [by=kernel] [at=FOLDER] [OPTIONS]`.
#[derive(Clone, Default, PartialEq)]
struct Request {
    by_kernel: bool,
    at: String,
    options: String,
}

struct Mount {
    request: Request,
    lowers: Vec<(PathBuf, Fingerprint)>,
}

struct Stage<'a> {
    job: &'a Job,
    executor: Executor,
    /// Where the target is mounted, if not here.
    guest: Option<&'a mut Guest>,
    mounts: Vec<Mount>,
    /// Kept only while something is mounted, so that steps may change the layers in between.
    folding: Option<Folding>,
    /// The latest mount, or none during the set-up.
    latest: Option<Request>,
}

pub(super) fn mount_tmpfs(at: &Path) -> Result<()> {
    let options = c"mode=755,size=256m,nr_inodes=100000";
    rustix::mount::mount("tmpfs", at, "tmpfs", MountFlags::empty(), options)
        .with_context(|| format!("cannot mount a tmpfs on {}", at.display()))
}

impl Job {
    fn has_user_attributes(&self) -> bool {
        self.script.userxattr || self.privilege == Privilege::Rootless
    }

    /// The outermost first.
    fn tmpfs_folders(&self) -> Vec<PathBuf> {
        let lowers = if self.script.backing == Backing::Split { &LOWERS[..] } else { &[] };
        let whole = (!self.on_disk).then(|| self.folder.clone());
        whole.into_iter().chain(lowers.iter().map(|name| self.folder.join(name))).collect()
    }
}

/// Runs `job`, telling `progress` of each step before it starts. `guest` is booted when first needed.
pub(super) fn run(
    job: &Job,
    guest: &mut Option<Guest>,
    progress: impl Fn(usize) -> Result<()>,
) -> Result<Transcript> {
    let guest = match (&job.mounter, guest) {
        (
            Mounter::Virtiofs { .. } | Mounter::Portable { nfs_launcher: Some(_), .. },
            Some(booted),
        ) => Some(booted),
        (Mounter::Portable { nfs_launcher: Some(launcher), .. }, none) => {
            Some(none.insert(Guest::boot_for_nfs(launcher).context("cannot boot a guest")?))
        }
        (Mounter::Virtiofs { plyfs, launcher }, none) => {
            Some(none.insert(Guest::boot(plyfs, launcher).context("cannot boot a guest")?))
        }
        _ => None,
    };
    let namespace = if job.has_user_attributes() { "user" } else { "trusted" };
    let mut stage = Stage {
        job,
        executor: Executor::new(&job.folder, namespace),
        guest,
        mounts: Vec::new(),
        folding: None,
        latest: None,
    };
    stage.make_folders()?;
    let mut aborted = None;
    for (index, step) in job.script.all_steps().into_iter().enumerate() {
        progress(index)?;
        stage.executor.step = index;
        if let Err(error) = stage.step(step) {
            aborted = Some((index, format!("{error:#}")));
            break;
        }
    }
    stage.executor.prepare("as 0")?;
    stage.executor.enter(Path::new("/"))?;
    // After an abort, the worker is replaced and takes its mounts with it.
    if aborted.is_none() {
        for tmpfs in job.tmpfs_folders().iter().rev() {
            rustix::mount::unmount(tmpfs, UnmountFlags::DETACH)?;
        }
    }
    Ok(Transcript { records: stage.executor.records, aborted })
}

impl Stage<'_> {
    fn make_folders(&mut self) -> Result<()> {
        let folder = &self.job.folder;
        for tmpfs in self.job.tmpfs_folders() {
            std::fs::create_dir_all(&tmpfs)?;
            mount_tmpfs(&tmpfs)?;
        }
        for name in LOWERS.iter().chain(&["upper", "work", "merged"]) {
            std::fs::create_dir_all(folder.join(name))?;
        }
        self.executor.enter(folder)
    }

    fn step(&mut self, step: &str) -> Result<()> {
        match verb(step) {
            "mount" => self.mount(Request::parse(step, None)?),
            "try-mount" => self.try_mount(Request::parse(step, None)?),
            "remount" => {
                let request = Request::parse(step, self.latest.as_ref())?;
                self.unmount()?;
                self.mount(request)
            }
            "unmount" => {
                while !self.mounts.is_empty() {
                    self.unmount()?;
                }
                Ok(())
            }
            job if JOBS.contains(&job) => self.run_job(job),
            _ if self.latest.is_none() => self.executor.prepare(step),
            _ => self.observe(step),
        }
    }

    /// Runs a step where its files are: the layers are always on the host, and so is the clock.
    fn observe(&mut self, step: &str) -> Result<()> {
        let Some(guest) = self.guest.as_mut().filter(|guest| guest.is_mounted()) else {
            return self.executor.run(step);
        };
        if verb(step) == "mark" || step.contains(" @") {
            return self.executor.run(step);
        }
        if matches!(verb(step), "as" | "umask") {
            self.executor.prepare(step)?;
        }
        let (index, mark) = (self.executor.step, self.executor.mark);
        self.executor.records.extend(guest.order(&Order::Run {
            index,
            step: step.into(),
            mark,
        })?);
        Ok(())
    }

    fn finish_set_up(&mut self) -> Result<()> {
        let (mut serial, mut hard_linked) = (0, Vec::new());
        for layer in LOWERS.iter().chain(&["upper"]) {
            hard_linked.extend(layers::age(&self.job.folder.join(layer), &mut serial)?);
        }
        self.executor.begin_observing(&hard_linked);
        if let Some(guest) = &mut self.guest {
            let user_attributes = self.job.has_user_attributes();
            guest.order(&Order::Begin { user_attributes, hard_linked })?;
        }
        Ok(())
    }

    fn mounter(&self, request: &Request) -> &Mounter {
        if request.by_kernel { &Mounter::Kernel } else { &self.job.mounter }
    }

    /// A mount whose refusal is an observation. It is undone at once.
    fn try_mount(&mut self, request: Request) -> Result<()> {
        let (result, message) = match self.mount(request) {
            Ok(()) => {
                self.unmount()?;
                // Otherwise one difference, mounted or not, would show as two.
                self.executor.records.pop_if(|last| last.facts == UNTOUCHED);
                ("ok", String::new())
            }
            Err(error) => ("refused", format!("{error:#}")),
        };
        self.stop_folding()?;
        let facts = format!("result={result}");
        self.executor.record(String::new(), facts, message);
        Ok(())
    }

    fn mount(&mut self, request: Request) -> Result<()> {
        if self.latest.is_none() {
            self.finish_set_up()?;
        }
        // Inode numbers need only last from one mount to the next that is just like it.
        let is_unlike = self.latest.replace(request.clone()).as_ref() != Some(&request);
        if is_unlike {
            self.executor.forget_inode_numbers();
        }
        self.executor.prepare("as 0")?;
        self.executor.enter(&self.job.folder)?;
        let options = self.options(&request);
        let beneath = options.replace(&format!("/{FOLDING}/"), "/");
        let lowers = lower_folders(&beneath)
            .filter(|lower| lower.is_dir())
            .map(|lower| Ok((lower.into(), Fingerprint::of(lower)?)))
            .collect::<Result<_>>()?;
        if let Mounter::Portable { foldfs, .. } = self.mounter(&request)
            && self.folding.is_none()
        {
            self.folding = Some(Folding::mount(foldfs, &self.job.folder)?);
        }
        let at = self.job.folder.join(&request.at);
        let mounted = match &mut self.guest {
            Some(guest) if !request.by_kernel => {
                guest.mount((&self.job.mounter, &at), &options, is_unlike)
            }
            _ => self.mounter(&request).mount(&options, &at),
        };
        mounted.context("cannot mount")?;
        self.executor.reports_inode_numbers = !request.by_kernel;
        self.mounts.push(Mount { request, lowers });
        self.executor.enter(&at)
    }

    /// Undoes the latest mount, and records whether its lowers are as they were.
    fn unmount(&mut self) -> Result<()> {
        let mount = self.mounts.pop().context("nothing is mounted")?;
        let request = &mount.request;
        self.executor.prepare("as 0")?;
        self.executor.enter(&self.job.folder)?;
        let at = self.job.folder.join(&request.at);
        let unmounted = match &mut self.guest {
            Some(guest) if !request.by_kernel => guest.unmount((&self.job.mounter, &at)),
            _ => self.mounter(request).unmount(&at),
        };
        unmounted.context("cannot unmount")?;
        self.stop_folding()?;
        let facts = mount.describe_lowers(&self.job.folder)?;
        self.executor.record(mount.request.at, facts, String::new());
        Ok(())
    }

    /// Runs a job on the latest mount, with every descriptor, mapping and listing left open.
    fn run_job(&mut self, job: &str) -> Result<()> {
        let folder = &self.job.folder;
        let mut mount = self.mounts.pop().context("nothing is mounted")?;
        let lowers = mount.describe_lowers(folder)?;
        let (at, store) = (folder.join(&mount.request.at), folder.join("store"));
        // An upper that the set-up made has no records, and is older than the lowers' last change.
        let is_made_up = self.job.script.steps.iter().any(|step| step.contains(" upper/"));
        self.mounter(&mount.request).run_job(job, &at, &store, is_made_up)?;
        // It alone may change a lower, and only the top one.
        if let ("apply", Some((top, fingerprint))) = (job, mount.lowers.first_mut()) {
            *fingerprint = Fingerprint::of(top)?;
        }
        self.mounts.push(mount);
        self.executor.record(String::new(), format!("result=ok {lowers}"), String::new());
        Ok(())
    }

    fn stop_folding(&mut self) -> Result<()> {
        self.folding.take_if(|_| self.mounts.is_empty()).map_or(Ok(()), Folding::unmount)
    }

    /// The script's options, with the layers and the defaults that it leaves unsaid.
    fn options(&self, request: &Request) -> String {
        let mut options: Vec<&str> = request.options.split(',').collect();
        let names = |word: &str| request.options.contains(word);
        let folds = matches!(self.mounter(request), Mounter::Portable { .. });
        if !names("lowerdir") {
            // Other cases may give one lower folder names that only an ordinary filesystem holds.
            options.insert(
                0,
                match folds && self.job.script.name.starts_with("folding/") {
                    true => "lowerdir=@folding/l1:@folding/l2:@folding/l3",
                    false => "lowerdir=@l1:@l2:@l3",
                },
            );
        }
        if !names("upperdir") && !names("noupper") {
            options.push(match folds {
                true => "upperdir=@folding/upper,workdir=@folding/work",
                false => "upperdir=@upper,workdir=@work",
            });
        }
        options.retain(|option| !["", "noupper"].contains(option));

        let by_kernel = matches!(self.mounter(request), Mounter::Kernel);
        let is_oracle = matches!(self.job.mounter, Mounter::Kernel);
        if self.job.script.userxattr || (by_kernel && self.job.privilege == Privilege::Rootless) {
            options.push("userxattr");
        } else if is_oracle && !names("redirect_dir") && !names("metacopy=on") {
            // Renaming a lower directory has to succeed, and for that the kernel needs redirects.
            // It reads a target's layers without them, as a rootless kernel would have to.
            options.push(if request.by_kernel { "redirect_dir=follow" } else { "redirect_dir=on" });
        }
        let folder = format!("{}/", self.job.folder.display());
        options.join(",").replace('@', &folder)
    }
}

impl Mount {
    /// Says whether the lowers, which lie in `folder`, are as they were.
    fn describe_lowers(&self, folder: &Path) -> Result<String> {
        for (lower, before) in &self.lowers {
            if let Some(path) = before.changed_path(&Fingerprint::of(lower)?) {
                let lower = lower.strip_prefix(folder)?.display();
                return Ok(format!("lowers=changed:{lower}/{}", encode(path)));
            }
        }
        Ok(UNTOUCHED.into())
    }
}

impl Request {
    /// What `step` leaves unsaid, except for who mounts, is as in `previous`.
    fn parse(step: &str, previous: Option<&Self>) -> Result<Self> {
        let mut request = Self {
            by_kernel: false,
            at: previous.map_or("merged", |previous| &previous.at).into(),
            options: previous.map_or("", |previous| &previous.options).into(),
        };
        for word in step.split(' ').skip(1) {
            match word.split_once('=') {
                Some(("by", "kernel")) => request.by_kernel = true,
                Some(("by", "target")) => {}
                Some(("by", other)) => bail!("`{other}` is neither kernel nor target"),
                Some(("at", folder)) => request.at = folder.into(),
                None if word == "defaults" => request.options.clear(),
                _ => request.options = word.into(),
            }
        }
        Ok(request)
    }
}

fn lower_folders(options: &str) -> impl Iterator<Item = &Path> {
    let pairs = options.split(',').filter_map(|pair| pair.split_once('='));
    pairs
        .filter(|(key, _)| ["lowerdir", "lowerdir+", "datadir+"].contains(key))
        .flat_map(|(_, folders)| folders.split(':'))
        .map(Path::new)
}
