//! Where a user's workspaces lie, and making, listing and removing them.
//!
//! ```text
//! names/NAME/   a workspace: its journal, its upper and its server's sockets
//! layers/ID-N/  a sealed layer, which any number of workspaces may name
//! applied/      notes of applies, for the merges of forks
//! trash/        what is being made or removed
//! ```
//!
//! Whoever adds a workspace shares a lock on the store, and whoever frees space holds it alone.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use plyfs_host::{remove_tree, replace_file, sync_folder};
use plyfs_overlay::{Config, PORTABLE};
use plyfs_sandbox::SharedView;

use super::journal::{self, Header, Layer, Step, VERSION};
use crate::Text;
use crate::layers::image::disinherit;

const LONGEST_NAME: usize = 64;
const FOLDERS: [&str; 4] = ["names", "layers", "applied", "trash"];

#[derive(Clone)]
pub struct Store {
    root: PathBuf,
}

#[derive(Clone)]
pub struct Workspace {
    pub(super) store: Store,
    pub name: String,
    pub(super) header: Header,
}

/// What `workspace list` shows.
pub struct Overview {
    pub folder: PathBuf,
    pub steps: usize,
    /// Those of all its steps, also where forks share them.
    pub bytes: u64,
    pub last_used: SystemTime,
}

