//! In place of `plyfs virtiofs` on macOS, which has no vhost-user.

use std::ffi::OsString;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub(crate) struct VirtiofsArgs {
    #[arg(hide = true, allow_hyphen_values = true)]
    _ignored: Vec<OsString>,
}

pub(crate) fn virtiofs(_: &VirtiofsArgs) -> Result<()> {
    bail!("virtiofs needs Linux; give the VM a `plyfs vm-disk`, or share a `plyfs mount` with it")
}
