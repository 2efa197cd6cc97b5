//! Everyday commands, each timed whole: bare, under `plyfs run`, and in a warm workspace.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::args::Kind;
use crate::calls::{Pass, Tally};
use crate::contender::Contender;
use crate::corpus::Scale;
use crate::fingerprint::Fingerprint;
use crate::project;
use crate::scratch::Scratch;
use crate::stopwatch::{Order, Reading, Stopwatch};
use crate::trial::Sample;

const WORKSPACE: &str = "bench";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Job {
    /// Its words, between spaces.
    command: &'static str,
    /// The bare job gets a new folder with a copy of these. With `None` it works in the project.
    inputs: Option<&'static [&'static str]>,
    /// A script that prints what the job has made.
    proof: &'static str,
    /// A script that takes that away again.
    undo: &'static str,
}

const READER: Job = Job { command: "", inputs: None, proof: "true", undo: "true" };

pub(crate) const GIT_STATUS: Job = Job { command: "git status --short", ..READER };
pub(crate) const GREP: Job = Job { command: "grep -r pthread_mutex_lock include", ..READER };
pub(crate) const UNTAR: Job = Job {
    command: "tar -xf archive/python.tar",
    inputs: Some(&["archive"]),
    proof: "find unpacked -type f -exec cksum {} +",
    undo: "rm -r unpacked",
};
pub(crate) const CHECKOUT: Job = Job {
    command: "git checkout --quiet edited",
    inputs: None,
    proof: "git diff --name-only -z main | xargs -0 cksum",
    // Git reads again each file that is as new as its index.
    undo: "git checkout --quiet main && git diff --name-only -z edited | xargs -0 touch -d 2020-01-01 \
           && git update-index --refresh",
};
pub(crate) const REMOVE: Job = Job {
    command: "rm -r python",
    inputs: Some(&["python"]),
    proof: "test ! -e python",
    undo: "tar -xf archive/python.tar && mv unpacked python",
};
pub(crate) const VENV: Job = Job {
    command: "/usr/bin/python3 -m venv venv",
    inputs: Some(&[]),
    proof: "find venv",
    undo: "rm -r venv",
};
pub(crate) const MAKE: Job = Job {
    command: "make --silent -j2 -C c",
    inputs: Some(&["c"]),
    proof: "c/program",
    undo: "rm c/*.o c/program",
};
pub(crate) const NPM_INSTALL: Job = Job {
    command: "npm install --offline --no-audit --no-fund --loglevel=error --prefix node --cache node/cache",
    inputs: Some(&["node"]),
    proof: "find node/node_modules -name '*.js' -exec cksum {} +",
    undo: "rm -r node/node_modules node/cache node/package-lock.json",
};
pub(crate) const CARGO_BUILD: Job = Job {
    command: "cargo build --offline --quiet --manifest-path rust/Cargo.toml",
    inputs: Some(&["rust"]),
    proof: "rust/target/debug/program",
    undo: "rm -r rust/target rust/Cargo.lock",
};

/// Where plyfs runs a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum View {
    /// In a new view.
    Fresh,
    /// In a named workspace, in which it has run before.
    Warm,
}

pub(crate) struct Jobs<'a> {
    scratch: &'a Scratch,
    project: PathBuf,
    stopwatch: Stopwatch,
}

/// Where and how the commands of one sample start.
struct Place {
    /// The words before each command.
    prefix: Vec<String>,
    folder: PathBuf,
    home: PathBuf,
    keeps_server: bool,
}

impl<'a> Jobs<'a> {
    pub(crate) fn prepare(scratch: &'a Scratch, scale: Scale) -> Result<Self> {
        let project = scratch.new_folder(false)?;
        project::fill(&project, scale).context("cannot make the project for the jobs")?;
        Ok(Self { scratch, project, stopwatch: Stopwatch::start()? })
    }

