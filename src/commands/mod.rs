//! One module for each subcommand.

pub(crate) mod changes;
pub(crate) mod check;
pub(crate) mod commit;
pub(crate) mod doctor;
pub(crate) mod image;
mod image_progress;
pub(crate) mod mount;
pub(crate) mod program;
pub(crate) mod run;
pub(crate) mod status;
pub(crate) mod unmount;
pub(crate) mod virtiofs;
pub(crate) mod vm_disk;
