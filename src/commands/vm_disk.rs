//! `plyfs vm-disk`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use plyfs_image_store::{DiskFormat, DiskOptions, Disks, Image, Store};
use plyfs_overlay::{ChangeSet, Config};
use plyfs_workspace::layers;
use serde::Serialize;

use crate::amount::amount;
use crate::output::{self, Format};

const LOWER_SERIAL: &str = "plyfs-lower";
const UPPER_SERIAL: &str = "plyfs-upper";
const GUEST_ROOT: &str = "/mnt/root";

#[derive(Args)]
pub(crate) struct VmDiskArgs {
    /// The stored image
    #[arg(long, value_name = "NAME")]
    image: String,
    /// The image store [default: $PLYFS_STORE, or plyfs in your data folder]
    #[arg(long, value_name = "DIR")]
    store: Option<PathBuf>,
    /// How the read-only disk is stored
    #[arg(long, value_enum, ignore_case = true, default_value = "vmdk")]
    format: LowerFormat,
    /// The size of the writable disk, which takes space only as it fills
    #[arg(long, value_parser = amount, default_value = "16G")]
    size: u64,
    /// How many files and folders it holds at least, such as 2M [default: one for each 16 KiB]
    #[arg(long, value_name = "N", value_parser = amount)]
    inodes: Option<u64>,
    /// Start the writable disk with the changes in this upper layer, which is only read
    #[arg(long, value_name = "DIR")]
    upper: Option<PathBuf>,
    /// Replace the disks in OUTDIR, and lose what a guest wrote to them
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    report: Format,
    /// The folder for the disks, created if missing
    outdir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum LowerFormat {
    /// lower.vmdk, which points into the store and copies nothing
    Vmdk,
    /// lower.raw, one file for VMMs that do not read VMDK
    Raw,
}

#[derive(Serialize)]
struct Report<'a> {
    image: &'a str,
    lower: Disk,
    upper: Disk,
    /// As `exec` takes them.
    qemu_args: Vec<String>,
    /// Lines for `sh`.
    guest_commands: Vec<String>,
    guest_root: &'static str,
}

#[derive(Serialize)]
struct Disk {
    path: String,
    format: &'static str,
    filesystem: &'static str,
    serial: &'static str,
    read_only: bool,
}

pub(crate) fn vm_disk(args: &VmDiskArgs) -> Result<()> {
    let folder = std::path::absolute(&args.outdir)?;
    ensure!(folder.to_str().is_some(), "{folder:?} is not UTF-8, so no report could name it");
    let store = Store::open(args.store.as_deref())?;
    let image = store.image(&args.image)?;
    let changes = args.upper.as_deref().map(|upper| changes_in(upper, &image)).transpose()?;
    let mut options = DiskOptions::default();
    let format;
    (options.format, format) = match args.format {
        LowerFormat::Vmdk => (DiskFormat::Vmdk, "vmdk"),
        LowerFormat::Raw => (DiskFormat::Raw, "raw"),
    };
    (options.size, options.inodes) = (args.size, args.inodes);
    (options.changes, options.replace) = (changes.as_ref(), args.force);
    let disks = store.write_disks(&image, &folder, &options).context("cannot write the disks")?;
    let report = Report::new(&image.files.name, &disks, format);
    output::print(args.report, &report, report.text())
}

fn changes_in(upper: &Path, image: &Image) -> Result<ChangeSet<'static>> {
    let mut config = Config::default();
    (config.image, config.upper) = (Some(image.files.clone()), Some(upper.into()));
    layers::image::keep_owners(&mut config);
    Ok(ChangeSet::open(&layers::for_reading(&config)?.as_written()?)?)
}

impl<'a> Report<'a> {
    fn new(image: &'a str, disks: &Disks, format: &'static str) -> Self {
        let disk = |path, format, filesystem, serial| {
            let (path, read_only) = (output::lossy(path), serial == LOWER_SERIAL);
            Disk { path, format, filesystem, serial, read_only }
        };
        let lower = disk(&disks.lower, format, "erofs", LOWER_SERIAL);
        let upper = disk(&disks.upper, "raw", "ext4", UPPER_SERIAL);
        let layers = "lowerdir=/mnt/lower,upperdir=/mnt/state/upper,workdir=/mnt/state/work";
        let guest_commands = vec![
            format!("mkdir -p /mnt/lower /mnt/state {GUEST_ROOT}"),
            lower.mount_command("/mnt/lower"),
            upper.mount_command("/mnt/state"),
            format!("mount -t overlay -o {layers} overlay {GUEST_ROOT}"),
        ];
        let qemu_args = [lower.qemu_args(), upper.qemu_args()].concat();
        Self { image, lower, upper, qemu_args, guest_commands, guest_root: GUEST_ROOT }
    }

    fn text(&self) -> String {
        let pairs = self
            .qemu_args
            .chunks(2)
            .map(|pair| format!("{} {}", pair[0], output::shell_word(&pair[1])));
        format!(
            "# QEMU arguments\n{}\n\n# In the guest, as root\n{}\n",
            pairs.collect::<Vec<_>>().join(" \\\n"),
            self.guest_commands.join("\n")
        )
    }
}

impl Disk {
    fn qemu_args(&self) -> [String; 4] {
        let (Self { format, serial, .. }, file) = (self, self.path.replace(',', ",,"));
        let access = if self.read_only { "readonly=on" } else { "discard=unmap" };
        [
            "-drive".into(),
            format!("if=none,id={serial},format={format},{access},file={file}"),
            "-device".into(),
            format!("virtio-blk-pci,drive={serial},serial={serial}"),
        ]
    }

    /// It asks sysfs for the serial, since a small guest has no udev to make /dev/disk/by-id.
    fn mount_command(&self, folder: &str) -> String {
        let device = format!("/dev/$(grep -lx {} /sys/block/*/serial | cut -d/ -f4)", self.serial);
        let access = if self.read_only { "ro" } else { "rw" };
        format!("mount -t {} -o {access} {device} {folder}", self.filesystem)
    }
}
