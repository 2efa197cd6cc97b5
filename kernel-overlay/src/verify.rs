//! Reads a fresh mount's options back, to catch those that the kernel turned off.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plyfs_host::MountEntry;
use plyfs_overlay::Config;

use crate::Error;
use crate::options::Feature;

pub(crate) fn verify(config: &Config, features: &[Feature], at: &Path) -> Result<(), Error> {
    let entry =
        MountEntry::at(at).and_then(|entry| entry.ok_or(std::io::ErrorKind::NotFound.into()));
    let entry = entry.map_err(Error::io("read back the options of", at))?;
    let dropped = |option| Error::Unsupported {
        option,
        reason: "it turned that off for these layers, and `dmesg` says why",
    };
    if config.upper.is_some() && !config.flags.read_only && entry.option("ro").is_some() {
        return Err(dropped("rw".into()));
    }
    for &(name, value) in features {
        let kept = match (name, value) {
            ("index" | "metacopy" | "redirect_dir", Some("on")) => is_on(&entry, name),
            // Inode numbers are already unique on one filesystem, so the option is not shown.
            ("xino", Some("on")) => is_on(&entry, name) || on_one_filesystem(config),
            _ => true,
        };
        if !kept {
            return Err(dropped(format!("{name}=on")));
        }
    }
    Ok(())
}

/// The mount table leaves out an option that equals the module's default.
fn is_on(entry: &MountEntry, name: &str) -> bool {
    match entry.option(name) {
        Some(value) => value == "on",
        None => fs::read(format!("/sys/module/overlay/parameters/{name}"))
            .is_ok_and(|default| default.starts_with(b"Y")),
    }
}

fn on_one_filesystem(config: &Config) -> bool {
    let layers = config.lowers.iter().chain(&config.upper);
    let mut devices = layers.map(|layer| layer.metadata().map(|found| found.dev()).ok());
    let first = devices.next().flatten();
    devices.all(|device| device == first)
}
