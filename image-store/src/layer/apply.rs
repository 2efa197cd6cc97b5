//! The OCI rules for putting a layer's entries onto the tree of the earlier layers.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;

use plyfs_erofs::{Body, Inode, InodeId, Tree};
use plyfs_host::is_plain_name;
use plyfs_layer_index::oci_markers::{OPAQUE_FILE, hidden_by};
use plyfs_layer_index::{Device, Namespace, markers};

use super::tar_reader::{Content, TarEntry, TarReader};
use super::{in_entry, limits};
use crate::error::refuse;

const NAME_MAX: usize = 255;
/// Starts the names of AUFS's own files, which Docker once left in layers.
const AUFS_PREFIX: &[u8] = b".wh..wh.";
const WHITEOUT: Body = Body::CharDevice(Device { major: 0, minor: 0 });

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Onto {
    EarlierLayers,
    /// The layer alone: deletions become overlay markers, and links to earlier layers are left out.
    Nothing,
}

pub(super) struct Applier<'a> {
    tree: &'a mut Tree,
    onto: Onto,
    device: u16,
    /// Inodes from this one on are this layer's.
    first_own: InodeId,
    /// Directories of earlier layers that this one names or has entries in.
    entered: HashSet<InodeId>,
    /// This layer's names for files of earlier layers.
    linked: HashSet<(InodeId, OsString)>,
    /// Directories with nothing of the earlier layers left below them.
    cleared: HashSet<InodeId>,
    /// What this layer has at paths that the tree does not show, for hard links to them.
    unseen: HashMap<Vec<OsString>, Unseen>,
    entries: u64,
    name_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IfMissing {
    Create,
    Stop,
}

#[derive(Clone, Copy)]
enum Unseen {
    /// AUFS keeps a file with several names in a folder of its own.
    File(InodeId),
    /// Kernel overlayfs makes its whiteouts as links to one device.
    Whiteout,
}

impl<'a> Applier<'a> {
    pub(super) fn new(tree: &'a mut Tree, onto: Onto, device: u16) -> Self {
        let first_own = tree.next_id();
        let (entered, linked, cleared, unseen, entries, name_bytes) = Default::default();
        Self {
            tree,
            onto,
            device,
            first_own,
            entered,
            linked,
            cleared,
            unseen,
            entries,
            name_bytes,
        }
    }

    pub(super) fn run(mut self, tar: &mut TarReader<'_>) -> io::Result<()> {
        while let Some(TarEntry { path, content, .. }) = tar.next()? {
            self.apply(&path, content).map_err(|error| in_entry(&path, error))?;
        }
        Ok(())
    }

    fn apply(&mut self, path: &[u8], mut content: Content) -> io::Result<()> {
        self.count(path.len())?;
        let names = clean(path, path.starts_with(b"/"))?;
        if let Content::Inode(Inode { body: Body::File(extent), .. }) = &mut content {
            extent.device = self.device;
        }
        let Some((&name, ancestors)) = names.split_last() else {
            return match content {
                Content::Inode(inode) if is_dir(&inode) => self.update_directory(Tree::ROOT, inode),
                _ => Err(refuse("the root must be a directory")),
            };
        };
        let is_aufs = |name: &OsStr| name.as_bytes().starts_with(AUFS_PREFIX);
        if ancestors.iter().copied().any(is_aufs) || is_aufs(name) && name != OPAQUE_FILE {
            return self.set_aside(&names, content);
        }
        if !self.unseen.is_empty() {
            self.unseen.remove(&owned(&names));
        }
        if let Some(hidden) = hidden_by(name) {
            return self.delete(ancestors, (name != OPAQUE_FILE).then_some(hidden));
        }
        if name.len() > NAME_MAX {
            return Err(too_long());
        }
        let inode = match content {
            Content::HardLink(target) => return self.link(ancestors, name, &target),
            // No overlay can show that device, which is its whiteout.
            Content::Inode(inode) if inode.body == WHITEOUT => {
                self.unseen.insert(owned(&names), Unseen::Whiteout);
                return self.delete(ancestors, Some(name));
            }
            Content::Inode(inode) => inode,
        };
        let dir = self.enter(ancestors)?;
        match self.child(dir, name).filter(|&old| is_dir(&inode) && is_dir(&self.tree[old])) {
            Some(old) => self.update_directory(old, inode),
            None => self.add(dir, name, inode).map(drop),
        }
    }

