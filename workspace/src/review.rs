//! What `plyfs diff` shows of a body of changes.

use std::path::Path;

use anyhow::Result;
use plyfs_overlay::ChangeSet;
use serde::{Deserialize, Serialize};

use crate::patch::{self, Detail, Patch};
use crate::{Listing, Selection};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Review {
    pub form: Form,
    pub paths: Selection,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    #[default]
    List,
    /// The list, and how many lines of each file have changed.
    Stat,
    /// Those, and the lines.
    Patch,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Shown {
    pub changes: Listing,
    /// Of the changes in the folder.
    pub patch: Patch,
}

impl Review {
    pub fn list(paths: &Selection) -> Self {
        Self { form: Form::List, paths: paths.clone() }
    }

    /// Each set comes with the real folder that its layers lie over. The first holds `folder`.
    pub fn show<'a>(
        &self,
        sets: impl IntoIterator<Item = (ChangeSet<'a>, &'a Path)>,
        folder: &Path,
    ) -> Result<Shown> {
        let mut shown = Shown::default();
        for (number, (set, root)) in sets.into_iter().enumerate() {
            let inner = folder.strip_prefix(root).ok();
            let set = set.with_border(inner).with_paths(self.paths.in_layer(root, folder));
            let changes = set.list()?;
            if number == 0 && self.form != Form::List {
                let detail = if self.form == Form::Patch { Detail::Text } else { Detail::Counts };
                shown.patch = patch::of(&set, &changes, inner.unwrap_or("".as_ref()), detail)?;
            }
            shown.changes.add(changes, root, folder);
        }
        Ok(shown)
    }
}
