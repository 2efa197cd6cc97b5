//! The calls made of the engine, by a client that keeps the nodes it has seen, as the kernel does.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use plyfs_overlay::{
    AttributeChange, Caller, Config, FileKind, NewFile, NewTime, NodeId, Overlay, Result, Timestamp,
};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use crate::calls::{Call, Change, File};
use crate::model::{Content, Stat, Tree};

pub(crate) struct Client {
    pub(crate) overlay: Overlay,
    /// One reference each.
    seen: Vec<NodeId>,
    open: Vec<NodeId>,
}

fn caller() -> Caller {
    Caller::new(geteuid().as_raw(), getegid().as_raw())
}

impl Client {
    pub(crate) fn open(config: &Config) -> Self {
        Self { overlay: Overlay::open(config).unwrap(), seen: Vec::new(), open: Vec::new() }
    }

    pub(crate) fn forget_names(&mut self) {
        self.seen.drain(..).for_each(|id| self.overlay.forget(id, 1));
    }

    pub(crate) fn changes(&self) -> Vec<plyfs_overlay::Change> {
        self.overlay.changes().unwrap().list().unwrap()
    }

    pub(crate) fn run(&mut self, call: &Call) -> rustix::io::Result<()> {
        let outcome = self.send(call).inspect_err(|error| println!("  {error}"));
        outcome.map_err(|error| Errno::from_raw_os_error(error.errno()))
    }

    fn send(&mut self, call: &Call) -> Result<()> {
        match call {
            Call::Create(path, content, mode) => {
                let (parent, name) = self.place(path)?;
                let mut file = NewFile::new(FileKind::File, *mode);
                match content {
                    Content::File(_) => {}
                    Content::Directory => file.kind = FileKind::Directory,
                    Content::Fifo => file.kind = FileKind::Fifo,
                    Content::Symlink(to) => {
                        (file.kind, file.target) = (FileKind::Symlink, to.as_ref())
                    }
                }
                self.seen.push(self.overlay.create(parent, name, &file, &caller())?.id);
            }
            Call::Link(from, to) => {
                let (file, (parent, name)) = (self.find(from)?, self.place(to)?);
                self.seen.push(self.overlay.link(file, parent, name)?.id);
            }
            Call::Unlink(path) => {
                let (parent, name) = self.place(path)?;
                self.overlay.unlink(parent, name)?;
            }
            Call::RemoveDir(path) => {
                let (parent, name) = self.place(path)?;
                self.overlay.remove_dir(parent, name)?;
            }
            Call::Rename(from, to, mode) => {
                let (from, to) = (self.place(from)?, self.place(to)?);
                self.overlay.rename(from, to, *mode)?;
            }
            Call::Open(path) => {
                self.find(path)?;
                self.open.extend(self.seen.pop());
            }
            Call::Change(File::Open(nth), change) => self.change(self.open[*nth], change)?,
            Call::Change(File::At(path), change) => {
                let id = self.find(path)?;
                self.change(id, change)?;
            }
        }
        Ok(())
    }

    fn change(&self, id: NodeId, change: &Change) -> Result<()> {
        let (overlay, caller, mut new) = (&self.overlay, &caller(), AttributeChange::default());
        match change {
            Change::Write(offset, data) => {
                assert_eq!(overlay.write(id, *offset, data, Some(caller))?, data.len());
                return Ok(());
            }
            Change::SetXattr(key, value, mode) => {
                return overlay.set_xattr(id, key.as_ref(), value, *mode, caller);
            }
            Change::RemoveXattr(key) => return overlay.remove_xattr(id, key.as_ref()),
            Change::Truncate(size) => (new.size, new.drop_privileges) = (Some(*size), true),
            Change::Chmod(mode) => new.permissions = Some(*mode),
            Change::SetTime(seconds) => {
                new.mtime = Some(NewTime::At(Timestamp { seconds: *seconds, nanoseconds: 0 }));
            }
        }
        overlay.set_attributes(id, &new, caller).map(drop)
    }

