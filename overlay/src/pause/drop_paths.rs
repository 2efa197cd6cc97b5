//! Taking chosen paths out of the upper layer, so that the lower entries show there again.
//!
//! A directory on the way may hide the lower one. It then first gets a whiteout for each lower name,
//! which changes nothing in the view.

use std::ffi::OsStr;
use std::path::Path;

use plyfs_host::{Access, At, Handle, Object};
use plyfs_layer_index::markers::{OPAQUE, ORIGIN};
use plyfs_layer_index::{Entry, FileKind, Index, Metadata, Result};

use super::Pause;
use crate::apply::make_transparent;
use crate::changes::{Paths, imitate};
use crate::records::{Record, unless_full};
use crate::tree::Cause;
use crate::upper::Upper;
use crate::work::Shape;

/// Why entries leave the upper layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dropped {
    /// Their changes are not wanted. A deleted directory comes back for what is chosen in it.
    Discarded,
    /// The lower layers have them now, so the view stays the same.
    Applied,
}

impl Pause<'_> {
    /// Makes the upper layer need nothing of the lower entries that it hides.
    pub fn detach(&mut self) -> Result<()> {
        self.alone(|writer, _| writer.detach_upper())
    }

    /// For an overlay without sealed layers, which was [detached](Self::detach).
    pub fn drop_paths(&mut self, paths: &Paths, why: Dropped) -> Result<()> {
        let changes = self.changes()?;
        self.alone(|writer, reports| {
            let (tree, upper, applied) = (writer.tree, writer.upper, why == Dropped::Applied);
            tree.hold_upper_files(reports)?;
            let dropper = Dropper { upper, lowers: tree.index.restacked(None, 0)?, why };
            let dropped = paths.iter().try_for_each(|path| {
                let blame = format_args!("cannot drop the changes to {path:?}");
                dropper.drop_path(path).map_err(|error| error.during(blame))
            });
            dropped.and(tree.rebind(Cause::Dropped { applied }, reports))?;
            let bases = changes.records().bases.keys();
            let gone = bases.filter(|path| paths.covers(path) && !path.as_os_str().is_empty());
            let log = writer.recorder.open_log(upper);
            unless_full(log.and_then(|log| log.add(gone.map(|path| Record::Forgot(path)))))
        })
    }
}

struct Dropper<'a> {
    upper: &'a Upper,
    lowers: Index,
    why: Dropped,
}

impl Dropper<'_> {
    fn drop_path(&self, path: &Path) -> Result<()> {
        let (upper, mut dir) = (self.upper, self.upper.root().duplicate()?);
        let mut lower = Some(self.lowers.root());
        let comes_back = self.why == Dropped::Discarded && self.lowers.resolve(path)?.is_some();
        for name in path.parent().into_iter().flatten() {
            let Some(mut real) = upper.metadata_of(&dir, name)? else { return Ok(()) };
            let below = lower.map_or(Ok(None), |lower| self.lowers.lookup(&lower, name))?;
            let below = below.filter(|(entry, _)| entry.is_dir());
            let hides = match &below {
                _ if real.is_dir() => upper.markers(Object::At(&dir, name), &mut real)?.opaque,
                Some(below) if comes_back => self.bring_back((&dir, name), below).map(|()| true)?,
                _ => return Ok(()),
            };
            dir = upper.open(&dir, name, FileKind::Directory, Access::Inspect)?;
            lower = below.map(|(entry, _)| entry);
            if let Some(lower) = lower.as_ref().filter(|_| hides) {
                upper.keeping_times(&dir, || self.open_up(&dir, lower))?;
            }
        }
        let names =
            path.file_name().map_or_else(|| upper.list(&dir), |name| Ok(vec![name.into()]))?;
        names.iter().try_for_each(|name| self.remove(&dir, name))?;
        upper.sync(&dir)
    }

    /// Puts an empty directory in the place of what hides the `lower` one.
    fn bring_back(&self, at: At<'_>, (lower, metadata): &(Entry, Metadata)) -> Result<()> {
        let (staged, dir) = self.upper.work().stage(Shape::plain(FileKind::Directory))?;
        self.upper.set_marker(Object::Open(&dir), OPAQUE, b"y")?;
        imitate(&dir, (&self.lowers, lower), metadata)?;
        self.upper.replace(staged, at)
    }

    /// Lets the opaque `dir` merge with `lower`, and show what it did.
    fn open_up(&self, dir: &Handle, lower: &Entry) -> Result<()> {
        let upper = self.upper;
        // Without an origin, the kernel would list the whiteouts that a crash leaves in it.
        if upper.marker(Object::Open(dir), ORIGIN)?.is_none() {
            upper.set_marker(Object::Open(dir), ORIGIN, b"")?;
        }
        for (_, name) in self.lowers.names(lower, 0)? {
            match upper.metadata_of(dir, name)? {
                None => upper.add_whiteout((dir, name))?,
                Some(real) if real.is_dir() => {
                    upper.set_marker(Object::At(dir, name), OPAQUE, b"y")?
                }
                Some(_) => {}
            }
        }
        upper.sync(dir)?;
        make_transparent(upper, Object::Open(dir))?;
        upper.expect_whiteout(dir)
    }

    fn remove(&self, dir: &Handle, name: &OsStr) -> Result<()> {
        match self.upper.metadata_of(dir, name)? {
            None => Ok(()),
            Some(real) if real.is_dir() => self.upper.evict((dir, name)),
            Some(real) => self.upper.remove((dir, name), real.kind),
        }
    }
}