impl Store {
    /// The user's own. It need not exist yet.
    pub fn find() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let state = variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
        let state = state.or_else(|| Some(env::home_dir()?.join(".local/state")));
        let root = variable("PLYFS_WORKSPACES").or(state.map(|it| it.join("plyfs/workspaces")));
        let root = root.context("there is no home folder for workspaces; set PLYFS_WORKSPACES")?;
        let root = match root.canonicalize() {
            Err(error) if error.kind() == ErrorKind::NotFound => std::path::absolute(root)?,
            found => found.with_context(|| format!("cannot reach {root:?}"))?,
        };
        Ok(Self { root })
    }

    /// Sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let names = names_in(&self.root.join("names"))?.into_iter().flat_map(OsString::into_string);
        let mut names = Vec::from_iter(names.filter(|name| check_name(name).is_ok()));
        names.sort_unstable();
        Ok(names)
    }

    /// `None` if there is no workspace of that name.
    pub fn try_open(&self, name: &str) -> Result<Option<Workspace>> {
        let home = self.root.join("names").join(check_name(name)?);
        if !home.try_exists().with_context(|| format!("cannot reach {home:?}"))? {
            return Ok(None);
        }
        let header = journal::read_header(&home.join("journal"))
            .with_context(|| format!("cannot open the workspace {name:?}"))?;
        Ok(Some(Workspace { store: self.clone(), name: name.into(), header }))
    }

    pub fn open(&self, name: &str) -> Result<Workspace> {
        self.try_open(name)?.with_context(|| {
            format!(
                "there is no workspace {name:?}; `plyfs workspace list` shows those that there are, \
                 and `plyfs run -W {name}` makes one"
            )
        })
    }

    /// Makes a workspace over the canonical `folder`, unless another process was first.
    pub fn create(&self, name: &str, folder: &Path) -> Result<Workspace> {
        check_name(name)?;
        let store = self.prepare().with_context(|| format!("cannot create {:?}", self.root))?;
        ensure!(
            !folder.starts_with(&store.root),
            "{folder:?} holds workspaces, so none can lie over it"
        );
        let (root, folder_birth) =
            (if PORTABLE { folder } else { "/".as_ref() }, birth_of(folder)?);
        let (id, folder, root) = (String::new(), Text::new(folder), Text::new(root));
        let header = Header { version: VERSION, id, folder, folder_birth, root };
        store.add(name, header, |_| Vec::new())?;
        store.open(name)
    }

    fn prepare(&self) -> Result<Self> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.root)?;
        ensure!(
            self.root.metadata()?.uid() == rustix::process::geteuid().as_raw(),
            "it belongs to another user; set PLYFS_WORKSPACES to a folder of your own"
        );
        if !self.root.join(FOLDERS[3]).try_exists()? {
            // A view leaves the whole of it out, and what is not needed in it gets deleted.
            ensure!(
                names_in(&self.root)?
                    .iter()
                    .all(|name| FOLDERS.iter().any(|own| name == own) || name == "lost+found"),
                "it holds other files; set PLYFS_WORKSPACES to a new folder"
            );
            disinherit(&self.root)?;
            fs::set_permissions(&self.root, Permissions::from_mode(0o700))?;
            FOLDERS.iter().try_for_each(|name| builder.create(self.root.join(name)))?;
            // Those that may just have been made.
            let own = self.root.ancestors().take(5).filter_map(|folder| File::open(folder).ok());
            own.take_while(|dir| {
                dir.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw())
            })
            .try_for_each(|dir| dir.sync_all())?;
        }
        Ok(Self { root: self.root.canonicalize()? })
    }

    /// Gives `header` a new id, from which `steps` can make theirs. Returns false if the name is taken.
    pub(super) fn add(
        &self,
        name: &str,
        mut header: Header,
        steps: impl FnOnce(&str) -> Vec<Step>,
    ) -> Result<bool> {
        let (names, name) = (self.root.join("names"), check_name(name)?);
        let lock = File::open(&self.root)?;
        lock.lock_shared()?;
        header.id = format!("{:016x}", fastrand::u64(..));
        let staged = self.root.join("trash").join(&header.id);
        let make = || -> Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(staged.join("work"))?;
            journal::create(&staged.join("journal"), &header, &steps(&header.id))?;
            sync_folder(&staged)?;
            match fs::rename(&staged, names.join(name)) {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                    ) =>
                {
                    Ok(false)
                }
                moved => Ok(moved.and_then(|()| sync_folder(&names)).map(|()| true)?),
            }
        };
        let made = make().with_context(|| format!("cannot create the workspace {name:?}"));
        made.and_then(|is_new| Ok(remove_tree(&staged).map(|()| is_new)?))
    }

    pub(super) fn layer(&self, name: &str) -> PathBuf {
        self.root.join("layers").join(name)
    }

    pub(super) fn homes<'a>(&self, layers: impl IntoIterator<Item = &'a Layer>) -> Vec<PathBuf> {
        layers.into_iter().map(|layer| self.layer(&layer.name)).collect()
    }

    pub(super) fn notes(&self) -> PathBuf {
        self.root.join("applied")
    }

    /// Makes applies take turns from their merges on, so that each sees what the last one did.
    pub(super) fn lock_applies(&self) -> io::Result<File> {
        let lock = File::open(self.notes())?;
        lock.lock().map(|()| lock)
    }

    /// Deletes what no workspace needs, also where an earlier removal was interrupted.
    pub fn free_space(&self) -> Result<()> {
        let lock = match File::open(&self.root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        lock.lock()?;
        // A workspace may be about to name any layer that begins with its id.
        let (mut owners, mut needed, mut relatives) =
            (HashSet::new(), HashSet::new(), HashSet::new());
        for name in self.names()? {
            let workspace = self.open(&name)?;
            for step in workspace.steps()? {
                needed.extend(step.layers.iter().chain(step.reverse()).map(|it| it.name.clone()));
                relatives.insert(owner_of(&step.id).to_owned());
            }
            owners.insert(workspace.header.id);
        }
        let is_needed = |folder, name: &str| match folder {
            "layers" => owners.contains(owner_of(name)) || needed.contains(name),
            "applied" => relatives.contains(owner_of(name)),
            _ => false,
        };
        for folder in ["trash", "layers", "applied"] {
            for name in names_in(&self.root.join(folder))? {
                let path = self.root.join(folder).join(&name);
                if !is_needed(folder, &name.to_string_lossy()) {
                    let removed =
                        if path.is_dir() { remove_tree(&path) } else { fs::remove_file(&path) };
                    removed.with_context(|| format!("cannot remove {path:?}"))?;
                }
            }
        }
        Ok(())
    }
}

impl Workspace {
    pub fn folder(&self) -> &Path {
        &self.header.folder
    }

