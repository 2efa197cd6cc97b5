//! The steps that commands make. A step holds all that was written to the view since the one before.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::panic::resume_unwind;
use std::thread;

use anyhow::{Context, Result};
use plyfs_host::sync_folder;
use plyfs_overlay::Pause;
use serde::{Deserialize, Serialize};

use super::Session;
use super::layers::sync;
use crate::named::journal::{self, Action, Exit, Layer, Step, Summary};
use crate::named::protocol::Ended;
use crate::{Listing, Review, Text};

/// Names the command that began last, for the step that a crash leaves.
const LAST_BEGUN: &str = "running";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RunId(u64);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Running {
    command: Vec<Text>,
    time: u64,
}

impl Session {
    /// What other commands have written so far is not this one's, so it becomes a step first.
    pub(in crate::named) fn begin(&mut self, command: Vec<Text>) -> Result<RunId> {
        self.workspace.has_its_folder()?;
        self.at_rest(|_, _| Ok(()))?;
        if self.running.is_empty() {
            self.overlay.forget_readers();
        }
        self.overlay.catch_up_fully().context("cannot look for changes to the real files")?;
        let running = Running { command, time: journal::now() };
        // It only labels a step, and a full disk must not keep a user from their changes.
        if let Err(error) =
            fs::write(self.workspace.path(LAST_BEGUN), serde_json::to_vec(&running)?)
        {
            tracing::warn!("cannot note which command is running: {error}");
        }
        let id = RunId(self.running.last_key_value().map_or(0, |(last, _)| last.0 + 1));
        self.running.insert(id, running);
        Ok(id)
    }

    pub(in crate::named) fn end(&mut self, id: RunId, exit: Exit) -> Result<Ended> {
        let running = self.running.remove(&id).unwrap_or_default();
        let ended = self.paused(|session, pause| session.record(pause, running, exit));
        ended.context("cannot record the step")
    }

    /// For a server that is about to stop.
    pub(in crate::named) fn save(&mut self) -> Result<()> {
        if self.is_usable { self.at_rest(|_, _| Ok(())) } else { Ok(()) }
    }

    /// Makes a step of what has been written since the last one, if anything has.
    pub(super) fn checkpoint(&mut self, pause: &mut Pause<'_>) -> Result<()> {
        if !pause.has_entries()? {
            return Ok(());
        }
        let (running, exit) = match self.running.last_key_value() {
            Some((_, running)) => {
                (Running { time: journal::now(), ..running.clone() }, Exit::Running)
            }
            None => (self.last_begun()?, Exit::Unknown),
        };
        self.record(pause, running, exit).map(drop).context("cannot record the changes so far")
    }

    /// What a power cut leaves of unsynced files cannot be trusted. So it is kept, but not shown.
    pub(super) fn undo_interrupted_run(&mut self, pause: &mut Pause<'_>) -> Result<()> {
        if pause.has_entries()? || self.workspace.store.layer(&self.next_layer("")).try_exists()? {
            let Ended { step, .. } = self.record(pause, self.last_begun()?, Exit::Interrupted)?;
            self.notes.push(format!(
                "step {0} was interrupted, and has been undone; `plyfs undo -W {1} --to {0}` brings \
                 back what it had written",
                step.number, self.workspace.name
            ));
        }
        Ok(())
    }

    fn last_begun(&self) -> Result<Running> {
        let unknown = Running { command: Vec::new(), time: journal::now() };
        match fs::read(self.workspace.path(LAST_BEGUN)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(unknown),
            // It is not synced.
            text => Ok(serde_json::from_slice(&text?).unwrap_or(unknown)),
        }
    }

    fn record(&mut self, pause: &mut Pause<'_>, running: Running, exit: Exit) -> Result<Ended> {
        let sealed = exit == Exit::Interrupted || pause.has_entries()?;
        let Running { command, time } = running;
        let mut step = Step { time, ..self.next_step(Action::Run { command, exit, sealed }) };
        if !sealed {
            step.summary = Some(Summary::default());
            self.journal.append(std::slice::from_ref(&step))?;
            return Ok(Ended { step, changes: Listing::default() });
        }
        let changes = self.seal(pause, &mut step)?;
        let mut steps = vec![step.clone()];
        if exit == Exit::Interrupted {
            let (number, undo) =
                (step.number + 1, self.next_step(Action::Undo { to: step.number - 1 }));
            let id = format!("{}-{number}", self.workspace.header.id);
            pause.restack(&self.homes(&undo.layers))?;
            steps.push(Step { number, id, serial: step.serial, ..undo });
        }
        self.journal.append(&steps)?;
        self.is_usable = true;
        Ok(Ended { step, changes })
    }

    /// Fills in `step`. The session is unusable until that is in the journal.
    fn seal(&mut self, pause: &mut Pause<'_>, step: &mut Step) -> Result<Listing> {
        let (name, beneath) = (self.next_layer(""), self.with_room());
        let home = self.workspace.store.layer(&name);
        // On a full disk this fails, while the view can still go on.
        DirBuilder::new().recursive(true).mode(0o700).create(&home)?;
        self.is_usable = false;
        let size = pause.seal(&[vec![home.clone()], self.homes(&beneath)].concat())?;
        let layer = Layer { name, entries: size.entries, bytes: size.bytes };
        (step.layers, step.serial) = ([vec![layer], beneath].concat(), step.serial + 1);
        let set = self.between(&step.layers[1..], &step.layers);
        let set = set.and_then(|set| Ok(set.keep_originals().map(|()| set)?));
        // The one waits for the disk, and the other for a core.
        let (synced, listed) = thread::scope(|scope| {
            let syncing = thread::Builder::new().spawn_scoped(scope, || sync(&home, size))?;
            let listed = set.and_then(|set| Ok(self.show(set, &Review::default())?.changes));
            anyhow::Ok((syncing.join().unwrap_or_else(|panic| resume_unwind(panic)), listed))
        })?;
        match &listed {
            Ok(changes) => step.summary = Some(Summary::of(changes)),
            Err(error) => self.notes.push(format!("cannot list the changes: {error:#}")),
        }
        synced?;
        self.config.upper.iter().chain(&self.config.work).try_for_each(|it| sync_folder(it))?;
        Ok(listed.unwrap_or_default())
    }
}
