//! One module for each subcommand.

pub(crate) mod changes;
pub(crate) mod check;
pub(crate) mod commit;
pub(crate) mod diff;
pub(crate) mod doctor;
pub(crate) mod history;
pub(crate) mod image;
pub(crate) mod manual;
pub(crate) mod mount;
pub(crate) mod run;
pub(crate) mod snapshotter;
pub(crate) mod status;
pub(crate) mod unmount;
#[cfg_attr(target_os = "macos", path = "needs_linux.rs")]
pub(crate) mod virtiofs;
pub(crate) mod vm_disk;
pub(crate) mod workspace;
