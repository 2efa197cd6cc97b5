//! What each subcommand does. Those that judge return whether everything passed.

use std::fs;
use std::io::{Write, stdout};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use wildmatch::WildMatch;

use crate::exec::Executor;
use crate::harness::{Profile, Runner, Scratch, Target, in_parallel};
use crate::intended::Intended;
use crate::judge::{Verdict, judge};
use crate::report::{Report, Row, write_complaints, write_transcript};
use crate::script::{Privilege, Script};
use crate::{Selection, Setup, cases, random};

/// The version of every JSON report.
const REPORT_VERSION: u32 = 1;

impl Selection {
    fn scripts(&self) -> Result<Vec<Script>> {
        let all = match &self.file {
            Some(file) => Script::parse_all(&read(file)?)?,
            None => cases::all(self.spread.get())?,
        };
        let selects = |filter: &String, script: &Script| {
            let patterns = [filter.clone(), format!("{filter}/*")];
            let matches = |pattern: &String| WildMatch::new(pattern).matches(&script.name);
            patterns.iter().any(matches)
        };
        for filter in &self.filters {
            let found = all.iter().any(|script| selects(filter, script));
            ensure!(found, "no case is called `{filter}`: `list` names them");
        }
        let wanted = |script: &Script| {
            let any_of = |filters: &[String]| filters.iter().any(|filter| selects(filter, script));
            (self.filters.is_empty() || any_of(&self.filters)) && !any_of(&self.skip)
        };
        ensure!(!all.is_empty(), "the file holds no case");
        Ok(all.into_iter().filter(wanted).collect())
    }
}

impl Setup {
    fn prepare(&self) -> Result<(Scratch, Vec<Target>)> {
        let beside = std::env::current_exe()?.with_file_name("plyfs");
        let plyfs = self.plyfs.as_ref().unwrap_or(&beside);
        let targets =
            self.targets.iter().map(|text| Target::parse(text, plyfs, self.guest.as_deref()));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        let scratch = Scratch::new(&mut targets, Duration::from_secs(self.time_limit))?;
        Ok((scratch, targets))
    }

    fn intended(&self) -> Result<Intended> {
        match &self.intended {
            Some(file) => Intended::parse(&read(file)?),
            None => Intended::parse(Intended::BUILT_IN),
        }
    }

    fn jobs(&self) -> usize {
        // Much of a run is spent waiting for unmounts and for the clock to tick.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.jobs.unwrap_or(2 * cores)
    }
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(stdout(), "{}", serde_json::to_string(value)?)?)
}

