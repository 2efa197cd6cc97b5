//! A test filesystem that treats names as APFS does: it keeps their spelling, and ignores their case
//! and Unicode form. Like a plain user on macOS, it makes no devices, sockets or whiteouts.

mod requests;
mod tree;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use fuser::{MountOption, Session, SessionACL};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

/// Shows a folder with names that ignore case and Unicode form, until it is unmounted.
///
/// Prints a line once it is mounted. Example: plyfs-foldfs backing mnt &
#[derive(Parser)]
struct Arguments {
    /// The folder that holds the files. Nothing else may change it meanwhile.
    backing: PathBuf,
    mountpoint: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { backing, mountpoint } = Arguments::parse();
    umask(rustix::fs::Mode::empty());
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let tree = tree::Tree::open(&backing).with_context(|| format!("cannot open {backing:?}"))?;
    let mut config = fuser::Config::default();
    config.mount_options = vec![MountOption::DefaultPermissions];
    config.acl = SessionACL::All;
    let session = Session::new(requests::FoldFs(tree.into()), &mountpoint, &config)?;
    println!("mounted");
    Ok(session.run()?)
}
