//! `plyfs workspace`: listing, forking and removing named workspaces.

use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use indicatif::HumanBytes;
use plyfs_host::sys;
use plyfs_workspace::Review;
use plyfs_workspace::named::{self, Client, Overview, Store};
use serde_json::json;

use super::history::age;
use crate::log;
use crate::output::{self, Format, inert, lossy};

#[derive(Args)]
pub(crate) struct WorkspaceArgs {
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show each workspace's folder, steps, size and last use
    #[command(alias = "ls", after_help = "Example:\n  plyfs workspace list")]
    List {
        /// Print only the names
        #[arg(short, long)]
        quiet: bool,
    },
    /// Make a second workspace that starts where this one is
    #[command(after_help = "Example:\n  plyfs workspace fork fix other")]
    Fork {
        /// The workspace to start from
        #[arg(value_name = "NAME")]
        workspace: String,
        /// What to call the fork
        new: String,
    },
    /// Remove workspaces with their changes, and free their space
    #[command(alias = "rm", after_help = "Example:\n  plyfs workspace remove fix other")]
    Remove {
        /// Do not ask about changes that were never applied
        #[arg(short, long)]
        force: bool,
        /// The workspaces to remove
        #[arg(value_name = "NAME", required = true)]
        workspaces: Vec<String>,
    },
    /// `plyfs run` starts this.
    #[command(hide = true)]
    Serve { name: String },
}

pub(crate) fn workspace(args: &WorkspaceArgs) -> Result<()> {
    let format = Format { json: args.json };
    match &args.action {
        Action::List { quiet: true } if !format.json => output::print_bytes(
            String::from_iter(Client::store()?.names()?.into_iter().map(|it| it + "\n")).as_bytes(),
        ),
        Action::List { .. } => list(&Client::store()?, format),
        Action::Fork { workspace, new } => {
            Client::open(workspace)?
                .fork(new)
                .with_context(|| format!("cannot fork {workspace:?}"))?;
            output::print(format, &json!({"name": new, "from": workspace}), "")
        }
        Action::Remove { force, workspaces } => remove(workspaces, *force, format),
        Action::Serve { name } => serve(name),
    }
}

/// The command that runs [`serve`].
pub(crate) fn server_of(name: &str) -> Result<Command> {
    let mut server = Command::new(std::env::current_exe().context("cannot find plyfs itself")?);
    server.args(["workspace", "serve", name]);
    Ok(server)
}

fn serve(name: &str) -> Result<()> {
    sys::close_inherited_descriptors();
    let workspace = Store::find()?.open(name)?;
    plyfs_server::probe_fuse().context("a workspace needs FUSE")?;
    named::serve(&workspace, |log_file| {
        output::print_bytes(b"ready\n")?;
        log::detach(Some(log_file.into()), name.as_ref());
        sys::leave_session().context("cannot detach the server")
    })
}

/// One that cannot be read hides no other.
fn list(store: &Store, format: Format) -> Result<()> {
    let (mut entries, mut rows, mut unread) = (Vec::new(), Vec::new(), 0);
    for name in store.names()? {
        match store.try_open(&name).and_then(|found| found.map(|it| it.overview()).transpose()) {
            Ok(None) => {}
            Ok(Some(Overview { folder, steps, bytes, last_used })) => {
                let time = humantime::format_rfc3339_seconds(last_used).to_string();
                entries.push(json!({"name": name, "folder": lossy(&folder), "steps": steps, "bytes": bytes, "last_used": time}));
                rows.push([
                    name,
                    steps.to_string(),
                    HumanBytes(bytes).to_string(),
                    age(last_used),
                    inert(folder),
                ]);
            }
            Err(error) => {
                output::note(format_args!("{error:#}"));
                unread += 1;
            }
        }
    }
    let mut text = String::from(if rows.is_empty() { "no workspaces\n" } else { "" });
    if !rows.is_empty() {
        rows.insert(0, ["NAME", "STEPS", "SIZE", "USED", "FOLDER"].map(Into::into));
    }
    let widest = rows.iter().map(|row| row[0].chars().count()).max().unwrap_or(0);
    for [name, steps, size, used, folder] in rows {
        let _ = writeln!(text, "{name:widest$}  {steps:>5}  {size:>10}  {used:>7}  {folder}");
    }
    output::print(format, &json!({"workspaces": entries}), text)?;
    ensure!(unread == 0, "{} could not be read", output::count(unread, "workspace"));
    Ok(())
}

fn remove(names: &[String], force: bool, format: Format) -> Result<()> {
    let store = Client::store()?;
    // All are found first, so that a misspelt name removes nothing.
    let clients = names.iter().map(|name| store.open(name).map(Client::Outside));
    let clients = clients.collect::<Result<Vec<_>>>();
    let mut removed = Vec::new();
    let outcome = clients.and_then(|clients| {
        for (name, client) in names.iter().zip(clients) {
            if !removed.contains(name)
                && (force || !io::stdin().is_terminal() || may_go(name, &client)?)
            {
                client.remove().with_context(|| format!("cannot remove {name:?}"))?;
                removed.push(name.clone());
            }
        }
        Ok(())
    });
    outcome.and(store.free_space().context("cannot free the space of removed workspaces"))?;
    output::print(format, &json!({"removed": removed}), "")
}

fn may_go(name: &str, client: &Client) -> Result<bool> {
    let held = match client.review(Review::default(), None) {
        Ok(shown) if shown.changes.is_empty() => return Ok(true),
        Ok(shown) => format!("has {} that you have not applied", shown.changes.count()),
        Err(error) => format!("may have changes, which cannot be listed ({error:#})"),
    };
    output::to_stderr(&format!("The workspace {name} {held}. Remove it? [y/N] "));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&&*answer.trim().to_lowercase()))
}
