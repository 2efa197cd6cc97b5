//! Settling the paths that have changed both in a workspace and in the real folder.

use std::path::Path;

use anyhow::Result;
use plyfs_overlay::{
    ChangeSet, FileKind, LARGEST_MERGED, Original, Settlement, Side, may_be_merged,
};
use sha1::{Digest, Sha1};

/// One side's file or symlink, or its absence.
#[derive(PartialEq)]
pub(super) enum Version {
    Absent,
    Text {
        text: Vec<u8>,
        permissions: u32,
    },
    /// Known by a digest.
    Binary {
        digest: Vec<u8>,
        permissions: u32,
    },
    Symlink(Vec<u8>),
}

impl Version {
    /// `None` for what is never settled, such as a folder.
    pub(super) fn read(set: &ChangeSet<'_>, side: Side, path: &Path) -> Result<Option<Self>> {
        let Some((entry, found)) = set.tree(side).resolve(path)? else {
            return Ok(Some(Self::Absent));
        };
        let (read, permissions) =
            (|| set.read(side, path, LARGEST_MERGED as usize), found.permissions);
        match found.kind {
            FileKind::Symlink => return Ok(Some(Self::Symlink(read()?))),
            FileKind::File => {}
            _ => return Ok(None),
        }
        let text = (found.size <= LARGEST_MERGED && may_be_merged(path)).then(read).transpose()?;
        if let Some(text) = text.filter(|text| !text.contains(&0)) {
            return Ok(Some(Self::Text { text, permissions }));
        }
        let mut digest = Sha1::new();
        set.tree(side).open_data(&entry)?.copy_to(&mut digest, found.size)?;
        Ok(Some(Self::Binary { digest: digest.finalize().to_vec(), permissions }))
    }
}

impl From<Original> for Version {
    fn from(Original { text, permissions }: Original) -> Self {
        Self::Text { text, permissions }
    }
}

/// `None` if the two sides clash.
pub(super) fn settle(base: &Version, ours: &Version, theirs: &Version) -> Option<Settlement> {
    use Version::Text;
    match (base, ours, theirs) {
        _ if theirs == base => Some(Settlement::Ours),
        _ if ours == base => Some(Settlement::Theirs),
        (
            Text { text: base, permissions: base_mode },
            Text { text: ours, permissions: our_mode },
            Text { text: theirs, permissions: their_mode },
        ) => {
            // A bit cannot change in two ways.
            let permissions = base_mode ^ ((base_mode ^ our_mode) | (base_mode ^ their_mode));
            let text = diffy::merge_bytes(base, ours, theirs).ok()?;
            Some(Settlement::Merged { text, permissions })
        }
        _ => None,
    }
}
