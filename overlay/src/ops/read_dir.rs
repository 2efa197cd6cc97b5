//! Listing a merged directory.
//!
//! A position needs no open handle and survives any change: a name that the lower layers have stands
//! where their sorted listing has it, and the other names follow in the order of their hashes. When
//! the lower layers change, the listing that gave the first positions goes on giving them.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use plyfs_host::{Identities, Identity};
use plyfs_layer_index::{Entry, FileKind, Result};
use rustix::io::Errno;

use crate::inode::{FurtherNames, Node, NodeId};
use crate::overlay::Overlay;
use crate::tree::{Dir, Found};

const AFTER_DOT: u64 = 1;
const AFTER_DOTS: u64 = 2;
const FIRST_HASH: u64 = 1 << 33;
const HASH_MASK: u64 = (1 << 62) - 1;

/// One entry of a listing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DirEntry<'a> {
    /// The name.
    pub name: &'a OsStr,
    /// Where to go on after this entry.
    pub position: u64,
    /// The inode number.
    pub ino: u64,
    /// The type.
    pub kind: FileKind,
    /// What a lookup of the name gives. `None` for `.` and `..`, and where the lookup fails.
    pub found: Option<Found>,
}

impl Overlay {
    /// Offers `take` the entries after `position`, which is 0 at first, until it declines one.
    /// The client holds a reference to each [`DirEntry::found`] that it takes.
    pub fn read_dir(
        &self,
        id: NodeId,
        position: u64,
        mut take: impl FnMut(&DirEntry<'_>) -> bool,
    ) -> Result<()> {
        let (_request, node) = self.start_read(id)?;
        let directory = node.directory()?;
        let parent = node.parent().unwrap_or_else(|| node.clone());
        for (name, after, dir) in [(".", AFTER_DOT, &node), ("..", AFTER_DOTS, &parent)] {
            let (name, ino, kind) = (name.as_ref(), dir.state().ino, FileKind::Directory);
            if position < after
                && !take(&DirEntry { name, position: after, ino, kind, found: None })
            {
                return Ok(());
            }
        }
        self.tree.watch(&node);
        let mut unsearchable = None;
        let mut offer =
            |name: &OsStr, at| self.offer(&node, (name, at), &mut unsearchable, &mut take);
        // Also the lower part of a directory that no longer shows it, so that positions hold.
        let first_lower = directory.positions.lock().first_lower.as_deref().cloned();
        let lower = first_lower.unwrap_or_else(|| node.state().lower().cloned());
        if let (Some(lower), Ok(start)) =
            (&lower, u32::try_from(position.saturating_sub(AFTER_DOTS)))
        {
            let names = self.tree.index.names(lower, start)?;
            directory.was_listed.store(true, Relaxed);
            // A live folder may have changed while it was first listed.
            if !node.state().lower().is_some_and(|now| now.has_listing_of(lower)) {
                let first = || Some(lower.clone()).into();
                directory.positions.lock().first_lower.get_or_insert_with(first);
            }
            for (at, name) in names {
                if !offer(name, AFTER_DOTS + u64::from(at) + 1)? {
                    return Ok(());
                }
            }
        }
        let names =
            self.tree.reading(&node, |dir| self.further_names(dir, lower.as_ref(), position))?;
        directory.was_listed.store(true, Relaxed);
        let remaining = &names.0[names.0.partition_point(|(at, _)| *at <= position)..];
        if remaining.is_empty() {
            directory.positions.lock().further.take();
        }
        for (at, name) in remaining {
            if !offer(name, *at)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether to go on.
    fn offer(
        &self,
        dir: &Arc<Node>,
        (name, position): (&OsStr, u64),
        unsearchable: &mut Option<Identities>,
        take: &mut impl FnMut(&DirEntry<'_>) -> bool,
    ) -> Result<bool> {
        let (ino, kind, found) = match self.tree.lookup_in(dir, name) {
            Ok(None) => return Ok(true),
            Ok(Some(found)) => (found.metadata.ino, found.metadata.kind, Some(found)),
            // The name is listed all the same, and whoever uses it gets the error.
            Err(error) => {
                let peeked = self.tree.reading(dir, |dir| self.peek(dir, name, unsearchable))?;
                let Identity { filesystem, ino, kind } = peeked.ok_or(error)?;
                (self.tree.inodes.numbering.of_file((filesystem, ino)), kind, None)
            }
        };
        let taken = take(&DirEntry { name, position, ino, kind, found });
        if let (false, Some(found)) = (taken, found) {
            self.forget(found.id, 1);
        }
        Ok(taken)
    }

    /// What the topmost layer with `name` says of it, or its listing if it may not be searched.
    fn peek(
        &self,
        dir: &Dir<'_>,
        name: &OsStr,
        unsearchable: &mut Option<Identities>,
    ) -> Result<Option<Identity>> {
        if let Some(handle) = &dir.upper
            && let Some(real) = self.tree.upper()?.metadata_of(handle, name)?
        {
            return Ok(Some(real.into()));
        }
        let Some(lower) = &dir.lower else { return Ok(None) };
        if unsearchable.is_none() {
            match self.tree.index.peek(lower, name) {
                // Also for a mount whose server has gone, which must not hide its siblings.
                Err(error) if error.is(Errno::ACCESS) || self.tree.policy.crosses_mounts => {
                    *unsearchable = Some(self.tree.index.identities(lower)?);
                }
                peeked => return Ok(peeked?.map(Identity::from)),
            }
        }
        Ok(unsearchable.as_ref().and_then(|listed| *listed.get(name)?))
    }

    fn further_names(
        &self,
        dir: &Dir<'_>,
        lower: Option<&Entry>,
        position: u64,
    ) -> Result<Arc<FurtherNames>> {
        let mut kept = dir.node.directory()?.positions.lock();
        if let Some(names) = kept.further.as_ref().filter(|_| position >= FIRST_HASH) {
            return Ok(names.clone());
        }
        let candidates = match kept.first_lower {
            Some(_) => self.tree.all_names(dir)?,
            None => self.tree.names_in_upper(dir)?,
        };
        let mut names = Vec::new();
        for name in candidates {
            if !lower.map_or(Ok(false), |lower| self.tree.index.lists(lower, &name))? {
                names.push((FIRST_HASH + (self.name_hasher.hash_one(&name) & HASH_MASK), name));
            }
        }
        names.sort_unstable();
        for later in 1..names.len() {
            names[later].0 = names[later].0.max(names[later - 1].0 + 1);
        }
        Ok(kept.further.insert(Arc::new(FurtherNames(names))).clone())
    }
}
