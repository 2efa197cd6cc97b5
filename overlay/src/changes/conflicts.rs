//! Changes to the lower layers that applying the upper one would overwrite.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use plyfs_host::Object;
use plyfs_layer_index::markers::ORIGIN;
use plyfs_layer_index::{Entry, Metadata, Result, Timestamp};

use super::folders::Edits;
use super::walk::Pair;
use super::{ChangeSet, Seen};
use crate::records::{Base, Record, Stamp, has_changed};
use crate::sys;

/// How the lower layers stand to what the view took from them.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) conflicts: Vec<PathBuf>,
    /// What the view changed of the directories that merge.
    pub(crate) edits: HashMap<PathBuf, Edits>,
    /// The records that no upper entry needs any more, if those were asked for.
    pub(crate) unused: HashSet<PathBuf>,
    /// What their times say of the entries that have no record.
    stamps: Vec<(PathBuf, Base)>,
    /// New names that the kernel copied up, in directories that have changed. Each was deleted from
    /// the lower one, unless it was renamed in the view.
    orphans: Vec<(PathBuf, Look)>,
    deleted: HashSet<Look>,
}

/// Whether a survey looks for the records that no upper entry needs.
#[derive(PartialEq, Eq)]
pub(crate) enum Unused {
    Find,
    Skip,
}

/// What a rename keeps of a file.
type Look = (u64, i64, u32);

/// A directory above the entry that is being judged.
struct Above {
    /// That of its path.
    length: usize,
    entry: Entry,
    /// The view took it no earlier than this.
    time: Timestamp,
    was_absent: bool,
    lower: Option<Metadata>,
}

impl Survey {
    pub(crate) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.stamps.iter().map(|(path, base)| Record::Took(path, *base))
    }
}

