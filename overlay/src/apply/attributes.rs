//! The attributes that an applied entry takes along, and the markers that it leaves behind.

use std::ffi::{OsStr, OsString};

use plyfs_host::{Handle, Object};
use plyfs_layer_index::markers::{OPAQUE, OWNER};
use plyfs_layer_index::oci_markers::OPAQUE_KEYS;
use plyfs_layer_index::stored_stat::StoredStat;
use plyfs_layer_index::{FileKind, Metadata, Result, Rules, StatOverride};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::phases::{Apply, OpenSite};
use super::temporary::opened_mode;
use super::tree::Item;
use crate::posix::{SETGID, SETUID, acl};
use crate::records::{belongs_to_place, is_unknown_id};
use crate::sys;
use crate::upper::Upper;

/// What a copy may get from its place.
#[derive(Clone, Copy)]
pub(super) struct Inherited {
    /// As for a [site](super::sites::Site::wrong_group).
    pub(super) wrong_group: Option<u32>,
    /// The entry that it replaces.
    pub(super) old: Option<Metadata>,
}

fn is_opaque_key(rules: &Rules, key: &OsStr) -> bool {
    key == rules.namespace.key(OPAQUE)
        || rules.oci_whiteouts && OPAQUE_KEYS.iter().any(|it| key == *it)
}

fn remove_xattrs(upper: &Upper, object: Object<'_>, goes: impl Fn(&OsStr) -> bool) -> Result<()> {
    for key in
        upper.as_owner(&[object], || Ok(object.xattr_names()?))?.iter().filter(|key| goes(key))
    {
        upper.as_owner(&[object], || Ok(object.remove_xattr(key)?))?;
    }
    Ok(())
}

pub(super) fn drop_markers(upper: &Upper, object: Object<'_>, stays_opaque: bool) -> Result<()> {
    let rules = upper.rules();
    let goes = |key: &OsStr| {
        rules.shown_name(key).is_none() && !(stays_opaque && is_opaque_key(rules, key))
    };
    remove_xattrs(upper, object, goes)
}

/// Lets an opaque upper directory merge again.
pub(crate) fn make_transparent(upper: &Upper, dir: Object<'_>) -> Result<()> {
    remove_xattrs(upper, dir, |key| is_opaque_key(upper.rules(), key))
}

