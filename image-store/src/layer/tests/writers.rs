//! Tars as GNU tar writes them, and ours as GNU tar reads them.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use plyfs_erofs::Body;
use plyfs_layer_index::Timestamp;
use tar::EntryType;
use tempfile::TempDir;

use super::super::pack_folder;
use super::{Built, entry, shell};

#[test]
fn plain_entries_in_every_format() {
    for format in ["v7", "oldgnu", "gnu", "ustar", "posix"] {
        let built = Built::new(&[shell(&format!(
            "mkdir d; printf text >d/f; ln d/f g; ln -s d/f l; chmod 4751 g; touch -d @1234 g
             tar -c --format={format} --owner=:12 --group=:34 ."
        ))]);
        assert_eq!(built.words(""), ["d/", "d/f=text", "g=text", "l->d/f"], "{format}");
        let file = built.inode("g");
        assert_eq!((file.permissions, file.uid, file.gid), (0o4751, 12, 34));
        assert_eq!((file.mtime.seconds, built.id("g")), (1234, built.id("d/f")));
    }
}

#[test]
fn long_names_in_gnu_and_pax_form() {
    let (name, target) = ("n".repeat(255), "t".repeat(1000));
    for format in ["gnu", "posix"] {
        let built = Built::new(&[shell(&format!(
            "mkdir {name}; printf text >{name}/{name}; ln {name}/{name} z; ln -s {target} y
             tar -c --format={format} {name} y z"
        ))]);
        let expected = format!("{name}/ {name}/{name}=text y->{target} z=text");
        assert_eq!(built.words("").join(" "), expected);
    }
}

#[test]
fn long_name_split_into_a_ustar_prefix() {
    let (dir, name) = ("d".repeat(155), "n".repeat(100));
    let script = format!("mkdir {dir}; touch {dir}/{name}; tar -c --format=ustar {dir}/{name}");
    assert_eq!(Built::new(&[shell(&script)]).words("")[1], format!("{dir}/{name}"));
}

#[test]
fn large_ids_and_odd_times_in_gnu_and_pax_form() {
    for (format, time, seconds, nanoseconds) in [
        ("gnu", "-5", -5, 0),
        ("gnu", "9000000000", 9_000_000_000, 0),
        ("posix", "1700000000.123456789", 1_700_000_000, 123_456_789),
    ] {
        let built = Built::new(&[shell(&format!(
            "touch -d @{time} f; tar -c --format={format} --owner=:4294967294 --group=:2097152 f"
        ))]);
        let file = built.inode("f");
        assert_eq!((file.uid, file.gid), (u32::MAX - 1, 1 << 21));
        assert_eq!(file.mtime, Timestamp { seconds, nanoseconds });
    }
}

#[test]
fn global_records_and_volume_labels_are_no_entries() {
    for options in ["--format=posix --pax-option=comment=hello", "--format=gnu --label=disk"] {
        assert_eq!(Built::new(&[shell(&format!("touch f; tar -c {options} f"))]).words(""), ["f"]);
    }
}

#[test]
fn incremental_backups_in_gnu_and_pax_form() {
    for format in ["gnu", "posix"] {
        let built = Built::new(&[shell(&format!(
            "mkdir -p t/d; printf text >t/d/f; chmod 710 t/d; tar -C t -c -g $PWD/state --format={format} ."
        ))]);
        assert_eq!(built.words(""), ["d/", "d/f=text"]);
        assert_eq!(built.inode("d").permissions, 0o710);
    }
}

#[test]
fn odd_types_are_what_gnu_tar_makes_of_them() {
    let odd = [("a/", b'0'), ("b/", b'7'), ("c/", 0), ("d=text", b'Q'), ("e=text", b'7')];
    let tar =
        odd.map(|(word, kind)| entry(word, &[], |it| it.set_entry_type(EntryType::new(kind))));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, [tar.concat(), vec![0; 1024]].concat()).unwrap();
    let unpacked = shell(&format!(
        "tar -xf {:?}; for n in *; do if [ -d $n ]; then echo $n/; else echo $n=$(cat $n); fi; done",
        file.path()
    ));
    let words: Vec<_> = str::from_utf8(&unpacked).unwrap().lines().collect();
    assert_eq!(Built::new(&[tar.concat()]).words(""), words);
}

#[test]
fn acls_as_text_or_attributes_are_what_the_kernel_holds() {
    let setup = "mkdir d; touch plain; setfacl -m u:54321:rx,g:4321:w,d:u:54321:r d";
    for options in ["--acls", "--xattrs --xattrs-include='*'", "--acls --xattrs"] {
        let built = Built::new(&[shell(&format!("{setup}; tar -c {options} d plain"))]);
        for name in ["system.posix_acl_access", "system.posix_acl_default"] {
            let held = shell(&format!("{setup}; getfattr --only-values -n {name} d"));
            assert_eq!(built.xattr("d", name), Some(&held[..]), "{options}");
        }
        assert!(built.inode("plain").xattrs.is_empty());
    }
}

#[test]
fn sparse_files_over_8_gib_in_every_format() {
    const STEP: u64 = 150 << 20;
    for format in ["gnu", "oldgnu", "posix --sparse-version=0.0"]
        .into_iter()
        .chain(["posix --sparse-version=0.1", "posix --sparse-version=1.0"])
    {
        let built = Built::new(&[shell(&format!(
            "for n in $(seq 60); do truncate -s $((n * {STEP})) big; printf %02d $n >>big; done
             truncate -s 9G big; truncate -s 1M hole; printf text >last
             tar -c --sparse --format={format} big hole last"
        ))]);
        for number in 1..=60 {
            let expected = format!("\0{number:02}\0");
            assert_eq!(built.read("big", number * STEP - 1, 4), expected.as_bytes(), "{format}");
        }
        assert_eq!(built.read("big", (9 << 30) - 2, 9), [0, 0]);
        assert!(built.read("hole", 0, 2 << 20) == [0; 1 << 20]);
        assert_eq!(built.read("last", 0, 9), b"text");
        assert!(built.path("1.erofs").metadata().unwrap().blocks() < 4096, "holes take space");
    }
}

#[test]
fn packed_folder_is_what_gnu_tar_finds_in_it() {
    let scratch = TempDir::new().unwrap();
    let (folder, tar) = (scratch.path().join("tree"), scratch.path().join("tar"));
    let name = "n".repeat(200);
    shell(&format!(
        "mkdir -p {folder:?}/d; cd {folder:?}; seq 100000 >d/{name}; ln d/{name} link; mkfifo fifo
         ln -s {name} symlink; touch -d @-1.5 old; setfattr -n user.a -v 0x000a old"
    ));
    pack_folder(&folder, &mut File::create(&tar).unwrap()).unwrap();
    let listed = shell(&format!(
        "tar -df {tar:?} -C {folder:?} >&2; tar -xf {tar:?} --xattrs; diff -rx fifo -x symlink . {folder:?}
         getfattr --only-values -n user.a old"
    ));
    assert_eq!(listed, b"\0\n");
    let built = Built::new(&[fs::read(tar).unwrap()]);
    assert_eq!(built.id("link"), built.id(&format!("d/{name}")));
    assert_eq!(built.inode("fifo").body, Body::Fifo);
}

#[test]
fn folder_with_a_marker_name_is_not_packed() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(".wh.f"), "").unwrap();
    let error = pack_folder(folder.path(), &mut Vec::new()).unwrap_err().to_string();
    assert!(error.starts_with("entry \".wh.f\": in a layer, such a name marks"), "{error}");
}
