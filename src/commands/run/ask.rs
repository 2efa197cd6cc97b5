//! `run --ask`: the question at the end, on the terminal.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use plyfs_workspace::named::Client;
use plyfs_workspace::{Form, Listing, Review, Selection};
use rustix::termios::{QueueSelector, tcflush};

use super::workspace::Name;
use crate::commands::changes::note_merges;
use crate::commands::diff::print_patch;
use crate::output;

const MENU: &str =
    "[a]pply, see the [p]atch, [c]hoose what to apply, [k]eep as a workspace, or [d]iscard? ";

pub(super) struct Dialogue(BufReader<File>);

enum Next {
    AskAgain,
    Done,
}

impl Dialogue {
    /// Before the command runs, so that its work is not done in vain.
    pub(super) fn open() -> Result<Self> {
        let terminal = File::options().read(true).write(true).open("/dev/tty");
        let why = "--ask needs a terminal; without one, keep the changes with -W NAME";
        Ok(Self(BufReader::new(terminal.context(why)?)))
    }

    pub(super) fn decide(mut self, client: &Client, name: &Name) -> Result<()> {
        let (Name::Chosen(text) | Name::Temporary(text)) = name;
        // What was typed for the command is no answer.
        tcflush(self.0.get_ref(), QueueSelector::IFlush)?;
        let mut shown = String::new();
        loop {
            let kept = || format!("the changes are kept in the workspace {text}");
            let changes = client.review(Review::default(), None).with_context(kept)?.changes;
            if changes.is_empty() {
                output::note(if shown.is_empty() { "no changes" } else { "no changes are left" });
                return remove_if_temporary(client, name);
            }
            if shown != changes.for_terminal() {
                shown = changes.for_terminal();
                self.0.get_mut().write_all(shown.as_bytes())?;
            }
            let Some(answer) = self.ask(&format!("{}: {MENU}", changes.count()))? else {
                output::note(kept());
                return Ok(());
            };
            match self.act(&answer.to_lowercase(), (client, name), &changes) {
                Ok(Next::Done) => return Ok(()),
                Ok(Next::AskAgain) => {}
                Err(error) => output::note(format_args!("{error:#}")),
            }
        }
    }

    fn act(
        &mut self,
        answer: &str,
        (client, name): (&Client, &Name),
        changes: &Listing,
    ) -> Result<Next> {
        match (answer, name) {
            ("a" | "apply", _) => {
                apply(client, Selection::default())?;
                remove_if_temporary(client, name)?;
            }
            ("p" | "patch", _) => {
                let review = Review { form: Form::Patch, ..Review::default() };
                return print_patch(&client.review(review, None)?).map(|()| Next::AskAgain);
            }
            ("c" | "choose", _) => {
                let chosen = self.choose(client, changes)?;
                if !chosen.is_empty() {
                    apply(client, Selection::parse(&chosen, client.folder())?)?;
                }
                return Ok(Next::AskAgain);
            }
            ("k" | "keep", Name::Chosen(name)) => {
                output::note(format_args!("kept in the workspace {name}"))
            }
            ("k" | "keep", Name::Temporary(_)) => {
                let Some(new) = self.ask("Its name? ")? else { return Ok(Next::AskAgain) };
                client.fork(&new)?;
                output::note(format_args!("kept in the workspace {new}"));
                remove_if_temporary(client, name)?;
            }
            ("d" | "discard", Name::Chosen(name)) => {
                client.discard(Selection::default())?;
                output::note(format_args!(
                    "{} discarded; `plyfs undo -W {name}` takes that back",
                    changes.count()
                ));
            }
            ("d" | "discard", Name::Temporary(_)) => {
                remove_if_temporary(client, name)?;
                output::note(format_args!("{} discarded", changes.count()));
            }
            _ => return Ok(Next::AskAgain),
        }
        Ok(Next::Done)
    }

    fn choose(&mut self, client: &Client, changes: &Listing) -> Result<Vec<PathBuf>> {
        let mut chosen = Vec::new();
        for (line, paths) in changes.choices() {
            match self.ask(&format!("{line}: apply? [y]es, [N]o, or no [m]ore "))?.as_deref() {
                Some("y" | "Y" | "yes") => {
                    chosen.extend(paths.iter().map(|it| client.folder().join(it)))
                }
                Some("m" | "M") => break,
                Some(_) => {}
                None => return Ok(Vec::new()),
            }
        }
        Ok(chosen)
    }

    /// `None` at the end of the input.
    fn ask(&mut self, question: &str) -> Result<Option<String>> {
        self.0.get_mut().write_all(question.as_bytes())?;
        let mut answer = Vec::new();
        let length = self.0.read_until(b'\n', &mut answer)?;
        Ok((length > 0).then(|| String::from_utf8_lossy(&answer).trim().into()))
    }
}

fn apply(client: &Client, paths: Selection) -> Result<()> {
    let applied = client.apply(paths, false, false)?;
    note_merges(&applied);
    output::note(format_args!("{} applied", applied.changes.count()));
    Ok(())
}

fn remove_if_temporary(client: &Client, name: &Name) -> Result<()> {
    match name {
        Name::Chosen(_) => Ok(()),
        Name::Temporary(_) => client.remove().and_then(|()| Client::store()?.free_space()),
    }
}
