//! `--apply`: making a successful command's changes real.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use plyfs_sandbox::{Backend, Medium, Scratch};

use super::layout::{Layout, Shape, with_upper_in};
use crate::{Listing, layers};
use plyfs_host::terminal::inert;

/// If it fails, the changes are kept, and the error says where.
pub fn apply(layout: &mut Layout) -> Result<Listing> {
    // After a kill, they are all that can finish the apply.
    layout.scratch.protect().context("cannot keep the changes safe, so nothing was applied")?;
    layout.held().apply(false).or_else(|error| {
        let upper =
            keep(layout).with_context(|| format!("{error:#}\nand the changes cannot be kept"))?;
        Err(anyhow!(
            "{error:#}\nthe changes are kept in {0}; `plyfs diff` shows them and `plyfs apply` \
             applies them, given --lower {1} --upper {0}",
            inert(upper),
            inert(&layout.config.lowers[0])
        ))
    })
}

/// Lets the changes outlive this process, and returns their upper.
fn keep(layout: &mut Layout) -> Result<PathBuf> {
    let mut kept = layout.config.clone();
    let is_in_memory = layout.is_temporary && layout.scratch.is_in_memory();
    if is_in_memory {
        let mut lasting = Scratch::outside(&kept, &Medium::Disk, Backend::Fuse(layers::open))?;
        lasting.keep()?;
        kept = with_upper_in(&kept, lasting.path())?;
    } else if layout.is_temporary {
        layout.scratch.keep()?;
    }
    let upper = kept.upper.clone().unwrap_or_default();
    if let Shape::Joined(_) = layout.shape {
        layout.held().keep_as(&kept)?;
    } else if is_in_memory {
        plyfs_host::sys::hand_on_mode_override()?;
        let mut copy = Command::new("cp");
        copy.args(["-a", "--preserve=xattr"]);
        copy.args(layout.config.upper.iter().chain(&layout.config.work)).args(upper.parent());
        ensure!(copy.status().context("cannot run cp")?.success(), "cp failed");
    }
    Ok(upper)
}
