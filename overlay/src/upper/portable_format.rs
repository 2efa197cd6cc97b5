//! The mark on a layer that the portable build has written, and who may read such a layer.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use plyfs_host::{ESCAPED, Handle, Object, PORTABLE};
use plyfs_layer_index::markers::PORTABLE_FORMAT;
use plyfs_layer_index::{Error, Namespace, Result};
use rustix::io::Errno;

use super::Upper;
use super::walk::visit_layer;
use crate::options::Config;

const VERSION: &[u8] = b"1";

/// Refuses the layers that this build would misread. Only a marked layer is walked.
pub(crate) fn check_layers(config: &Config) -> Result<()> {
    let mut layers = config.upper.iter().chain(&config.lowers).chain(&config.data_lowers);
    layers
        .try_for_each(|layer| check(layer).map_err(|error| error.during(format_args!("{layer:?}"))))
}

fn check(layer: &Path) -> Result<()> {
    let root = match Handle::open_root(layer) {
        // Whoever uses the layer says why it cannot be opened.
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => return Ok(()),
        opened => opened?,
    };
    let ours = [Namespace::User, Namespace::Trusted].map(|space| space.key(PORTABLE_FORMAT));
    let keys = Object::Open(&root).xattr_names()?;
    let Some(key) = keys.iter().find(|key| ours.contains(key)) else { return Ok(()) };
    let refuse = |why| Err(Error::because(Errno::NOTSUP, why));
    match Object::Open(&root).xattr(key)? {
        Some(version) if version != VERSION => refuse(format!(
            "it is in version {} of the portable format; use a newer plyfs",
            version.escape_ascii()
        )),
        _ if PORTABLE => Ok(()),
        _ => visit_layer(&root, |(_, name), path, _| match name.as_bytes().starts_with(ESCAPED) {
            true => refuse(format!(
                "{path:?} is a name that plyfs escaped on a filesystem that ignores case; commit the \
                 layer there, or use a plyfs built with --features portable"
            )),
            false => Ok(()),
        }),
    }
}

impl Upper {
    /// The Linux build takes the mark away, since it gives no name a meaning.
    pub(crate) fn mark_format(&self) -> Result<()> {
        let root = Object::Open(self.root());
        match (PORTABLE, self.marker(root, PORTABLE_FORMAT)?) {
            (true, None) => {
                self.set_marker(root, PORTABLE_FORMAT, VERSION)?;
                self.sync(self.root())
            }
            (false, Some(_)) => self.remove_marker(root, PORTABLE_FORMAT),
            _ => Ok(()),
        }
    }
}
