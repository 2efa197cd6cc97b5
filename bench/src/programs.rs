//! Real programs, and the files that they work on.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::calls::{Pass, Tally};
use crate::corpus::{Scale, evenly, regular_files, sources};
use crate::trees::copy;

/// The system's own, since a version manager's wrapper would take longer than Python itself.
const PYTHON: &str = "/usr/bin/python3";
const IMPORTS: &str = "import argparse, asyncio, csv, dataclasses, decimal, email.message, \
    http.client, json, logging, os, pathlib, subprocess, sys, tarfile, unittest, xml.dom.minidom; \
    assert json.__file__.startswith(os.environ['PYTHONHOME']); print(len(sys.modules))";
const PROJECT_FILES: usize = 2000;
const MAKEFILE: &str = "\
CFLAGS = -O0 -MMD -DZSTD_DISABLE_ASM
libzstd.a: $(SOURCES:.c=.o)
\t$(AR) rcD $@ $^
";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Program {
    Python,
    GitStatus,
    Untar,
    Build,
}

impl Program {
    /// Runs it at the root of a mount.
    pub(crate) fn run(self, merged: &Path) -> Result<Pass> {
        let mut command = match self {
            Self::Python => isolated(PYTHON, &["-B", "-s", "-c", IMPORTS], merged),
            Self::GitStatus => isolated("git", &["status", "--short"], &merged.join("project")),
            Self::Untar => isolated("tar", &["-xf", "project.tar", "--no-same-owner"], merged),
            Self::Build => {
                let jobs = format!("--jobs={}", thread::available_parallelism()?);
                isolated("make", &["--silent", &jobs], &merged.join("zstd"))
            }
        };
        command.env("PYTHONHOME", merged.join("python")).env("TMPDIR", merged);
        Pass::of(|| {
            let (printed, mut hasher) = (output_of(&mut command)?, DefaultHasher::new());
            hasher.write(printed.as_bytes());
            Ok(Tally { items: 1, bytes: 0, digest: hasher.finish() })
        })
    }

    /// The files that it leaves behind.
    pub(crate) fn products(self, scale: Scale) -> Result<Vec<CString>> {
        match self {
            Self::Python | Self::GitStatus => Ok(Vec::new()),
            Self::Build => Ok(vec![c"zstd/libzstd.a".to_owned()]),
            Self::Untar => (0..scale.of(PROJECT_FILES))
                .map(|index| Ok(CString::new(format!("unpacked/{}", project_file(index)))?))
                .collect(),
        }
    }
}

/// A command that the user's settings do not reach.
pub(crate) fn isolated(program: &str, arguments: &[&str], dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(dir).env_clear().env("GIT_CONFIG_NOSYSTEM", "1");
    command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

/// What `command` printed, if it succeeded.
pub(crate) fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}; install it"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} ended with {}:\n{complaint}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub(crate) fn python_library() -> Result<PathBuf> {
    let question = ["-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"];
    Ok(output_of(&mut isolated(PYTHON, &question, Path::new("/")))?.trim_end().into())
}

/// Makes all that the programs need in `root`.
pub(crate) fn fill(root: &Path, scale: Scale) -> Result<()> {
    for source in regular_files(&python_library()?)? {
        // Static libraries are half of the bytes, and nothing imports them.
        if source.extension().is_none_or(|extension| extension != "a") {
            copy(&source, &root.join("python").join(source.strip_prefix("/usr")?))?;
        }
    }
    project(&root.join("project"), scale)?;
    c_library(&root.join("zstd"), scale)
}

fn project_file(index: usize) -> String {
    format!("{}/{}/{index}", index / 200, index / 20)
}

/// A git repository with one change and one new file, and an archive of its files beside it.
fn project(root: &Path, scale: Scale) -> Result<()> {
    let mut sources = sources()?;
    sources.retain(|path| path.extension().is_some_and(|suffix| suffix == "h" || suffix == "py"));
    for (index, source) in evenly(&sources, scale.of(PROJECT_FILES)).enumerate() {
        copy(source, &root.join(project_file(index)))?;
    }
    let archive = ["-cf", "../project.tar", "--transform", "s/^./unpacked/", "."];
    output_of(&mut isolated("tar", &archive, root))?;
    for arguments in [
        "init",
        // Inode numbers and change times differ among the contenders, and git would read every file.
        "config core.checkStat minimal",
        "config core.trustCtime false",
        "add .",
        "-c user.name=bench -c user.email=bench@localhost -c gc.auto=0 commit --message=files",
        "repack -adq --window=0",
    ] {
        output_of(&mut isolated("git", &arguments.split(' ').collect::<Vec<_>>(), root))?;
    }
    fs::write(root.join(project_file(0)), "changed")?;
    Ok(fs::write(root.join("untracked"), "new")?)
}

/// The zstd library, whose sources Cargo has unpacked to build plyfs.
fn c_library(root: &Path, scale: Scale) -> Result<()> {
    let library = zstd_sources()
        .context("the zstd-sys crate is not in Cargo's registry folder; run `cargo build`")?;
    let mut units = Vec::new();
    for source in regular_files(&library)? {
        let path = source.strip_prefix(&library)?;
        copy(&source, &root.join(path))?;
        let built = ["common", "compress", "decompress"].iter().any(|part| path.starts_with(part));
        if built && path.extension().is_some_and(|extension| extension == "c") {
            units.push((source.metadata()?.len(), path.display().to_string()));
        }
    }
    // A smaller run builds the shortest ones.
    units.sort();
    units.truncate(scale.of(units.len()));
    let names: Vec<_> = units.into_iter().rev().map(|(_, name)| name).collect();
    Ok(fs::write(root.join("Makefile"), format!("SOURCES = {}\n{MAKEFILE}", names.join(" ")))?)
}

fn zstd_sources() -> Option<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")))?;
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    entries(home.join("registry/src"))
        .flat_map(|registry| entries(registry.path()))
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("zstd-sys-"))
        .max_by_key(fs::DirEntry::file_name)
        .map(|entry| entry.path().join("zstd/lib"))
}