    fn find(&mut self, path: &Path) -> Result<NodeId> {
        path.iter().try_fold(NodeId::ROOT, |parent, name| {
            let id = self.overlay.lookup(parent, name)?.ok_or(Errno::NOENT)?.id;
            self.seen.push(id);
            Ok(id)
        })
    }

    fn place<'a>(&mut self, path: &'a Path) -> Result<(NodeId, &'a OsStr)> {
        Ok((self.find(path.parent().unwrap())?, path.file_name().unwrap()))
    }

    /// It leaves no further node held.
    pub(crate) fn tree(&self) -> Tree {
        let mut tree = Tree::new();
        self.walk(NodeId::ROOT, Path::new(""), &mut tree);
        tree
    }

    fn walk(&self, directory: NodeId, path: &Path, tree: &mut Tree) {
        let listing = self.list(directory);
        for name in crate::calls::NAMES {
            let found = self.overlay.lookup(directory, name.as_ref()).unwrap();
            let listed = listing.iter().filter(|entry| entry.0 == Path::new(name));
            let kinds = Vec::from_iter(listed.map(|entry| entry.1));
            let path = path.join(name);
            assert_eq!(kinds, found.map(|it| it.metadata.kind).as_slice(), "listed as {path:?}");
            let Some(found) = found else { continue };
            if found.metadata.is_dir() {
                self.walk(found.id, &path, tree);
            }
            tree.insert(path, self.stat(found.id));
            self.overlay.forget(found.id, 1);
        }
        let is_known =
            |name: &str| [".", ".."].contains(&name) || tree.contains_key(&path.join(name));
        assert!(listing.iter().all(|it| is_known(it.0.to_str().unwrap())), "{listing:?}");
    }

    /// Three entries a request, so that a listing has to go on from a position.
    fn list(&self, directory: NodeId) -> Vec<(PathBuf, FileKind)> {
        let (mut listing, mut position) = (Vec::new(), 0);
        loop {
            let (full, mut held) = (listing.len() + 3, Vec::new());
            let listed = self.overlay.read_dir(directory, position, |entry| {
                let fits = listing.len() < full;
                if fits {
                    listing.push((entry.name.into(), entry.kind));
                    held.extend(entry.found.map(|found| found.id));
                    position = entry.position;
                }
                fits
            });
            listed.unwrap();
            held.into_iter().for_each(|id| self.overlay.forget(id, 1));
            if listing.len() < full {
                return listing;
            }
        }
    }

    pub(crate) fn open_files(&self) -> Tree {
        self.open
            .iter()
            .enumerate()
            .map(|(nth, &id)| (nth.to_string().into(), self.stat(id)))
            .collect()
    }

    fn stat(&self, id: NodeId) -> Stat {
        let (overlay, metadata) = (&self.overlay, self.overlay.metadata(id).unwrap());
        let content = match metadata.kind {
            FileKind::Directory => Content::Directory,
            FileKind::Symlink => Content::Symlink(overlay.read_link(id).unwrap().into()),
            FileKind::Fifo => Content::Fifo,
            _ => {
                let mut data = vec![0; metadata.size as usize + 1];
                assert_eq!(overlay.read(id, 0, &mut data).unwrap() as u64, metadata.size);
                data.pop();
                Content::File(data)
            }
        };
        let keys = overlay.xattr_names(id, &caller()).unwrap().into_iter();
        let keys =
            keys.map(|key| key.into_string().unwrap()).filter(|key| key != "security.selinux");
        let xattrs =
            keys.map(|key| (key.clone(), overlay.xattr(id, key.as_ref()).unwrap().unwrap()));
        let (mtime, links) = (Some(metadata.mtime.seconds), Some(metadata.nlink));
        Stat { content, mode: metadata.permissions, xattrs: xattrs.collect(), mtime, links }
    }
}
