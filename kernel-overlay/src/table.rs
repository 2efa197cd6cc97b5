//! This process's mount table. Reading it sends no request to any FUSE server.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use plyfs_overlay::Config;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::attach::PADDING_PREFIX;
use crate::image;
use crate::mount_entry::{MountEntry, decode};

/// Every mount that this process can see, oldest first.
pub fn mount_table() -> io::Result<Vec<MountEntry>> {
    // Room for most tables, since each read makes the kernel find its place again.
    let mut text = Vec::with_capacity(16 * 1024);
    File::open("/proc/self/mountinfo")?.read_to_end(&mut text)?;
    let lines = text.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(MountEntry::parse).collect())
}

impl MountEntry {
    /// The mount that shows at the canonical path `mountpoint`, if one is rooted there.
    pub fn at(mountpoint: &Path) -> io::Result<Option<Self>> {
        let device = Self::device_of(mountpoint);
        let mut mounts = mount_table()?.into_iter().filter(|entry| entry.mountpoint == mountpoint);
        match device {
            Ok(device) => Ok(mounts.rfind(|entry| entry.device == device)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(error),
            // A mount whose disk has failed answers nothing, and must still be found.
            Err(error) => mounts.next_back().map(Some).ok_or(error),
        }
    }

    /// The device that holds the directory `path`. Works on a dead or foreign FUSE mount too.
    pub fn device_of(path: &Path) -> io::Result<(u32, u32)> {
        let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        Ok((found.stx_dev_major, found.stx_dev_minor))
    }

    /// The layers of a kernel overlay, with the paths that were given to mount it.
    pub fn layers(&self) -> Config {
        let mut config = self.parse_escaped("lowerdir");
        let paths = |name| self.values(name).map(PathBuf::from);
        config.lowers.extend(paths("lowerdir+"));
        config.data_lowers.extend(paths("datadir+"));
        config.lowers.pop_if(|last| {
            let name = last.file_name().unwrap_or_default();
            name.as_bytes().starts_with(PADDING_PREFIX.as_bytes())
        });
        config.image_name = config.lowers.last().and_then(|last| image::name_in(last));
        config.lowers.pop_if(|_| config.image_name.is_some());
        (config.upper, config.work) = self.upper_and_work();
        config
    }

    pub(crate) fn upper_and_work(&self) -> (Option<PathBuf>, Option<PathBuf>) {
        let upper = self.parse_escaped("upperdir").upper;
        (upper, self.parse_escaped("workdir").work)
    }

    /// Parses the one option `name`, whose value has backslash escapes.
    fn parse_escaped(&self, name: &str) -> Config {
        let mut option = format!("{name}=").into_bytes();
        let mut escaped = false;
        for byte in self.option(name).unwrap_or_default().into_vec() {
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

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (major, minor) = str::from_utf8(fields.nth(2)?).ok()?.split_once(':')?;
        let mountpoint = decode(fields.nth(1)?).into();
        fields.find(|field| *field == b"-")?;
        Some(Self {
            device: (major.parse().ok()?, minor.parse().ok()?),
            mountpoint,
            kind: decode(fields.next()?),
            source: decode(fields.next()?),
            options: fields.next()?.to_vec(),
        })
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
        assert_eq!(decode(&line.iter().flat_map(escape).collect::<Vec<_>>()).as_bytes(), line);
        MountEntry::parse(line).is_some_and(|entry| !entry.layers().lowers.is_empty())
    });
}
