//! `run --commit`: the command as one step of a layered build.

use std::ops::ControlFlow;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use plyfs_overlay::ChangeSet;
use plyfs_workspace::run::{Layout, Shape};
use plyfs_workspace::{CommitRequest, Held, Listing};
use rustix::io::Errno;
use serde_json::json;

use super::Request;
use super::cache::{self, Miss};
use super::summary::{self, Fate};
use crate::output::{self, Format, shell_word};

pub(super) struct Step {
    order: CommitRequest,
    /// How many lowers the user gave. Any further one only holds mount points.
    lowers: usize,
    /// With `--cache`.
    miss: Option<Miss>,
}

impl Step {
    /// Refuses now what could not be committed after the command. Breaks if the cache had the step.
    pub(super) fn plan(request: &mut Request<'_>) -> Result<ControlFlow<(), Option<Self>>> {
        let args = request.args;
        let Some(name) = &args.commit else { return Ok(ControlFlow::Continue(None)) };
        let words = request.command.words().iter().map(|word| shell_word(&word.to_string_lossy()));
        let message = words.collect::<Vec<_>>().join(" ");
        let order = CommitRequest::new(name, Some(message), request.config.store.as_deref())?;
        order.store_for(&request.config)?;
        let miss = match args.cache.then(|| cache::look_up(request, name)).transpose()? {
            Some(ControlFlow::Break(image)) => {
                let report = json!({"image": image, "outside": [], "cached": true});
                match args.json {
                    true => output::to_stderr(&format!("{report}\n")),
                    false => {
                        output::note(format_args!("cache hit: {} is {}", image.name, image.id))
                    }
                }
                return Ok(ControlFlow::Break(()));
            }
            miss => miss.and_then(ControlFlow::continue_value),
        };
        let config = &request.config;
        if config.image.is_some() && !config.lowers.is_empty() {
            let mut folders = config.clone();
            folders.upper = None;
            match ChangeSet::open(&folders).and_then(|set| set.with_folders()?.steps(None)) {
                // The command's namespace may be let in.
                Err(error) if error.is(Errno::ACCESS) => {}
                steps => drop(steps.context("cannot commit")?),
            }
        }
        Ok(ControlFlow::Continue(Some(Self { order, lowers: config.lowers.len(), miss })))
    }

    /// Calls `run`, which runs the command.
    pub(super) fn watch<T>(step: Option<&mut Self>, run: impl FnOnce() -> Result<T>) -> Result<T> {
        match step.and_then(|step| step.miss.as_mut()) {
            Some(miss) => miss.record(run),
            None => run(),
        }
    }

    pub(super) fn finish(self, status: ExitStatus, layout: &Layout, format: Format) -> Result<()> {
        let mut config = layout.config.clone();
        config.lowers.truncate(self.lowers);
        let commit = || self.order.carry_out(ChangeSet::open(&config)?, &config);
        let image = status.success().then(commit).transpose().context("cannot commit")?;
        if let Some((miss, image)) = self.miss.zip(image.as_ref()) {
            miss.keep(image);
        }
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
                let report =
                    json!({"image": image, "outside": outside.outside_json(), "cached": false});
                output::to_stderr(&format!("{report}\n"));
            }
            Some(image) => output::note(format_args!("committed {} as {}", image.name, image.id)),
            None => output::note("the command failed, so nothing was committed"),
        }
        Ok(())
    }
}
