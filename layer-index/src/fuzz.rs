//! What a folder layer's attributes say. `image-store` fuzzes the EROFS reader, with real images.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use plyfs_fuzz::Fuzzer;

use crate::markers::Redirect;
use crate::markers::stored_stat::StoredStat;
use crate::{Namespace, Rules, StatOverride};

#[test]
fn fuzzed_redirects_never_climb() {
    Fuzzer::text("redirects", &["name", "/a/b.c/d"]).run(|value| {
        let (start, names) = match Redirect::parse(value) {
            Some(Redirect::Sibling(name)) => ("", vec![name]),
            Some(Redirect::Absolute(names)) => ("/", names),
            None => return false,
        };
        for name in &names {
            assert!(Path::new(name).components().eq([Component::Normal(name)]));
            assert!(!name.as_bytes().contains(&0));
        }
        assert_eq!([start.as_bytes(), names.join(OsStr::new("/")).as_bytes()].concat(), value);
        true
    });
}

#[test]
fn fuzzed_stored_owners_come_back() {
    let sound = ["0:0:0755", "1000:100:4755:file\n", "7:8:0660:block-8-1", "1:1:120777:symlink"];
    Fuzzer::text("stored owners", &sound).run(|text| {
        let Some(stat) = StoredStat::parse(text) else { return false };
        assert!(stat.permissions <= 0o7777);
        assert_eq!(StoredStat::parse(stat.to_string().as_bytes()), Some(stat));
        true
    });
}

#[test]
fn only_a_stored_device_has_a_device_number() {
    assert_eq!(StoredStat::parse(b"7:8:07:symlink-1-1").unwrap().rdev, crate::Device::default());
}

#[test]
fn fuzzed_attribute_names_never_become_markers() {
    let sound = [
        "user.overlay.opaque",
        "trusted.overlay.overlay.redirect",
        "user.containers.override_stat",
        "user.fuseoverlayfs.opaque",
        "security.capability",
    ];
    Fuzzer::text("attribute names", &sound).run(|name| {
        let (name, mut is_escaped) = (OsStr::from_bytes(name), false);
        for choice in 0..8 {
            let rules = Rules {
                namespace: [Namespace::User, Namespace::Trusted][choice & 1],
                oci_whiteouts: choice & 2 != 0,
                stat_override: (choice & 4 != 0).then_some(StatOverride::Containers),
                ..Rules::default()
            };
            let stored = rules.stored_name(name);
            // A marker is not shown.
            assert_eq!(rules.shown_name(&stored).as_deref(), Some(name), "{rules:?}");
            is_escaped |= stored != name;
        }
        is_escaped
    });
}
