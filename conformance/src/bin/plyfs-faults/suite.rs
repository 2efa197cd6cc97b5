//! Every case under every fault at every call.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::cases::{self, Case};
use crate::inject::Fault;
use crate::trial::Trials;
use crate::{disk, order};

/// `nobody`, because fusermount3 wants a user with a name.
const PLAIN_USER: u32 = 65534;

#[derive(clap::Args)]
pub(crate) struct Suite {
    /// Only the cases whose name holds one of these, as in `root/rename/file` or `user/index/write`
    filters: Vec<String>,
    /// The binary to test
    #[arg(long, value_name = "PATH")]
    plyfs: PathBuf,
    /// Cut the power of an ext4 image at each call, in place of the other faults
    #[arg(long)]
    power_cut: bool,
    /// Mount with `volatile`, which must make the checks of syncs fail
    #[arg(long)]
    volatile: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    cases: usize,
    trials: BTreeMap<&'static str, usize>,
    failures: Vec<String>,
}

impl Suite {
    /// Returns whether all held.
    pub(crate) fn run(&self) -> Result<bool> {
        disk::isolate(&self.plyfs)?;
        if self.power_cut {
            disk::use_image()?;
        }
        let mut report = Report::default();
        for case in cases::all() {
            for (who, user) in [("root", 0), ("user", PLAIN_USER)] {
                let name = format!("{who}/{}", case.name);
                let chosen =
                    self.filters.is_empty() || self.filters.iter().any(|part| name.contains(part));
                if chosen && (user == 0 || !case.needs_root) {
                    self.run_case(&name, &case, user, &mut report).context(name)?;
                }
            }
        }
        ensure!(report.cases > 0, "no case's name holds any of {:?}", self.filters);
        if self.json {
            println!("{}", serde_json::to_string_pretty(&report)?);
        } else {
            report.failures.iter().for_each(|failure| println!("FAILED {failure}"));
            report.trials.iter().for_each(|(fault, count)| println!("{count:5} × {fault}"));
            println!("{} cases, {} failures", report.cases, report.failures.len());
        }
        Ok(report.failures.is_empty())
    }

    fn run_case(&self, name: &str, case: &Case, user: u32, report: &mut Report) -> Result<()> {
        let trials = Trials::new(case, user, self.volatile)?;
        let calls = trials.run(None)?;
        ensure!(!calls.is_empty(), "the injector saw no call");
        eprintln!("{name}: {} calls", calls.len());
        report.cases += 1;
        let broken = order::violations(&calls, &trials.upper(), case.ends_in_fsync());
        report.failures.extend(broken.iter().map(|rule| format!("{name}: {rule}")));

        let faults: &[_] = match self.power_cut {
            true => &[("power cut", Fault::PowerCut)],
            false => &[
                ("kill", Fault::Kill),
                ("ENOSPC", Fault::Fail(libc::ENOSPC)),
                ("EIO", Fault::Fail(libc::EIO)),
            ],
        };
        let steps = (1..).zip(&calls).map(|(at, call)| (at, format!("call {at} ({call})")));
        for (at, step) in steps.chain(self.power_cut.then(|| (0, "the end".into()))) {
            for &(label, fault) in faults {
                *report.trials.entry(label).or_default() += 1;
                if let Err(error) = trials.run(Some((fault, at))) {
                    report.failures.push(format!("{name}: {label} at {step}: {error:#}"));
                }
            }
        }
        Ok(())
    }
}
