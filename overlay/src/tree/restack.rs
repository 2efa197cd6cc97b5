//! Binding the nodes in use to another stack of sealed layers, under an empty upper.
//!
//! Only the names in the layers that came or went are looked up again, so the time does not grow
//! with the tree. A file that is now another loses its name, as if that had been renamed over it.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use plyfs_layer_index::{Entry, Error, Metadata, Result, Version};
use rustix::io::Errno;

use super::Tree;
use super::locking::Dir;
use super::refresh::Reports;
use super::stale::Stale;
use crate::inode::{Backing, Layer, Node, Watch};

/// Once entries from before keep this many former layers open, all nodes are bound anew.
const MOST_RETIRED: usize = 64;

struct Restack<'a> {
    tree: &'a Tree,
    reports: &'a mut Reports,
    /// Directories, each with the lower part that it had.
    pending: Vec<(Arc<Node>, Option<Entry>)>,
    /// The file that each node with several names has become.
    linked: HashMap<*const Node, Version>,
}

impl Tree {
    /// No request may be running. What was in the upper layer must be in the first of `uppers`.
    /// After an error the tree must not be used.
    pub(crate) fn restack(&self, uppers: &[PathBuf], reports: &mut Reports) -> Result<()> {
        let mut retired = self.retired.lock();
        retired.retain(|root| root.strong_count() > 0);
        let everywhere = retired.len() > MOST_RETIRED;
        retired.retain(|_| !everywhere);
        retired.extend(self.index.exchange_sealed(uppers)?);
        self.inodes.expect_reuse();
        self.inodes.links.forget_copies();
        let pending = vec![(self.root.clone(), self.root.visible_lower())];
        self.root.keep_positions();
        self.root.state().set_lower(Some(self.index.root()));
        let mut restack = Restack { tree: self, reports, pending, linked: HashMap::default() };
        while let Some((node, old)) = restack.pending.pop() {
            self.reading(&node, |dir| restack.visit(dir, old.as_ref(), everywhere))?;
        }
        Ok(())
    }
}

impl Restack<'_> {
    fn visit(&mut self, dir: &Dir<'_>, old: Option<&Entry>, everywhere: bool) -> Result<()> {
        let (mut names, all_known) =
            match self.tree.index.exchanged_names([old, dir.lower.as_ref()]) {
                Err(error) if error.is(Errno::ACCESS) || error.is(Errno::NOENT) => {
                    (Default::default(), true)
                }
                names => (names?, everywhere),
            };
        if !names.is_empty() || !everywhere {
            self.reports.nodes.push((dir.node.clone(), Stale::Listing));
        }
        if all_known {
            names.extend(dir.node.known_children().iter().map(|(name, _)| OsString::from(&**name)));
        }
        for name in names {
            let stays = match dir.node.known_child(&name) {
                Some(child) => self.rebind(dir, &name, &child)?,
                None => false,
            };
            if !stays {
                self.reports.names.push((dir.node.clone(), name.into()));
            }
        }
        Ok(())
    }

    /// Returns whether `node` keeps its name.
    fn rebind(&mut self, dir: &Dir<'_>, name: &OsStr, node: &Arc<Node>) -> Result<bool> {
        let was_upper = node.has_upper();
        let found = match self.tree.find_lower(dir, name) {
            // Whoever looks it up again meets the error.
            Err(_) if !was_upper => None,
            found => found?.filter(|(_, real)| real.kind == node.kind),
        };
        let stays = match found {
            Some((entry, _)) if node.is_dir() => self.rebind_dir(node, entry).map(|()| true)?,
            Some((entry, real)) => self.rebind_file(node, entry, &real),
            None => false,
        };
        if !stays && was_upper {
            return Err(Error::because(Errno::STALE, format!("{:?} was not sealed", node.path())));
        } else if !stays {
            self.take_name(dir.node, name, node);
        }
        Ok(stays)
    }

    fn rebind_dir(&mut self, node: &Arc<Node>, entry: Entry) -> Result<()> {
        self.pending.push((node.clone(), node.visible_lower()));
        node.keep_positions();
        node.state().set_backing(Backing::Lower { entry: Some(entry), hard_linked: false });
        let directory = node.directory()?;
        directory.impure.store(false, Relaxed);
        // A real folder may show in it that was hidden.
        *directory.watch.lock() = Watch::NotYet;
        Ok(())
    }

    fn rebind_file(&mut self, node: &Arc<Node>, entry: Entry, real: &Metadata) -> bool {
        let (tree, version) = (self.tree, Version::from(real));
        if let Some(first) = self.linked.get(&Arc::as_ptr(node)) {
            return first.file == version.file;
        }
        // Layers that were merged into one, or applied, hold copies of the same files.
        let look = |it: &Metadata| (it.size, it.mtime, it.permissions, it.nlink);
        let is_same = match tree.lower_only(node).map(|old| tree.index.metadata(&old)) {
            None => true,
            Some(Ok(old)) if look(&old) == look(real) => Version::from(&old) == version,
            Some(_) => return false,
        };
        let hard_linked = real.is_hard_linked();
        let joins_names = hard_linked && tree.keeps_links_of(&entry);
        if joins_names && !Arc::ptr_eq(&tree.inodes.links.share(real, node.clone()), node) {
            return false;
        }
        let mut state = node.state();
        state.set_backing(Backing::Lower { entry: Some(entry), hard_linked });
        state.close(Layer::Lower);
        if state.places.len() > 1 {
            self.linked.insert(Arc::as_ptr(node), version);
        }
        self.reports.nodes.extend((!is_same).then(|| (node.clone(), Stale::Data)));
        true
    }

    /// With all beneath it, so that a file that is still open there can be written.
    fn take_name(&self, parent: &Arc<Node>, name: &OsStr, node: &Arc<Node>) {
        let mut pending = vec![(parent.clone(), name.into(), node.clone())];
        while let Some((parent, name, node)) = pending.pop() {
            let children = node.known_children().into_iter();
            pending.extend(children.map(|(name, child)| (node.clone(), name, child)));
            parent.disown(&name, &node, None);
            self.tree.inodes.retire_number(&node);
        }
    }
}
