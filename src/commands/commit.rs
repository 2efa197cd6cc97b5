//! `plyfs commit`.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use plyfs_image_store::Instruction;
use plyfs_server::{Job, Outcome, Target};
use plyfs_workspace::{CommitRequest, read_as_written};

use crate::args::TargetArgs;
use crate::output::{self, Format};

#[derive(Args)]
#[command(
    override_usage = "plyfs commit [OPTIONS] (LAYERS | MOUNTPOINT) NAME",
    allow_missing_positional = true,
    after_help = "Examples:
  plyfs commit merged app:v2
  plyfs commit --image debian --upper changes app:v2
  plyfs commit --image debian --lower files app:v2     # lower folders are changes too
  plyfs commit --image debian --upper vm/upper.ext4 app:v2
  plyfs commit --image app:v2 --change 'USER app' --change 'CMD [\"serve\"]' app:v3

File times after $SOURCE_DATE_EPOCH are stored as that time."
)]
pub(crate) struct CommitArgs {
    #[command(flatten)]
    format: Format,
    /// What the image's history says made this layer
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
    /// Apply ENV, CMD, ENTRYPOINT, WORKDIR, USER, LABEL, EXPOSE, VOLUME or STOPSIGNAL, as a
    /// Containerfile writes it; repeat it for more
    #[arg(short, long, value_name = "INSTRUCTION")]
    change: Vec<Instruction>,
    #[command(flatten)]
    target: TargetArgs,
    /// What to call the new image; an image of that name is replaced
    name: String,
}

pub(crate) fn commit(args: &CommitArgs) -> Result<()> {
    let mut target = args.target.find_any()?;
    if let Target::Layers(config) = &target {
        ensure!(
            config.upper.is_some() || config.image.is_some() || !config.lowers.is_empty(),
            "name what to commit, a mountpoint or layers, and then the new image"
        );
    }
    let order = CommitRequest::new(
        &args.name,
        args.message.clone(),
        args.target.layers.config()?.store.as_deref(),
    )?
    .with_instructions(args.change.clone());
    if let Target::Fuse(_, mountpoint) = &target {
        order.refuse_store_in(mountpoint)?;
    }
    let prepared = match &mut target {
        Target::Layers(config) => read_as_written(config),
        _ => Ok(()),
    };
    let done = prepared.and_then(|()| target.run(&Job::Commit(order)));
    let Outcome::Committed(image) =
        done.with_context(|| format!("cannot commit {:?}", args.name))?
    else {
        bail!("the server answered another question")
    };
    output::print(args.format, &image, format_args!("{}\n", image.id))
}
