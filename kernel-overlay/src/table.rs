//! The layers of a mounted kernel overlay, as the mount table shows them.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use plyfs_host::MountEntry;
use plyfs_overlay::Config;

use crate::attach::PADDING_PREFIX;
use crate::image;

/// The layers of a kernel overlay, with the paths that were given to mount it.
pub fn layers_of(entry: &MountEntry) -> Config {
    let mut config = parse_escaped(entry, "lowerdir");
    let paths = |name| entry.values(name).map(PathBuf::from);
    config.lowers.extend(paths("lowerdir+"));
    config.data_lowers.extend(paths("datadir+"));
    config.lowers.pop_if(|last| {
        let name = last.file_name().unwrap_or_default();
        name.as_bytes().starts_with(PADDING_PREFIX.as_bytes())
    });
    config.image_name = config.lowers.last().and_then(|last| image::name_in(last));
    config.lowers.pop_if(|_| config.image_name.is_some());
    (config.upper, config.work) = upper_and_work(entry);
    config
}

pub(crate) fn upper_and_work(entry: &MountEntry) -> (Option<PathBuf>, Option<PathBuf>) {
    let upper = parse_escaped(entry, "upperdir").upper;
    (upper, parse_escaped(entry, "workdir").work)
}

/// Parses the one option `name`, whose value has backslash escapes.
fn parse_escaped(entry: &MountEntry, name: &str) -> Config {
    let mut option = format!("{name}=").into_bytes();
    let mut escaped = false;
    for byte in entry.option(name).unwrap_or_default().into_vec() {
        // The new mount API lets a comma stand bare.
        if byte == b',' && !escaped {
            option.push(b'\\');
        }
        escaped = !escaped && byte == b'\\';
        option.push(byte);
    }
    let mut config = Config::default();
    match config.apply_options(OsStr::from_bytes(&option)) {
        Ok(()) => config,
        // The option is absent.
        Err(_) => Config::default(),
    }
}

#[test]
fn fuzzed_mount_tables() {
    let sound = [
        r"36 35 0:52 / /a\040b rw shared:1 - overlay plyfs rw,lowerdir=/x\134:y:/z\054::/d,upperdir=/u",
        r"7 1 0:9 / /m ro - overlay plyfs lowerdir+=/a,lowerdir+=/tmp/plyfs-image-x/a%b,datadir+=/d",
    ];
    plyfs_fuzz::Fuzzer::text("the mount table", &sound).run(|line| {
        let escape = |&byte: &u8| match b" \t\n\\".contains(&byte) {
            true => format!("\\{byte:03o}").into_bytes(),
            false => vec![byte],
        };
        let source: Vec<_> = line.iter().flat_map(escape).collect();
        let named = MountEntry::parse(&[b"1 1 0:1 / / rw - tmpfs ", &*source, b" rw"].concat());
        assert_eq!(named.unwrap().source.as_bytes(), line);
        MountEntry::parse(line).is_some_and(|entry| !layers_of(&entry).lowers.is_empty())
    });
}
