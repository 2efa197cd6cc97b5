//! Seeded changes to a file that starts in a lower layer, compared with a model in memory.
//!
//! A descriptor and a mapping from before the copy-up stay in use throughout.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use rustix::fs::{self, Advice, FallocateFlags};

use crate::sys::Window;

const LARGEST: usize = 1 << 18;
const STEPS: usize = 60;

fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    let pattern: Vec<_> = (0..251).map(|_| rng.u8(1..)).collect();
    pattern.repeat(length / 251 + 1)[..length].to_vec()
}

/// A range within `limit` that often starts or ends on a page.
fn some_range(rng: &mut Rng, limit: usize) -> Range<usize> {
    let start = rng.usize(..=limit);
    let end = limit.min(start + rng.usize(..40_000));
    let [start, end] = [start, end].map(|at| if rng.bool() { at & !4095 } else { at });
    start..end.max(start)
}

/// The lower file's contents, and the ranges that are not holes. Every other file is sparse.
fn lower_file(seed: u64) -> (Vec<u8>, Vec<Range<usize>>) {
    let mut rng = Rng::with_seed(seed);
    let mut contents = vec![0; rng.usize(..LARGEST)];
    let extents: Vec<_> = match seed % 2 {
        0 => std::iter::once(0..contents.len()).collect(),
        _ => (0..rng.u8(..4)).map(|_| some_range(&mut rng, contents.len())).collect(),
    };
    for extent in &extents {
        contents[extent.clone()].copy_from_slice(&noise(&mut rng, extent.len()));
    }
    (contents, extents)
}

pub(crate) fn prepare(path: &Path, seed: u64) -> std::io::Result<()> {
    let (file, (contents, extents)) = (File::create(path)?, lower_file(seed));
    file.set_len(contents.len() as u64)?;
    extents.into_iter().try_for_each(|at| file.write_all_at(&contents[at.clone()], at.start as u64))
}

/// Checks, past the page cache, that `path` is as [`prepare`] left it.
pub(crate) fn verify(path: &Path, seed: u64) -> Result<()> {
    drop_cache(&File::open(path)?)?;
    compare(&std::fs::read(path)?, &lower_file(seed).0, 0).with_context(|| format!("{path:?}"))
}

struct Exercise<'a> {
    path: &'a Path,
    rng: Rng,
    model: Vec<u8>,
    early: (File, Window),
    late: Option<(File, Window)>,
    mappings_follow: bool,
}

/// With `mappings_follow`, a mapping from before the copy-up must show the changes after it.
pub(crate) fn run(path: &Path, seed: u64, mappings_follow: bool) -> Result<()> {
    let (rng, model, early) = (Rng::with_seed(!seed), lower_file(seed).0, open(path, false)?);
    let mut exercise = Exercise { path, rng, model, early, late: None, mappings_follow };
    for step in 0..STEPS {
        exercise.look().with_context(|| format!("before step {step}"))?;
        exercise.change().with_context(|| format!("step {step}"))?;
    }
    let Exercise { model, early, late, .. } = exercise;
    drop((early, late));
    drop_cache(&File::open(path)?)?;
    compare(&std::fs::read(path)?, &model, 0).context("after reopening")
}

fn open(path: &Path, writable: bool) -> Result<(File, Window)> {
    let file = File::options().read(true).write(writable).open(path)?;
    let window = Window::onto(&file, LARGEST, writable)?;
    Ok((file, window))
}

fn drop_cache(file: &File) -> Result<()> {
    file.sync_data()?;
    Ok(fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

fn compare(found: &[u8], expected: &[u8], start: usize) -> Result<()> {
    if found != expected {
        let same = found.iter().zip(expected).take_while(|(found, expected)| found == expected);
        bail!("wrong data at offset {}", start + same.count());
    }
    Ok(())
}

impl Exercise<'_> {
    fn look(&mut self) -> Result<()> {
        let early_mapping = self.mappings_follow || self.late.is_none();
        let late = self.late.iter().map(|late| ("late", late, true));
        for (age, (file, window), mapped) in late.chain([("early", &self.early, early_mapping)]) {
            let (size, expected) = (file.metadata()?.len(), self.model.len());
            ensure!(size == expected as u64, "the {age} descriptor has {size} of {expected} bytes");
            let range = some_range(&mut self.rng, expected);
            let (start, mut found) = (range.start, vec![0; range.len()]);
            let expected = &self.model[range];
            file.read_exact_at(&mut found, start as u64)?;
            compare(&found, expected, start).with_context(|| format!("the {age} descriptor"))?;
            if mapped {
                window.load(start, &mut found);
                compare(&found, expected, start).with_context(|| format!("the {age} mapping"))?;
            }
        }
        Ok(())
    }

    fn change(&mut self) -> Result<()> {
        let Self { path, rng, model, early, late, .. } = self;
        let action = rng.u8(..9);
        match (action, &late) {
            (0, _) => return drop_cache(&early.0),
            // Under metacopy=on this copies no data.
            (1, _) => return Ok(fs::fchmod(&early.0, fs::Mode::RWXU)?),
            (2, None) => {
                File::create(&path)?;
                model.clear();
            }
            _ => {}
        }
        let (file, window) = match late {
            Some(late) => late,
            None => late.insert(open(path, true)?),
        };
        let (anywhere, inside) = (some_range(rng, LARGEST), some_range(rng, model.len()));
        let mut put = |start: usize, data: &[u8]| {
            if !data.is_empty() {
                model.resize(model.len().max(start + data.len()), 0);
                model[start..][..data.len()].copy_from_slice(data);
            }
        };
        match action {
            3 => {
                let data = noise(rng, inside.len());
                window.store(inside.start, &data);
                put(inside.start, &data);
            }
            4 => {
                file.set_len(anywhere.end as u64)?;
                model.resize(anywhere.end, 0);
            }
            5 if !inside.is_empty() => {
                let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fs::fallocate(&*file, punch, inside.start as u64, inside.len() as u64)?;
                model[inside].fill(0);
            }
            6 if inside.start != anywhere.start => {
                // The ranges must not overlap.
                let length = anywhere.len().min(inside.start.abs_diff(anywhere.start));
                let (mut from, mut to) = (inside.start as u64, anywhere.start as u64);
                let length = length.min(inside.len());
                let copied =
                    fs::copy_file_range(&early.0, Some(&mut from), &*file, Some(&mut to), length)?;
                ensure!(copied > 0 || length == 0, "copy_file_range copied nothing");
                if copied > 0 {
                    model.resize(model.len().max(anywhere.start + copied), 0);
                    model.copy_within(inside.start..inside.start + copied, anywhere.start);
                }
            }
            _ => {
                let data = noise(rng, anywhere.len());
                file.write_all_at(&data, anywhere.start as u64)?;
                put(anywhere.start, &data);
            }
        }
        Ok(())
    }
}
