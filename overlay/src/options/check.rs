//! Checks a configuration against the filesystem, without changing anything.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use plyfs_layer_index::StatOverride;
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::sys::{self, Location};
use super::{Config, ConfigError, RedirectDir, Role};

type Result<T = ()> = std::result::Result<T, ConfigError>;

impl Config {
    /// Returns this configuration as a backend needs it, or says what is wrong. Touches nothing.
    ///
    /// Paths become canonical, the work folder defaults to `UPPER.work`, and options that depend
    /// on others are resolved as the kernel resolves them. That default work folder may still be
    /// missing afterwards, and so may the upper with [`Config::create_upper`].
    pub fn checked(&self) -> Result<Config> {
        let mut config = self.clone();
        config.resolve_options()?;
        if config.lowers.is_empty() && config.image.is_none() {
            return Err(ConfigError::NoLower);
        }

        let mut folders = Vec::new();
        let lowers = config.lowers.iter_mut().map(|path| (Role::Lower, path));
        let data = config.data_lowers.iter_mut().map(|path| (Role::Data, path));
        for (role, path) in lowers.chain(data) {
            let folder = Folder::find(role, path, false)?;
            folder.require("read", Access::READ_OK | Access::EXEC_OK)?;
            path.clone_from(&folder.path);
            folders.push(folder);
        }
        if let Some(upper) = &self.upper {
            let upper = Folder::find(Role::Upper, upper, self.create_upper)?;
            let mut default_work = upper.path.clone().into_os_string();
            default_work.push(".work");
            let work = self.work.as_deref().unwrap_or(default_work.as_ref());
            let work = Folder::find(Role::Work, work, work == default_work)?;
            require_one_mount(&upper, &work)?;
            // Not the upper: its root's mode is the merged root's, which may be read-only.
            work.require("written", Access::WRITE_OK | Access::EXEC_OK)?;
            config.upper = Some(upper.path.clone());
            config.work = Some(work.path.clone());
            folders.extend([upper, work]);
        }
        require_disjoint(&folders, config.nested_layers || config.crosses_mounts)?;
        if config.oci_whiteouts || config.stat_override.is_some() {
            let marked = |role| {
                let mut layers = folders.iter().filter(|folder| folder.role == role);
                layers.find_map(|layer| layer.stat_override().transpose()).transpose()
            };
            // An upper keeps to the attribute that it has, or its files would hold two that differ.
            config.stat_override = match marked(Role::Upper)?.or(config.stat_override) {
                None => marked(Role::Lower)?,
                chosen => chosen,
            };
        }
        Ok(config)
    }

    fn resolve_options(&mut self) -> Result {
        if self.upper.is_none() {
            // These only govern writing, so the kernel ignores them as well.
            (self.work, self.index, self.volatile) = (None, false, false);
        }
        if self.metacopy {
            match self.redirect_dir {
                None | Some(RedirectDir::On) => {}
                Some(RedirectDir::Follow | RedirectDir::Off) if self.upper.is_none() => {}
                Some(other) => return Err(ConfigError::MetacopyConflict(other.name())),
            }
            self.redirect_dir = Some(RedirectDir::On);
        }
        // SELinux takes a FUSE mount's labels from real root alone.
        let is_heeded = || sys::has_selinux() && sys::is_real_root();
        if !self.selinux_labels.is_empty() && !is_heeded() {
            self.selinux_labels.clear();
        }
        self.user_xattr = self.user_xattr || !sys::is_real_root();
        Ok(())
    }
}

/// A layer or work folder, which may be yet to be created.
struct Folder {
    role: Role,
    path: PathBuf,
    /// The longest part of `path` that exists.
    existing: PathBuf,
    /// Where `existing` is.
    location: Location,
}

