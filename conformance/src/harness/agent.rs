//! The half of the harness that runs in a guest: it mounts the device and runs steps there.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::Result;
use rustix::mount::{self, MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};

use super::nfs;
use crate::exec::Executor;
use crate::transcript::Record;

const TAG: &str = "overlay";
const MOUNTPOINT: &str = "/mnt";

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Starts a case.
    Begin {
        user_attributes: bool,
        hard_linked: Vec<Vec<u8>>,
    },
    Mount {
        through_nfs: bool,
        read_only: bool,
        forget_inode_numbers: bool,
    },
    /// `mark` is by the host's clock, which is the one that stamps the files.
    Run {
        index: usize,
        step: String,
        mark: (i64, i64),
    },
    Unmount,
}

pub(super) type Answer = Result<Vec<Record>, String>;

/// Answers each line from `port` with a line, after an empty one that says it is ready.
pub(crate) fn serve(port: &Path) -> Result<()> {
    let port = File::options().read(true).write(true).open(port)?;
    let mut executor = Executor::new(Path::new("/"), "trusted");
    writeln!(&port)?;
    for line in BufReader::new(&port).lines() {
        let answer: Answer = match obey(&mut executor, serde_json::from_str(&line?)?) {
            Ok(()) => Ok(std::mem::take(&mut executor.records)),
            Err(error) => Err(format!("{error:#}")),
        };
        (&port).write_all((serde_json::to_string(&answer)? + "\n").as_bytes())?;
    }
    Ok(())
}

fn obey(executor: &mut Executor, order: Order) -> Result<()> {
    match order {
        Order::Begin { user_attributes, hard_linked } => {
            let namespace = if user_attributes { "user" } else { "trusted" };
            *executor = Executor::new(Path::new("/"), namespace);
            executor.begin_observing(&hard_linked);
            Ok(())
        }
        Order::Mount { through_nfs, read_only, forget_inode_numbers } => {
            if forget_inode_numbers {
                executor.forget_inode_numbers();
            }
            let flags = if read_only { MountFlags::RDONLY } else { MountFlags::empty() };
            match through_nfs {
                true => mount::mount(nfs::EXPORT, MOUNTPOINT, "nfs4", flags, nfs::OPTIONS)?,
                false => mount::mount(TAG, MOUNTPOINT, "virtiofs", flags, None)?,
            }
            executor.enter(Path::new(MOUNTPOINT))
        }
        Order::Run { index, step, mark } => {
            (executor.step, executor.mark) = (index, mark);
            executor.run(&step)
        }
        Order::Unmount => {
            executor.prepare("as 0")?;
            executor.enter(Path::new("/"))?;
            Ok(mount::unmount(MOUNTPOINT, UnmountFlags::empty())?)
        }
    }
}
