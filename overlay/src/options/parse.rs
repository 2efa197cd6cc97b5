//! Mount options in the kernel's syntax.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::FromStr;

use super::{Config, ConfigError, MountFlags, RedirectDir, containers};

pub(super) type Result<T = ()> = std::result::Result<T, ConfigError>;
pub(super) type SetFlag = fn(&mut Config);
pub(super) type SetValue = fn(&mut Config, &Item) -> Result;

/// The options without a value.
const FLAGS: &[(&str, SetFlag)] = &[
    ("userxattr", |c| c.user_xattr = true),
    ("volatile", |c| c.volatile = true),
    ("ro", |c| c.flags.read_only = true),
    ("rw", |c| c.flags.read_only = false),
    ("suid", |c| c.flags.suid = Some(true)),
    ("nosuid", |c| c.flags.suid = Some(false)),
    ("dev", |c| c.flags.dev = Some(true)),
    ("nodev", |c| c.flags.dev = Some(false)),
    ("exec", |c| c.flags.no_exec = false),
    ("noexec", |c| c.flags.no_exec = true),
    ("atime", |c| c.flags.no_atime = false),
    ("noatime", |c| c.flags.set_atime(true, false)),
    ("relatime", |c| c.flags.set_atime(false, false)),
    ("strictatime", |c| c.flags.set_atime(false, true)),
    ("nostrictatime", |c| c.flags.strict_atime = false),
    ("diratime", |c| c.flags.no_dir_atime = false),
    ("nodiratime", |c| c.flags.no_dir_atime = true),
    ("lazytime", |c| c.flags.lazy_time = true),
    ("nolazytime", |c| c.flags.lazy_time = false),
    ("sync", |c| c.flags.sync = true),
    ("async", |c| c.flags.sync = false),
    ("dirsync", |c| c.flags.dir_sync = true),
    ("allow_other", |c| c.flags.allow_other = true),
];

/// Flags that say what holds anyway, or that speak to mount(8) and not to a filesystem.
const IDLE_FLAGS: &[&str] = &[
    "default_permissions",
    "defaults",
    "norelatime",
    "auto",
    "noauto",
    "nofail",
    "nouser",
    "_netdev",
    "silent",
    "loud",
];

/// The options with a value.
const VALUES: &[(&str, SetValue)] = &[
    ("lowerdir", set_lowers),
    ("lowerdir+", |c, item| {
        if !c.data_lowers.is_empty() {
            return Err(item.bad(DATA_LAYERS_LAST));
        }
        c.lowers.push(item.path(|byte| byte == b',')?);
        Ok(())
    }),
    ("datadir+", |c, item| {
        c.data_lowers.push(item.path(|byte| byte == b',')?);
        Ok(())
    }),
    ("image", |c, item| {
        let name = item.parsed::<String>().filter(|name| !name.is_empty());
        c.image_name = Some(name.ok_or_else(|| item.bad("it takes the name of an image"))?);
        Ok(())
    }),
    ("store", |c, item| item.path(|_| true).map(|path| c.store = Some(path))),
    ("upperdir", |c, item| item.path(|_| true).map(|path| c.upper = Some(path))),
    ("workdir", |c, item| item.path(|_| true).map(|path| c.work = Some(path))),
    ("redirect_dir", |c, item| {
        use RedirectDir::{Follow, NoFollow, Off, On};
        let modes = [On, Follow, NoFollow, Off];
        let name = item.one_of(&modes.map(RedirectDir::name))?;
        c.redirect_dir = modes.into_iter().find(|mode| mode.name() == name);
        Ok(())
    }),
    ("index", |c, item| item.switch().map(|on| c.index = on)),
    ("metacopy", |c, item| item.switch().map(|on| c.metacopy = on)),
    ("fsync", |c, item| {
        match item.one_of(&["auto", "volatile", "strict", "0", "1"])? {
            "strict" => return Err(item.unsupported("a copy-up syncs the file, not its parents")),
            mode => (c.volatile, c.no_sync) = (mode == "volatile", mode == "0"),
        }
        Ok(())
    }),
    ("xino", |c, item| {
        let mode = item.one_of(&["on", "off", "auto"])?;
        c.kernel_options.insert("xino", mode);
        Ok(())
    }),
    ("uuid", |c, item| {
        match item.one_of(&["auto", "null", "off", "on"])? {
            "on" => return Err(item.unsupported("plyfs gives a mount no lasting UUID")),
            mode => c.kernel_options.insert("uuid", mode),
        };
        Ok(())
    }),
    ("nfs_export", |_, item| match item.switch()? {
        true => Err(item.unsupported("plyfs has no file handles that outlive a mount")),
        false => Ok(()),
    }),
    ("verity", |_, item| match item.one_of(&["off", "on", "require"])? {
        "off" => Ok(()),
        _ => Err(item.unsupported("plyfs does not check fs-verity digests")),
    }),
];

