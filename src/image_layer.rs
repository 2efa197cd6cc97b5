//! An image as the bottom layer: whose its files are, and how the kernel backend gets at it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plyfs_image_store::Unpacked;
use plyfs_kernel_overlay::{self as kernel, Claim, ImageLower};
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Index, Layers, Rules};
use plyfs_overlay::{Config, ImageFiles, Metadata, StatOverride, is_real_root};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::output;

/// The image's own tree.
pub(crate) fn open(image: &ImageFiles) -> Result<Index> {
    let mut layers = Layers::default();
    layers.image = Some(image.clone());
    Ok(Index::open(&layers, Rules::default(), 8)?)
}

/// The attributes of the root of the lower layers.
pub(crate) fn root_of(config: &Config) -> Result<Metadata> {
    let (mut layers, mut rules) = (Layers::default(), Rules::default());
    layers.folders.extend(config.lowers.first().cloned());
    (layers.image, rules.stat_override) = (config.image.clone(), config.stat_override);
    let tree = Index::open(&layers, rules, 8)?;
    Ok(tree.metadata(&tree.root())?)
}

/// Lets a server that is not real root keep an image's owners.
pub(crate) fn keep_owners(config: &mut Config) {
    if config.image.is_none() || is_real_root() {
        return;
    }
    config.stat_override.get_or_insert(StatOverride::Containers);
    // The kernel lets nobody change a file whose owner the namespace lacks.
    for (map, table) in [(&mut config.users, "uid_map"), (&mut config.groups, "gid_map")] {
        if map.is_identity() {
            map.squash = only_id(table);
        }
    }
}

/// The id that this user namespace has, if it has just one.
fn only_id(table: &str) -> Option<u32> {
    let text = fs::read_to_string(Path::new("/proc/self").join(table)).ok()?;
    match *text.split_whitespace().collect::<Vec<_>>() {
        [inside, _, "1"] => inside.parse().ok(),
        _ => None,
    }
}

/// Makes the new `folder` of a layer show with the owner and mode of `model`.
pub(crate) fn resemble(folder: &Path, model: &Metadata, config: &Config) -> Result<()> {
    let mut permissions = model.permissions;
    match config.stat_override {
        Some(kind) => {
            let text = StoredStat::of(model).to_string();
            rustix::fs::setxattr(folder, kind.key(), text.as_bytes(), XattrFlags::empty())?;
            permissions = permissions & 0o1777 | 0o700;
        }
        None => chown(folder, Some(model.uid), Some(model.gid))?,
    }
    Ok(fs::set_permissions(folder, Permissions::from_mode(permissions))?)
}

/// Mounts kernel overlayfs over `image`: from its EROFS files if possible, or else unpacked.
pub(crate) fn mount_kernel(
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
    let reason = match is_real_root().then(|| ImageLower::mount(image, &avoided)) {
        Some(Ok(lower)) => {
            config.lowers.push(lower.root().into());
            return Ok(kernel::mount(&config, mountpoint)?);
        }
        Some(Err(error)) => format!("the kernel cannot mount its EROFS files: {error}"),
        None => "only root may mount its EROFS files; its files will all be yours".into(),
    };
    let announce = || output::note(format_args!("unpacking {:?} once, as {reason}", image.name));
    let unpacked = Unpacked::of(image, is_real_root(), announce)
        .with_context(|| format!("cannot unpack the image {:?}", image.name))?;
    config.lowers.push(unpacked.root.clone());
    Ok(kernel::mount(&config, mountpoint)?)
}

/// Takes back [`keep_owners`], which the kernel cannot follow.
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
    Ok(rustix::fs::removexattr(upper, key)?)
}
