//! Work that can go on for ever: it leaves nothing behind, and never uses a name twice.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::data;

const FILES: u64 = 8;

/// Makes a folder in `parent`, changes it in every way, and removes it.
pub(crate) fn run(parent: &Path, seed: u64) -> Result<()> {
    let [first, second] = ["new", "moved"].map(|age| parent.join(format!("{age}-{seed}")));
    fs::create_dir(&first)?;
    let seeds = seed * FILES..(seed + 1) * FILES;
    for seed in seeds.clone() {
        let draft = first.join("draft");
        data::prepare(&draft, seed)?;
        setxattr(&draft, "user.seed", &seed.to_le_bytes(), XattrFlags::empty())?;
        fs::hard_link(&draft, first.join(format!("link-{seed}")))?;
        fs::rename(&draft, first.join(format!("file-{seed}")))?;
        symlink(format!("link-{seed}"), first.join(format!("symlink-{seed}")))?;
    }
    fs::rename(&first, &second)?;
    ensure!(!fs::exists(&first)?, "{first:?} is still there");
    ensure!(fs::read_dir(&second)?.count() as u64 == 3 * FILES, "{second:?} lists other names");
    for seed in seeds.clone() {
        let (path, mut value) = (second.join(format!("symlink-{seed}")), [0; 8]);
        data::verify(&path, seed)?;
        getxattr(&path, "user.seed", &mut value)?;
        ensure!(value == seed.to_le_bytes(), "{path:?} has the wrong attribute");
    }
    let chosen = Rng::with_seed(seed).u64(seeds);
    data::run(&second.join(format!("file-{chosen}")), chosen, true)?;
    Ok(fs::remove_dir_all(&second)?)
}
