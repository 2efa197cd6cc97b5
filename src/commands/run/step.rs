//! `run --commit`: the command as one step of a layered build.

use std::ffi::OsString;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use plyfs_overlay::{ChangeSet, Config};
use plyfs_workspace::run::{Layout, Shape};
use plyfs_workspace::{CommitRequest, Held, Listing};
use rustix::io::Errno;
use serde_json::json;

use super::RunArgs;
use super::summary::{self, Fate};
use crate::output::{self, Format};

pub(super) struct Step {
    order: CommitRequest,
    /// How many lowers the user gave. Any further one only holds mount points.
    lowers: usize,
}

impl Step {
    /// Refuses now what could not be committed after the command.
    pub(super) fn plan(
        args: &RunArgs,
        command: &[OsString],
        config: &Config,
    ) -> Result<Option<Self>> {
        let Some(name) = &args.commit else { return Ok(None) };
        let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        let order = CommitRequest::new(
            name,
            Some(words.join(" ")),
            args.overlay.config()?.store.as_deref(),
        )?;
        order.store_for(config)?;
        if config.image.is_some() && !config.lowers.is_empty() {
            let mut folders = config.clone();
            folders.upper = None;
            match ChangeSet::open(&folders).and_then(|set| set.with_folders()?.steps(None)) {
                // The command's namespace may be let in.
                Err(error) if error.is(Errno::ACCESS) => {}
                steps => drop(steps.context("cannot commit")?),
            }
        }
        Ok(Some(Self { order, lowers: config.lowers.len() }))
    }

    pub(super) fn finish(self, status: ExitStatus, layout: &Layout, format: Format) -> Result<()> {
        let mut config = layout.config.clone();
        config.lowers.truncate(self.lowers);
        let commit = || self.order.carry_out(ChangeSet::open(&config)?, &config);
        let image = status.success().then(commit).transpose().context("cannot commit")?;
        let outside = match &layout.shape {
            Shape::Split(rest) => Held { layers: vec![rest.clone()], ..layout.held() }.list()?,
            _ => Listing::default(),
        };
        if !format.json && !outside.is_empty() {
            let kept = config.upper.as_deref().filter(|_| !layout.is_temporary);
            summary::print(&outside, kept.map_or(Fate::Discarded, Fate::Kept), format);
        }
        match image {
            _ if format.json => {
                let report = json!({"image": image, "outside": outside.outside_json()});
                output::to_stderr(&format!("{report}\n"));
            }
            Some(image) => output::note(format_args!("committed {} as {}", image.name, image.id)),
            None => output::note("the command failed, so nothing was committed"),
        }
        Ok(())
    }
}
