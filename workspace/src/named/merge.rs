//! Settling the paths that have changed both in a workspace and in the real folder.

use std::path::Path;

use anyhow::Result;
use plyfs_overlay::{ChangeSet, FileKind, LARGEST_MERGED, Original, Settlement, Side};
use sha1::{Digest, Sha1};

/// What one side has at a path.
#[derive(PartialEq)]
pub(super) enum Version {
    Absent,
    Small(Original),
    /// Known by a digest.
    Large {
        digest: Vec<u8>,
        permissions: u32,
    },
    Symlink(Vec<u8>),
    /// Its entries are settled one by one.
    Folder {
        permissions: u32,
    },
}

impl Version {
    /// `None` for what is never settled, such as a device.
    pub(super) fn read(set: &ChangeSet<'_>, side: Side, path: &Path) -> Result<Option<Self>> {
        let Some((entry, found)) = set.tree(side).resolve(path)? else {
            return Ok(Some(Self::Absent));
        };
        let (read, permissions) =
            (|| set.read(side, path, LARGEST_MERGED as usize), found.permissions);
        Ok(Some(match found.kind {
            FileKind::Directory => Self::Folder { permissions },
            FileKind::Symlink => Self::Symlink(read()?),
            FileKind::File if found.size <= LARGEST_MERGED => {
                Self::Small(Original { data: read()?, permissions })
            }
            FileKind::File => {
                let mut digest = Sha1::new();
                set.tree(side).open_data(&entry)?.copy_to(&mut digest, found.size)?;
                Self::Large { digest: digest.finalize().to_vec(), permissions }
            }
            _ => return Ok(None),
        }))
    }
}

/// `None` if the two sides clash.
pub(super) fn settle(
    path: &Path,
    base: &Version,
    ours: &Version,
    theirs: &Version,
) -> Option<Settlement> {
    use Version::{Folder, Small};
    match (base, ours, theirs) {
        // What the workspace has in it must not go with it, nor come over what is there.
        (_, Folder { .. }, _) => None,
        _ if theirs == base => Some(Settlement::Ours),
        (_, _, Folder { .. }) => None,
        _ if ours == base => Some(Settlement::Theirs),
        (Small(base), Small(ours), Small(theirs)) => {
            let is_text = [base, ours, theirs].iter().all(|file| !file.data.contains(&0));
            let is_gits = path.iter().any(|name| name.eq_ignore_ascii_case(".git"));
            let text = (is_text && !is_gits)
                .then(|| diffy::merge_bytes(&base.data, &ours.data, &theirs.data));
            // A bit cannot change in two ways.
            let changed =
                (base.permissions ^ ours.permissions) | (base.permissions ^ theirs.permissions);
            Some(Settlement::Merged { text: text?.ok()?, permissions: base.permissions ^ changed })
        }
        _ => None,
    }
}
