//! The flags that say how the command starts, in podman's spellings.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use plyfs_image_store::{Image, record_reads};
use plyfs_overlay::{ChangeSet, Config};
use plyfs_sandbox::{Command, Volume, Writes};
use plyfs_workspace::Listing;
use plyfs_workspace::layers::finish_image;
use plyfs_workspace::run::container::{self, Container, Overrides};
use serde_json::json;

use super::RunArgs;
use crate::output::{self, Format, inert, lossy};

#[derive(Args)]
pub(super) struct StartArgs {
    /// Set a variable, or hand on yours; repeat it for more
    #[arg(short, long = "env", value_name = "KEY[=VALUE]")]
    env: Vec<OsString>,
    /// The folder to start in
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Show a real file or folder in the image; writes go through, or fail (:ro), or are held (:O)
    #[arg(short, long, value_name = "HOST:PATH[:ro|:O]")]
    volume: Vec<OsString>,
    /// Run as this user of the image, by name or number [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Give the command to the image's entrypoint, as its arguments
    #[arg(long)]
    use_entrypoint: bool,
    /// List the image's files that the command reads, for `plyfs image push --lazy --first`
    #[arg(long, value_name = "FILE", conflicts_with = "cache")]
    record_reads: Option<PathBuf>,
}

/// `config` is checked.
pub(super) fn in_image(
    image: Image,
    args: &RunArgs,
    config: &Config,
) -> Result<(Container, Command)> {
    let start = &args.start;
    let overrides = Overrides {
        command: &args.command,
        use_entrypoint: start.use_entrypoint,
        variables: &start.env,
        folder: start.workdir.as_deref(),
        user: start.user.as_deref(),
        volumes: &start.volume,
        has_terminal: !args.cache,
    };
    let container = Container::new(image, &overrides, config)?;
    ensure!(
        !args.apply || container.volumes.iter().all(|it| !matches!(it.writes, Writes::Held(_))),
        "the changes to a volume with :O are never applied; leave out :O to let them through"
    );
    let mut command = Command::new(container.words.clone(), container.folder.clone())?;
    command.environment = container.environment.clone().into_iter().collect();
    Ok((container, command))
}

impl StartArgs {
    /// `config` has the image that was found, if any.
    pub(super) fn prepare_image(&self, config: &mut Config, args: &RunArgs) -> Result<()> {
        // A step is cached by its image's ID, which a lazy image only claims. And a commit that
        // failed to get the rest afterwards would lose the command's work.
        if args.commit.is_some() {
            finish_image(config)?;
        }
        let Some(list) = &self.record_reads else { return Ok(()) };
        let image = config.image.as_mut().context("--record-reads needs --image")?;
        record_reads(image, list).context("cannot record the reads")
    }

    pub(super) fn prepare_kernel(&self, config: &Config) -> Result<()> {
        ensure!(self.record_reads.is_none(), "it cannot record reads");
        // Before the run's namespaces, in which no fetcher could live.
        finish_image(&mut config.clone())
    }

    pub(super) fn refuse_image_flags(&self) -> Result<()> {
        ensure!(
            self.volume.is_empty(),
            "--volume needs --image; --allow lets writes to a real path through"
        );
        ensure!(
            self.user.is_none() && !self.use_entrypoint,
            "--user and --use-entrypoint need --image"
        );
        Ok(())
    }

    /// `here` is the current folder, if there is one, and `top` the folder to work on.
    pub(super) fn on_machine(
        &self,
        words: Vec<OsString>,
        here: Option<PathBuf>,
        top: &Path,
    ) -> Result<Command> {
        ensure!(!words.is_empty(), "no command was given; name one after `--`");
        let folder = match &self.workdir {
            Some(given) => std::path::absolute(given)?,
            None => here.clone().filter(|here| here.starts_with(top)).unwrap_or(top.into()),
        };
        let mut command = Command::new(words, folder)?;
        if Some(&command.folder) != here.as_ref() {
            command.environment.push(("PWD".into(), command.folder.clone().into()));
        }
        command.environment.extend(container::variables(&self.env)?);
        Ok(command)
    }
}

/// Lists what the command changed in each held volume. Those changes are always discarded.
pub(super) fn list_held(volumes: &[Volume], format: Format) {
    for Volume { host, path, writes } in volumes {
        let Writes::Held(config) = writes else { continue };
        let changes = match ChangeSet::open(config).and_then(|set| set.list()) {
            Ok(changes) => Listing::from(changes),
            // The command's status matters more than the list.
            Err(error) => {
                output::note(format_args!("cannot list the changes to {path:?}: {error}"));
                continue;
            }
        };
        if format.json {
            let report =
                json!({"volume": lossy(path), "host": lossy(host), "changes": changes.json()});
            output::to_stderr(&format!("{report}\n"));
        } else if !changes.is_empty() {
            let is_short = stderr().is_terminal();
            output::to_stderr(&if is_short { changes.for_terminal() } else { changes.to_string() });
            output::note(format_args!(
                "{} to the volume {} discarded",
                changes.count(),
                inert(path)
            ));
        }
    }
}
