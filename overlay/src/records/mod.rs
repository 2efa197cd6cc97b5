//! Records of what the view took from the lowers, by which `apply` tells later work from its base.
//!
//! An entry without a record is judged by its times, so a crash may lose records and none is synced.

mod binding;
mod log;
pub(crate) mod originals;
mod recorder;
mod stamp;

use std::path::Path;

use plyfs_host::Handle;
use plyfs_layer_index::{Error, Result, Rules};
use rustix::io::Errno;

pub(crate) use self::binding::Binding;
pub(crate) use self::log::{FILE as RECORDS_FILE, Log, Record, Records};
pub(crate) use self::recorder::{Cover, Recorder};
pub(crate) use self::stamp::{
    Base, Stamp, belongs_to_place, has_changed, is_same_id, is_unknown_id,
};

/// The errno of a refusal, whose cause says it all.
pub(crate) const REFUSED: Errno = Errno::CANCELED;

pub(crate) fn root_records(
    lower: &Handle,
    upper: &Handle,
    rules: &Rules,
) -> Result<[Record<'static>; 2]> {
    let (real, made) = (Stamp::of_folder(lower, rules)?, Stamp::of_folder(upper, rules)?);
    Ok([Record::Took(Path::new(""), Base::Was(real)), Record::Made(Path::new(""), made)])
}

/// Files must be deleted from a full upper, and applied. Their times then take the place of records.
pub(crate) fn unless_full(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if is_full(&error) || error.is(Errno::FBIG) => {
            tracing::debug!("a record is not kept: {error}");
            Ok(())
        }
        other => other,
    }
}

pub(crate) fn is_full(error: &Error) -> bool {
    error.is(Errno::NOSPC) || error.is(Errno::DQUOT)
}
