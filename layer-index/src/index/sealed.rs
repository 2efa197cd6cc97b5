//! Exchanging the [sealed](crate::Layers::sealed) layers of an index that is in use.
//!
//! Entries from before stay usable. They are also still right, unless a layer that came or went has
//! their name.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use plyfs_host::Handle;

use super::{Index, Roots};
use crate::Result;
use crate::source::LayerDir;
use crate::tree::{Entry, Form};

#[doc(hidden)]
impl Index {
    /// How many of the layers are sealed.
    pub fn sealed_layers(&self) -> usize {
        self.top().parts.iter().filter(|root| root.sealed.is_some()).count()
    }

    /// Returns the roots of the layers that went, which entries from before keep open.
    pub fn exchange_sealed(&self, sealed: &[PathBuf]) -> Result<Vec<Weak<Handle>>> {
        let (mut old, mut roots) = (self.top().parts.to_vec(), Roots::new());
        let others = old.split_off(self.sealed_layers());
        for path in sealed {
            roots.push(match old.iter().position(|root| root.sealed.as_deref() == Some(path)) {
                Some(at) => old.swap_remove(at).as_layer(roots.len())?,
                None => LayerDir::open_sealed(path, roots.len())?,
            });
        }
        for root in others {
            roots.push(root.as_layer(roots.len())?);
        }
        self.start_from(roots);
        old.iter().map(|root| Ok(Arc::downgrade(&root.handle(&self.descriptors)?))).collect()
    }

    /// The names under which a directory may differ before and after an exchange. The layers that
    /// are not sealed count as one.
    pub fn exchanged_names(&self, dirs: [Option<&Entry>; 2]) -> Result<BTreeSet<OsString>> {
        let [before, after] = dirs.map(|dir| match dir {
            Some(Entry(Form::Dir(dir))) => &dir.parts[..],
            _ => &[],
        });
        let mut names = BTreeSet::new();
        for (these, those) in [(before, after), (after, before)] {
            for part in
                these.iter().filter(|it| those.iter().all(|other| other.sealed != it.sealed))
            {
                part.list(&self.descriptors, |name, _| _ = names.insert(name.into()))?;
            }
        }
        Ok(names)
    }
}
