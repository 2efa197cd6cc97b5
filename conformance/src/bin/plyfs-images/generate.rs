//! Random layers from few names, so that entries often meet those of earlier layers.
//!
//! The model here only keeps the layers valid. What they should give is for the readers to say.

use std::collections::BTreeMap;

use fastrand::Rng;
use tar::EntryType;

use crate::tar_writer::Entry;

pub(crate) const TAG: &str = "random";
pub(crate) const ENTRIES: usize = 150;

#[rustfmt::skip]
const NAMES: [&[u8]; 14] = [
    b"a", b"A", b"b", b"lib", b"-", b"+ .", b"...", b"two\nlines", b"\xff\xfe", b"x.wh.y",
    "\u{e9}".as_bytes(), "e\u{301}".as_bytes(), &[b'l'; 120], &[b'L'; 255],
];
const SIZES: [usize; 9] = [0, 1, 100, 511, 512, 4095, 4096, 4097, 20_000];
const IDS: [u64; 6] = [0, 0, 1000, 65_536, 1 << 21, u32::MAX as u64 - 1];
/// Far from today, which is how umoci's own times are told apart.
const SECONDS: [i64; 5] = [0, 1, 1_234_567_890, -86_400, 9_000_000_000];
const DEEPEST: usize = 6;

type Path = Vec<Vec<u8>>;

#[derive(Clone, PartialEq)]
enum Kind {
    /// An unpacker's implicit directories inherit a setgid bit or a default ACL from some.
    Directory {
        bequeaths: bool,
    },
    Symlink(Path),
    Other,
}

struct Generator {
    random: Rng,
    /// With the last layer that had an entry at or below each path.
    known: BTreeMap<Path, (Kind, usize)>,
    layer: usize,
    tar: Vec<u8>,
}

pub(crate) fn layers(seed: u64, count: usize, entries: usize) -> Vec<Vec<u8>> {
    let known = BTreeMap::from([(Path::new(), (Kind::Directory { bequeaths: false }, 0))]);
    let mut generator = Generator { random: Rng::with_seed(seed), known, layer: 0, tar: vec![] };
    (0..count).map(|_| generator.next_layer(entries)).collect()
}

impl Generator {
    fn next_layer(&mut self, entries: usize) -> Vec<u8> {
        self.layer += 1;
        let is_empty = self.layer > 1 && self.one_in(10);
        for _ in 0..if is_empty { 0 } else { self.random.usize(entries / 2..=entries) } {
            self.step();
        }
        let end = self.pick(&[1024, 1024, 10_240]);
        [std::mem::take(&mut self.tar), vec![0; end]].concat()
    }

    fn step(&mut self) {
        let dir = self.any(|path, kind| is_dir(kind) && path.len() < DEEPEST).unwrap_or_default();
        let (mut spelled, mut path) = (self.way_to(&dir), dir.clone());
        let action = self.random.usize(..100);
        let may_skip = self.known[&dir].0 == Kind::Directory { bequeaths: false } && action >= 16;
        let mut name = self.pick(&NAMES).to_vec();
        if may_skip && self.one_in(8) && !self.known.contains_key(&child(&dir, &name)) {
            (path, spelled) = (child(&path, &name), child(&spelled, &name));
            self.known.insert(path.clone(), (Kind::Directory { bequeaths: false }, self.layer));
            name = self.pick(&NAMES).to_vec();
        }
        let whiteout = child(&spelled, &[b".wh.", &name[..]].concat());
        let (path, at) = (child(&path, &name), child(&spelled, &name));
        match action {
            0..2 if !dir.is_empty() || self.one_in(4) => {
                self.delete(&child(&spelled, b".wh..wh..opq"), &dir, 1);
            }
            0..10 => self.delete(&whiteout, &path, 0),
            10..12 => self.add(EntryType::Directory, &dir, &dir),
            12..16 if self.one_in(8) => {
                for number in 0..self.random.usize(50..300) {
                    let name = format!("{number:0width$}", width = 1 + number % 40);
                    let path = child(&dir, name.as_bytes());
                    self.add(EntryType::Fifo, &path, &path);
                }
            }
            12..40 => self.add(EntryType::Directory, &at, &path),
            40..52 => self.add(EntryType::Symlink, &at, &path),
            52..64 => self.link(&at, &path),
            64..70 => {
                let kind = self.pick(&[EntryType::Char, EntryType::Block, EntryType::Fifo]);
                self.add(kind, &at, &path);
            }
            _ => self.add(EntryType::Regular, &at, &path),
        }
    }

    /// `dir`, or a symlink that leads to it.
    fn way_to(&mut self, dir: &Path) -> Path {
        let link = self.any(|_, kind| matches!(kind, Kind::Symlink(target) if target == dir));
        link.filter(|_| self.random.bool()).unwrap_or_else(|| dir.clone())
    }

    fn delete(&mut self, marker: &Path, path: &Path, spared_levels: usize) {
        Entry::new(EntryType::Regular, self.spell(marker)).write(&mut self.tar);
        self.known.retain(|other, (_, layer)| {
            let is_hit = other.starts_with(path) && other.len() >= path.len() + spared_levels;
            !is_hit || *layer == self.layer
        });
    }

    fn link(&mut self, spelled: &Path, path: &Path) {
        let target = self.any(|other, kind| !is_dir(kind) && !other.starts_with(path));
        let Some(target) = target else { return self.add(EntryType::Regular, spelled, path) };
        let mut entry = Entry::new(EntryType::Link, self.spell(spelled));
        entry.link = self.spell(&target);
        entry.write(&mut self.tar);
        self.note(path, Kind::Other);
    }

