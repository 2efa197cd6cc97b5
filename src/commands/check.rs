//! `plyfs check`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use plyfs_image_store::Store;
use plyfs_server::{Job, Outcome};
use plyfs_workspace::Problem;
use serde_json::json;

use crate::args::TargetArgs;
use crate::output::{self, Format};

#[derive(Args)]
#[command(after_help = "Examples:
  plyfs check --repair --lower app --upper changes
  plyfs check --image debian
  plyfs check                    # the whole image store")]
pub(crate) struct CheckArgs {
    /// Put right what can be, without changing the merged view
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    target: TargetArgs,
}

pub(crate) fn check(args: &CheckArgs) -> Result<ExitCode> {
    let config = args.target.layers.config()?;
    let has_upper = args.target.mountpoint.is_some() || config.upper.is_some();
    ensure!(has_upper || config.lowers.is_empty(), "name the upper layer to check, with --upper");
    let mut problems = Vec::new();
    if !has_upper || config.image_name.is_some() {
        let store = Store::open(config.store.as_deref())?;
        let damage = store.verify(config.image_name.as_deref(), args.repair)?;
        problems.extend(damage.into_iter().map(Problem::from));
    }
    // Over a damaged image, a whiteout could look needless that is not.
    if has_upper && problems.iter().all(|problem| problem.repaired) {
        let job = Job::Check { repair: args.repair };
        match args.target.find()?.run(&job).context("cannot check the layers")? {
            Outcome::Problems(found) => problems.extend(found),
            _ => bail!("the server answered another question"),
        }
    }
    let report = json!({"problems": problems.iter().map(Problem::json).collect::<Vec<_>>()});
    output::print(
        args.format,
        &report,
        problems.iter().map(Problem::to_string).collect::<String>(),
    )?;
    Ok(ExitCode::from(u8::from(problems.iter().any(|problem| !problem.repaired))))
}