/// Options that other filesystems take, by the reason why plyfs does not.
const REFUSED: &[(&[&str], &str)] = &[
    (&["plugins"], "layers are always folders"),
    (
        &["override_creds", "nooverride_creds"],
        "layers are always reached with the rights of whoever mounted them",
    ),
    (&["remount"], "a mount's options cannot be changed"),
    (&["allow_root"], "the kernel's cache would let in every user, as allow_other does"),
];

const DATA_LAYERS_LAST: &str = "data layers must come after all lower layers";

impl Config {
    /// Applies a comma-separated list of mount options, as `-o` takes it. A later option overrides
    /// an earlier one, and a backslash escapes `,`, `:` or itself.
    pub fn apply_options(&mut self, options: impl AsRef<OsStr>) -> Result {
        Item::all(options.as_ref().as_bytes()).iter().try_for_each(|item| self.apply(item))
    }

    /// Like [`Config::apply_options`], but skips unknown options and returns their errors.
    pub fn apply_known_options(&mut self, options: impl AsRef<OsStr>) -> Result<Vec<ConfigError>> {
        let mut unknown = Vec::new();
        for item in Item::all(options.as_ref().as_bytes()) {
            match self.apply(&item) {
                Err(error @ ConfigError::UnknownOption { .. }) => unknown.push(error),
                other => other?,
            }
        }
        Ok(unknown)
    }

    fn apply(&mut self, item: &Item) -> Result {
        let name = &*String::from_utf8_lossy(item.name);
        let flag = flags().find(|(known, _)| *known == name);
        if let Some((_, set)) = values().find(|(known, _)| *known == name) {
            set(self, item)
        } else if flag.is_some() || IDLE_FLAGS.contains(&name) {
            if item.value.is_some() {
                return Err(item.bad(format!("write just {name}, without a value")));
            }
            if let Some((_, set)) = flag {
                set(self);
            }
            Ok(())
        } else if let Some((_, reason)) = REFUSED.iter().find(|(names, _)| names.contains(&name)) {
            Err(item.unsupported(reason))
        } else if name.starts_with("x-") || containers::WITHOUT_EFFECT.contains(&name) {
            // By fstab's convention, `x-` options are notes for other programs.
            Ok(())
        } else {
            Err(ConfigError::UnknownOption { name: name.into(), suggestion: closest_option(name) })
        }
    }
}

fn flags() -> impl Iterator<Item = &'static (&'static str, SetFlag)> {
    FLAGS.iter().chain(containers::FLAGS)
}

fn values() -> impl Iterator<Item = &'static (&'static str, SetValue)> {
    VALUES.iter().chain(containers::VALUES)
}

impl MountFlags {
    fn set_atime(&mut self, never: bool, strict: bool) {
        (self.no_atime, self.strict_atime) = (never, strict);
    }
}

/// One `name` or `name=value`, still escaped.
pub(super) struct Item<'a> {
    text: &'a [u8],
    pub name: &'a [u8],
    pub value: Option<&'a [u8]>,
}

