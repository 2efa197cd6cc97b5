//! Finding out with which options an upper layer was written.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::markers::{METACOPY, OWNER, REDIRECT};
use plyfs_layer_index::{Error, Namespace, Result};
use rustix::io::Errno;

use crate::options::{Config, RedirectDir, is_real_root, staging_folder};
use crate::upper::visit_layer;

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
        if !user && !is_real_root() && self.was_mounted_by_another(upper)? {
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

    fn was_mounted_by_another(&self, upper: &Path) -> Result<bool> {
        let staging = self.work.as_deref().map(|work| Ok(staging_folder(work).metadata()?));
        let hidden = [Errno::NOENT, Errno::NOTDIR, Errno::ACCESS];
        let owner = match staging.unwrap_or(Result::Err(Errno::NOENT.into())) {
            Err(error) if hidden.iter().any(|&errno| error.is(errno)) => upper.metadata()?,
            other => other?,
        };
        Ok(owner.uid() != rustix::process::geteuid().as_raw())
    }
}

/// The names of all extended attributes in a layer, each once.
fn attribute_names(layer: &Path) -> Result<HashSet<OsString>> {
    let root = Handle::open_root(layer)?;
    let mut keys: HashSet<_> = Object::Open(&root).xattr_names()?.into_iter().collect();
    visit_layer(&root, |(dir, name), _, _| {
        keys.extend(Object::At(dir, name).xattr_names()?);
        Ok(())
    })?;
    Ok(keys)
}
