//! This process's mount table. Reading it sends no request to any FUSE server.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use plyfs_overlay::Config;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::attach::PADDING_PREFIX;
use crate::image;

/// One line of `/proc/self/mountinfo`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MountEntry {
    /// The major and minor number of the filesystem.
    pub device: (u32, u32),
    /// Where it is mounted.
    pub mountpoint: PathBuf,
    /// The filesystem type, such as `overlay` or `fuse.plyfs`.
    pub kind: OsString,
    /// The source given at mount time.
    pub source: OsString,
    /// The superblock's options, still with octal escapes.
    options: Vec<u8>,
}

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
        let device = Self::device_of(mountpoint)?;
        let mut table = mount_table()?.into_iter();
        Ok(table.rfind(|entry| entry.mountpoint == mountpoint && entry.device == device))
    }

    /// The device that holds the directory `path`. Works on a dead or foreign FUSE mount too.
    pub fn device_of(path: &Path) -> io::Result<(u32, u32)> {
        let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        Ok((found.stx_dev_major, found.stx_dev_minor))
    }

    /// Whether this is kernel overlayfs, whoever mounted it.
    pub fn is_kernel_overlay(&self) -> bool {
        self.kind == "overlay"
    }

    /// The value of the option `name`, which is empty for a flag.
    pub fn option(&self, name: &str) -> Option<OsString> {
        self.values(name).next()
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

    fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = OsString> + 'a {
        let items = self.options.split(|&byte| byte == b',');
        items.filter_map(|item| match item.strip_prefix(name.as_bytes())? {
            [] => Some(OsString::new()),
            [b'=', value @ ..] => Some(decode(value)),
            _ => None,
        })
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

/// Undoes the table's `\ooo` escapes.
fn decode(mut text: &[u8]) -> OsString {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match *text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), &text[4..])
            }
            [byte, ..] => (byte, &text[1..]),
            [] => return OsString::from_vec(plain),
        };
        plain.push(byte);
        text = rest;
    }
}