impl ChangeSet<'_> {
    /// The paths that the upper layer replaces or deletes, and at which the lower layers have
    /// changed since the view took them. Where no record says when that was, it was by `time`.
    pub fn conflicts(&self, time: Timestamp) -> Result<Vec<PathBuf>> {
        let time = self.records.started.map_or(time, |started| started.min(time));
        Ok(self.survey(Some(time), Unused::Skip)?.conflicts)
    }

    /// An entry without a record was taken when its upper one was made, or at `latest`.
    pub(crate) fn survey(&self, latest: Option<Timestamp>, unused: Unused) -> Result<Survey> {
        let (mut survey, mut open) = (Survey::default(), Vec::<Above>::new());
        if unused == Unused::Find {
            survey.unused.extend(self.records.bases.keys().cloned());
        }
        let judge = |pair: &mut Pair| {
            let parent = pair.path.parent().map(|parent| parent.as_os_str().len());
            while open.last().is_some_and(|above| Some(above.length) != parent) {
                open.pop();
            }
            let below = self.judge(pair, open.last(), latest, &mut survey)?;
            open.extend(below);
            Ok(())
        };
        self.pairs_where(judge, |_| Ok(false))?;
        for (path, look) in std::mem::take(&mut survey.orphans) {
            let was_moved = survey.deleted.contains(&look) || self.records.is_applying;
            survey.conflicts.extend((!was_moved).then(|| path.clone()));
            survey.stamps.push((path, if was_moved { Base::Absent } else { Base::Overtaken }));
        }
        survey.conflicts.sort_unstable();
        Ok(survey)
    }

    fn judge(
        &self,
        pair: &Pair,
        above: Option<&Above>,
        latest: Option<Timestamp>,
        survey: &mut Survey,
    ) -> Result<Option<Above>> {
        let (path, old, new) = (&pair.path, pair.old.as_ref(), pair.new.as_ref());
        survey.unused.remove(path);
        let new_dir = new.filter(|new| new.metadata.is_dir());
        let below = |time, was_absent| {
            let (length, lower) = (path.as_os_str().len(), old.map(|old| old.metadata));
            let lower = lower.filter(Metadata::is_dir);
            new_dir.map(|new| Above { length, entry: new.entry.clone(), time, was_absent, lower })
        };
        if pair.is_leftover() || above.is_some_and(|above| above.lower.is_none()) {
            return Ok(below(Timestamp::default(), true));
        }
        let recorded = self.base(path, above.is_some_and(|above| above.was_absent));
        let time = match recorded.is_none() || old.is_some_and(|old| old.metadata.is_dir()) {
            true => self.time_taken(path, above)?.min(latest.unwrap_or_else(Timestamp::now)),
            false => Timestamp::default(),
        };
        let Some(old) = old else {
            match (recorded, new) {
                (None, Some(new)) if self.is_orphan(path, new, above, time)? => {
                    survey.orphans.push((path.clone(), look(new)));
                }
                (None, _) => survey.stamps.push((path.clone(), Base::Absent)),
                // An apply takes an entry away before it puts one of another type there.
                (Some(base), _) if base == Base::Absent || self.records.is_applying => {}
                (Some(_), _) => survey.conflicts.push(path.clone()),
            }
            return Ok(below(time, true));
        };
        let now = Stamp::of(&self.before, &old.entry, &old.metadata)?;
        // An interrupted apply may have uncovered a deeper layer, to which none ever writes.
        let is_uncovered = self.records.is_applying && old.entry.layer() > 0;
        let merges = new_dir.map_or(Ok(false), |new| self.merges(&old.entry, &new.entry))?;
        let edits = new_dir.filter(|_| merges).map(|new| self.edits(path, old, new)).transpose()?;
        let base = match recorded {
            Some(base) => base,
            None if above.is_none() => Base::Was(now),
            None => {
                let is_overtaken = match (edits, new) {
                    (Some(edits), _) => edits.matter() && has_changed(&old.metadata, time),
                    // Its link count does not explain another mode.
                    (_, Some(new)) if new.metadata.permissions != old.metadata.permissions => {
                        old.metadata.ctime > time
                    }
                    _ => has_changed(&old.metadata, time),
                };
                let base = if is_overtaken { Base::Overtaken } else { Base::Was(now) };
                survey.stamps.push((path.clone(), base));
                base
            }
        };
        let is_lost = match (base, edits) {
            (Base::Was(base), Some(edits)) if base.is_dir() => edits.collide(&base, &now),
            (Base::Was(base), _) => !base.still_is(&now),
            _ => true,
        };
        if is_lost && !is_uncovered && !new.map_or(Ok(false), |new| self.is_applied(old, new))? {
            survey.conflicts.push(path.clone());
        }
        survey.edits.extend(edits.filter(|it| it.matter() || it.time).map(|it| (path.clone(), it)));
        survey.deleted.extend(new.is_none().then(|| look(old)));
        if old.metadata.is_dir() && new_dir.is_none() && base != Base::Absent && !is_uncovered {
            self.judge_beneath(path, &old.entry, time, survey)?;
        }
        Ok(below(time, base == Base::Absent))
    }

    fn base(&self, path: &Path, was_absent: bool) -> Option<Base> {
        self.records.bases.get(path).copied().or(was_absent.then_some(Base::Absent))
    }

    /// Whether the lower entry already is what the upper one would make it, but for its time.
    fn is_applied(&self, old: &Seen, new: &Seen) -> Result<bool> {
        let (a, b) = (&old.metadata, &new.metadata);
        // An interrupted apply may have lacked the right to give the owner.
        let is_own = self.records.is_applying
            && a.permissions & 0o1777 == b.permissions & 0o1777
            && (a.is_dir() || a.mtime == b.mtime);
        let timeless = Seen { metadata: Metadata { mtime: a.mtime, ..*b }, ..new.clone() };
        Ok((is_own || self.has_same_attributes(old, &timeless)?)
            && self.has_same_contents(old, new)?)
    }

    /// Judges what is in the lower directory `top`, which the upper layer deletes.
    fn judge_beneath(
        &self,
        top: &Path,
        entry: &Entry,
        time: Timestamp,
        survey: &mut Survey,
    ) -> Result<()> {
        let mut pending = vec![(top.to_owned(), entry.clone())];
        while let Some((dir_path, dir)) = pending.pop() {
            for (_, name) in self.before.names(&dir, 0)? {
                let Some(old) = self.before.lookup(&dir, name)?.map(Seen::new) else { continue };
                let path = dir_path.join(name);
                let now = Stamp::of(&self.before, &old.entry, &old.metadata)?;
                let base = self.base(&path, false).unwrap_or_else(|| {
                    let is_overtaken = has_changed(&old.metadata, time);
                    let base = if is_overtaken { Base::Overtaken } else { Base::Was(now) };
                    survey.stamps.push((path.clone(), base));
                    base
                });
                if !matches!(base, Base::Was(base) if base.still_is(&now)) {
                    survey.conflicts.push(path.clone());
                }
                survey.unused.remove(&path);
                survey.deleted.insert(look(&old));
                pending.extend(old.metadata.is_dir().then_some((path, old.entry)));
            }
        }
        Ok(())
    }

    /// When the upper entry at `path` was made, as well as its filesystem can say.
    fn time_taken(&self, path: &Path, above: Option<&Above>) -> Result<Timestamp> {
        let Some((above, name)) = above.zip(path.file_name()).filter(|_| !self.is_fresh) else {
            return Ok(Timestamp::now());
        };
        if above.entry.layer() >= self.top {
            return Ok(above.time);
        }
        self.after.inspect(&above.entry, |dir| {
            let Object::Open(dir) = dir else { return Ok(above.time) };
            let Some(found) = dir.metadata_of(name)? else { return Ok(above.time) };
            Ok(sys::birth(Object::At(dir, name))?.unwrap_or(found.ctime))
        })
    }

    /// Whether `new` is a copy, and its source may have been at `path` until after `time`.
    fn is_orphan(
        &self,
        path: &Path,
        new: &Seen,
        above: Option<&Above>,
        time: Timestamp,
    ) -> Result<bool> {
        if above.and_then(|above| above.lower).is_none_or(|dir| dir.ctime <= time) {
            return Ok(false);
        }
        Ok(match self.origin(path, new)? {
            Some(origin) => origin == path,
            None => {
                let key = self.after.rules().namespace.key(ORIGIN);
                new.entry.layer() < self.top && self.after.xattr_names(&new.entry)?.contains(&key)
            }
        })
    }
}

fn look(Seen { metadata, .. }: &Seen) -> Look {
    (metadata.size, metadata.mtime.seconds, metadata.mtime.nanoseconds)
}
