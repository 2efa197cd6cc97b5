//! The rules of the OCI image specification's "Image Layer Filesystem Changeset".

use plyfs_erofs::{Body, Image};
use plyfs_layer_index::{Device, Timestamp};
use tar::EntryType;

use super::{Built, entry, layer};

macro_rules! rules {
    ($($name:ident: $layers:expr => $merged:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_eq!(Built::of(&$layers).words("").join(" "), $merged);
        }
    )*};
}

rules! {
    whiteout_deletes_a_file_or_a_tree: ["f d/e/f kept", ".wh.f .wh.d"] => "kept";
    whiteout_of_nothing_makes_nothing: ["f", ".wh.x no/.wh.x f/.wh.x"] => "f";
    whiteout_spares_its_own_layer: ["a=old b=old", ".wh.a a=new b=new .wh.b"] => "a=new b=new";
    whiteout_before_a_folder_empties_it: ["d/old", ".wh.d d/ d/new"] => "d/ d/new";
    whiteout_after_a_folder_empties_it: ["d/old d/e/old", "d/e/new .wh.d"] => "d/ d/e/ d/e/new";
    whiteout_deletes_a_symlink_and_not_its_target: ["d/f l->d", ".wh.l"] => "d/ d/f";
    whiteout_leaves_later_layers_alone: ["f=1", ".wh.f", "f=3"] => "f=3";
    opaque_marker_first: ["d/old d/e/old", "d/.wh..wh..opq d/e/new"] => "d/ d/e/ d/e/new";
    opaque_marker_last: ["d/old d/e/old", "d/e/new d/.wh..wh..opq"] => "d/ d/e/ d/e/new";
    opaque_marker_keeps_its_folder: ["d/old f", "d/.wh..wh..opq"] => "d/ f";
    opaque_marker_in_the_root: ["d/old f", "new .wh..wh..opq"] => "new";
    opaque_marker_in_the_first_layer: ["d/f d/.wh..wh..opq"] => "d/ d/f";
    file_replaces_a_folder: ["d/e/f", "d=file"] => "d=file";
    folder_replaces_a_file: ["a=file b=file", "a/ a/f b/f"] => "a/ a/f b/ b/f";
    folder_replaces_a_symlink_to_a_folder: ["d/old l->d", "l/ l/new"] => "d/ d/old l/ l/new";
    file_replaces_a_symlink_and_not_its_target: ["f=old l->f", "l=new"] => "f=old l=new";
    replaced_folder_stays_empty: ["d/old", "d=file d/"] => "d/";
    last_repeated_entry_wins: ["f=1 d/a f=2 d/ l->a l->b"] => "d/ d/a f=2 l->b";
    prefixes_name_one_tree: ["./ / ./d/a /d/b d//./c d/x/../e"] => "d/ d/a d/b d/c d/e";
    entry_under_a_symlinked_folder: ["usr/lib/ lib->usr/lib", "lib/f"] => "lib->usr/lib usr/ usr/lib/ usr/lib/f";
    entry_under_a_symlink_of_its_own_layer: ["d/ l->/d l/f"] => "d/ d/f l->/d";
    entry_under_a_dangling_symlink: ["l->d/e", "l/f"] => "d/ d/e/ d/e/f l->d/e";
    symlink_cannot_lead_out_of_the_root: ["l->../../etc", "l/f"] => "etc/ etc/f l->../../etc";
    whiteout_under_a_symlinked_folder: ["d/f l->d", "l/.wh.f"] => "d/ l->d";
    hard_link_outlives_a_deleted_name: ["a=text b=>a", ".wh.a"] => "b=text";
    hard_link_outlives_a_replaced_name: ["a=old b=>a a=new"] => "a=new b=old";
    hard_link_outlives_an_opaque_marker: ["d/a=text", "d/b=>d/a d/.wh..wh..opq"] => "d/ d/b=text";
    hard_link_through_a_symlinked_folder: ["d/a=text l->d", "b=>l/a"] => "b=text d/ d/a=text l->d";
    hard_link_to_a_symlink: ["f l->f m=>l"] => "f l->f m->f";
    hard_link_to_itself: ["f=text f=>f"] => "f=text";
    root_is_its_own_parent: ["/../f=text l=>../f"] => "f=text l=text";
    aufs_files_are_left_out: [".wh..wh.aufs .wh..wh.orph/ .wh..wh.orph/f kept"] => "kept";
    aufs_keeps_linked_files_aside: [".wh..wh.plnk/ .wh..wh.plnk/1.2=text a=>.wh..wh.plnk/1.2"] => "a=text";
    aufs_links_may_come_in_any_order: ["a=text .wh..wh.plnk/1=>a b=>./.wh..wh.plnk/1"] => "a=text b=text";
    aufs_whiteouts_are_links: ["f g", ".wh..wh.aufs .wh.f=>.wh..wh.aufs"] => "g";
    names_differ_by_case: ["PAM.7=1 pam.7=2", ".wh.Pam.7"] => "PAM.7=1 pam.7=2";
    names_differ_by_unicode_form: ["\u{e9}=1 e\u{301}=2"] => "e\u{301}=2 \u{e9}=1";
    names_that_sort_before_the_dots: ["+ - ... .a"] => "+ - ... .a";
}

