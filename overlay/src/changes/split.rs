//! Taking one folder's changes out of an upper layer over `/`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plyfs_host::{Handle, Object, Rename};
use plyfs_layer_index::Result;
use plyfs_layer_index::markers::{Markers, SOURCE};
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::bases::{Bases, open};
use crate::options::Config;
use crate::records::{Record, Records};
use crate::sys;
use crate::tree::source_path;
use crate::upper::visit_layer;

impl Bases {
    /// The upper of `whole`, which lies over `/`, has been moved or copied to the
    /// [outside](Config::outside) layer of `config`. This gives the empty upper of `config` the part
    /// that lies over its lower, and both layers their records.
    pub fn split(whole: &Config, config: &Config) -> Result<()> {
        let outside = config.outside().as_ref().map(Self::of).transpose()?.flatten();
        let (Some(outside), Some(work), Some(upper)) = (outside, &whole.work, &config.upper) else {
            return Err(Errno::INVAL.into());
        };
        let records = Records::read(&outside.upper, &open(work)?)?;
        let inner = config.lowers.first().and_then(|top| top.strip_prefix("/").ok());
        // A redirect would lead out of the layer.
        let inner = inner.filter(|_| whole.redirect_dir.is_none() && !whole.metacopy);
        let moved = inner.map_or(Ok(false), |inner| outside.move_out(inner, upper))?;
        let inner = inner.filter(|_| moved);
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for path in records.bases.keys() {
            match inner.and_then(|inner| path.strip_prefix(inner).ok()) {
                Some(rest) => ours.extend(records.about(path, rest)),
                None => theirs.extend(records.about(path, path)),
            }
        }
        let times = [records.started.map(Record::Served), records.unsettled.map(Record::Begun)];
        let times = times.into_iter().flatten();
        if let Some((inner, folder)) = inner.zip(Self::of(config)?) {
            folder.restart()?.add(times.clone().chain(ours))?;
            folder.shorten_sources(inner)?;
        }
        outside.restart()?.add(times.chain(theirs))
    }

    /// Puts the upper directory `inner` in the place of `to`, if it merges with the real one.
    fn move_out(&self, inner: &Path, to: &Path) -> Result<bool> {
        let (Some(name), Some(home), Some(new_name)) =
            (inner.file_name(), to.parent(), to.file_name())
        else {
            return Ok(false);
        };
        let (mut parent, mut dir) = (None::<Handle>, self.upper.duplicate()?);
        for name in inner {
            let Some(mut found) = dir.metadata_of(name)?.filter(|found| found.is_dir()) else {
                return Ok(false);
            };
            if Markers::read(Object::At(&dir, name), &mut found, &self.rules)?.opaque {
                return Ok(false);
            }
            let below = dir.open_dir(name)?;
            parent = Some(std::mem::replace(&mut dir, below));
        }
        let Some(parent) = parent else { return Ok(false) };
        let before = parent.metadata()?;
        parent.rename(name, (&open(home)?, new_name), Rename::Replace)?;
        sys::restore_times(&parent, &before)?;
        Ok(true)
    }

    /// Copies name their sources by paths from the root, which is now `inner`.
    fn shorten_sources(&self, inner: &Path) -> Result<()> {
        let (key, prefix) = (self.rules.namespace.key(SOURCE), Path::new("/").join(inner));
        visit_layer(&self.upper, |(dir, name), _, real| {
            let object = Object::At(dir, name);
            if !object.xattr_names()?.contains(&key) {
                return Ok(());
            }
            let value = object.xattr(&key)?.unwrap_or_default();
            let Some(path) = source_path(&value, real) else { return Ok(()) };
            let new = Path::new(OsStr::from_bytes(path)).strip_prefix(&prefix).ok().map(|rest| {
                [&value[..value.len() - path.len()], b"/", rest.as_os_str().as_bytes()].concat()
            });
            // A user attribute needs the right to write.
            let file = dir.open(name, plyfs_host::Access::Inspect)?;
            let is_read_only = real.permissions & 0o200 == 0;
            if is_read_only {
                file.set_permissions(real.permissions | 0o200)?;
            }
            let changed = match new {
                Some(value) => object.set_xattr(&key, &value, XattrFlags::empty()),
                None => object.remove_xattr(&key).map(drop),
            };
            if is_read_only {
                file.set_permissions(real.permissions)?;
            }
            Ok(changed?)
        })
    }
}
