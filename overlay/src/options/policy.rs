//! What the options ask of the engine.

use plyfs_layer_index::{Namespace, Result, Rules};

use super::client_ids::User;
use super::id_map::Ids;
use super::sys::is_real_root;
use super::{Config, RedirectDir};
use crate::sys;

/// How a directory that has lower entries is renamed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DirRename {
    CopySubtree,
    Redirect,
    Refuse,
}

pub(crate) struct Policy {
    pub(crate) read_only: bool,
    pub(crate) index: bool,
    pub(crate) crosses_mounts: bool,
    pub(crate) dir_rename: DirRename,
    pub(crate) real_root: bool,
    pub(crate) ids: Ids,
    /// Set if the client cannot name all ids.
    pub(crate) user: Option<User>,
    pub(crate) static_nlink: bool,
    pub(crate) no_acl: bool,
    pub(crate) no_xattrs: bool,
}

impl Policy {
    pub(crate) fn of(config: &Config) -> Result<Self> {
        Ok(Self {
            read_only: config.flags.read_only,
            index: config.index,
            crosses_mounts: config.crosses_mounts,
            dir_rename: match config.redirect_dir {
                None => DirRename::CopySubtree,
                Some(RedirectDir::On) => DirRename::Redirect,
                Some(_) => DirRename::Refuse,
            },
            real_root: is_real_root(),
            ids: Ids { users: config.users.clone(), groups: config.groups.clone() },
            user: User::of(config.client_ids)?,
            static_nlink: config.static_nlink,
            no_acl: config.no_acl,
            no_xattrs: config.no_xattrs,
        })
    }
}

pub(crate) fn rules_for(config: &Config) -> Rules {
    let mut rules = Rules::default();
    rules.namespace = if config.user_xattr { Namespace::User } else { Namespace::Trusted };
    rules.metacopy = config.metacopy;
    rules.oci_whiteouts = config.oci_whiteouts;
    rules.stat_override = config.stat_override;
    rules.stored_owners = config.user_xattr && !is_real_root();
    rules.follow_redirects = match config.redirect_dir {
        Some(RedirectDir::On | RedirectDir::Follow) => true,
        Some(RedirectDir::NoFollow) => false,
        Some(RedirectDir::Off) => !config.user_xattr && sys::kernel_always_follows_redirects(),
        // Any owner of a directory can write a user attribute, and so aim it at what they may not read.
        None => !config.user_xattr,
    };
    rules
}
