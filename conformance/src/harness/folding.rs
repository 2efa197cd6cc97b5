//! A second view of a job's folder, through the filesystem that ignores case and Unicode form.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::mount::UnmountFlags;

/// Where the view is, within the job's folder.
pub(super) const FOLDING: &str = "folding";

pub(super) struct Folding {
    server: Child,
    at: PathBuf,
}

impl Folding {
    pub(super) fn mount(foldfs: &Path, folder: &Path) -> Result<Self> {
        let at = folder.join(FOLDING);
        std::fs::create_dir_all(&at)?;
        let mut command = Command::new(foldfs);
        let mut server =
            command.args([folder, &at]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let said = server.stdout.as_mut().context("no pipe from plyfs-foldfs")?;
        said.read_exact(&mut [0]).context("plyfs-foldfs did not mount")?;
        Ok(Self { server, at })
    }

    /// Returns once the overlay has let go of it too.
    pub(super) fn unmount(mut self) -> Result<()> {
        rustix::mount::unmount(&self.at, UnmountFlags::DETACH)?;
        self.server.wait()?;
        Ok(())
    }
}
