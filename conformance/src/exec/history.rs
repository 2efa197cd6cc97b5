//! Follows files through renames, so that a transcript can say whether an inode number was kept
//! without holding the number.

use std::collections::BTreeMap;

/// A device, counted as 0 if it is the mount's own, and an inode number.
pub(super) type Identity = (u64, u64);

const UNKNOWN_DEVICE: u64 = u64::MAX;

/// What is known about one file.
#[derive(Clone, Copy, Default)]
pub(super) struct Past {
    identity: Option<Identity>,
    /// It has several names in a layer.
    pub(super) hard_linked: bool,
    /// It is a directory with such a file somewhere below it.
    pub(super) above_hard_link: bool,
    /// It is a directory that was renamed, or has been inside one.
    pub(super) in_renamed_directory: bool,
    /// It is, or lies above, a directory that could not be renamed over a full one.
    pub(super) rename_refused: bool,
    /// The name that it was opened by has been removed.
    pub(super) unlinked: bool,
}

impl Past {
    /// Remembers `identity`, and says how it compares with the one seen last.
    pub(super) fn see(&mut self, identity: Identity) -> &'static str {
        match self.identity.replace(identity) {
            None => "first",
            Some(last) if last == identity => "kept",
            Some((UNKNOWN_DEVICE, ino)) if ino == identity.1 => "kept",
            Some((UNKNOWN_DEVICE, _)) => "moved-by-remount",
            Some(_) => "moved",
        }
    }
}

/// The past of each file, by its path from the root.
#[derive(Default)]
pub(super) struct History {
    files: BTreeMap<Vec<u8>, Past>,
    pub(super) any_directory_renamed: bool,
}

impl History {
    pub(super) fn of(&mut self, path: &[u8]) -> &mut Past {
        self.files.entry(path.to_vec()).or_default()
    }

    pub(super) fn forget_identities(&mut self) {
        for past in self.files.values_mut() {
            past.identity = None;
        }
    }

    /// Each mount is given new device numbers.
    pub(super) fn forget_devices(&mut self) {
        for (device, _) in self.files.values_mut().flat_map(|past| &mut past.identity) {
            *device = UNKNOWN_DEVICE;
        }
    }

    /// Takes out `path` and all below it, keyed by what follows `path`.
    pub(super) fn take(&mut self, path: &[u8]) -> Vec<(Vec<u8>, Past)> {
        let below = [path, b"/"].concat()..[path, b"0"].concat();
        let mut paths: Vec<_> = self.files.range(below).map(|(p, _)| p.clone()).collect();
        paths.push(path.to_vec());
        let take = |full: Vec<u8>| Some((full[path.len()..].to_vec(), self.files.remove(&full)?));
        paths.into_iter().filter_map(take).collect()
    }

    pub(super) fn put(&mut self, path: &[u8], taken: Vec<(Vec<u8>, Past)>) {
        let rooted = |(rest, past): (Vec<u8>, Past)| ([path, &rest].concat(), past);
        self.files.extend(taken.into_iter().map(rooted));
    }

    pub(super) fn note_hard_link(&mut self, path: &[u8]) {
        self.of(path).hard_linked = true;
        for ancestor in ancestors(path) {
            self.of(ancestor).above_hard_link = true;
        }
    }

    pub(super) fn note_refused_rename(&mut self, path: &[u8]) {
        for directory in ancestors(path).chain([path]) {
            self.of(directory).rename_refused = true;
        }
    }

    /// Marks what lies in the renamed directory `path`, so that it stays marked if it moves out.
    pub(super) fn note_renamed_directory(&mut self, path: &[u8]) {
        self.any_directory_renamed = true;
        let mut inside = self.take(path);
        for (_, past) in &mut inside {
            past.in_renamed_directory = true;
        }
        self.put(path, inside);
        self.of(path).in_renamed_directory = true;
    }

    /// The past of `path`, with what follows from that of its ancestors.
    pub(super) fn inherited(&mut self, path: &[u8]) -> &mut Past {
        let mut above = ancestors(path).filter_map(|ancestor| self.files.get(ancestor));
        let renamed = above.any(|past| past.in_renamed_directory);
        let past = self.of(path);
        past.in_renamed_directory |= renamed;
        past
    }
}

fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    (0..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end])
}

/// `path` seen from `directory`, without `.` and `..`. The root is the empty path.
pub(super) fn join(directory: &[u8], path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in [directory, path].into_iter().flat_map(|p| p.split(|&byte| byte == b'/')) {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names.join(&b'/')
}

/// What follows `ancestor` in `path`, if `path` is that or lies below it.
pub(super) fn below<'a>(ancestor: &[u8], path: &'a [u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(ancestor)?;
    matches!(rest.first(), None | Some(b'/')).then_some(rest)
}
