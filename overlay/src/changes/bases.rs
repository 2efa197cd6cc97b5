//! Keeping the records of an upper layer that the kernel mounts.

use std::path::Path;

use plyfs_host::Handle;
use plyfs_layer_index::{Error, Result, Rules, Timestamp};
use rustix::io::Errno;

use super::ChangeSet;
use super::conflicts::{Survey, Unused};
use crate::options::{Config, rules_for};
use crate::records::{
    Base, Binding, Log, REFUSED, Record, Records, Stamp, root_records, unless_full,
};
use crate::sys;

/// The records of an upper layer, for those who mount it without the engine.
///
/// Each function takes a [checked](Config::checked) configuration whose folders exist.
pub struct Bases {
    lower: Handle,
    pub(super) upper: Handle,
    pub(super) work: Handle,
    binding: Binding,
    pub(super) rules: Rules,
}

impl Bases {
    /// Whether the upper holds no change, not even to its root.
    pub fn is_unused(config: &Config) -> Result<bool> {
        let Some(bases) = Self::of(config)? else { return Ok(false) };
        if !bases.upper.names()?.is_empty() {
            return Ok(false);
        }
        let root = Stamp::of_folder(&bases.upper, &bases.rules)?;
        Ok(bases.read()?.made.get(Path::new("")).is_none_or(|made| made.has_attributes_of(&root)))
    }

    /// Ties an [unused](Self::is_unused) upper to the top lower. Its root, as it is now, is no change.
    pub fn bind(config: &Config) -> Result<()> {
        let Some(bases) = Self::of(config)? else { return Ok(()) };
        let begun = bases.read()?.unsettled.map(Record::Begun);
        let root = root_records(&bases.lower, &bases.upper, &bases.rules)?;
        unless_full(bases.restart().and_then(|log| log.add(root.into_iter().chain(begun))))
    }

    /// To be called before the kernel mounts the upper, and followed by [`settle`](Self::settle).
    pub fn begin(config: &Config) -> Result<()> {
        let Some(bases) = Self::of(config)?.filter(|_| !config.discards) else { return Ok(()) };
        let nothing_left = bases.upper.names()?.is_empty().then_some(Record::Settled);
        bases.add(nothing_left.into_iter().chain([Record::Begun(sys::starting_time())]))
    }

    /// Says that the caller has just made the upper directory `path` to stand for the lower one.
    /// Only what differs later is a change. `path` starts at the layers' root, with or without a `/`.
    pub fn made(config: &Config, path: &Path) -> Result<()> {
        let Some(bases) = Self::of(config)? else { return Ok(()) };
        let path = path.strip_prefix("/").unwrap_or(path);
        let stamp = |root: &Handle| {
            let dir = path.iter().try_fold(root.duplicate()?, |dir, name| dir.open_dir(name))?;
            Stamp::of_folder(&dir, &bases.rules)
        };
        let blame = |error: Error| error.during(format_args!("cannot read {path:?}"));
        let (real, made) =
            (stamp(&bases.lower).map_err(blame)?, stamp(&bases.upper).map_err(blame)?);
        bases.add([Record::Took(path, Base::Was(real)), Record::Made(path, made)])
    }

    /// Stamps what the kernel has put in the upper. An entry that changed in the lower folder since
    /// [`begin`](Self::begin), and had no stamp, is a conflict from now on.
    pub fn settle(config: &Config) -> Result<()> {
        let Some(bases) = Self::of(config)?.filter(|_| !config.discards) else { return Ok(()) };
        let changes = ChangeSet::open(config)?;
        let survey = changes.survey(changes.records().unsettled, Unused::Find)?;
        let gone = survey.unused.iter().map(|path| Record::Forgot(path));
        bases.add(survey.records().chain(gone).chain([Record::Settled]))
    }

