//! Races and data checks on any mounted overlay. `conformance/stress` runs it on each target.

mod churn;
mod data;
mod growth;
mod mounted;
#[path = "../../../../overlay/tests/races/race.rs"]
mod race;
mod soak;
mod sys;

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use mounted::Mounted;

const EXAMPLE: &str = "Example:
  plyfs-stress prepare lower
  plyfs mount --lower lower --upper upper merged
  plyfs-stress races merged && plyfs-stress data merged";

/// Stresses an overlay whose lower layer it has prepared. Each check needs a fresh upper layer.
#[derive(Parser)]
#[command(after_help = EXAMPLE)]
struct Arguments {
    action: Action,
    /// The lower layer for `prepare`, and otherwise the mounted folder
    folder: PathBuf,
    /// How many rounds to prepare or run
    #[arg(long, default_value_t = 30)]
    rounds: u64,
    /// Prepare for a mount with index=on, where the names of a lower file stay together
    #[arg(long)]
    index: bool,
    /// Demand that a mapping follows a copy-up, which on kernel overlayfs it does not
    #[arg(long)]
    mappings_follow: bool,
    /// How long to soak. Time in which this process is stopped does not count
    #[arg(long, default_value_t = 60)]
    seconds: u64,
    /// After how many seconds one step of the soak counts as hung
    #[arg(long, default_value_t = 60)]
    patience: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// Fill a lower layer
    Prepare,
    /// Race threads on the same names
    Races,
    /// Compare files that start in the lower layer with a model
    Data,
    /// Mix these with other work on a plyfs mount, and watch its server. Needs root
    Soak,
}

fn main() -> Result<()> {
    let Arguments { action, folder, rounds, index, mappings_follow, seconds, patience } =
        Arguments::parse();
    let (races, files) = (folder.join("races"), folder.join("data"));
    let open = |name: &str| {
        let path = races.join(name);
        File::open(&path).with_context(|| format!("cannot open {path:?}; prepare the lower layer"))
    };
    match action {
        Action::Prepare => {
            race::prepare(&races.join("untouched"), index)?;
            std::fs::create_dir(&files)?;
            soak::prepare(&folder)?;
            for round in 0..rounds {
                race::prepare(&races.join(round.to_string()), index)?;
                data::prepare(&files.join(round.to_string()), round)?;
            }
        }
        Action::Races => {
            let lower = race::snapshot(&Mounted, &open("untouched")?);
            for round in 0..rounds {
                race::run(&Mounted, &open(&round.to_string())?, &lower, round);
            }
        }
        Action::Soak => soak::run(&folder, rounds, seconds, patience)?,
        Action::Data => {
            for round in 0..rounds {
                let path = files.join(round.to_string());
                data::run(&path, round, mappings_follow)
                    .with_context(|| path.display().to_string())?;
            }
        }
    }
    Ok(())
}
