//! What all trials share: the layers that the chosen workloads need.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Context, Result};

use crate::args::{Args, Kind};
use crate::contender::{Contender, Layers};
use crate::corpus::{Corpus, Scale};
use crate::driver::Driver;
use crate::fingerprint::Fingerprint;
use crate::jobs::Jobs;
use crate::plain::Plain;
use crate::scratch::Scratch;
use crate::trees::Tree;
use crate::trial::{Sample, Trial};
use crate::workload::{Timed, Workload};

pub(crate) struct Stage<'a> {
    scratch: &'a Scratch,
    trees: BTreeMap<Tree, (Corpus, Driver)>,
    /// By tree, and by whether it is on tmpfs.
    plain: BTreeMap<(Tree, bool), Plain>,
    jobs: Option<Jobs<'a>>,
}

impl<'a> Stage<'a> {
    pub(crate) fn prepare(
        scratch: &'a Scratch,
        args: &Args,
        workloads: &[&Workload],
        contenders: &[Contender],
    ) -> Result<Self> {
        let find = |kind| contenders.iter().find(|contender| contender.kind == kind);
        let scale = Scale { files: args.files };
        let (mut trees, mut plain) = (BTreeMap::new(), BTreeMap::new());
        let is_job = |workload: &&&Workload| matches!(workload.timed, Timed::Job(..));
        let jobs = workloads.iter().find(is_job).map(|_| Jobs::prepare(scratch, scale));
        let jobs = jobs.transpose()?;
        for &&Workload { tree, on_tmpfs, .. } in workloads.iter().filter(|it| !is_job(it)) {
            if let Entry::Vacant(place) = trees.entry(tree) {
                let mut corpus = Corpus::open(scratch.home(), tree, scale, args.layers)?;
                if args.image {
                    let plyfs = find(Kind::Plyfs).context("--image needs a plyfs contender")?;
                    corpus.import(&plyfs.program, scratch.new_folder(false)?)?;
                }
                let driver = Driver::new(&corpus, scale)?;
                place.insert((corpus, driver));
            }
            if let (Some(_), Entry::Vacant(place)) =
                (find(Kind::Bare), plain.entry((tree, on_tmpfs)))
            {
                place.insert(Plain::new(scratch.new_folder(on_tmpfs)?, trees[&tree].0.origins()?)?);
            }
        }
        scratch.sync()?;
        Ok(Self { scratch, trees, plain, jobs })
    }

    /// Takes one sample. With `seen`, it then reads back what the workload read or changed.
    pub(crate) fn measure(
        &mut self,
        workload: &Workload,
        contender: &Contender,
        seen: Option<&mut Fingerprint>,
    ) -> Result<Sample> {
        if let (Timed::Job(job, view), Some(jobs)) = (workload.timed, &mut self.jobs) {
            return jobs.measure((job, view), contender, seen);
        }
        let (corpus, driver) = &self.trees[&workload.tree];
        let plain = self.plain.get_mut(&(workload.tree, workload.on_tmpfs));
        let plain = plain.filter(|_| contender.kind == Kind::Bare);
        let layers = Layers { corpus, plain: plain.as_ref().map(|plain| plain.root.as_path()) };
        let sample =
            Trial { scratch: self.scratch, workload, contender, layers, driver }.run(seen)?;
        if let Some(plain) = plain.filter(|_| workload.group.writes()) {
            plain.restore().context("cannot restore the bare filesystem's tree")?;
        }
        Ok(sample)
    }
}
