//! Making the nodes follow a name that has changed in a lower folder, while requests go on.
//!
//! A directory follows its name. So does a file, unless the server has it open: then it stays the
//! old file for those who have it open too, and the name gets a new node.

use std::ffi::OsStr;
use std::sync::Arc;

use plyfs_host::Object;
use plyfs_layer_index::markers::{OPAQUE, REDIRECT};
use plyfs_layer_index::{Entry, Metadata, Result};
use rustix::io::Errno;

use crate::inode::{Anchor, Backing, Layer, Node, Place, Watch};
use crate::tree::Tree;
use crate::tree::locking::Dir;
use crate::tree::stale::Stale;

/// What is known of a name, beyond what comparing versions shows. Times are coarse, and inode
/// numbers are used again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    None,
    /// The client may have been given attributes from before a change that was acted on.
    Overtaken,
    Edited,
    /// It was created, deleted or moved.
    Renamed,
}

impl Evidence {
    pub(super) fn on_second_look(self) -> Self {
        Self::Overtaken
    }
}

impl Tree {
    pub(super) fn list_again(&self, dir: &Node) {
        dir.keep_positions();
        let mut state = dir.state();
        let unlisted = state.lower().and_then(|lower| lower.beneath(0));
        state.set_lower(unlisted);
        drop(state);
        self.report(dir, Stale::Listing);
    }

    /// Looks up `name` again, if it is in use. No directory may be locked.
    pub(super) fn recheck(&self, parent: &Arc<Node>, name: &OsStr, evidence: Evidence) {
        self.recheck_all_in(Vec::from_iter(self.recheck_alone(parent, name, evidence)));
    }

    /// For directories in which anything may have changed.
    pub(super) fn recheck_all_in(&self, mut pending: Vec<Arc<Node>>) {
        while let Some(dir) = pending.pop() {
            self.list_again(&dir);
            // Locking waits for the lookups that began in its former lower part.
            let lower = self.lock([&dir]).and_then(|locked| Ok(locked.dir(&dir)?.lower.clone()));
            for (name, _) in dir.known_children() {
                pending.extend(self.recheck_alone(&dir, &name, Evidence::None));
            }
            let report_names = |lower: Entry| {
                let names = self.index.names(&lower, 0)?.map(|(_, name)| name);
                let unknown = names.filter(|name| dir.known_child(name).is_none());
                unknown.for_each(|name| self.report(&dir, Stale::Absence(name)));
                Ok(())
            };
            if let Err(error) = lower.and_then(|lower| lower.map_or(Ok(()), report_names)) {
                tracing::debug!("cannot list {:?} again: {error}", dir.path());
            }
        }
    }

    /// Returns the node if it is a directory that now has another lower part. What cannot be looked
    /// up stays as it was, and whoever uses it meets the error.
    fn recheck_alone(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        evidence: Evidence,
    ) -> Option<Arc<Node>> {
        let node = parent.known_child(name).filter(|node| node.is_dir() || !node.has_upper())?;
        let is_rebound = self.reading(parent, |dir| {
            if !node.is_at(parent, name) {
                return Ok(false);
            }
            let fresh = match self.find_lower(dir, name) {
                // The directory itself has gone.
                Err(error) if error.is(Errno::NOENT) || error.is(Errno::NOTDIR) => None,
                found => found?.filter(|(_, real)| real.kind == node.kind),
            };
            match node.is_dir() {
                true => self.rebind_dir(dir, name, &node, fresh.map(|(entry, _)| entry), evidence),
                false => self.rebind_file(dir, name, &node, fresh, evidence).map(|()| false),
            }
        });
        let failed = |error: &_| tracing::debug!("cannot look up {:?} again: {error}", node.path());
        is_rebound.inspect_err(failed).ok()?.then_some(node)
    }

    fn rebind_dir(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
        node: &Arc<Node>,
        fresh: Option<Entry>,
        evidence: Evidence,
    ) -> Result<bool> {
        let old = node.visible_lower();
        let is_same = match (&old, &fresh) {
            (Some(old), Some(fresh)) => evidence < Evidence::Renamed && old.has_parts_of(fresh),
            (old, fresh) => old.is_none() && fresh.is_none(),
        };
        if is_same {
            if evidence > Evidence::None {
                self.report(node, Stale::Attributes);
            }
            return Ok(false);
        }
        if node.has_upper() {
            let object = Object::At(dir.writable()?, name);
            let marker = |marker| self.upper()?.marker(object, marker);
            if marker(OPAQUE)?.is_some_and(|value| value == b"y") || marker(REDIRECT)?.is_some() {
                return Ok(false);
            }
        } else if fresh.is_none() {
            self.displace(dir.node, name, node, None);
            return Ok(true);
        }
        node.keep_positions();
        let mut state = node.state();
        match state.upper_file() {
            Some(&mut upper) => state.set_backing(upper.over(fresh)),
            None => state.set_lower(fresh),
        }
        drop(state);
        *node.directory()?.watch.lock() = Watch::NotYet;
        self.inodes.expect_reuse();
        Ok(true)
    }

    fn rebind_file(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
        node: &Arc<Node>,
        fresh: Option<(Entry, Metadata)>,
        evidence: Evidence,
    ) -> Result<()> {
        let (Some(live), Some(old)) = (&self.live, self.lower_only(node)) else { return Ok(()) };
        let open = old.is_pinned().then(|| self.index.version_now(&old)).transpose()?;
        let version = fresh.as_ref().and_then(|(entry, _)| entry.version());
        let is_same_file = fresh.is_some()
            && open.or(old.version()).map(|it| it.file) == version.map(|it| it.file);
        if is_same_file && version == old.version() && evidence < Evidence::Edited {
            if evidence > Evidence::None {
                self.report(node, Stale::Attributes);
            }
            return Ok(());
        }
        let copying = live.copying.lock();
        if copying.iter().any(|other| Arc::ptr_eq(other, node)) || !node.is_at(dir.node, name) {
            return Ok(());
        }
        let kept = if is_same_file { None } else { self.without_name(node) };
        let Some((entry, real)) = fresh.filter(|_| kept.is_none()) else {
            self.displace(dir.node, name, node, kept);
            return Ok(());
        };
        let mut state = node.state();
        let entry = match (state.lower(), version) {
            (Some(old), Some(version)) if is_same_file && old.is_pinned() => {
                old.in_version(version)
            }
            _ => entry,
        };
        // A copy-up may have ended since `old` was read.
        if !state.has_upper() {
            state.set_backing(Backing::Lower {
                entry: Some(entry),
                hard_linked: real.is_hard_linked(),
            });
        }
        if !is_same_file {
            state.close(Layer::Lower);
        }
        drop((state, copying));
        self.report(node, Stale::Data);
        Ok(())
    }

    /// Takes its name from a node that has no upper part. A file stays usable if it is `kept`.
    pub(super) fn displace(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        node: &Arc<Node>,
        kept: Option<Entry>,
    ) {
        let place = Place { parent: parent.clone(), name: name.into() };
        parent.disown(name, node, kept.is_some().then_some(Anchor::Displaced(place)));
        self.inodes.retire_number(node);
        self.inodes.expect_reuse();
        if node.is_removed() && !node.is_dir() {
            node.state().set_lower(kept);
        }
        self.report(parent, Stale::Name(name));
    }
}