    /// Takes one sample. With `seen`, the job runs once more, to show what it makes.
    pub(crate) fn measure(
        &mut self,
        (job, view): (Job, View),
        contender: &Contender,
        seen: Option<&mut Fingerprint>,
    ) -> Result<Sample> {
        if let Some(seen) = seen {
            let script = format!("{} >/dev/null && {}", job.command, job.proof);
            let made = self.once(job, view, contender, &["sh", "-c", &script])?;
            seen.note(Path::new(job.proof), &format!("{:?}", tally(&made.output)));
        }
        let words: Vec<_> = job.command.split(' ').collect();
        let Reading { elapsed, cpu, server_cpu, peak_memory, output } =
            self.once(job, view, contender, &words)?;
        // npm says how long it took.
        let tally = tally(if job == NPM_INSTALL { "" } else { &output });
        let pass = Pass { elapsed, cpu, tally };
        Ok(Sample { pass, server_cpu, peak_memory: Some(peak_memory), requests: None })
    }

    fn once(&mut self, job: Job, view: View, by: &Contender, words: &[&str]) -> Result<Reading> {
        let is_bare = by.kind == Kind::Bare;
        let plyfs = |words: &[&str]| -> Vec<String> {
            let program = by.program.display().to_string();
            [program].into_iter().chain(words.iter().map(|&word| word.into())).collect()
        };
        let mut place = Place {
            prefix: match (by.kind, view) {
                (Kind::Bare, _) => Vec::new(),
                (_, View::Fresh) => plyfs(&["run", "--"]),
                (_, View::Warm) => plyfs(&["run", "-W", WORKSPACE, "--"]),
            },
            folder: self.project.clone(),
            home: self.scratch.new_folder(false)?,
            keeps_server: !is_bare && view == View::Warm,
        };
        let inputs = job.inputs.filter(|_| is_bare);
        if let Some(inputs) = inputs {
            let copy = self.scratch.new_folder(false)?;
            for input in inputs {
                self.run(&place, &["cp", "-a", input, &copy.display().to_string()])?;
            }
            place.folder = copy;
        }
        if place.keeps_server {
            self.run(&place, words)?;
            self.run(&place, &["sh", "-c", job.undo])?;
        }
        self.scratch.sync()?;
        let reading = self.run(&place, words)?;
        if inputs.is_some() {
            empty(&place.folder)?;
        } else if is_bare {
            self.run(&place, &["sh", "-c", job.undo])?;
        } else if place.keeps_server {
            (place.prefix, place.keeps_server) = (plyfs(&[]), false);
            self.run(&place, &["workspace", "remove", WORKSPACE])?;
        }
        empty(&place.home).map(|()| reading)
    }

    fn run(&mut self, place: &Place, words: &[&str]) -> Result<Reading> {
        let home = place.home.display().to_string();
        let rustup = env::home_dir().map(|home| home.join(".rustup").display().to_string());
        let environment = [
            ("PATH", env::var("PATH").ok()),
            ("RUSTUP_HOME", env::var("RUSTUP_HOME").ok().or(rustup)),
            ("HOME", Some(home.clone())),
            ("TMPDIR", Some(home)),
            ("GIT_CONFIG_NOSYSTEM", Some("1".into())),
        ];
        let environment = environment.into_iter().filter_map(|(key, it)| Some((key.into(), it?)));
        self.stopwatch.time(&Order {
            words: place.prefix.iter().cloned().chain(words.iter().map(|&it| it.into())).collect(),
            folder: place.folder.clone(),
            environment: environment.collect(),
            keeps_server: place.keeps_server,
        })
    }
}

/// Lines come in the order of the listings, which differs between filesystems.
fn tally(output: &str) -> Tally {
    let (mut lines, mut hasher) = (output.lines().collect::<Vec<_>>(), DefaultHasher::new());
    lines.sort_unstable();
    lines.hash(&mut hasher);
    Tally { items: lines.len(), bytes: output.len(), digest: hasher.finish() }
}

/// The folder itself stays, so that its block group counts as taken.
fn empty(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path())?,
            false => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}
