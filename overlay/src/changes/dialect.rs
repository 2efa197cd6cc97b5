//! Finding out with which options an upper layer was written.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plyfs_layer_index::host::{Handle, Object};
use plyfs_layer_index::markers::{METACOPY, OWNER, REDIRECT};
use plyfs_layer_index::{Error, Metadata, Namespace, Result};
use rustix::io::Errno;

use crate::{Config, RedirectDir, is_real_root};

impl Config {
    /// This [checked](Config::checked) configuration, with the options that its upper layer needs
    /// to be read rightly: the namespace of its markers, redirects and metacopy. It reads the whole
    /// upper, and refuses one that this process would misread.
    pub fn as_written(&self) -> Result<Self> {
        let (mut config, Some(upper)) = (self.clone(), &self.upper) else {
            return Ok(self.clone());
        };
        let keys = attribute_names(upper)?;
        let has = |namespace: Namespace, marker| keys.contains(&namespace.key(marker));
        let starts = |prefix: &[u8]| keys.iter().any(|key| key.as_bytes().starts_with(prefix));
        let [trusted, user] =
            [Namespace::Trusted, Namespace::User].map(|space| starts(space.key("").as_bytes()));
        let refuse = |why: &str| Err(Error::because(Errno::PERM, format!("{upper:?} {why}")));
        if trusted && !user && self.user_xattr {
            return refuse("has its markers in trusted.overlay.*; leave out userxattr");
        }
        if !user && !is_real_root() && self.was_mounted_by_another(upper) {
            return refuse(
                "was mounted by another user, and only root can read trusted.overlay.*; run this as root",
            );
        }
        config.user_xattr |= user && !trusted;
        config.oci_whiteouts |= starts(b"user.fuseoverlayfs.");
        let namespace = if config.user_xattr { Namespace::User } else { Namespace::Trusted };
        if config.user_xattr && is_real_root() {
            if has(namespace, OWNER) {
                return refuse(
                    "keeps owners in attributes, which root does not believe; run this as its owner",
                );
            }
            // Their writer could aim them at what only root may read, so root must ask for them.
            return Ok(config);
        }
        config.metacopy |= has(namespace, METACOPY);
        if config.metacopy || has(namespace, REDIRECT) {
            config.redirect_dir.get_or_insert(RedirectDir::On);
        }
        Ok(config)
    }

    /// Each mount makes `work/work` anew.
    fn was_mounted_by_another(&self, upper: &Path) -> bool {
        let staging = self.work.as_ref().and_then(|work| work.join("work").metadata().ok());
        let owner = staging.or_else(|| upper.metadata().ok()).map(|found| found.uid());
        owner.is_some_and(|owner| owner != rustix::process::geteuid().as_raw())
    }
}

/// The names of all extended attributes in a layer, each once.
fn attribute_names(layer: &Path) -> Result<HashSet<OsString>> {
    let root = Handle::open_root(layer)?;
    let mut keys: HashSet<_> = Object::Open(&root).xattr_names()?.into_iter().collect();
    visit_layer(&root, |dir, path, _| {
        keys.extend(Object::At(dir, path.file_name().unwrap_or_default()).xattr_names()?);
        Ok(())
    })?;
    Ok(keys)
}

/// Calls `visit` with the directory, path and attributes of each entry of a layer, parents first.
/// It changes nothing, not even a mode that is in its way, and skips what goes away meanwhile.
pub(crate) fn visit_layer(
    root: &Handle,
    mut visit: impl FnMut(&Handle, &Path, &Metadata) -> Result<()>,
) -> Result<()> {
    let mut pending = vec![PathBuf::new()];
    while let Some(folder) = pending.pop() {
        let mut visit_entries = || -> Result<()> {
            let top = root.open_dir(".".as_ref())?;
            let dir = folder.iter().try_fold(top, |dir, name| dir.open_dir(name))?;
            let mut names = Vec::new();
            dir.list(|name| names.push(name.to_owned()))?;
            for name in names {
                let Some(metadata) = dir.metadata_of(&name)? else { continue };
                let path = folder.join(name);
                unless_gone(visit(&dir, &path, &metadata))?;
                pending.extend(metadata.is_dir().then_some(path));
            }
            Ok(())
        };
        unless_gone(visit_entries()).map_err(|error| {
            error.during(format_args!("cannot read {:?}", Path::new(".").join(&folder)))
        })?;
    }
    Ok(())
}

fn unless_gone(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.is(Errno::NOENT) || error.is(Errno::XDEV) => Ok(()),
        other => other,
    }
}