    fn add(&mut self, kind: EntryType, spelled: &Path, path: &Path) {
        let mut entry = Entry::new(kind, self.spell(spelled));
        let bequeaths = self.attributes(&mut entry, kind);
        let mut known = Kind::Other;
        match kind {
            EntryType::Directory => known = Kind::Directory { bequeaths },
            EntryType::Regular => self.contents(&mut entry),
            EntryType::Symlink if self.one_in(4) => {
                entry.link =
                    b"nowhere/".repeat(512)[..self.pick(&[1, 100, 101, 4032, 4095])].into();
            }
            EntryType::Symlink => {
                let target = self.any(|_, kind| is_dir(kind)).unwrap_or_default();
                let start = if self.random.bool() { "/".into() } else { "../".repeat(path.len()) };
                entry.link = [start.into(), target.join(&b'/')].concat();
                known = Kind::Symlink(target);
            }
            EntryType::Char | EntryType::Block => {
                let (major, minor) = self.pick(&[(1, 3), (0, 1), (259, 256), (4095, 0xfffff)]);
                entry.header.set_device_major(major).expect("a GNU header");
                entry.header.set_device_minor(minor).expect("a GNU header");
            }
            _ => {}
        }
        entry.write(&mut self.tar);
        self.note(path, known);
    }

    /// Returns whether a directory would hand any of them down.
    fn attributes(&mut self, entry: &mut Entry, kind: EntryType) -> bool {
        let mode = self.random.u32(..0o1000) | self.pick(&[0, 0, 0, 0o1000, 0o2000, 0o6000]);
        entry.header.set_mode(mode);
        entry.header.set_uid(self.pick(&IDS));
        entry.header.set_gid(self.pick(&IDS));
        entry.header.set_mtime(self.random.u64(..1_500_000_000));
        if self.random.bool() {
            return mode & 0o2000 != 0;
        }
        let (seconds, fraction) = (self.pick(&SECONDS), self.random.u32(..1_000_000_000));
        entry.record("mtime", format!("{seconds}.{fraction}"));
        entry.record("uid", self.pick(&IDS).to_string());
        let mut xattr = |name: &str, value| entry.record(&format!("SCHILY.xattr.{name}"), value);
        let is_plain = kind.is_file() || kind.is_dir();
        for name in ["trusted.note", "security.note", "user.a", "user.two\nlines"] {
            if self.one_in(3) && (is_plain || !name.starts_with("user.")) {
                let length = self.pick(&[0, 1, 2, 3, 4, 700]);
                xattr(name, (0..length).map(|_| self.pick(b"\0\n= 1a\xff")).collect());
            }
        }
        if kind.is_file() && self.one_in(4) {
            let net_raw = [0x0200_0001_u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes);
            xattr("security.capability", net_raw.concat());
        }
        if is_plain && self.one_in(4) {
            xattr("system.posix_acl_access", acl(mode));
        }
        let has_default = kind.is_dir() && self.one_in(4);
        if has_default {
            xattr("system.posix_acl_default", acl(0o750));
        }
        has_default || mode & 0o2000 != 0
    }

    fn contents(&mut self, entry: &mut Entry) {
        let size = if self.one_in(100) { 600_000 } else { self.pick(&SIZES) };
        entry.data = vec![0; size];
        if !self.one_in(10) {
            self.random.fill(&mut entry.data);
        }
        if self.one_in(8) {
            let (first, gap) = (self.random.usize(..=size), self.pick(&[1, 4096, 300_000]));
            let map = format!("{gap},{first},{},{}", 2 * gap + first, size - first);
            entry.record("GNU.sparse.size", (size + 3 * gap).to_string());
            entry.record("GNU.sparse.numblocks", "2");
            entry.record("GNU.sparse.map", map);
        }
    }

    fn note(&mut self, path: &Path, kind: Kind) {
        if !is_dir(&kind) {
            self.known.retain(|other, _| !other.starts_with(path));
        }
        self.known.insert(path.clone(), (kind, self.layer));
        for depth in 0..path.len() {
            self.known.entry(path[..depth].into()).and_modify(|(_, layer)| *layer = self.layer);
        }
    }

    fn spell(&mut self, path: &Path) -> Vec<u8> {
        let prefix = self.pick(if path.is_empty() { &["./", "/", "."] } else { &["", "./", "/"] });
        [prefix.into(), path.join(&b'/')].concat()
    }

    fn any(&mut self, fits: impl Fn(&Path, &Kind) -> bool) -> Option<Path> {
        let fitting: Vec<_> =
            self.known.iter().filter(|(path, (kind, _))| fits(path, kind)).collect();
        self.random.choice(fitting).map(|(path, _)| path.clone())
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.random.usize(..count) == 0
    }
}

fn is_dir(kind: &Kind) -> bool {
    matches!(kind, Kind::Directory { .. })
}

fn child(dir: &Path, name: &[u8]) -> Path {
    dir.iter().cloned().chain([name.into()]).collect()
}

/// An ACL that agrees with `mode` and names one more user.
fn acl(mode: u32) -> Vec<u8> {
    let entry = |tag: u32, rights: u32, id| [tag | (rights & 7) << 16, id];
    let (owner, user, group) = (entry(1, mode >> 6, !0), entry(2, 6, 1234), entry(4, 4, !0));
    let entries = [owner, user, group, entry(0x10, mode >> 3, !0), entry(0x20, mode, !0)];
    [2].iter().chain(entries.as_flattened()).flat_map(|word| word.to_le_bytes()).collect()
}
