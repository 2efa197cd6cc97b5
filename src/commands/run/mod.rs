//! `plyfs run`: chooses the layers, has the sandbox run the command, and deals with its changes.

mod ask;
mod cache;
mod memory;
mod start;
mod step;
mod summary;
mod workspace;

use std::env;
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use plyfs_overlay::{Bases, Config, PORTABLE};
use plyfs_sandbox::{
    self as sandbox, Command, Ending, Failure, Identity, Prepared, Sandbox, Scratch,
};
use plyfs_server::{self as server, Backend};
use plyfs_workspace::layers::{self, Created};
use plyfs_workspace::run::container::Container;
use plyfs_workspace::run::{Layout, Plan, Purpose, Shape, apply};
use plyfs_workspace::{as_owner, enter_namespace};

use crate::args::{OverlayArgs, WorkspaceArg};
use crate::output::{self, Format};
use memory::Memory;
use start::StartArgs;
use step::Step;
use summary::Fate;

/// The exit status when plyfs itself fails, as with env(1) and timeout(1).
pub(crate) const OWN_FAILURE: u8 = 125;

/// So many are removed in about the time that it takes to leave that to another process.
const FEW_CHANGES: usize = 32;

#[derive(Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    workspace: WorkspaceArg,
    #[command(flatten)]
    overlay: OverlayArgs,
    /// At the end, show the changes and ask what to do with them
    #[arg(long, conflicts_with_all = ["apply", "commit", "json"])]
    ask: bool,
    /// If the command succeeds, make its changes to the real files
    #[arg(long)]
    apply: bool,
    /// Let the command change this real file or folder, or use this socket; repeat it for more
    #[arg(long, value_name = "PATH")]
    allow: Vec<PathBuf>,
    /// The network that the command has
    #[arg(long, value_enum, default_value = "host", ignore_case = true)]
    network: Network,
    #[command(flatten)]
    memory: Memory,
    /// If the command succeeds, store its changes as the image NAME
    #[arg(long, value_name = "NAME", conflicts_with = "apply")]
    commit: Option<String>,
    /// With --commit, skip the command if it has run before with the same inputs
    #[arg(long, requires = "commit")]
    cache: bool,
    #[command(flatten)]
    start: StartArgs,
    /// List the changes as JSON, on stderr like the plain list
    #[arg(long)]
    json: bool,
    /// The program and its arguments [default: a shell in a workspace, or an image's own]
    #[arg(required_unless_present_any = ["image", "options", "workspace", "ask"], trailing_var_arg = true)]
    command: Vec<std::ffi::OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Network {
    /// The machine's
    Host,
    /// Only a loopback of its own
    None,
}

impl From<Network> for sandbox::Network {
    fn from(network: Network) -> Self {
        match network {
            Network::Host => Self::Host,
            Network::None => Self::Loopback,
        }
    }
}

/// What the user asked for, checked.
struct Request<'a> {
    args: &'a RunArgs,
    /// It has an upper only if the user gave one.
    config: Config,
    container: Option<Container>,
    allowed: Vec<PathBuf>,
    command: Command,
}

pub(crate) fn run(args: &RunArgs) -> Result<ExitCode> {
    if let Some(name) = workspace::name(args) {
        return workspace::run(args, &name);
    }
    let mut request = Request::new(args)?;
    let ControlFlow::Continue(mut step) = Step::plan(&mut request)? else {
        return Ok(ExitCode::SUCCESS);
    };
    // The server needs the image's owners, and a tmpfs must outlast the command.
    if let Some(container) = &request.container {
        container.enter(&mut request.command)?;
    } else if args.memory.memory.is_some() {
        enter_namespace(Identity::Same).context("--memory needs a mount namespace")?;
    }
    let (view, mut layout) =
        server::first_working(&args.overlay.backend, "make the view", |it| request.prepare(it))?;
    args.memory.bound_inodes(&layout.scratch, layout.folder()).context("cannot set --inodes")?;
    let ending = Step::watch(step.as_mut(), || run_and_record(view, &layout))?;
    ending.remark.iter().for_each(output::note);
    let (status, format) = (ending.status(), Format { json: args.json });
    args.memory.explain(layout.scratch.path(), status);
    start::list_held(&layout.volumes, format);

    if args.apply && status.success() {
        summary::print(&apply(&mut layout)?, Fate::Applied, format);
    } else if let Some(step) = step {
        step.finish(status, &layout, format)?;
    } else {
        let fate = request.config.upper.as_deref().map_or(Fate::Discarded, Fate::Kept);
        match layout.held().list() {
            Ok(changes) => {
                summary::print(&changes, fate, format);
                if layout.is_temporary && changes.len() > FEW_CHANGES {
                    layout.scratch.remove_later();
                    return Ok(sandbox::exit_like(status));
                }
            }
            // The command's status matters more than the list.
            Err(error) => output::note(format_args!("cannot list the changes: {error:#}")),
        }
    }
    drop(layout);
    Ok(sandbox::exit_like(status))
}

