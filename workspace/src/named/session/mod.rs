//! The operations on a workspace, for the one process that holds its lock.
//!
//! Each holds the view's writers back, writes and syncs its new layers, and then adds its step to
//! the journal. Only then do the writers go on.

mod apply;
mod layers;
mod runs;
mod settle;
mod travel;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use plyfs_overlay::{ChangeSet, Config, Overlay, Pause};
use rustix::io::Errno;

use super::journal::{self, Action, Journal, Layer, Step};
use super::protocol::{Answer, Reply, Request};
use super::store::Workspace;
use crate::layers::{Created, open};
use crate::{Form, Listing, Review, Selection, Shown};
pub(super) use runs::RunId;
use runs::Running;

pub(super) struct Session {
    workspace: Workspace,
    pub overlay: Arc<Overlay>,
    /// Without the sealed layers.
    config: Config,
    journal: Journal,
    running: BTreeMap<RunId, Running>,
    /// For the next user who asks anything.
    notes: Vec<String>,
    /// False once the view may differ from the journal, or the workspace is gone.
    pub is_usable: bool,
    _lock: File,
}

impl Session {
    /// Finishes or takes back whatever a crash has interrupted.
    pub(super) fn open(workspace: &Workspace, config: &Config, lock: File) -> Result<Self> {
        let journal = Journal::open(&workspace.path("journal"))?;
        Created::missing_folders(config)?.keep();
        let mut stacked = config.clone();
        stacked.sealed = workspace.store.homes(journal.last.iter().flat_map(|step| &step.layers));
        let mut session = Self {
            overlay: open(&stacked)?.into(),
            workspace: workspace.clone(),
            config: config.clone(),
            journal,
            running: BTreeMap::new(),
            notes: Vec::new(),
            is_usable: true,
            _lock: lock,
        };
        session
            .paused(|session, pause| {
                session.undo_interrupted_run(pause)?;
                session.finish_interrupted_apply(pause)
            })
            .map_err(explain)?;
        Ok(session)
    }

    /// For all requests but those of a command.
    pub(super) fn answer(&mut self, request: Request) -> Result<Answer> {
        Ok(match request {
            Request::Log => Answer::Steps(self.workspace.steps()?),
            Request::Review { review, step: Some(step) } => {
                Answer::Shown(self.review_step(&review, step)?)
            }
            Request::Review { review, step: None } => {
                Answer::Shown(self.paused(|session, _| session.review(&review))?)
            }
            Request::Undo { to } => Answer::Ended(self.at_rest(|it, pause| it.undo(pause, to))?),
            Request::Discard(paths) => {
                Answer::Ended(self.at_rest(|it, pause| it.discard(pause, paths))?)
            }
            Request::Apply { paths, force, dry_run } => {
                self.at_rest(|it, pause| it.apply(pause, paths, apply::How { force, dry_run }))?
            }
            Request::Fork(name) => self.at_rest(|it, _| it.fork(&name)).map(|()| Answer::Done)?,
            Request::Remove => {
                ensure!(
                    self.running.is_empty(),
                    "a command is still running in it; end that first"
                );
                self.is_usable = false;
                self.workspace.move_to_trash().map(|()| Answer::Done)?
            }
            Request::Begin(_) | Request::End(_) => bail!("no command can run without a server"),
        })
    }

    pub(super) fn reply(&mut self, answer: Result<Answer>) -> Reply {
        Reply {
            notes: std::mem::take(&mut self.notes),
            answer: answer.map_err(|error| format!("{:#}", explain(error))),
        }
    }

    fn paused<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Pause<'_>) -> Result<T>,
    ) -> Result<T> {
        ensure!(self.is_usable, "the workspace's server is stopping; try again");
        let overlay = self.overlay.clone();
        work(self, &mut overlay.pause()?)
    }

    /// As `paused`, with all changes so far in sealed layers.
    fn at_rest<T>(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Pause<'_>) -> Result<T>,
    ) -> Result<T> {
        self.paused(|session, pause| session.checkpoint(pause).and_then(|()| work(session, pause)))
    }

    fn layers(&self) -> &[Layer] {
        self.journal.last.as_ref().map_or(&[], |step| &step.layers)
    }

    fn homes<'a>(&self, layers: impl IntoIterator<Item = &'a Layer>) -> Vec<PathBuf> {
        self.workspace.store.homes(layers)
    }

    /// One that begins now, and leaves the state as it is.
    fn next_step(&self, action: Action) -> Step {
        let last = self.journal.last.as_ref();
        let (number, serial) = last.map_or((1, 0), |step| (step.number + 1, step.serial));
        let (id, layers) = (format!("{}-{number}", self.workspace.header.id), self.layers().into());
        Step { number, id, time: journal::now(), action, summary: None, layers, serial }
    }

    /// Makes `step` count, and shows the state that it leaves. The upper must be empty.
    fn move_to(&mut self, pause: &mut Pause<'_>, step: &Step) -> Result<()> {
        self.journal.append(std::slice::from_ref(step))?;
        self.is_usable = false;
        pause.restack(&self.homes(&step.layers)).context("the step counts, but cannot be shown")?;
        self.is_usable = true;
        Ok(())
    }

    fn between(&self, old: &[Layer], new: &[Layer]) -> Result<ChangeSet<'static>> {
        Ok(ChangeSet::between(&self.config, &self.homes(old), &self.homes(new))?)
    }

    /// All the changes of the sealed layers.
    fn changes(&self) -> Result<ChangeSet<'static>> {
        self.between(&[], self.layers())
    }

    fn root(&self) -> &Path {
        &self.workspace.header.root
    }

    /// Also what has been written since the last step.
    fn review(&self, review: &Review) -> Result<Shown> {
        self.workspace.has_its_folder()?;
        let mut config = self.config.clone();
        config.sealed = self.homes(self.layers());
        let mut set = ChangeSet::open(&config)?;
        if review.form != Form::List {
            self.start_from_shared(&mut set)?;
        }
        self.show(set, review)
    }

    fn show(&self, set: ChangeSet<'_>, review: &Review) -> Result<Shown> {
        review.show([(set, self.root())], self.workspace.folder())
    }

    /// Fails unless each of `paths` has a change.
    fn list_chosen(&self, paths: &Selection) -> Result<Listing> {
        let listing = self.show(self.changes()?, &Review::list(paths))?.changes;
        paths.require_changes(&listing, self.workspace.folder()).map(|()| listing)
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    let is_full = error.chain().any(|cause| {
        let engine = cause
            .downcast_ref::<plyfs_overlay::Error>()
            .map(|it| Errno::from_raw_os_error(it.errno()));
        let errno = engine.or_else(|| Errno::from_io_error(cause.downcast_ref()?));
        matches!(errno, Some(Errno::NOSPC | Errno::DQUOT))
    });
    match is_full {
        true => anyhow!("{error:#}; nothing is lost, so make room on that disk and try again"),
        false => error,
    }
}