    /// A directory over a directory replaces its attributes and keeps its entries.
    fn update_directory(&mut self, id: InodeId, mut inode: Inode) -> io::Result<()> {
        self.weigh(&inode)?;
        std::mem::swap(&mut inode.body, &mut self.tree[id].body);
        if self.onto == Onto::Nothing {
            inode.xattrs.extend(self.tree[id].xattrs.remove_entry(&opaque_key()));
        }
        self.tree[id] = inode;
        self.entered.insert(id);
        Ok(())
    }

    fn set_aside(&mut self, names: &[&OsStr], content: Content) -> io::Result<()> {
        let file = match content {
            Content::HardLink(target) => self.find(&clean(&target, true)?)?,
            Content::Inode(inode) => Some(self.weigh(&inode).map(|()| self.tree.add(inode))?),
        };
        self.unseen.extend(file.map(|file| (owned(names), Unseen::File(file))));
        Ok(())
    }

    /// What a hard link to `names` means.
    fn find(&mut self, names: &[&OsStr]) -> io::Result<Option<InodeId>> {
        Ok(match (self.unseen.get(&owned(names)), names.split_last()) {
            (Some(&Unseen::File(file)), _) => Some(file),
            (_, Some((name, ancestors))) => {
                self.walk(ancestors, IfMissing::Stop)?.and_then(|dir| self.child(dir, name))
            }
            (_, None) => Some(Tree::ROOT),
        })
    }

    fn link(&mut self, ancestors: &[&OsStr], name: &OsStr, target: &[u8]) -> io::Result<()> {
        let (names, shown) = (clean(target, true)?, OsStr::from_bytes(target));
        if let Some(Unseen::Whiteout) = self.unseen.get(&owned(&names)) {
            return self.delete(ancestors, Some(name));
        }
        let found = self.find(&names)?;
        let file = match found {
            Some(file) if !is_dir(&self.tree[file]) => file,
            _ if self.onto == Onto::Nothing => return Ok(()),
            Some(_) => {
                return Err(refuse(format_args!("it is a hard link to the directory {shown:?}")));
            }
            None => {
                return Err(refuse(format_args!(
                    "it is a hard link to {shown:?}, which is missing"
                )));
            }
        };
        let dir = self.enter(ancestors)?;
        self.put(dir, name, Some(file));
        if file < self.first_own {
            self.linked.insert((dir, name.into()));
        }
        Ok(())
    }

    /// Deletes what the earlier layers have under `name`, or else in the whole directory.
    fn delete(&mut self, ancestors: &[&OsStr], name: Option<&OsStr>) -> io::Result<()> {
        if name.is_some_and(|name| !is_plain_name(name)) {
            return Err(refuse("it is a whiteout that names no entry"));
        }
        if self.onto == Onto::Nothing {
            return self.mark_deleted(ancestors, name);
        }
        let Some(dir) = self.walk(ancestors, IfMissing::Stop)? else { return Ok(()) };
        let mut pending = match name.map(|name| (name, self.child(dir, name))) {
            None => vec![dir],
            Some((name, Some(id))) if self.is_own(dir, name, id) => vec![id],
            Some((name, _)) => {
                self.put(dir, name, None);
                Vec::new()
            }
        };
        while let Some(dir) = pending.pop() {
            let Some(entries) = self.tree.entries_mut(dir).filter(|_| self.cleared.insert(dir))
            else {
                continue;
            };
            let mut entries = std::mem::take(entries);
            entries.retain(|name, &mut id| self.is_own(dir, name, id));
            pending.extend(entries.values());
            self.tree[dir].body = Body::Directory(entries);
        }
        Ok(())
    }

    fn mark_deleted(&mut self, ancestors: &[&OsStr], name: Option<&OsStr>) -> io::Result<()> {
        let dir = self.enter(ancestors)?;
        let opaque = match name.map(|name| (name, self.child(dir, name))) {
            Some((name, None)) if name.len() <= NAME_MAX => {
                return self.add(dir, name, Inode::new(WHITEOUT, 0)).map(drop);
            }
            Some((_, id)) => id.filter(|&id| is_dir(&self.tree[id])),
            None => Some(dir),
        };
        if let Some(opaque) = opaque {
            self.tree[opaque].xattrs.insert(opaque_key(), b"y".into());
        }
        Ok(())
    }

    fn is_own(&self, dir: InodeId, name: &OsStr, id: InodeId) -> bool {
        id >= self.first_own
            || self.entered.contains(&id)
            || self.linked.contains(&(dir, name.into()))
    }

    /// The directory at `names`, made if it is missing.
    fn enter(&mut self, names: &[&OsStr]) -> io::Result<InodeId> {
        self.walk(names, IfMissing::Create)?.ok_or_else(|| refuse("its directory cannot be made"))
    }

