//! How the kernel backend gets at an image.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plyfs_host::terminal;
use plyfs_image_store::{Owners, Store, Unpacked};
use plyfs_kernel_overlay::{self as kernel, Claim, ImageLower};
use plyfs_overlay::{Bases, Config, ImageFiles, is_real_root};
use plyfs_workspace::layers::image::only_id;
use rustix::io::Errno;

/// Mounts kernel overlayfs over `image`: from its EROFS files if possible, or else unpacked.
pub(super) fn mount_kernel(
    config: &Config,
    image: &ImageFiles,
    mountpoint: &Path,
) -> Result<Claim> {
    kernel::probe()?;
    let mut config = config.clone();
    config.image = None;
    if !is_real_root() {
        drop_stored_owners(&mut config)?;
    }
    let folders = config.lowers.iter().chain(&config.upper).map(AsRef::as_ref);
    let avoided: Vec<&Path> = folders.chain([mountpoint]).collect();
    let mount = || ImageLower::mount(&Store::with_whole_index(image)?, &avoided);
    let reason = match is_real_root().then(mount) {
        Some(Ok(lower)) => {
            config.lowers.push(lower.root().into());
            return Ok(kernel::mount(&config, mountpoint)?);
        }
        Some(Err(error)) => format!("the kernel cannot mount its EROFS files: {error}"),
        None => "only root may mount its EROFS files; its files will all be yours".into(),
    };
    let announce = || terminal::note(format_args!("unpacking {:?} once, as {reason}", image.name));
    let owners = if is_real_root() { Owners::Real } else { Owners::Squashed };
    let unpacked = Unpacked::of(image, owners, announce)
        .with_context(|| format!("cannot unpack the image {:?}", image.name))?;
    config.lowers.push(unpacked.root.clone());
    Ok(kernel::mount(&config, mountpoint)?)
}

/// Takes back `keep_owners`, which the kernel cannot follow.
fn drop_stored_owners(config: &mut Config) -> Result<()> {
    for (map, table) in [(&mut config.users, "uid_map"), (&mut config.groups, "gid_map")] {
        map.squash.take_if(|id| Some(*id) == only_id(table));
    }
    let (Some(kind), Some(upper)) = (config.stat_override.take(), &config.upper) else {
        return Ok(());
    };
    let key = OsStr::new(kind.key());
    match rustix::fs::getxattr(upper, key, &mut [0; 256]) {
        Err(Errno::NODATA | Errno::NOTSUP) => return Ok(()),
        found => found?,
    };
    ensure!(
        fs::read_dir(upper)?.next().is_none(),
        "the upper layer {upper:?} keeps owners in attributes, which kernel overlayfs does not \
         read; use the fuse backend"
    );
    rustix::fs::removexattr(upper, key)?;
    // Or the root's new owner would count as a change.
    Ok(Bases::bind(config)?)
}