impl<'a> Item<'a> {
    fn new(text: &'a [u8]) -> Self {
        let mut parts = text.splitn(2, |&byte| byte == b'=');
        Self { text, name: parts.next().unwrap_or_default().trim_ascii(), value: parts.next() }
    }

    fn all(options: &'a [u8]) -> Vec<Self> {
        let (mut items, mut start, mut next) = (Vec::<Self>::new(), 0, 0);
        for part in split_unescaped(options, b',') {
            if items.pop_if(|last| containers::continues(last, part)).is_none() {
                start = next;
            }
            items.push(Self::new(&options[start..next + part.len()]));
            next += part.len() + 1;
        }
        items.retain(|item| !item.text.is_empty());
        items
    }

    pub(super) fn parsed<T: FromStr>(&self) -> Option<T> {
        str::from_utf8(self.value?).ok()?.parse().ok()
    }

    pub(super) fn bad(&self, expected: impl Into<String>) -> ConfigError {
        ConfigError::BadValue {
            option: String::from_utf8_lossy(self.text).into(),
            expected: expected.into(),
        }
    }

    fn unsupported(&self, reason: &'static str) -> ConfigError {
        ConfigError::Unsupported { option: String::from_utf8_lossy(self.text).into(), reason }
    }

    pub(super) fn one_of(&self, choices: &[&'static str]) -> Result<&'static str> {
        let chosen = choices.iter().find(|c| Some(c.as_bytes()) == self.value);
        chosen
            .copied()
            .ok_or_else(|| self.bad(format!("its value must be one of {}", choices.join(", "))))
    }

    pub(super) fn switch(&self) -> Result<bool> {
        Ok(self.one_of(&["on", "off"])? == "on")
    }

    fn path(&self, escapable: fn(u8) -> bool) -> Result<PathBuf> {
        match self.value {
            None | Some([]) => Err(self.bad("it needs a folder after the =")),
            Some(value) => Ok(unescape(value, escapable)),
        }
    }
}

/// `lowerdir=TOP:BOTTOM::DATA` replaces all earlier lower and data layers.
fn set_lowers(config: &mut Config, item: &Item) -> Result {
    let stray_colon = || item.bad("a : must stand between two folders; in a name, write it as \\:");
    let value = item.value.ok_or_else(|| item.bad("it needs folders after an ="))?;
    config.lowers.clear();
    config.data_lowers.clear();
    if value.is_empty() {
        return Ok(());
    }
    let mut parts = split_unescaped(value, b':');
    while let Some(part) = parts.next() {
        if part.is_empty() {
            let data = parts.next().filter(|data| !data.is_empty());
            let data = data.filter(|_| !config.lowers.is_empty());
            let data = data.ok_or_else(stray_colon)?;
            config.data_lowers.push(unescape(data, |_| true));
        } else if config.data_lowers.is_empty() {
            config.lowers.push(unescape(part, |_| true));
        } else {
            return Err(item.bad(DATA_LAYERS_LAST));
        }
    }
    Ok(())
}

fn split_unescaped(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut escaped = false;
    text.split(move |&byte| {
        let splits = !escaped && byte == separator;
        escaped = !escaped && byte == b'\\';
        splits
    })
}

/// Drops each backslash that stands before an `escapable` byte.
fn unescape(text: &[u8], escapable: fn(u8) -> bool) -> PathBuf {
    let mut plain = Vec::with_capacity(text.len());
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        let escaped = bytes.next_if(|&next| byte == b'\\' && escapable(next));
        plain.push(escaped.unwrap_or(byte));
    }
    OsString::from_vec(plain).into()
}

fn closest_option(typed: &str) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    let values = values().map(|(name, _)| *name);
    let flags = flags().map(|(name, _)| *name);
    values
        .chain(flags)
        .chain(IDLE_FLAGS.iter().copied())
        .map(|name| (strsim::damerau_levenshtein(&typed, name), name))
        .filter(|(edits, name)| {
            *edits <= name.len().div_ceil(4) || (typed.len() >= 4 && name.starts_with(&typed))
        })
        .min_by_key(|(edits, _)| *edits)
        .map(|(_, name)| name)
}