#[test]
fn empty_layers_change_nothing() {
    assert_eq!(Built::new(&[vec![], layer("f=1"), layer(""), vec![0; 10_240]]).words(""), ["f=1"]);
}

#[test]
fn tar_may_lack_its_end_or_have_bytes_after_it() {
    let unpadded = entry("a=1", &[], |_| {})[..513].to_vec();
    let built = Built::new(&[unpadded, [layer("b=2"), b"signature".into()].concat()]);
    assert_eq!(built.words(""), ["a=1", "b=2"]);
}

#[test]
fn missing_parents_are_roots_and_existing_ones_are_untouched() {
    let old = entry("old/", &[], |header| header.set_uid(7));
    let built = Built::new(&[old, layer("old/new/f")]);
    let seen = |path| (built.inode(path).permissions, built.inode(path).uid);
    assert_eq!([seen("old"), seen("old/new")], [(0o700, 7), (0o755, 0)]);
}

#[test]
fn folder_over_a_folder_replaces_its_attributes_and_keeps_its_entries() {
    let old = [entry("d/", &[("SCHILY.xattr.user.old", b"1")], |_| {}), layer("d/f")].concat();
    let built = Built::new(&[old, entry("d/", &[], |header| header.set_mode(0o1777))]);
    assert_eq!((built.inode("d").permissions, built.xattr("d", "user.old")), (0o1777, None));
    assert_eq!(built.words("d/"), ["d/f"]);
}

#[test]
fn hard_links_share_an_inode_across_layers_and_count_the_names_left() {
    let built = Built::of(&["a=text b=>./a", "c=>/a d=>c", ".wh.a"]);
    assert_eq!([built.id("c"), built.id("d")], [built.id("b"); 2]);
    let image = Image::open(&built.path("index")).unwrap();
    let found = image.lookup(&image.root().unwrap(), "b".as_ref()).unwrap().unwrap();
    assert_eq!(found.metadata().nlink, 3);
}

#[test]
fn pax_values_may_be_binary_multi_line_or_empty() {
    let values: [&[u8]; 3] = [b"\0\xff=", b"one\n12 path=x\n", b""];
    for value in values {
        let built = Built::new(&[entry("f", &[("SCHILY.xattr.user.v", value)], |_| {})]);
        assert_eq!(built.xattr("f", "user.v"), Some(value));
    }
    let unset = entry("f", &[("path", b""), ("uid", b"")], |header| header.set_uid(7));
    assert_eq!(Built::new(&[unset]).inode("f").uid, 7);
}

#[test]
fn capabilities_are_kept_and_foreign_attributes_are_not() {
    let names = ["security.capability", "security.selinux", "com.apple.quarantine"];
    let keys = names.map(|name| format!("SCHILY.xattr.{name}"));
    let records = keys.each_ref().map(|key| (key.as_str(), &b"\x01\0\0\x02"[..]));
    let built = Built::new(&[entry("f", &records, |_| {})]);
    assert_eq!(built.inode("f").xattrs.keys().collect::<Vec<_>>(), ["security.capability"]);
}

