//! POSIX's rules of who may do what: modes, ACLs, and the setuid and setgid bits.
//!
//! Nothing here knows of layers, or changes a file.

pub(crate) mod acl;
mod caller;
mod permissions;

use std::ffi::OsStr;

pub(crate) use self::acl::Named;
pub use self::caller::Caller;
pub(crate) use self::caller::{SETGID, SETUID};
pub(crate) use self::permissions::STICKY;
pub use self::permissions::{AttributeChange, EXECUTE, READ, Rights, WRITE, granted_to_root};

pub(crate) const CAPABILITY: &str = "security.capability";

pub(crate) fn affects_access(name: &OsStr) -> bool {
    [acl::ACCESS, acl::DEFAULT, CAPABILITY].iter().any(|key| name == *key)
}
