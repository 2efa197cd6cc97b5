//! `--memory` and `--inodes`: the bounds of an upper on tmpfs.

use std::ffi::CString;
use std::io;
use std::path::Path;
use std::process::ExitStatus;

use clap::Args;
use plyfs_sandbox::{Medium, Scratch};

use crate::amount::amount;
use crate::output;

/// For what a server stages, and for the attributes that it sets.
const SPARE_INODES: u64 = 4;
/// What a server gives back when it ends.
const RETURNED_INODES: u64 = 3;

#[derive(Args, Clone, Copy, Default)]
pub(super) struct Memory {
    /// Keep the changes in at most this much memory, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = amount, conflicts_with = "upper")]
    pub memory: Option<u64>,
    /// With --memory, allow about this many files and folders, such as 100k
    #[arg(long, value_name = "N", value_parser = amount, requires = "memory")]
    inodes: Option<u64>,
}

impl Memory {
    pub(super) fn medium(self) -> Medium {
        let size = self.memory.map(|bytes| format!(",size={bytes}"));
        let options = format!("mode=700{}", size.unwrap_or_default());
        Medium::Memory(CString::new(options).unwrap_or_default())
    }

    /// Counts from now, when the view has made its own files. The way to `folder` takes some more.
    pub(super) fn bound_inodes(self, scratch: &Scratch, folder: &Path) -> io::Result<()> {
        let spare = SPARE_INODES + folder.iter().count() as u64;
        self.inodes.map_or(Ok(()), |count| scratch.leave_inodes(count.saturating_add(spare)))
    }

    /// Says which bound the finished command met, if any.
    pub(super) fn explain(self, upper: &Path, status: ExitStatus) {
        let (Some(bytes), Ok(space)) = (self.memory, rustix::fs::statvfs(upper)) else { return };
        if space.f_bavail == 0 {
            output::note(format_args!(
                "the changes ran out of bytes; raise --memory above {bytes}"
            ));
        } else if space.f_ffree <= RETURNED_INODES {
            let inodes = self.inodes.unwrap_or(space.f_files);
            output::note(format_args!(
                "the changes ran out of inodes; raise --inodes above {inodes}"
            ));
        } else if !status.success() {
            // What did not fit may have been deleted again.
            output::note(
                "if it found no space left, raise --memory for bytes or --inodes for files",
            );
        }
    }
}