#[test]
fn overlay_attributes_in_a_layer_are_no_markers() {
    let built =
        Built::new(&[entry("d/", &[("SCHILY.xattr.trusted.overlay.opaque", b"y")], |_| {})]);
    assert_eq!(
        built.inode("d").xattrs.keys().collect::<Vec<_>>(),
        ["trusted.overlay.overlay.opaque"]
    );
}

#[test]
fn large_attributes_on_the_root_a_file_and_a_symlink() {
    let value = vec![7; 65_535];
    let records = [("SCHILY.xattr.trusted.a", &value[..]), ("SCHILY.xattr.trusted.b", &value[2..])];
    let built =
        Built::new(&[["./", "f=text", "l->f"].map(|w| entry(w, &records, |_| {})).concat()]);
    assert_eq!(built.words(""), ["f=text", "l->f"]);
    for path in ["", "f", "l"] {
        assert!(built.xattr(path, "trusted.a") == Some(&value));
        assert!(built.xattr(path, "trusted.b") == Some(&value[2..]));
    }
}

#[test]
fn devices_keep_their_numbers_and_device_zero_deletes() {
    let device = |word, kind, major, minor| {
        entry(word, &[], |header| {
            header.set_entry_type(kind);
            header.set_device_major(major).and(header.set_device_minor(minor)).unwrap();
        })
    };
    let built = Built::new(&[
        layer("gone also"),
        device("null", EntryType::Char, 1, 3),
        device("disk", EntryType::Block, 4095, 0xfffff),
        // The kernel makes one whiteout and links to it, and tar records that.
        [device("gone", EntryType::Char, 0, 0), layer("also=>gone")].concat(),
    ]);
    assert_eq!(built.words(""), ["disk", "null"]);
    assert_eq!(built.inode("null").body, Body::CharDevice(Device { major: 1, minor: 3 }));
    assert_eq!(built.inode("disk").body, Body::BlockDevice(Device { major: 4095, minor: 0xfffff }));
}

#[test]
fn times_have_nanoseconds_and_may_precede_1970() {
    for (text, seconds, nanoseconds) in [
        ("1.5", 1, 500_000_000),
        ("-0.25", -1, 750_000_000),
        ("9000000000.0000000019", 9e9 as _, 1),
    ] {
        let built = Built::new(&[entry("f", &[("mtime", text.as_bytes())], |_| {})]);
        assert_eq!(built.inode("f").mtime, Timestamp { seconds, nanoseconds });
    }
}

#[test]
fn every_name_of_a_large_directory_is_found_and_no_other() {
    let name = |number: usize| format!("{number:0width$}", width = 1 + number % 255);
    let names: Vec<_> = (0..10_000).step_by(2).map(name).collect();
    let built = Built::of(&[&names.join(" ")]);
    let image = Image::open(&built.path("index")).unwrap();
    for number in 0..10_000 {
        let found = image.lookup(&image.root().unwrap(), name(number).as_ref()).unwrap();
        assert_eq!(found.is_some(), number % 2 == 0, "{number}");
    }
}

#[test]
fn five_hundred_layers_keep_their_own_data() {
    let built = Built::new(&(0..500).map(|n| layer(&format!("{n}={n}"))).collect::<Vec<_>>());
    (0..500).map(|n| n.to_string()).for_each(|n| assert_eq!(built.read(&n, 0, 9), n.as_bytes()));
}

#[test]
fn signed_ids_wrap_and_no_id_is_root() {
    // As podman unpacks them.
    for (text, id) in [("-2", u32::MAX - 1), ("-1", 0), ("4294967295", 0)] {
        let built = Built::new(&[entry("f", &[("uid", text.as_bytes())], |it| it.set_uid(7))]);
        assert_eq!(built.inode("f").uid, id);
    }
}

#[test]
fn prefix_in_a_gnu_header_as_old_go_wrote_it() {
    let tar = entry("f", &[], |header| {
        header.as_mut_bytes()[257..265].copy_from_slice(b"ustar  \0");
        header.as_mut_bytes()[345..352].copy_from_slice(b"usr/lib");
    });
    assert_eq!(Built::new(&[tar]).words(""), ["usr/", "usr/lib/", "usr/lib/f"]);
}
