//! Random lower layers, and their form on disk, which is kernel overlayfs's.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::sample::select;
use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};

use crate::calls::{DIRECTORY_MODES, KEYS, NAMES, any_bytes, any_leaf};
use crate::disk;
use crate::model::{Content, Stat};

pub(crate) type Layer = BTreeMap<&'static str, Entry>;

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Whiteout,
    Leaf(Stat),
    Directory { stat: Stat, opaque: bool, entries: Layer },
}

fn any_stat(kinds: impl Strategy<Value = (Content, u32)>) -> impl Strategy<Value = Stat> {
    let xattrs = btree_map(select(&KEYS[..2]).prop_map(String::from), any_bytes(), 0..2);
    (kinds, xattrs, 10..99i64).prop_map(|((content, mode), mut xattrs, time)| {
        xattrs.retain(|_, _| content.holds_xattrs());
        Stat { xattrs, mtime: Some(time), ..Stat::new(content, mode) }
    })
}

pub(crate) fn any_layer() -> impl Strategy<Value = Layer> {
    let leaf =
        || prop_oneof![5 => any_stat(any_leaf()).prop_map(Entry::Leaf), 1 => Just(Entry::Whiteout)];
    let mut layer = btree_map(select(NAMES), leaf(), 0..3).boxed();
    for least in [0, 1] {
        let stat = any_stat((Just(Content::Directory), select(DIRECTORY_MODES)));
        let directory = (stat, prop::bool::weighted(0.15), layer)
            .prop_map(|(stat, opaque, entries)| Entry::Directory { stat, opaque, entries });
        layer = btree_map(select(NAMES), prop_oneof![leaf(), directory], least..4).boxed();
    }
    layer
}

pub(crate) fn write(layer: &Layer, folder: &Path) {
    let set = |path: &Path, key: &str, value: &[u8]| {
        setxattr(path, key, value, XattrFlags::empty()).unwrap();
    };
    for (name, entry) in layer {
        let path = folder.join(name);
        let (Entry::Leaf(stat) | Entry::Directory { stat, .. }) = entry else {
            mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), 0).unwrap();
            continue;
        };
        disk::create(&path, &stat.content, 0o700).unwrap();
        if let Entry::Directory { opaque, entries, .. } = entry {
            write(entries, &path);
            if *opaque {
                set(&path, "user.overlay.opaque", b"y");
            }
        }
        stat.xattrs.iter().for_each(|(key, value)| set(&path, key, value));
        if !matches!(stat.content, Content::Symlink(_)) {
            rustix::fs::chmod(&path, Mode::from_raw_mode(stat.mode)).unwrap();
        }
        disk::set_time(&path, stat.mtime.unwrap()).unwrap();
    }
}
