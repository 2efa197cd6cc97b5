//! Workloads of several mounts.

use std::ffi::CString;
use std::os::fd::AsFd;
use std::{slice, thread};

use anyhow::{Result, anyhow};
use rustix::fs::{Mode, mkdirat};

use crate::calls::{CREATE, KIB, Pass, READ_BLOCK, Tally, each, numbered, read_files, write_file};
use crate::fingerprint::Fingerprint;
use crate::mounted::Mounted;
use crate::scratch::Site;
use crate::trial::{Sample, Trial};

const DIRTY_MOUNTS: usize = 10;
const DIRTY_MEBIBYTES: usize = 100;
const STEPS: usize = 10;
const FILES_OF_A_STEP: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Which {
    Clean,
    AllDirty,
}

/// Dirties ten mounts beside a clean one, and times unmounting.
pub(crate) fn unmount(
    trial: &Trial,
    which: Which,
    seen: Option<&mut Fingerprint>,
) -> Result<Sample> {
    let sites = (0..=DIRTY_MOUNTS).map(|_| trial.new_site()).collect::<Result<Vec<_>>>()?;
    let mounts = sites.iter().map(|site| trial.mount(site)).collect::<Result<Vec<_>>>()?;
    trial.scratch.sync()?;
    let names = numbered("dirty", DIRTY_MOUNTS)?;
    let blocks = trial.driver.scale.of(DIRTY_MEBIBYTES);
    for (mounted, name) in mounts.iter().zip(&names) {
        write_file(mounted.root()?.as_fd(), name, CREATE, &trial.driver.data, blocks)?;
    }
    let (dirty, clean) = mounts.split_at(DIRTY_MOUNTS);
    let (timed, rest) = if which == Which::Clean { (clean, dirty) } else { (dirty, clean) };
    timed.iter().try_for_each(Mounted::wait_until_idle)?;
    let peak_memory = timed.iter().map(Mounted::peak_memory).sum::<Result<_>>()?;
    let pass = Pass::of(|| unmount_at_once(timed))?;
    unmount_at_once(rest)?;
    mounts.into_iter().try_for_each(Mounted::finish)?;

    if let Some(seen) = seen {
        for (site, name) in sites.iter().zip(&names) {
            read_back(trial, site, slice::from_ref(name), seen)?;
        }
    }
    sites.into_iter().try_for_each(Site::discard)?;
    Ok(Sample { pass, peak_memory, ..Sample::default() })
}

fn unmount_at_once(mounts: &[Mounted]) -> Result<Tally> {
    thread::scope(|scope| {
        let threads: Vec<_> = mounts.iter().map(|each| scope.spawn(|| each.unmount())).collect();
        for thread in threads {
            thread.join().map_err(|_| anyhow!("an unmount panicked"))??;
        }
        Ok(Tally { items: mounts.len(), ..Tally::default() })
    })
}

/// A layered build. Each step mounts the earlier steps' uppers as layers, reads what the last one
/// wrote, writes files of its own and unmounts.
pub(crate) fn build_steps(trial: &Trial, seen: Option<&mut Fingerprint>) -> Result<Sample> {
    let (mut sample, mut buffer) = (Sample::default(), vec![1; READ_BLOCK]);
    let (mut sites, mut written) = (Vec::<Site>::new(), Vec::new());
    let count = trial.driver.scale.of(FILES_OF_A_STEP);
    trial.scratch.sync()?;
    for step in 0..STEPS {
        let lowers = sites.iter().rev().map(|site| site.upper.clone()).collect();
        let site = Site { lowers, ..trial.new_site()? };
        let (folder, content) = (format!("step-{step}"), &trial.driver.data[step..][..16 * KIB]);
        let names = numbered(&format!("{folder}/file"), count)?;
        let mounted = trial.mount(&site)?;
        sample.pass.add(mounted.mounting);
        sample.pass.add(Pass::of(|| {
            let root = mounted.root()?;
            let root = root.as_fd();
            read_files(root, &written[written.len().saturating_sub(count)..], &mut buffer)?;
            mkdirat(root, &folder, Mode::from(0o755))?;
            let tally = each(&names, |name| write_file(root, name, CREATE, content, 1))?;
            Ok(Tally { items: 1, ..tally })
        })?);
        let earlier = sample.server_cpu.unwrap_or_default();
        sample.server_cpu = mounted.server_cpu()?.map(|own| earlier + own);
        sample.peak_memory = sample.peak_memory.max(mounted.peak_memory()?);
        sample.pass.add(Pass::of(|| mounted.unmount().map(|()| Tally::default()))?);
        mounted.finish()?;
        written.extend(names);
        sites.push(site);
    }
    if let Some((seen, last)) = seen.zip(sites.last()) {
        read_back(trial, last, &written, seen)?;
    }
    sites.into_iter().try_for_each(Site::discard)?;
    Ok(sample)
}

/// Mounts `site` again, to see what its unmount has kept.
fn read_back(trial: &Trial, site: &Site, paths: &[CString], seen: &mut Fingerprint) -> Result<()> {
    let mounted = trial.mount(site)?;
    seen.add_content(&site.merged, paths)?;
    mounted.close()
}
