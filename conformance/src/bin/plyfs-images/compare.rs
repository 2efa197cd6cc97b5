//! One image at a time: imported, checked, read three ways and exported.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::tree::Tree;
use crate::{generate, layout};

const MOST_SHOWN: usize = 10;

#[derive(Args)]
pub(crate) struct Suite {
    /// The program under test
    #[arg(long)]
    plyfs: PathBuf,
    /// How many random images to compare as well; the one with seed N has 1 + N % 12 layers
    #[arg(long, default_value_t = 0)]
    random: u64,
    /// The seed of the first
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Tagged images in OCI layouts
    #[arg(value_name = "LAYOUT:TAG", required_unless_present = "random")]
    images: Vec<String>,
}

impl Suite {
    pub(crate) fn run(&self) -> Result<()> {
        for image in &self.images {
            let (layout, tag) = image.split_once(':').context("an image is LAYOUT:TAG")?;
            self.compare(image, layout.as_ref(), tag).with_context(|| image.clone())?;
        }
        for seed in (self.seed..).take(self.random as usize) {
            let (layout, name) = (tempfile::tempdir()?, format!("seed {seed}"));
            let tars = generate::layers(seed, 1 + seed as usize % 12, generate::ENTRIES);
            layout::write(layout.path(), generate::TAG, &tars)?;
            self.compare(&name, layout.path(), generate::TAG).context(name)?;
        }
        Ok(())
    }

    fn compare(&self, name: &str, layout: &Path, tag: &str) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let [store, mounted, bundle, exported] =
            ["store", "mounted", "bundle", "exported"].map(|name| scratch.path().join(name));
        let plyfs = |arguments: &[&str]| {
            let mut command = Command::new(&self.plyfs);
            command.env("PLYFS_STORE", &store).args(arguments);
            command
        };
        let image = format!("{}:{tag}", layout.display());
        run(&mut plyfs(&["image", "import", &format!("oci:{image}"), "test"]))?;
        fs::create_dir(&mounted)?;

        let digests = layout::tar_digests(layout, tag)?;
        let (index, blobs) = stored_files(&store, &digests)?;
        for blob in &blobs {
            fsck(blob, &[])?;
        }
        fsck(&index, &blobs)?;
        let kernel = read_by_kernel(&index, &blobs, &mounted)?;

        run(plyfs(&["mount", "--backend", "fuse", "--image", "test"]).arg(&mounted))?;
        let fuse = Tree::read(&mounted);
        run(plyfs(&["unmount"]).arg(&mounted))?;
        agree("plyfs", &fuse?, "the kernel", &kernel)?;

        // File times lag the clock.
        let started = now()? - 1;
        run(Command::new("umoci").args(["raw", "unpack", "--image", &image]).arg(&bundle))?;
        let mut umoci = Tree::read(&bundle)?;
        umoci.make_up_for_umoci(&kernel, started..=now()?);
        agree("the kernel", &kernel, "umoci", &umoci)?;

        run(&mut plyfs(&["image", "export", "test", &format!("oci:{}:out", exported.display())]))?;
        ensure!(layout::tar_digests(&exported, "out")? == digests, "the exported tars differ");
        println!("{name}: {} entries from {} layers agree", kernel.len(), digests.len());
        Ok(())
    }
}

/// The only index in `store`, and the blobs in the order of its devices.
fn stored_files(store: &Path, digests: &[String]) -> Result<(PathBuf, Vec<PathBuf>)> {
    let index = fs::read_dir(store.join("indexes"))?.next().context("there is no index")??;
    let mut blobs = Vec::new();
    for digest in digests {
        let blob = store.join(digest.replace("sha256:", "layers/")).with_extension("erofs");
        blobs.extend((!blobs.contains(&blob)).then_some(blob));
    }
    Ok((index.path(), blobs))
}

fn fsck(image: &Path, blobs: &[PathBuf]) -> Result<()> {
    let devices = blobs.iter().flat_map(|blob| [OsStr::new("--device"), blob.as_os_str()]);
    run(Command::new("fsck.erofs").args(devices).arg(image)).map(drop)
}

/// Through loop devices, since kernels before 6.12 mount no plain files.
fn read_by_kernel(index: &Path, blobs: &[PathBuf], mountpoint: &Path) -> Result<Tree> {
    let (mut options, mut held) = (String::from("ro,loop"), Vec::new());
    for blob in blobs {
        let device =
            run(Command::new("losetup").args(["--read-only", "--find", "--show"]).arg(blob))?;
        held.push(fs::File::open(device.trim())?);
        // It goes once nothing has it open.
        run(Command::new("losetup").args(["--detach", device.trim()]))?;
        options += &format!(",device={}", device.trim());
    }
    run(Command::new("mount").args(["-t", "erofs", "-o", &options]).arg(index).arg(mountpoint))?;
    let tree = Tree::read(mountpoint);
    run(Command::new("umount").arg(mountpoint)).and(tree)
}

fn agree(reader: &str, tree: &Tree, oracle: &str, expected: &Tree) -> Result<()> {
    let differences = tree.differences(expected);
    let (count, shown) = (differences.len(), &differences[..differences.len().min(MOST_SHOWN)]);
    ensure!(count == 0, "{reader} differs from {oracle} in {count} entries:\n{}", shown.join("\n"));
    Ok(())
}

fn now() -> Result<i64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() as i64)
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
