//! `run -W` and `run --ask`: the command as one step of a workspace.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use plyfs_sandbox::{self as sandbox, Failure, Sandbox, View};
use plyfs_server::Backend;
use plyfs_workspace::named::{Client, Ended, Visit, Workspace};
use plyfs_workspace::{Selection, Text};

use super::ask::Dialogue;
use super::summary::{self, Fate};
use super::{RunArgs, find_allowed};
use crate::commands::changes::note_merges;
use crate::commands::workspace::server_of;
use crate::output::{self, Format};

pub(super) enum Name {
    Chosen(String),
    /// `--ask` holds its changes in a workspace too, so that they are kept if no answer comes.
    Temporary(String),
}

/// `None` if the command runs in no workspace.
pub(super) fn name(args: &RunArgs) -> Option<Name> {
    // Inside a workspace the variable names that one, and a run there is a run of its own.
    let heeds_variable = args.overlay.is_empty() && Client::enclosing().is_none();
    let chosen =
        if heeds_variable { args.workspace.name() } else { args.workspace.workspace.clone() };
    let temporary = || Name::Temporary(format!("ask-{:06x}", fastrand::u32(..1 << 24)));
    chosen.map(Name::Chosen).or_else(|| args.ask.then(temporary))
}

pub(super) fn run(args: &RunArgs, name: &Name) -> Result<ExitCode> {
    refuse_other_layers(args)?;
    args.start.refuse_image_flags()?;
    let dialogue = args.ask.then(Dialogue::open).transpose()?;
    let allowed =
        args.allow.iter().map(|path| find_allowed(path, false)).collect::<Result<Vec<_>>>()?;
    let (Name::Chosen(text) | Name::Temporary(text)) = name;
    let workspace = open(text, args.overlay.lower.first())?;
    let (ended, status) =
        run_step(args, &workspace, &allowed).inspect_err(|_| forget_if_unused(&workspace))?;
    let (client, format) = (Client::Outside(workspace), Format { json: args.json });
    if let Some(dialogue) = dialogue {
        dialogue.decide(&client, name)?;
    } else if args.apply && status.success() {
        let applied = client.apply(Selection::default(), false, false);
        let applied =
            applied.with_context(|| format!("the changes are kept in the workspace {text}"))?;
        summary::print(&applied.changes, Fate::Applied, format);
        if !format.json {
            note_merges(&applied);
        }
    } else {
        summary::print(&ended.changes, Fate::Step(text, ended.step.number), format);
    }
    Ok(sandbox::exit_like(status))
}

fn refuse_other_layers(args: &RunArgs) -> Result<()> {
    let layers = &args.overlay;
    let given = [
        (layers.lower.len() > 1, "a second --lower"),
        (layers.upper.is_some(), "--upper"),
        (layers.image.is_some(), "--image"),
        (!layers.options.is_empty(), "-o"),
        (!layers.backend.contains(&Backend::Fuse), "the kernel backend"),
        (args.memory.memory.is_some(), "--memory"),
        (args.commit.is_some(), "--commit"),
    ];
    let asked = if args.ask { "--ask" } else { "a workspace" };
    given.into_iter().try_for_each(|(is_given, what)| {
        ensure!(!is_given, "{asked} holds the changes in layers of its own, so leave out {what}");
        Ok(())
    })
}

/// Makes it on first use, over `lower` or the current folder.
fn open(name: &str, lower: Option<&PathBuf>) -> Result<Workspace> {
    let store = Client::store()?;
    let find = |folder: &Path| {
        folder
            .join(".")
            .canonicalize()
            .with_context(|| format!("cannot find the folder {folder:?}"))
    };
    let lower = lower.map(|lower| find(lower)).transpose()?;
    let workspace = match store.try_open(name)? {
        Some(workspace) => workspace,
        None => store.create(name, &lower.clone().map_or_else(|| find(".".as_ref()), Ok)?)?,
    };
    let folder = workspace.folder();
    ensure!(
        lower.is_none_or(|lower| lower == folder),
        "the workspace {name:?} lies over {folder:?}; leave out --lower, or choose another name"
    );
    if !workspace.has_its_folder()? {
        output::note(format_args!(
            "{folder:?} is no longer the folder that the workspace was made over"
        ));
    }
    Ok(workspace)
}

/// A workspace in which nothing could run is not worth a name.
fn forget_if_unused(workspace: &Workspace) {
    if let Err(error) = workspace.remove_if_unused() {
        tracing::debug!("keeping the workspace: {error:#}");
    }
}

fn run_step(
    args: &RunArgs,
    workspace: &Workspace,
    allowed: &[PathBuf],
) -> Result<(Ended, std::process::ExitStatus)> {
    let shell =
        || env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into());
    let words: Vec<OsString> =
        if args.command.is_empty() { vec![shell()] } else { args.command.clone() };
    let (folder, config) = (workspace.folder(), workspace.config()?);
    let visit = Visit::begin(
        workspace,
        words.iter().map(Text::new).collect(),
        server_of(&workspace.name)?,
    )?;
    let mut command = args.start.on_machine(words, env::current_dir().ok(), folder)?;
    command.environment.push((Client::NAME_VARIABLE.into(), (&workspace.name).into()));
    command.environment.push((Client::FOLDER_VARIABLE.into(), folder.into()));
    // `git status` would rewrite the index, which then hides and clashes with the real one.
    command.environment.insert(0, ("GIT_OPTIONAL_LOCKS".into(), "0".into()));
    let view = match config.crosses_mounts {
        true => View::Machine { machine: &config, folder, own: None },
        false => View::Folder(&config),
    };
    let network = args.network.into();
    let sandbox = Sandbox {
        command: &command,
        view,
        scratch: &visit.scratch,
        allowed,
        volumes: &[],
        network,
    };
    let ending = sandbox.join(&visit.entrance).map_err(Failure::into_error)?.run(|| {})?;
    ending.remark.iter().for_each(output::note);
    let ended = visit.end(ending.status())?;
    if args.ask {
        command.unblock_signals()?;
    }
    Ok((ended, ending.status()))
}
