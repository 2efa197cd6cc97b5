//! Binding the nodes that are in use to layers that have changed under them.

use std::ffi::OsStr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_layer_index::{Metadata, Result, Timestamp};
use rustix::io::Errno;

use super::Tree;
use super::locking::Dir;
use super::lookup::Slot;
use super::stale::Stale;
use crate::inode::{Layer, Node};
use crate::sys::catch_panic;

#[derive(Clone, Copy)]
pub(crate) enum Cause {
    /// Files have moved between layers, and the merged view is as it was.
    Applied,
    /// Some entries have left the upper layer. The lower layers have them now if they were `applied`.
    Dropped { applied: bool },
    /// Anything in the lower layers may have changed after this time.
    ChangedSince(Timestamp),
}

/// What the client must be told, once its requests can be answered again.
#[derive(Default)]
pub(crate) struct Reports {
    pub(super) nodes: Vec<(Arc<Node>, Stale<'static>)>,
    pub(super) names: Vec<(Arc<Node>, Box<OsStr>)>,
    /// Held only so that they are bound anew.
    moving: Vec<Arc<Node>>,
}

impl Tree {
    /// Runs `work` alone. The client is told afterwards, since it may need a request answered first.
    pub(crate) fn while_frozen<T>(&self, work: impl FnOnce(&mut Reports) -> T) -> T {
        let (held, mut reports) = (self.freezer.freeze_all(), Reports::default());
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut reports)));
        // Files may have moved, and their nodes must not go on writing to them.
        if outcome.is_err()
            && let Err(error) = catch_panic(|| self.rebind(Cause::Applied, &mut reports))
        {
            tracing::error!("files in use may fail until the next refresh: {error}");
            self.close_named_files();
        }
        drop(held);
        self.report_all(reports);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// No request may be held back.
    pub(crate) fn report_all(&self, reports: Reports) {
        for (dir, name) in reports.names {
            self.report(&dir, Stale::Name(&name));
        }
        for (node, stale) in reports.nodes {
            self.report(&node, stale);
        }
    }

    /// Gives each upper file a node with all its names, before the files move to a lower layer. What
    /// only the upper layer can say of them, their numbers and their links, then lives on in the nodes.
    pub(crate) fn hold_upper_files(&self, reports: &mut Reports) -> Result<()> {
        // A mount has an observer even before its first lookup.
        let is_in_use = self.inodes.has_client() || self.observer.get().is_some();
        let mut pending = Vec::from_iter(is_in_use.then(|| self.root.clone()));
        while let Some(dir) = pending.pop() {
            for name in self.reading(&dir, |dir| self.names_in_upper(dir))? {
                let Some(child) = self.child(&dir, &name)? else { continue };
                pending.extend(child.is_dir().then(|| child.clone()));
                reports.moving.push(child);
            }
        }
        Ok(())
    }

    /// No request may be running.
    pub(crate) fn rebind(&self, cause: Cause, reports: &mut Reports) -> Result<()> {
        self.index.refresh();
        self.inodes.expect_reuse();
        let linked =
            self.inodes.links.keep_only_removed(|node, file| match self.real_metadata(node) {
                Ok(copy) => (copy.filesystem, copy.ino) == file,
                Err(error) => {
                    tracing::warn!("cannot look at a removed file: {error}");
                    true
                }
            });
        self.root.keep_positions();
        self.root.state().set_lower(Some(self.index.root()));
        let (mut pending, mut shared, mut outcome) = (vec![self.root.clone()], Vec::new(), Ok(()));
        while let Some(node) = pending.pop() {
            reports.nodes.push((node.clone(), Stale::Listing));
            // A directory that cannot be read must not keep the others stale.
            let read = self.reading(&node, |dir| {
                for (name, child) in node.known_children() {
                    match self.rebind_child(dir, &name, &child, cause, reports) {
                        Ok(Some(_)) if child.is_dir() => pending.push(child),
                        Ok(Some(real)) if real.is_hard_linked() => shared.push((real, child)),
                        Ok(Some(_)) => {}
                        Ok(None) => reports.names.push((node.clone(), (*name).into())),
                        Err(error) if outcome.is_ok() => {
                            let path = child.path();
                            outcome = Err(error.during(format_args!("cannot look up {path:?}")));
                        }
                        Err(_) => {}
                    }
                }
                self.report_new_names(dir, cause, reports)
            });
            outcome = outcome.and(read);
        }
        for (real, node) in
            shared.into_iter().filter(|(_, node)| self.policy.index || node.has_upper())
        {
            self.inodes.links.share(&real, node);
        }
        if outcome.is_err() {
            self.inodes.links.restore(linked);
            self.close_named_files();
        }
        outcome
    }

    /// The descriptor of a node that was not bound anew may be that of a file in a lower layer by now.
    fn close_named_files(&self) {
        for node in self.inodes.all() {
            let mut state = node.state();
            if !state.places.is_empty() {
                state.close(Layer::Upper);
            }
        }
    }

    /// Returns the attributes of the real file, unless the name is no longer that of `node`.
    fn rebind_child(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
        node: &Arc<Node>,
        cause: Cause,
        reports: &mut Reports,
    ) -> Result<Option<Metadata>> {
        let ino = node.state().ino;
        let old_ino = self.inodes.own_number(node, ino).unwrap_or(ino);
        let had_upper = node.has_upper();
        dir.node.forget_child(name, &**node);
        let found = match self.find(dir, name) {
            Ok(Slot::Taken(fresh, Some(real))) => Some((fresh, real)),
            Ok(_) => None,
            Err(error) => {
                dir.node.remember_child(name, node);
                return Err(error);
            }
        };
        let found = found.filter(|(fresh, _)| {
            let follows_name = match cause {
                _ if node.is_dir() => true,
                // Another name of it may have stayed in the upper layer.
                Cause::Dropped { applied } if had_upper && !fresh.has_upper() => {
                    applied && node.state().places.len() == 1
                }
                _ => had_upper || matches!(cause, Cause::Applied) || fresh.state().ino == old_ino,
            };
            fresh.kind == node.kind && follows_name
        });
        let Some((fresh, real)) = found else {
            dir.node.disown(name, node, None);
            self.inodes.retire_number(node);
            // A lower entry is reached by its name, which is now another file's or nobody's.
            if node.is_removed() && !node.is_dir() && !had_upper {
                node.state().set_lower(None);
            }
            return Ok(None);
        };
        if !Arc::ptr_eq(node, &fresh) {
            node.keep_positions();
            node.take_layers_of(&fresh);
            self.keep_identity(node, ino, old_ino);
        }
        if let (Ok(ours), Ok(theirs)) = (node.directory(), fresh.directory()) {
            ours.impure.store(theirs.impure.load(Relaxed), Relaxed);
        }
        drop(fresh);
        dir.node.remember_child(name, node);
        let stale = match cause {
            _ if node.is_dir() => None,
            Cause::ChangedSince(time) if real.ctime >= time && !had_upper => Some(Stale::Data),
            Cause::Applied | Cause::Dropped { .. } if had_upper => Some(Stale::Attributes),
            _ => None,
        };
        reports.nodes.extend(stale.map(|stale| (node.clone(), stale)));
        Ok(Some(real))
    }

    /// The client may remember that any of these was missing.
    fn report_new_names(&self, dir: &Dir<'_>, cause: Cause, reports: &mut Reports) -> Result<()> {
        let (Cause::ChangedSince(_) | Cause::Dropped { applied: false }, Some(lower)) =
            (cause, &dir.lower)
        else {
            return Ok(());
        };
        let names = match self.index.names(lower, 0) {
            Err(error) if error.is(Errno::ACCESS) => return Ok(()),
            names => names?.filter(|(_, name)| dir.node.known_child(name).is_none()),
        };
        reports.names.extend(names.map(|(_, name)| (dir.node.clone(), name.into())));
        Ok(())
    }

    /// Lets `node`, which has just been bound anew, show `ino` as before.
    fn keep_identity(&self, node: &Arc<Node>, ino: u64, old_ino: u64) {
        let mut state = node.state();
        let own = std::mem::replace(&mut state.ino, ino);
        let joins_names = !self.policy.index && state.is_lower_link() && state.places.len() > 1;
        drop(state);
        if own != old_ino {
            self.inodes.numbering.release(old_ino, |_| true);
        }
        if own != ino || joins_names {
            self.inodes.pin(node, ino, own);
        } else {
            self.inodes.unpin(node, ino);
        }
    }
}
