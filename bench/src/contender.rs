//! The implementations that are compared, and how each is mounted and unmounted.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, path};

use anyhow::{Context, Result, ensure};
use rustix::mount::{UnmountFlags, unmount};
use serde::Serialize;

use crate::args::{Args, Kind};
use crate::corpus::{Corpus, IMAGE};
use crate::scratch::Site;
use crate::server::{Server, Status};

#[derive(Debug, Serialize)]
pub(crate) struct Contender {
    pub(crate) label: String,
    pub(crate) kind: Kind,
    /// The command that mounts it.
    pub(crate) program: PathBuf,
    /// Mount options besides the layers.
    options: Vec<String>,
}

/// What a contender mounts.
pub(crate) struct Layers<'a> {
    pub(crate) corpus: &'a Corpus,
    /// For the bare filesystem: the merged tree, as a folder that may be changed.
    pub(crate) plain: Option<&'a Path>,
}

/// The contenders that the command line asks for, the kernel first.
pub(crate) fn from_args(args: &Args) -> Result<Vec<Contender>> {
    let wanted = |kind| args.contenders.is_empty() || args.contenders.contains(&kind);
    let mut all = Vec::new();
    if wanted(Kind::Kernel) {
        all.push(Contender::built_in("kernel", Kind::Kernel, vec!["userxattr".to_owned()])?);
    }
    if wanted(Kind::Plyfs) {
        for spec in &args.plyfs {
            all.push(Contender::plyfs(spec, &args.plyfs_options)?);
        }
        ensure!(!args.plyfs.is_empty(), "name a plyfs binary with --plyfs PATH");
    }
    if wanted(Kind::FuseOverlayfs) {
        let peers = peers(&args.fuse_overlayfs)?;
        if peers.is_empty() {
            let advice = "no fuse-overlayfs on PATH; install it or give --fuse-overlayfs PATH";
            ensure!(args.contenders.is_empty(), advice);
            eprintln!("warning: {advice}");
        }
        all.extend(peers);
    }
    if wanted(Kind::Bare) {
        all.push(Contender::built_in("bare", Kind::Bare, Vec::new())?);
    }
    for index in 0..all.len() {
        if all[..index].iter().any(|earlier| earlier.label == all[index].label) {
            all[index].label += &format!(" #{index}");
        }
    }
    Ok(all)
}

fn peers(given: &[PathBuf]) -> Result<Vec<Contender>> {
    if !given.is_empty() {
        return given.iter().map(|path| Contender::peer(path)).collect();
    }
    let mut found =
        on_path("fuse-overlayfs").map(|path| Contender::peer(&path)).collect::<Result<Vec<_>>>()?;
    found.sort_by(|a, b| a.label.cmp(&b.label));
    found.dedup_by(|a, b| a.label == b.label);
    Ok(found)
}

fn on_path(name: &str) -> impl Iterator<Item = PathBuf> {
    let dirs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.into_iter().map(move |dir| dir.join(name)).filter(|path| path.is_file())
}

/// An absolute path to `program`, because mount commands run in the corpus's directory.
fn locate(program: &Path) -> Result<PathBuf> {
    ensure!(program.is_file(), "no program at {}", program.display());
    Ok(path::absolute(program)?)
}

impl Contender {
    fn built_in(label: &str, kind: Kind, options: Vec<String>) -> Result<Self> {
        let program = on_path("mount").next().context("no `mount` on PATH")?;
        Ok(Self { label: label.to_owned(), kind, program, options })
    }

    /// Reads `[LABEL=]PATH[,OPTION...]`.
    fn plyfs(spec: &str, shared_options: &[String]) -> Result<Self> {
        let (head, own_options) = spec.split_once(',').unwrap_or((spec, ""));
        let (label, program) = head.split_once('=').unwrap_or(("plyfs", head));
        let options = shared_options.iter().map(String::as_str).chain([own_options]);
        Ok(Self {
            label: label.to_owned(),
            kind: Kind::Plyfs,
            program: locate(Path::new(program))?,
            options: options.filter(|text| !text.is_empty()).map(str::to_owned).collect(),
        })
    }

    fn peer(program: &Path) -> Result<Self> {
        let program = locate(program)?;
        let output = Command::new(&program)
            .arg("--version")
            .output()
            .with_context(|| format!("cannot run {}", program.display()))?;
        let text = String::from_utf8_lossy(&output.stdout);
        let version =
            text.lines()
                .find_map(|line| line.strip_prefix("fuse-overlayfs: version "))
                .with_context(|| format!("{} gave no fuse-overlayfs version", program.display()))?;
        Ok(Self {
            label: format!("fuse-overlayfs {version}"),
            kind: Kind::FuseOverlayfs,
            program,
            options: Vec::new(),
        })
    }