impl Folder {
    fn find(role: Role, given: &Path, may_be_missing: bool) -> Result<Self> {
        let refuse = |cause: io::Error| {
            let path = given.to_owned();
            match cause.kind() {
                ErrorKind::NotFound => ConfigError::Missing { role, path },
                ErrorKind::NotADirectory => ConfigError::NotDirectory { role, path },
                _ => ConfigError::Unreachable { role, path, cause },
            }
        };
        let (existing, path) = match given.canonicalize() {
            Ok(path) => (path.clone(), path),
            Err(error) if may_be_missing && error.kind() == ErrorKind::NotFound => {
                resolve_missing(given).map_err(refuse)?
            }
            Err(error) => return Err(refuse(error)),
        };
        let location = sys::locate(&existing).map_err(refuse)?;
        if !location.is_dir {
            return Err(refuse(ErrorKind::NotADirectory.into()));
        }
        Ok(Self { role, path, existing, location })
    }

    /// Container tools mark the root of a layer whose owners are in attributes.
    fn stat_override(&self) -> Result<Option<StatOverride>> {
        if !self.exists() {
            return Ok(None);
        }
        StatOverride::announced_by(&self.path).map_err(|error| self.unreachable(error.into()))
    }

    fn unreachable(&self, cause: io::Error) -> ConfigError {
        ConfigError::Unreachable { role: self.role, path: self.path.clone(), cause }
    }

    fn exists(&self) -> bool {
        self.existing == self.path
    }

    fn require(&self, verb: &'static str, access: Access) -> Result {
        accessat(CWD, &self.existing, access, AtFlags::EACCESS).map_err(|errno| {
            ConfigError::NoAccess {
                role: self.role,
                path: self.path.clone(),
                access: if self.exists() { verb } else { "created" },
                cause: errno.into(),
            }
        })
    }

    fn overlap(&self, relation: &'static str, other: &Self) -> ConfigError {
        ConfigError::Overlap {
            role: self.role,
            path: self.path.clone(),
            relation,
            other_role: other.role,
            other: other.path.clone(),
        }
    }
}

/// Returns the canonical part of `given` that exists, and what all of it will be once created.
fn resolve_missing(given: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let absolute = std::path::absolute(given)?;
    // A dangling symlink counts as present, and then fails to resolve.
    // So does a name on a failing disk.
    let is_missing = |error: io::Error| {
        [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::PermissionDenied]
            .contains(&error.kind())
    };
    let present =
        |path: &&Path| !path.components().as_path().symlink_metadata().is_err_and(is_missing);
    let base = absolute.ancestors().find(present);
    let base = base.ok_or(ErrorKind::NotFound)?;
    let existing = base.canonicalize()?;
    let mut path = existing.clone();
    for component in absolute.components().skip(base.components().count()) {
        match component {
            Component::Normal(name) => path.push(name),
            _ => return Err(ErrorKind::NotFound.into()),
        }
    }
    Ok((existing, path))
}

fn require_one_mount(upper: &Folder, work: &Folder) -> Result {
    let kind = if upper.location.device != work.location.device {
        "filesystems"
    } else if upper.location.mount != work.location.mount {
        "mounts"
    } else {
        return Ok(());
    };
    Err(ConfigError::Apart { upper: upper.path.clone(), work: work.path.clone(), kind })
}

/// Refuses a folder that is, or lies inside, another. Inodes are compared, so a bind mount hides
/// nothing; and a layer ends where another mount begins, so a folder on that one is not inside.
fn require_disjoint(folders: &[Folder], nested_layers: bool) -> Result {
    let identity = |location: Location| (location.device, location.inode);
    let mut roots = HashMap::new();
    for folder in folders.iter().filter(|folder| folder.exists()) {
        if let Some(other) = roots.insert(identity(folder.location), folder) {
            return Err(folder.overlap("is the same folder as", other));
        }
    }
    // Layers mostly share their parents, so each is looked at once.
    let mut parents = HashMap::new();
    for folder in folders {
        for parent in folder.existing.ancestors().skip(folder.exists().into()) {
            let location = match parents.get(parent) {
                Some(known) => *known,
                None => sys::locate(parent).map_err(|cause| folder.unreachable(cause))?,
            };
            parents.insert(parent, location);
            if location.mount != folder.location.mount {
                break;
            }
            if let Some(other) = roots.get(&identity(location))
                && !(nested_layers && other.role == Role::Lower)
            {
                return Err(folder.overlap("is inside", other));
            }
        }
    }
    Ok(())
}
