//! Runs steps in a folder and records what they see. It knows nothing of overlays or mounting.
//!
//! It changes the process's working directory, umask and user, so a process holds one at a time.

mod args;
mod attributes;
mod data;
mod failure;
mod history;
mod listing;
mod names;
mod observe;
mod process;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::Mode;
use rustix::io::Errno;

use self::args::Args;
use self::failure::{Failure, Outcome, errno_name};
use self::history::{History, Past};
use crate::sys::Mapping;
use crate::transcript::Record;

/// The facts of a step that has only succeeded.
const DONE: Outcome = Ok(String::new());

struct Descriptor {
    fd: OwnedFd,
    past: Past,
    /// The name it was opened by, from the root, as later renames have left it.
    path: Vec<u8>,
    /// The listing that is under way.
    listing: Option<listing::Tally>,
}

pub(crate) struct Executor {
    layers: PathBuf,
    namespace: &'static str,
    /// The folder that steps run in.
    root: PathBuf,
    root_identity: history::Identity,
    /// The working directory, from the root.
    directory: Vec<u8>,
    descriptors: HashMap<String, Descriptor>,
    mappings: HashMap<String, Mapping>,
    history: History,
    /// Times from here on count as moved.
    pub(crate) mark: (i64, i64),
    /// Whether records say anything about inode numbers.
    pub(crate) reports_inode_numbers: bool,
    pub(crate) step: usize,
    pub(crate) records: Vec<Record>,
}

