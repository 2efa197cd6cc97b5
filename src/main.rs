//! The `plyfs` command: arguments and output. `plyfs-server`, `plyfs-workspace` and the crates
//! below them do the work.

mod amount;
mod args;
mod cli;
mod commands;
mod log;
mod mount_program;
mod output;
mod pager;

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use cli::{Cli, Command};
use commands::{
    changes, check, commit, diff, doctor, history, image, manual, mount, run, snapshotter, status,
    unmount, virtiofs, vm_disk, workspace,
};

fn main() -> ExitCode {
    #[cfg(feature = "registry")]
    plyfs_image_store::fetch_with_this_program();
    if let Some(args) = mount_program::recognise() {
        return mount_program::mount(&args)
            .inspect_err(log::fatal)
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let command = match Cli::read() {
        Ok(cli) => cli.command,
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => {
            let shown = output::unless_closed(help.print()).inspect_err(log::fatal);
            return shown.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
    };
    log::start(false);
    let failure = match command {
        Command::Run(_) => run::OWN_FAILURE.into(),
        _ => ExitCode::FAILURE,
    };
    let done = |outcome: Result<()>| outcome.map(|()| ExitCode::SUCCESS);
    let outcome = match command {
        Command::Mount(args) => done(mount::mount(&args)),
        Command::Unmount(args) => done(unmount::unmount(&args)),
        Command::Run(args) => run::run(&args),
        Command::Diff(args) => done(diff::diff(&args)),
        Command::Apply(args) => changes::apply(&args),
        Command::Discard(args) => done(changes::discard(&args)),
        Command::Log(args) => done(history::log(&args)),
        Command::Undo(args) => done(history::undo(&args)),
        Command::Workspace(args) => done(workspace::workspace(&args)),
        Command::Refresh(args) => done(changes::refresh(&args)),
        Command::Virtiofs(args) => done(virtiofs::virtiofs(&args)),
        Command::Check(args) => check::check(&args),
        Command::Commit(args) => done(commit::commit(&args)),
        Command::Image(args) => image::image(&args),
        Command::Snapshotter(args) => done(snapshotter::snapshotter(args)),
        Command::VmDisk(args) => done(vm_disk::vm_disk(&args)),
        Command::Status(args) => done(status::status(&args)),
        Command::Manual(args) => done(manual::manual(&args, Cli::command())),
        Command::Doctor(args) => doctor::doctor(&args),
    };
    outcome.unwrap_or_else(|error| {
        log::fatal(&error);
        failure
    })
}