impl Apply<'_> {
    /// In this order, because a new owner clears setuid bits and capabilities.
    pub(super) fn give_attributes(
        &self,
        (file, item): (&Handle, &Item),
        copy: &Handle,
        Inherited { wrong_group, old }: Inherited,
    ) -> Result<()> {
        let (mut wanted, present) = (item.shown, copy.metadata()?);
        let is_overridden = item.has_stored_stat && self.upper.rules().stat_override.is_some();
        if is_overridden {
            (wanted.uid, wanted.gid) = (item.real.uid, item.real.gid);
        }
        if wrong_group == Some(wanted.gid) {
            wanted.gid = present.gid;
            wanted.permissions |= present.permissions & SETGID;
        }
        let known = old.unwrap_or(present);
        let or_known = |id, known| if is_unknown_id(id) { known } else { id };
        (wanted.uid, wanted.gid) =
            (or_known(wanted.uid, known.uid), or_known(wanted.gid, known.gid));
        let owner = self.give_owner(copy, &present, (wanted.uid, wanted.gid))?;
        // It must not run as someone whom its maker did not mean.
        if !wanted.is_dir() {
            wanted.permissions &= !if owner.0 == item.shown.uid { 0 } else { SETUID };
            wanted.permissions &= !if owner.1 == item.shown.gid { 0 } else { SETGID };
        }
        if item.shown.kind == item.real.kind {
            copy_xattrs(self.upper, (file, copy), |_| true)?;
        }
        if is_overridden && self.needs_override(&item.shown, &item.real) {
            wanted.permissions = item.real.permissions;
            self.set_override(copy, &item.shown)?;
        }
        if wanted.kind != FileKind::Symlink && copy.metadata()?.permissions != wanted.permissions {
            copy.set_permissions(wanted.permissions)?;
        }
        Ok(sys::restore_times(copy, &item.real)?)
    }

    /// Returns the owner and group that `file` has then. A plain user can give only their own groups.
    fn give_owner(
        &self,
        file: &Handle,
        present: &Metadata,
        (uid, gid): (u32, u32),
    ) -> Result<(u32, u32)> {
        let give = |present, wanted, how: &dyn Fn() -> rustix::io::Result<()>| match if present
            == wanted
        {
            Ok(())
        } else {
            how()
        } {
            Err(Errno::PERM | Errno::INVAL) if !self.writer.tree.policy.real_root => Ok(present),
            given => given.map(|()| wanted),
        };
        let gid = give(present.gid, gid, &|| file.set_owner(None, Some(gid)))?;
        Ok((give(present.uid, uid, &|| file.set_owner(Some(uid), None))?, gid))
    }

    /// Whether only the attribute of container tools can say whose a file or directory is. The root of
    /// a rootless container is the user, though a mount in use must go on showing the same.
    fn needs_override(&self, shown: &Metadata, real: &Metadata) -> bool {
        let is_user = |id, own| id == own || id == 0 && !self.writer.tree.inodes.has_client();
        matches!(shown.kind, FileKind::File | FileKind::Directory)
            && !(is_user(shown.uid, real.uid) && is_user(shown.gid, real.gid))
    }

    fn set_override(&self, file: &Handle, shown: &Metadata) -> Result<()> {
        let kind = self.upper.rules().stat_override.ok_or(Errno::INVAL)?;
        let text = StoredStat::of(shown).to_string();
        Ok(Object::Open(file).set_xattr(
            kind.key().as_ref(),
            text.as_bytes(),
            XattrFlags::empty(),
        )?)
    }

    /// Gives a lower directory those attributes that the view changed. The others stay its own.
    pub(super) fn update_directory(&self, place: &OpenSite<'_>, has_actions: bool) -> Result<()> {
        let (upper, OpenSite { site, dirs: (from, to), .. }) = (self.upper, place);
        let (edits, mut shown, rules) = (site.edits, site.from, upper.rules());
        upper.markers(Object::Open(from), &mut shown)?;
        let mut mode = edits.mode.then_some(shown.permissions);
        let is_stored = |key: &OsStr| {
            key == rules.namespace.key(OWNER)
                || rules.stat_override.is_some()
                    && StatOverride::ALL.iter().any(|it| key == it.key())
        };
        if edits.mode || edits.user || edits.group {
            let has_override = Object::Open(to).xattr_names()?.iter().any(|key| is_stored(key));
            if rules.stat_override.is_none() {
                remove_xattrs(upper, Object::Open(to), is_stored)?;
                let uid = if edits.user { shown.uid } else { site.to.uid };
                self.give_owner(
                    to,
                    &site.to,
                    (uid, if edits.group { shown.gid } else { site.to.gid }),
                )?;
            } else if has_override || self.needs_override(&shown, &site.from) {
                self.set_override(to, &shown)?;
                mode = Some(site.from.permissions);
            }
        }
        if edits.xattrs {
            copy_xattrs(upper, (from, to), |key| !edits.was_made || acl::is_acl(key))?;
        }
        let was_opened = has_actions && opened_mode(&site.to).is_some();
        if let Some(mode) = mode.or(was_opened.then_some(site.to.permissions)) {
            to.set_permissions(mode)?;
        }
        if !edits.time && site.from.mtime != site.to.mtime {
            return Ok(());
        }
        match sys::restore_times(to, &site.from) {
            // Only its owner may, and the time of a directory is no reason to stop.
            Err(Errno::PERM | Errno::ROFS) => Ok(()),
            other => Ok(other?),
        }
    }
}

/// Of those that `from` lacks, `to` loses the ones that `may_go`.
fn copy_xattrs(
    upper: &Upper,
    (from, to): (&Handle, &Handle),
    may_go: impl Fn(&OsStr) -> bool,
) -> Result<()> {
    let (from, to) = (Object::Open(from), Object::Open(to));
    let is_copied =
        |key: &OsString| upper.rules().shown_name(key).is_some() && !belongs_to_place(key);
    let mut keys: Vec<_> = from.xattr_names()?.into_iter().filter(is_copied).collect();
    // An access ACL sets the mode, which may forbid the other attributes.
    keys.sort_by_key(|key| key == acl::ACCESS);
    let present = to.xattr_names()?;
    for key in present.iter().filter(|key| is_copied(key) && may_go(key) && !keys.contains(key)) {
        upper.as_owner(&[to], || Ok(to.remove_xattr(key)?))?;
    }
    for key in keys {
        let Some(value) = upper.as_owner(&[from], || Ok(from.xattr(&key)?))? else { continue };
        upper.as_owner(&[to], || {
            if !present.contains(&key) || to.xattr(&key)?.as_ref() != Some(&value) {
                to.set_xattr(&key, &value, XattrFlags::empty())?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
