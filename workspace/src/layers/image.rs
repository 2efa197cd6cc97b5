//! An image as the bottom layer: whose its files are.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::Result;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{Index, Layers, Rules};
use plyfs_overlay::{Config, Metadata, StatOverride, is_real_root};
use rustix::fs::XattrFlags;

/// The attributes of the root of the lower layers.
pub(crate) fn root_of(config: &Config) -> Result<Metadata> {
    let (mut layers, mut rules) = (Layers::default(), Rules::default());
    layers.folders.extend(config.lowers.first().cloned());
    (layers.image, rules.stat_override) = (config.image.clone(), config.stat_override);
    let tree = Index::open(&layers, rules, 8)?;
    Ok(tree.metadata(&tree.root())?)
}

/// Lets a server that is not real root keep an image's owners.
pub fn keep_owners(config: &mut Config) {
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
pub fn only_id(table: &str) -> Option<u32> {
    let text = fs::read_to_string(Path::new("/proc/self").join(table)).ok()?;
    match *text.split_whitespace().collect::<Vec<_>>() {
        [inside, _, "1"] => inside.parse().ok(),
        _ => None,
    }
}

/// Removes the ACLs that the new `folder` has from a folder of the host, and would hand on.
pub(crate) fn disinherit(folder: &Path) -> Result<()> {
    #[cfg(target_os = "linux")]
    for key in ["system.posix_acl_default", "system.posix_acl_access"] {
        match rustix::fs::removexattr(folder, key) {
            Err(rustix::io::Errno::NODATA | rustix::io::Errno::NOTSUP) => {}
            removed => removed?,
        }
    }
    // Nor may it hand on its group.
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o755))?)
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