    /// Follows symlinks as a process would whose root is the tree's, so none leads out of it.
    fn walk(&mut self, names: &[&OsStr], if_missing: IfMissing) -> io::Result<Option<InodeId>> {
        let mut ahead: Vec<OsString> = names.iter().rev().map(Into::into).collect();
        let (mut way, mut symlinks) = (Vec::new(), 0);
        while let Some(name) = ahead.pop() {
            let dir = way.last().copied().unwrap_or(Tree::ROOT);
            let child = self.child(dir, &name);
            match (name.as_bytes(), child.map(|id| &self.tree[id].body)) {
                (b"" | b".", _) => {}
                (b"..", _) => drop(way.pop()),
                (_, Some(Body::Directory(_))) => way.extend(child),
                (_, Some(Body::Symlink(target))) => {
                    symlinks += 1;
                    limits::SYMLINKS.check(symlinks)?;
                    if target.as_bytes().starts_with(b"/") {
                        way.clear();
                    }
                    ahead.extend(split(target.as_bytes()).rev().map(Into::into));
                }
                _ if if_missing == IfMissing::Stop => return Ok(None),
                _ if name.len() > NAME_MAX => return Err(too_long()),
                _ => {
                    self.count(name.len())?;
                    let made = Inode::new(Body::Directory(BTreeMap::new()), 0o755);
                    way.push(self.add(dir, &name, made)?);
                }
            }
            limits::DEPTH.check(way.len() as u64)?;
        }
        if if_missing == IfMissing::Create {
            self.entered.extend(way.iter().filter(|&&id| id < self.first_own));
        }
        Ok(Some(way.last().copied().unwrap_or(Tree::ROOT)))
    }

    fn child(&self, dir: InodeId, name: &OsStr) -> Option<InodeId> {
        self.tree.entries(dir)?.get(name).copied()
    }

    fn add(&mut self, dir: InodeId, name: &OsStr, mut inode: Inode) -> io::Result<InodeId> {
        self.weigh(&inode)?;
        if is_dir(&inode)
            && self.child(dir, name).is_some_and(|old| self.tree[old].body == WHITEOUT)
        {
            inode.xattrs.insert(opaque_key(), b"y".into());
        }
        let id = self.tree.add(inode);
        self.put(dir, name, Some(id));
        Ok(id)
    }

    fn put(&mut self, dir: InodeId, name: &OsStr, id: Option<InodeId>) {
        let Some(entries) = self.tree.entries_mut(dir) else { return };
        match id {
            Some(id) => entries.insert(name.into(), id),
            None => entries.remove(name),
        };
    }

    fn count(&mut self, name_bytes: usize) -> io::Result<()> {
        (self.entries, self.name_bytes) = (self.entries + 1, self.name_bytes + name_bytes as u64);
        limits::ENTRIES.check(self.entries).and(limits::NAMES.check(self.name_bytes))
    }

    fn weigh(&mut self, inode: &Inode) -> io::Result<()> {
        let target = if let Body::Symlink(target) = &inode.body { target.len() } else { 0 };
        let xattrs: usize = inode.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
        self.name_bytes += (target + xattrs) as u64;
        limits::NAMES.check(self.name_bytes)
    }
}

fn is_dir(inode: &Inode) -> bool {
    matches!(inode.body, Body::Directory(_))
}

fn opaque_key() -> OsString {
    Namespace::Trusted.key(markers::OPAQUE)
}

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &OsStr> {
    path.split(|&byte| byte == b'/').map(OsStr::from_bytes)
}

fn owned(names: &[&OsStr]) -> Vec<OsString> {
    names.iter().map(Into::into).collect()
}

/// The names of a path in a tar, which may start with `/` or `./`. If it `is_rooted`, the root is
/// its own parent.
pub(super) fn clean(path: &[u8], is_rooted: bool) -> io::Result<Vec<&OsStr>> {
    let mut names = Vec::new();
    for name in split(path) {
        match name.as_bytes() {
            b"" | b"." => {}
            b".." if names.is_empty() && !is_rooted => {
                return Err(refuse("its path leaves the image's root"));
            }
            b".." => drop(names.pop()),
            bytes if bytes.contains(&0) => {
                return Err(refuse("its path or link holds a NUL byte"));
            }
            _ => names.push(name),
        }
        limits::DEPTH.check(names.len() as u64)?;
    }
    Ok(names)
}

fn too_long() -> io::Error {
    refuse(format_args!("Linux takes no name of more than {NAME_MAX} bytes"))
}