pub(crate) fn run(
    selection: &Selection,
    setup: &Setup,
    every_case: bool,
    junit: Option<&Path>,
    semantics: &Path,
) -> Result<bool> {
    let (scripts, intended) = (selection.scripts()?, setup.intended()?);
    let (scratch, targets) = setup.prepare()?;
    eprintln!("running {} cases", scripts.len());
    let cases = in_parallel(&scratch, setup.jobs(), scripts.iter(), |runner, script| {
        let mut results = judge(runner, &intended, script, &targets)?;
        results.iter_mut().for_each(|cell| cell.transcripts = None);
        let case = script.name.clone();
        Ok(Row { case, results })
    })?;
    let mut report = Report {
        version: REPORT_VERSION,
        targets: targets.iter().map(|target| target.name.clone()).collect(),
        cases,
        list_errors: Vec::new(),
    };

    // Only a whole run can tell that a listed difference is gone.
    let every_script = selection.filters.is_empty()
        && selection.skip.is_empty()
        && selection.file.is_none()
        && selection.spread.get() == 1;
    let is_whole = |profile: &Profile| {
        let plyfs = || targets.iter().filter(|t| t.is_plyfs() && t.profile() == *profile);
        let runs = |as_who| plyfs().any(|target| target.privilege == as_who);
        every_script
            && (profile.is_portable() || runs(Privilege::Root))
            && runs(Privilege::Rootless)
    };
    let profiles = [Profile::Plain, Profile::Guest, Profile::Portable, Profile::Nfs];
    for profile in profiles.into_iter().filter(is_whole) {
        let seen = |name: &String| report.cells().any(|cell| cell.intended.contains(name));
        let gone = intended.names(profile).filter(|name| !seen(name));
        let mut errors: Vec<_> = gone.map(|name| format!("no case shows {name}")).collect();
        errors.extend(match read(semantics) {
            Ok(manual) => intended.undocumented(&manual),
            Err(error) => vec![format!("{error:#}")],
        });
        report.list_errors.extend(errors);
    }

    if setup.json {
        print_json(&report)?;
    } else {
        report.write_text(&mut stdout().lock(), every_case)?;
    }
    if let Some(path) = junit {
        let mut xml = Vec::new();
        report.write_junit(&mut xml)?;
        fs::write(path, xml).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(report.passed())
}

pub(crate) fn show(selection: &Selection, setup: &Setup) -> Result<bool> {
    let (scripts, intended) = (selection.scripts()?, setup.intended()?);
    let (scratch, targets) = setup.prepare()?;
    let (mut runner, mut out, mut passed) = (Runner::new(&scratch), stdout(), true);
    for script in &scripts {
        let cells = judge(&mut runner, &intended, script, &targets)?;
        passed &= !cells.iter().any(|cell| cell.failed());
        if setup.json {
            let transcripts: Vec<_> = cells.iter().map(|cell| &cell.transcripts).collect();
            print_json(&json!({
                "version": REPORT_VERSION,
                "case": script,
                "results": cells,
                "transcripts": transcripts,
            }))?;
            continue;
        }
        write!(out, "{script}")?;
        for cell in cells.iter().filter(|c| c.verdict != Verdict::Inapplicable) {
            let titles = [format!("the kernel, for {}", cell.target), cell.target.clone()];
            for (title, transcript) in titles.iter().zip(cell.transcripts.iter().flatten()) {
                writeln!(out, "\n== {title}")?;
                write_transcript(&mut out, script, transcript)?;
            }
            writeln!(out, "\n== verdict on {}: {:?}", cell.target, cell.verdict)?;
            for name in &cell.intended {
                writeln!(out, "    intended: {name}")?;
            }
            write_complaints(&mut out, cell, usize::MAX)?;
        }
    }
    Ok(passed)
}

pub(crate) fn random(plan: &random::Plan, setup: &Setup) -> Result<bool> {
    let (scratch, targets) = setup.prepare()?;
    let summary = random::run(plan, &setup.intended()?, &scratch, setup.jobs(), &targets)?;
    if setup.json {
        print_json(&json!({ "version": REPORT_VERSION, "random": summary }))?;
    } else {
        write!(stdout(), "{summary}")?;
    }
    Ok(summary.failures.is_empty())
}

pub(crate) fn list(selection: &Selection, json: bool) -> Result<()> {
    let scripts = selection.scripts()?;
    if json {
        return print_json(&scripts);
    }
    let mut names = scripts.iter().map(|script| &script.name);
    Ok(names.try_for_each(|name| writeln!(stdout(), "{name}"))?)
}

pub(crate) fn exec(folder: &Path, json: bool) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let mut executor = Executor::new(&folder, "trusted");
    executor.enter(&folder)?;
    executor.begin_observing(&[]);
    for (index, step) in std::io::stdin().lines().enumerate() {
        let step = step?;
        executor.step = index;
        if !step.trim().is_empty() {
            executor.run(step.trim()).context(step)?;
        }
    }
    if json {
        return print_json(&json!({ "version": REPORT_VERSION, "records": executor.records }));
    }
    let mut records = executor.records.iter();
    Ok(records.try_for_each(|record| writeln!(stdout(), "{:>4} {record}", record.step))?)
}
