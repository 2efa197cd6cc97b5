//! The `plyfs` command: arguments and output. `plyfs-server`, `plyfs-workspace` and the crates
//! below them do the work.

mod amount;
mod args;
mod cli;
mod commands;
mod log;
mod mount_program;
mod output;

use std::process::ExitCode;

use clap::CommandFactory;

use cli::{Cli, Command};
use commands::{
    changes, check, commit, doctor, image, manual, mount, run, status, unmount, virtiofs, vm_disk,
};

fn main() -> ExitCode {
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
    let outcome = match command {
        Command::Mount(args) => mount::mount(&args).map(|()| ExitCode::SUCCESS),
        Command::Unmount(args) => unmount::unmount(&args).map(|()| ExitCode::SUCCESS),
        Command::Run(args) => run::run(&args),
        Command::Diff(args) => changes::diff(&args).map(|()| ExitCode::SUCCESS),
        Command::Apply(args) => changes::apply(&args).map(|()| ExitCode::SUCCESS),
        Command::Refresh(args) => changes::refresh(&args).map(|()| ExitCode::SUCCESS),
        Command::Virtiofs(args) => virtiofs::virtiofs(&args).map(|()| ExitCode::SUCCESS),
        Command::Check(args) => check::check(&args),
        Command::Commit(args) => commit::commit(&args).map(|()| ExitCode::SUCCESS),
        Command::Image(args) => image::image(&args),
        Command::VmDisk(args) => vm_disk::vm_disk(&args).map(|()| ExitCode::SUCCESS),
        Command::Status(args) => status::status(&args).map(|()| ExitCode::SUCCESS),
        Command::Manual(args) => manual::manual(&args, Cli::command()).map(|()| ExitCode::SUCCESS),
        Command::Doctor(format) => doctor::doctor(format),
    };
    outcome.unwrap_or_else(|error| {
        log::fatal(&error);
        failure
    })
}