/// The engine records what its view takes from the real files. For the kernel, that is done here.
fn run_and_record((view, backend): (Prepared, Backend), layout: &Layout) -> Result<Ending> {
    let mut unrecorded = layout.view().overlays();
    if backend == Backend::Fuse {
        unrecorded.truncate(view.kernel_writes().into());
    }
    unrecorded.iter().try_for_each(|config| Bases::begin(config))?;
    let ending = view.run(Scratch::clear_abandoned)?;
    // Without the records, `apply` judges by the time that has been noted.
    if let Err(error) = as_owner(|| Ok(unrecorded.iter().try_for_each(|it| Bases::settle(it))?)) {
        tracing::warn!("cannot record what the view took from the real files: {error:#}");
    }
    Ok(ending)
}

impl<'a> Request<'a> {
    fn new(args: &'a RunArgs) -> Result<Self> {
        let here = env::current_dir().context("cannot find the current folder")?;
        let mut asked = args.overlay.config()?;
        refuse_linux_features(args, &asked)?;
        let image = layers::find_image(&mut asked)?;
        args.start.prepare_image(&mut asked, args)?;
        if asked.lowers.is_empty() && image.is_none() {
            asked.lowers.push(here.clone());
        }
        ensure!(
            !args.apply || !asked.lowers.is_empty(),
            "an image cannot change, so --apply needs a --lower folder above it"
        );
        ensure!(
            args.memory.memory.is_none() || asked.upper.is_none(),
            "both --memory and -o upperdir= were given; use one of them"
        );
        asked.volatile &= !args.apply;
        // No upper can lie outside the root.
        let is_root = |top: &PathBuf| top.canonicalize().is_ok_and(|top| top.parent().is_none());
        asked.crosses_mounts = image.is_none() && asked.lowers.first().is_some_and(is_root);
        // With the caller's own rights, which a namespace widens.
        let config = asked.checked()?;
        let allowed = args
            .allow
            .iter()
            .map(|path| find_allowed(path, image.is_some()))
            .collect::<Result<_>>()?;

        let (container, command) = match image {
            Some(image) => {
                start::in_image(image, args, &config).map(|(it, command)| (Some(it), command))?
            }
            None => {
                args.start.refuse_image_flags()?;
                (None, args.start.on_machine(args.command.clone(), Some(here), &config.lowers[0])?)
            }
        };
        Ok(Self { args, config, container, allowed, command })
    }

    fn prepare(&self, backend: Backend) -> Result<((Prepared, Backend), Layout), Failure> {
        let maker = match backend {
            Backend::Fuse => {
                plyfs_server::probe_fuse().map_err(Failure::Unavailable)?;
                sandbox::Backend::Fuse(layers::open)
            }
            Backend::Kernel => {
                self.args.start.prepare_kernel(&self.config).map_err(Failure::Unavailable)?;
                sandbox::Backend::Kernel(server::mount_kernel)
            }
        };
        let plan = Plan {
            config: &self.config,
            container: self.container.as_ref(),
            allowed: &self.allowed,
            purpose: match self.args {
                RunArgs { apply: true, .. } => Purpose::Apply,
                RunArgs { commit: Some(_), .. } => Purpose::Commit,
                _ => Purpose::List,
            },
            has_mount_options: !self.args.overlay.options.is_empty(),
            is_in_memory: self.args.memory.memory.is_some(),
            tmpfs: self.args.memory.medium(),
        };
        let layout = Layout::new(&plan, maker).map_err(Failure::BadInput)?;
        // The folder's own comes first, since the other lies in its work folder.
        let created = layout.view().overlays().into_iter().rev().map(Created::missing_folders);
        let mut created = created.collect::<Result<Vec<_>>>().map_err(Failure::BadInput)?;
        created.drain(usize::from(self.config.upper.is_some())..).for_each(Created::keep);
        let mut command = self.command.clone();
        if backend == Backend::Kernel && self.container.is_none()
            || matches!(layout.shape, Shape::Split(_))
        {
            // Git would look for its repository no further than the overlay that it starts in.
            command.environment.insert(0, ("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into()));
        }
        let sandbox = Sandbox {
            command: &command,
            view: layout.view(),
            scratch: &layout.scratch,
            allowed: &self.allowed,
            volumes: &layout.volumes,
            network: self.args.network.into(),
        };
        let view =
            server::unmarking_on_failure(&sandbox.view.overlays(), || sandbox.prepare(maker))?;
        created.into_iter().for_each(Created::keep);
        Ok(((view, backend), layout))
    }
}

/// Where the view is to show the real path `given`.
fn find_allowed(given: &Path, has_image: bool) -> Result<PathBuf> {
    // A shell leaves the tilde in `--allow=~/cache`.
    let in_home = given.strip_prefix("~").ok().zip(env::home_dir());
    let path = in_home.map_or(given.into(), |(rest, home)| home.join(rest));
    let real = match path.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("the allowed path {given:?} does not exist; create it or correct the path")
        }
        found => found.with_context(|| format!("cannot reach the allowed path {given:?}"))?,
    };
    // An image lacks the machine's symlinks.
    let is_plain = path.is_absolute() && path.iter().all(|name| name != "..");
    Ok(if has_image && is_plain { path } else { real })
}

fn refuse_linux_features(args: &RunArgs, asked: &Config) -> Result<()> {
    ensure!(
        !PORTABLE || asked.image_name.is_none(),
        "run --image needs Linux; `plyfs mount --image` shows an image's files, and \
         `plyfs vm-disk` gives it to a VM"
    );
    ensure!(
        !PORTABLE || args.memory.memory.is_none(),
        "--memory needs Linux; give --upper a folder on a RAM disk instead"
    );
    Ok(())
}
