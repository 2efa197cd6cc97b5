//! A VM's writable disk in the place of an upper. Jobs work on a temporary copy of its changes.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plyfs_host::terminal::inert;
use plyfs_image_store::{GuestDisk, Privileges};
use plyfs_overlay::{
    Bases, Change, ChangeKind, ChangeSet, Config, RedirectDir, Side, StatOverride,
};
use plyfs_sandbox::{Backend, Medium, Scratch};
use rustix::io::Errno;

use crate::{Selection, layers};

pub struct GuestUpper {
    /// The layers, checked, with the copy as their upper.
    pub config: Config,
    _scratch: Scratch,
}

impl GuestUpper {
    /// Whether the upper of `config` is a file. Checking the configuration reports any other fault.
    pub fn is_meant_by(config: &Config) -> bool {
        config.upper.as_deref().is_some_and(Path::is_file)
    }

    pub fn unpack(asked: &Config, privileges: Privileges) -> Result<Self> {
        let mut config = asked.clone();
        let disk = config.upper.take().context("there is no disk")?;
        let image = asked.image.as_ref().with_context(|| {
            format!(
                "the upper {disk:?} is a file; if it is a VM's disk, give its image with --image"
            )
        })?;
        (config.user_xattr, config.stat_override) = (true, Some(StatOverride::Containers));
        let mut config = config.checked()?;
        let scratch = Scratch::outside(&config, &Medium::Disk, Backend::Fuse(layers::open))?;
        let upper = scratch.path().join("upper");
        let found = GuestDisk::unpack(&disk, image, &upper, privileges)?;
        (config.upper, config.work) = (Some(upper), Some(scratch.folder("work")?));
        config.metacopy |= found.has_metacopy;
        if found.has_redirects || found.has_metacopy {
            config.redirect_dir = Some(RedirectDir::On);
        }
        let upper = Self { config: config.checked()?, _scratch: scratch };
        upper.note_passed_folders(&found.folders)?;
        Ok(upper)
    }

    /// A directory that the guest only passed through has the image's owner and mode, and those
    /// are no change to a lower folder that has others.
    fn note_passed_folders(&self, folders: &[PathBuf]) -> Result<()> {
        let Some(top) = self.config.lowers.first() else { return Ok(()) };
        let mut guest = self.config.clone();
        (guest.lowers, guest.work) = (Vec::new(), None);
        let changes = ChangeSet::open(&guest)?.list()?;
        let edited = changes.iter().filter(|change| change.kind == ChangeKind::Metadata);
        let edited: HashSet<_> = edited.map(|change| top.join(&change.path)).collect();
        for folder in folders.iter().filter(|folder| !edited.contains(&top.join(folder))) {
            let is_missing = |error: &plyfs_overlay::Error| {
                [Errno::NOENT, Errno::NOTDIR, Errno::LOOP].iter().any(|&errno| error.is(errno))
            };
            if fs::exists(top.join(folder)).is_ok_and(|exists| exists) {
                Bases::made(&self.config, folder)
                    .or_else(|it| if is_missing(&it) { Ok(()) } else { Err(it) })?;
            }
        }
        Ok(())
    }

    /// The guest saw only the image. So where the lower folders differ from that, it has not seen
    /// what its change would replace.
    pub fn refuse_conflicts(&self, chosen: &Selection) -> Result<()> {
        let mut folders = self.config.clone();
        (folders.upper, folders.work) = (None, None);
        let folders = ChangeSet::open(&folders)?.with_folders()?;
        let mode = |side, path: &Path| folders.metadata(side, path).map(|it| Some(it?.permissions));
        let mut unseen = BTreeSet::new();
        for Change { path, kind, is_dir, .. } in folders.list()? {
            if kind != ChangeKind::Metadata
                || !is_dir && mode(Side::Before, &path)? != mode(Side::After, &path)?
            {
                unseen.insert(path);
            }
        }
        let mut conflicts = BTreeSet::new();
        for Change { path, from, kind, .. } in ChangeSet::open(&self.config)?.list()? {
            for replaced in [path].into_iter().chain(from).filter(|_| kind != ChangeKind::Metadata)
            {
                let meets = |path: &crate::Text| {
                    replaced.starts_with(&**path) || path.starts_with(&replaced)
                };
                if !chosen.is_all() && !chosen.0.iter().any(meets) {
                    continue;
                }
                let within = unseen.range(replaced.clone()..);
                conflicts.extend(within.take_while(|path| path.starts_with(&replaced)));
            }
        }
        ensure!(
            conflicts.is_empty(),
            "applied nothing, since these are not in the real folder as the guest saw them:{}\n\
             `plyfs apply --force` overwrites them",
            String::from_iter(conflicts.into_iter().map(|path| format!("\n  {}", inert(path))))
        );
        Ok(())
    }
}
