//! The names under which programs' extended attributes are stored, so that none is ever a marker.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use crate::{Namespace, Rules};

/// What an attribute of an overlay stacked on this one gains after the namespace.
const NESTED: &[u8] = b"overlay.";
/// What container tools put before a name that they cannot store as it is.
const OVERRIDE: &[u8] = b"user.containers.override_";
const FOREIGN_MARKERS: [&[u8]; 3] = [OVERRIDE, b"user.fuseoverlayfs.", b"security.fuseoverlayfs."];
const PRIVILEGED: [&[u8]; 2] = [b"security.", b"trusted."];

#[doc(hidden)]
impl Rules {
    /// The name under which a program's attribute is written.
    pub fn stored_name(&self, shown: &OsStr) -> OsString {
        let (name, own) = (shown.as_bytes(), self.namespace.prefix());
        OsString::from_vec(match name.strip_prefix(own) {
            Some(rest) => [own, NESTED, rest].concat(),
            None if self.is_foreign_marker(name) || self.is_out_of_reach(name) => {
                [OVERRIDE, name].concat()
            }
            None => name.into(),
        })
    }

    /// The names under which it may be found, in order.
    pub fn stored_names(&self, shown: &OsStr) -> impl Iterator<Item = OsString> + use<> {
        let stored = self.stored_name(shown);
        let also_plain =
            stored != shown && self.shown_name(shown).is_some_and(|same| same == shown);
        [Some(stored), also_plain.then(|| shown.into())].into_iter().flatten()
    }

    /// The name under which programs see a stored attribute. Markers have none.
    pub fn shown_name(&self, stored: &OsStr) -> Option<OsString> {
        let (name, own) = (stored.as_bytes(), self.namespace.prefix());
        let shown = match name.strip_prefix(own) {
            Some(rest) => [own, rest.strip_prefix(NESTED)?].concat(),
            None if self.is_foreign_marker(name) => {
                let inner = name.strip_prefix(OVERRIDE)?;
                (self.is_foreign_marker(inner) || self.is_out_of_reach(inner))
                    .then_some(inner)?
                    .into()
            }
            None => name.into(),
        };
        Some(OsString::from_vec(shown))
    }

    fn is_foreign_marker(&self, name: &[u8]) -> bool {
        let starts = |prefix: &&[u8]| name.starts_with(prefix);
        (self.oci_whiteouts || self.stat_override.is_some()) && FOREIGN_MARKERS.iter().any(starts)
            || self.oci_whiteouts
                && [Namespace::Trusted, Namespace::User].map(Namespace::prefix).iter().any(starts)
    }

    fn is_out_of_reach(&self, name: &[u8]) -> bool {
        self.stat_override.is_some() && PRIVILEGED.iter().any(|prefix| name.starts_with(prefix))
    }
}