impl Executor {
    /// `layers` is what `@` stands for in paths, and `namespace` what `NS` does in attributes.
    pub(crate) fn new(layers: &Path, namespace: &'static str) -> Self {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        Self {
            layers: layers.into(),
            namespace,
            root: PathBuf::new(),
            root_identity: (0, 0),
            directory: Vec::new(),
            descriptors: HashMap::new(),
            mappings: HashMap::new(),
            history: History::default(),
            mark: (0, 0),
            reports_inode_numbers: true,
            step: 0,
            records: Vec::new(),
        }
    }

    /// Lets go of every file, and makes `folder` the root of the steps to come.
    pub(crate) fn enter(&mut self, folder: &Path) -> Result<()> {
        self.mappings.clear();
        self.descriptors.clear();
        self.directory.clear();
        self.history.forget_devices();
        std::env::set_current_dir(folder).with_context(|| format!("cannot enter {folder:?}"))?;
        let root = rustix::fs::stat(".")?;
        (self.root, self.root_identity) = (folder.into(), (root.st_dev, root.st_ino));
        Ok(())
    }

    /// Makes the next inode number of each file count as its first.
    pub(crate) fn forget_inode_numbers(&mut self) {
        self.history.forget_identities();
    }

    /// Forgets the set-up, except that the `hard_linked` paths have several names in a layer.
    pub(crate) fn begin_observing(&mut self, hard_linked: &[Vec<u8>]) {
        self.history = History::default();
        for path in hard_linked {
            self.history.note_hard_link(path);
        }
        self.mark_time();
    }

    pub(crate) fn record(&mut self, subject: String, facts: String, notes: String) {
        self.records.push(Record { step: self.step, subject, facts, notes });
    }

    /// Runs a step that builds layers, and so has to succeed.
    pub(crate) fn prepare(&mut self, step: &str) -> Result<()> {
        let start = self.records.len();
        self.run(step)?;
        let mut records = self.records.drain(start..);
        match records.find(|record| !record.facts.starts_with("result=ok")) {
            Some(failed) => bail!("set-up failed: {failed}"),
            None => Ok(()),
        }
    }

    /// Runs a step and records its outcome. An error means that the step is malformed.
    pub(crate) fn run(&mut self, step: &str) -> Result<()> {
        let facts = match step.strip_prefix("repeat ") {
            Some(rest) => self.repeat(rest)?,
            None => self.perform(step)?,
        };
        self.record(String::new(), facts, String::new());
        Ok(())
    }

    /// `repeat COUNT STEP ; STEP...`, with `$i` as the round. Stops at the first refusal.
    fn repeat(&mut self, rest: &str) -> Result<String> {
        let (count, body) = rest.split_once(' ').context("nothing to repeat")?;
        for round in 0..args::number::<u32>(count)? {
            for step in body.replace("$i", &round.to_string()).split(" ; ") {
                let recorded = self.records.len();
                let facts = self.perform(step)?;
                ensure!(self.records.len() == recorded, "cannot repeat `{step}`");
                if !facts.starts_with("result=ok") {
                    return Ok(format!("{facts} round={round}"));
                }
            }
        }
        Ok("result=ok".into())
    }

    fn perform(&mut self, step: &str) -> Result<String> {
        let layers = self.layers.clone();
        let mut args = Args {
            words: step.split_whitespace().peekable(),
            layers: &layers,
            namespace: self.namespace,
        };
        let outcome = self.dispatch(&mut args);
        match (outcome, args.words.next()) {
            (Err(Failure::Script(error)), _) => Err(error),
            (Err(Failure::Refused(errno)), _) => Ok(format!("result={}", errno_name(errno))),
            (Ok(_), Some(extra)) => bail!("unexpected `{extra}`"),
            (Ok(facts), None) => Ok(format!("result=ok {facts}").trim_end().into()),
        }
    }

    fn dispatch(&mut self, args: &mut Args) -> Outcome {
        match args.word()? {
            "mkdir" => names::mkdir(args),
            "mkdirs" => names::mkdirs(args),
            "symlink" => names::symlink(args),
            "mknod" => names::mknod(args),
            "whiteout" => names::whiteout(args),
            "link" => self.link(args),
            "unlink" => self.unlink(args, rustix::fs::AtFlags::empty()),
            "rmdir" => self.unlink(args, rustix::fs::AtFlags::REMOVEDIR),
            "remove-all" => self.remove_all(args),
            "rename" => self.rename(args),

            "put" => data::put(args, rustix::fs::OFlags::TRUNC),
            "append" => data::put(args, rustix::fs::OFlags::APPEND),
            "open" => self.open(args),
            "close" => self.close(args),
            "cat" => self.cat(args),
            "cat-data" => self.cat_data(args),
            "read" => self.read(args),
            "write" => self.write(args),
            "truncate" => self.truncate(args),
            "fallocate" => self.fallocate(args),
            "seek" => self.seek(args),
            "copy-range" => self.copy_range(args),
            "fsync" => self.fsync(args),
            "evict" => self.evict(args),
            "flock" => self.flock(args),
            "lock" => self.lock(args),
            "map" => self.map(args),
            "peek" => self.peek(args),
            "poke" => self.poke(args),
            "msync" => self.msync(args),
            "unmap" => self.unmap(args),
            "map-write" => self.map_write(args),

            "chmod" => self.chmod(args),
            "chown" => self.chown(args),
            "utime" => self.utime(args),
            "setxattr" => self.setxattr(args),
            "getxattr" => self.getxattr(args),
            "removexattr" => self.removexattr(args),
            "xattrs" => self.xattrs(args),
            "setacl" => self.setacl(args),
            "setcap" => self.setcap(args),

            "stat" => self.stat(args),
            "atime" => self.atime(args),
            "sparse" => self.sparse(args),
            "readlink" => observe::readlink(args),
            "access" => observe::access(args),
            "statfs" => observe::statfs(),
            "list" => self.list(args),
            "list-part" => self.list_part(args),
            "list-rest" => self.list_rest(args),
            "drain" => self.drain(args),
            "tree" => self.tree(),

            "as" => process::act_as(args),
            "umask" => process::umask(args),
            "cd" => self.cd(args),
            "mark" => {
                self.mark_time();
                DONE
            }
            unknown => Err(anyhow!("unknown operation `{unknown}`").into()),
        }
    }

    /// A descriptor whose `open` failed is `EBADF`, so that a script goes on either way.
    fn descriptor(&self, name: &str) -> Outcome<BorrowedFd<'_>> {
        Ok(self.descriptors.get(name).ok_or(Errno::BADF)?.fd.as_fd())
    }

    fn path_from_root(&self, path: &[u8]) -> Vec<u8> {
        history::join(&self.directory, path)
    }
}