    /// Mounts `layers` at `site`, and returns how long the command took.
    pub(crate) fn mount(&self, layers: &Layers, site: &Site) -> Result<Duration> {
        let mut command = Command::new(&self.program);
        match self.kind {
            // Newer versions of mount(8) otherwise use a call that takes 256 bytes per option.
            Kind::Kernel => {
                command.args(["-t", "overlay", "overlay"]).env("LIBMOUNT_FORCE_MOUNT2", "always")
            }
            Kind::Plyfs => command.args(["mount", "--backend", "fuse"]),
            Kind::FuseOverlayfs => &mut command,
            Kind::Bare => command.arg("--bind").arg(layers.plain.context("no plain copy")?),
        };
        if self.kind != Kind::Bare {
            command.args(["-o", &self.mount_options(layers.corpus, site)]);
        }
        run_logged(command.arg(&site.merged).current_dir(&layers.corpus.root), &site.log)
    }

    fn mount_options(&self, corpus: &Corpus, site: &Site) -> String {
        let mut lowers: Vec<_> = site.lowers.iter().map(|dir| dir.display().to_string()).collect();
        let mut options = Vec::new();
        match corpus.image.as_ref().filter(|_| self.kind == Kind::Plyfs) {
            Some(store) => options.push(format!("image={IMAGE},store={}", store.display())),
            None => lowers.push(corpus.lowerdir()),
        }
        if !lowers.is_empty() {
            options.push(format!("lowerdir={}", lowers.join(":")));
        }
        options.push(format!("upperdir={},workdir={}", site.upper.display(), site.work.display()));
        options.extend_from_slice(&self.options);
        options.join(",")
    }

    /// Keeps the present state of the live mount at `site`. Only plyfs has a command for that; for
    /// the others the changed files are copied, sharing blocks where the filesystem can.
    pub(crate) fn snapshot(&self, layers: &Layers, site: &Site) -> Result<()> {
        fs::create_dir_all(&site.snapshots)?;
        let mut command;
        if self.kind == Kind::Plyfs {
            let store = layers.corpus.image.as_ref().unwrap_or(&site.snapshots);
            command = Command::new(&self.program);
            command.arg("commit").arg(&site.merged).args(["snapshot", "--store"]).arg(store);
        } else {
            command = Command::new("cp");
            command
                .args(["--recursive", "--reflink=auto"])
                .arg(layers.plain.unwrap_or(&site.upper));
            command.arg(tempfile::tempdir_in(&site.snapshots)?.keep());
        }
        run_logged(&mut command, &site.log).map(drop)
    }

    /// The process that serves the mount at `site`, if one does.
    pub(crate) fn server(&self, site: &Site) -> Result<Option<Server>> {
        match self.status(site)? {
            Some(status) => Server::with_pid(status.pid).map(Some),
            None if matches!(self.kind, Kind::Kernel | Kind::Bare) => Ok(None),
            None => Server::with_argument(&site.merged).map(Some),
        }
    }

    /// What plyfs says about the mount at `site`; the others cannot be asked.
    pub(crate) fn status(&self, site: &Site) -> Result<Option<Status>> {
        (self.kind == Kind::Plyfs).then(|| Status::ask(&self.program, &site.merged)).transpose()
    }

    pub(crate) fn unmount(&self, site: &Site) -> Result<()> {
        if self.kind == Kind::Plyfs {
            let mut command = Command::new(&self.program);
            run_logged(command.arg("unmount").arg(&site.merged), &site.log).map(drop)
        } else {
            unmount(&site.merged, UnmountFlags::empty()).context("cannot unmount")
        }
    }
}

/// Times `command`. Its output goes to a file, as a daemon might keep a pipe open.
fn run_logged(command: &mut Command, log: &Path) -> Result<Duration> {
    let file = File::options().create(true).append(true).open(log)?;
    command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
    let start = Instant::now();
    let status = command.status();
    let elapsed = start.elapsed();
    let status = status.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        status.success(),
        "{command:?} ended with {status}:\n{}",
        String::from_utf8_lossy(&fs::read(log)?).trim_end()
    );
    Ok(elapsed)
}