    /// Takes the lower layers, as they are now, for what the upper was made from. An entry that
    /// cannot be read, or comes later, is a conflict if it has changed since `time`.
    #[doc(hidden)]
    pub fn take_now(config: &Config, time: Timestamp) -> Result<()> {
        let Some(bases) = Self::of(config)? else { return Ok(()) };
        let log = bases.restart()?;
        let changes = ChangeSet { is_fresh: true, ..ChangeSet::open(config)? };
        let survey = match changes.survey(None, Unused::Skip) {
            Err(error) if error.is(Errno::ACCESS) => Survey::default(),
            survey => survey?,
        };
        log.add(survey.records().chain([Record::Served(time)]))
    }

    /// Whether an apply of the upper has begun to change the lower folder, and has not ended.
    #[doc(hidden)]
    pub fn is_half_applied(config: &Config) -> Result<bool> {
        Self::of(config)?.map_or(Ok(false), |bases| Ok(bases.read()?.is_applying))
    }

    /// Whether the view that wrote `upper` showed the mounts inside its lowers.
    pub fn crosses_mounts(upper: &Path) -> Result<bool> {
        Ok(Binding::read(&open(upper)?)?.is_some_and(|binding| binding.crosses_mounts))
    }

    /// Fails if the top lower is an upper layer, and the upper the folder that it was made over.
    /// The work folder may be missing.
    pub fn refuse_swapped(config: &Config) -> Result<()> {
        let (Some(lower), Some(upper)) = (config.lowers.first(), &config.upper) else {
            return Ok(());
        };
        let (lower_root, upper_root) = (open(lower)?, open(upper)?);
        let is_swapped = match (Binding::read(&lower_root)?, Binding::read(&upper_root)?) {
            (Some(bound), _) => bound.has_folder_of(&Binding::to(&upper_root, upper, false)?),
            (None, Some(_)) => false,
            (None, None) => was_upper(&lower_root, lower)? && !was_upper(&upper_root, upper)?,
        };
        if !is_swapped {
            return Ok(());
        }
        let why = format!(
            "{lower:?} holds changes and {upper:?} does not, so they seem swapped; give the real \
             folder as --lower, and the changes as --upper"
        );
        Err(Error::because(REFUSED, why))
    }

    /// `None` where there is nothing to apply, or nowhere to apply it.
    pub(super) fn of(config: &Config) -> Result<Option<Self>> {
        let (Some(path), Some(upper), Some(work)) =
            (config.lowers.first(), &config.upper, &config.work)
        else {
            return Ok(None);
        };
        let lower = open(path)?;
        let binding = Binding::to(&lower, path, config.crosses_mounts)?;
        let (upper, work, rules) = (open(upper)?, open(work)?, rules_for(config));
        Ok(Some(Self { lower, upper, work, binding, rules }))
    }

    fn read(&self) -> Result<Records> {
        Records::read(&self.upper, &self.work)
    }

    pub(super) fn restart(&self) -> Result<Log> {
        Log::restart((&self.upper, &self.work), &self.binding, self.rules.namespace)
    }

    pub(super) fn add<'a>(&self, records: impl IntoIterator<Item = Record<'a>>) -> Result<()> {
        let log = Log::open((&self.upper, &self.work), &self.binding, self.rules.namespace);
        unless_full(log.and_then(|log| log.add(records)))
    }
}

pub(super) fn open(path: &Path) -> Result<Handle> {
    let blame = |errno| Error::from(errno).during(format_args!("cannot open {path:?}"));
    Handle::open_root_crossing(path).map_err(blame)
}

/// Whether a folder without a binding shows that an overlay has written to it.
fn was_upper(root: &Handle, path: &Path) -> Result<bool> {
    let keys = plyfs_host::Object::Open(root).xattr_names()?;
    let is_marker =
        |key: &[u8]| key.starts_with(b"user.overlay.") || key.starts_with(b"trusted.overlay.");
    let mut work = path.as_os_str().to_owned();
    work.push(".work");
    Ok(keys.iter().any(|key| is_marker(key.as_encoded_bytes())) || Path::new(&work).try_exists()?)
}