    /// Something in the workspace's own folder.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.store.root.join("names").join(&self.name).join(name)
    }

    pub(super) fn steps(&self) -> Result<Vec<Step>> {
        journal::read_steps(&self.path("journal"))
    }

    pub fn overview(&self) -> Result<Overview> {
        let steps = self.steps()?;
        let layers = steps.iter().flat_map(|step| step.layers.iter().chain(step.reverse()));
        let sizes: HashMap<_, _> = layers.map(|layer| (&layer.name, layer.bytes)).collect();
        let last_used = self.path("journal").metadata()?.modified()?;
        let (folder, bytes) = (self.folder().into(), sizes.values().sum());
        Ok(Overview { folder, steps: steps.len(), bytes, last_used })
    }

    /// Its upper over the real files, checked, and without the sealed layers.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        config.lowers = vec![self.header.root.to_path_buf()];
        config.crosses_mounts = self.header.root.parent().is_none();
        config.hidden = vec![self.store.root.clone()];
        // No redirect is followed then, which lets layers come and go under a live view.
        (config.user_xattr, config.keeps_originals, config.create_upper) = (true, true, true);
        Ok(config.writing_to(&self.path("")).checked()?)
    }

    /// Fails if the folder is gone. Returns whether it is the one that the workspace was made over.
    pub fn has_its_folder(&self) -> Result<bool> {
        let (folder, name) = (self.folder(), &self.name);
        match birth_of(folder) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                bail!(
                    "the workspace {name:?} lies over {folder:?}, which was moved or deleted; move it \
                 back, or drop the changes with `plyfs workspace remove {name}`"
                )
            }
            birth => {
                let birth = birth.with_context(|| format!("cannot reach {folder:?}"))?;
                Ok(birth.zip(self.header.folder_birth).is_none_or(|(now, then)| now == then))
            }
        }
    }

    /// `None` while another process holds the workspace.
    pub(super) fn try_lock(&self) -> Result<Option<File>> {
        let gone = || format!("the workspace {:?} has been removed", self.name);
        let lock = File::open(self.path("")).with_context(gone)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let now = self.store.try_open(&self.name)?;
        ensure!(now.is_some_and(|now| now.header.id == self.header.id), gone());
        Ok(Some(lock))
    }

    /// Removes it if no command has ever begun in it.
    pub fn remove_if_unused(&self) -> Result<()> {
        let Some(_lock) = self.try_lock()? else { return Ok(()) };
        if self.steps()?.is_empty() && !self.path("running").try_exists()? {
            self.move_to_trash()?;
            self.store.free_space()?;
        }
        Ok(())
    }

    /// For whoever holds it. [`Store::free_space`] does the rest.
    pub(super) fn move_to_trash(&self) -> Result<()> {
        // Nothing may be deleted through a view.
        SharedView::clear(&self.path("view"))?;
        let root = &self.store.root;
        fs::rename(self.path(""), root.join("trash").join(&self.header.id))?;
        Ok(sync_folder(&root.join("names"))?)
    }
}

/// Puts `value` on the disk as `path`, whole or not at all, by way of `draft` in the same folder.
pub(super) fn save(value: &impl serde::Serialize, draft: &Path, path: &Path) -> Result<()> {
    replace_file(path, &serde_json::to_vec(value)?, draft)?;
    Ok(path.parent().map_or(Ok(()), sync_folder)?)
}

/// The id of the workspace that made a step or a layer.
pub(super) fn owner_of(name: &str) -> &str {
    name.split('-').next().unwrap_or_default()
}

pub(super) fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => (entries.and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect()))
            .with_context(|| format!("cannot list {folder:?}")),
    }
}

fn birth_of(folder: &Path) -> io::Result<Option<Duration>> {
    let born = folder.join(".").metadata()?.created().ok();
    Ok(born.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()))
}

fn check_name(name: &str) -> Result<&str> {
    let is_plain = |sign: char| sign.is_alphanumeric() || "._-+@".contains(sign);
    ensure!(
        name.starts_with(|sign: char| sign.is_alphanumeric() || sign == '_')
            && name.chars().all(is_plain)
            && name.len() <= LONGEST_NAME,
        "{name:?} cannot name a workspace; use up to {LONGEST_NAME} letters, digits and . _ - + @, \
         and start with a letter or digit"
    );
    Ok(name)
}
