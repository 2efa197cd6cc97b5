//! Finding which users and groups a layer's files really name.

use std::path::Path;

use plyfs_host::{Handle, Object};
use plyfs_layer_index::Result;

use crate::posix::acl;
use crate::upper::visit_layer;

/// Tells `user` and `group` each id that owns an entry of `layer` or is in its ACLs.
#[doc(hidden)]
pub fn visit_ids(layer: &Path, user: &dyn Fn(u32), group: &dyn Fn(u32)) -> Result<()> {
    let seen_by = |visit: &dyn Fn(u32), id| {
        visit(id);
        id
    };
    visit_layer(&Handle::open_root(layer)?, |(dir, name), _, metadata| {
        user(metadata.uid);
        group(metadata.gid);
        let object = Object::At(dir, name);
        for key in object.xattr_names()?.iter().filter(|key| acl::is_acl(key)) {
            let mut acl = object.xattr(key)?.unwrap_or_default();
            acl::translate(&mut acl, |id| seen_by(user, id), |id| seen_by(group, id));
        }
        Ok(())
    })
}
