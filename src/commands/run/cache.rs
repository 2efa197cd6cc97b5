//! `run --cache`: skipping a step that has run before.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plyfs_image_store::{Imported, Lookup, StepClaim, StepKey, Store};
use plyfs_sandbox::{Recorder, Writes, replay};
use plyfs_workspace::run::container::{Container, as_root};

use super::{Network, Request};
use crate::output::{self, inert};

/// A step that the cache lacks, and that no other process runs meanwhile.
pub(super) struct Miss {
    key: StepKey,
    claim: StepClaim,
    recorder: Option<Recorder>,
    output: io::Result<File>,
}

/// On a hit, gives the step's image the name `name` and plays the step's output back.
pub(super) fn look_up(
    request: &mut Request<'_>,
    name: &str,
) -> Result<ControlFlow<Imported, Miss>> {
    let container = request.container.as_ref().context("--cache needs --image")?;
    ensure!(
        request.config.upper.is_none(),
        "a skipped step would fill no upper; leave out --cache"
    );
    let store = Store::open(request.config.store.as_deref())?;
    let found = request.command.interruptibly(|| {
        let key =
            as_root(|| key_of(request, container)).context("cannot read the step's inputs")?;
        let announce = || output::note("waiting for another run of this step");
        match store.look_up_step(&key, name, announce).context("cannot use the cache")? {
            Lookup::Hit(image, output) => {
                replay(output).context("cannot replay the step's output")?;
                anyhow::Ok(ControlFlow::Break(image))
            }
            Lookup::Miss(claim) => Ok(ControlFlow::Continue((key, claim))),
        }
    })??;
    let (key, claim) = match found {
        ControlFlow::Break(image) => return Ok(ControlFlow::Break(image)),
        ControlFlow::Continue(miss) => miss,
    };
    let recorder = Some(Recorder::new(&mut request.command, claim.spool()?)?);
    let output = Err(io::Error::other("it was not recorded"));
    Ok(ControlFlow::Continue(Miss { key, claim, recorder, output }))
}

fn key_of(request: &Request<'_>, container: &Container) -> Result<StepKey> {
    let (Request { args, config, allowed, command, .. }, mut key) = (request, StepKey::default());
    key.add("image", [&container.image.id]);
    key.add("command", &container.words);
    key.add("environment", container.environment.iter().flat_map(|(name, value)| [name, value]));
    key.add("user", [&container.user_name]);
    key.add("folder", [&container.folder]);
    key.add("umask", [command.umask().to_string()]);
    key.add("network", matches!(args.network, Network::Host).then_some("host"));
    key.add("backends", args.overlay.backend.iter().map(ToString::to_string));
    key.add("options", &args.overlay.options);
    key.add("allowed", allowed);
    key.add("epoch", std::env::var_os("SOURCE_DATE_EPOCH"));
    for (kind, folders) in [("lower", &config.lowers), ("data", &config.data_lowers)] {
        for folder in folders {
            key.add("layer", [kind]);
            key.add_tree(folder)?;
        }
    }
    for volume in &container.volumes {
        let writes = match volume.writes {
            Writes::Real => "rw",
            Writes::Refused => "ro",
            Writes::Held(_) => "O",
        };
        key.add("volume", [&volume.path, Path::new(writes)]);
        // The step itself changes a writable one, such as a folder of downloads.
        if !matches!(volume.writes, Writes::Real) {
            key.add_tree(&volume.host)?;
        }
    }
    Ok(key)
}

impl Miss {
    /// Keeps the output of the command that `run` runs.
    pub(super) fn record<T>(&mut self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome;
        (outcome, self.output) = self.recorder.take().context("the step has run")?.during(run)?;
        outcome
    }

    /// The step has its image, so what goes wrong here only makes it run again next time.
    pub(super) fn keep(self, image: &Imported) {
        let keep = || {
            let mut output = self.output.context("its output was lost")?;
            if let Some(tree) = self.key.touched_tree()? {
                anyhow::bail!("{} changed while it ran", inert(tree));
            }
            Ok(self.claim.keep(image, &mut output)?)
        };
        if let Err(error) = keep() {
            output::note(format_args!("the step is not cached: {error:#}"));
        }
    }
}
