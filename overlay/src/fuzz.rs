//! Mount options, and what the engine reads from layers and the work folder.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use plyfs_fuzz::Fuzzer;
use rustix::fs::{XattrFlags, setxattr};
use tempfile::TempDir;

use crate::options::Ids;
use crate::posix::{CAPABILITY, acl};
use crate::{Config, FileKind, NodeId, Overlay, Result};

fn parse(options: &[u8]) -> Option<Config> {
    let mut config = Config::default();
    config.apply_options(OsStr::from_bytes(options)).ok().map(|()| config)
}

#[test]
fn fuzzed_options() {
    let sound = [
        r"lowerdir=a\:b:/c\,d::data,upperdir=/u,workdir=w\\,redirect_dir=on,index=off,ro",
        "lowerdir+=a:b,datadir+=d,image=app:1,store=/s,metacopy=on,xino=auto,fsync=0,x-note=1",
        r#"context="u:r:t:s0:c1,c2",timeout=1.5,xattr_permissions=2,squash_to_uid=7,noxattrs=1"#,
    ];
    Fuzzer::text("mount options", &sound).rounds(300).run(|options| parse(options).is_some());
}

#[test]
fn fuzzed_paths_come_back_from_options() {
    Fuzzer::text("paths in options", &[r"/a,b:c\d=e", "x"]).run(|path| {
        let escape =
            |&byte: &u8| br",:\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
        let escaped: Vec<_> = path.iter().flat_map(escape).collect();
        let options = [&b"lowerdir=top:"[..], &escaped, b",upperdir=", &escaped, b",ro"].concat();
        let Some(config) = parse(&options) else {
            assert_eq!(path, b"");
            return false;
        };
        assert_eq!(config.lowers[1].as_os_str().as_bytes(), path);
        assert_eq!(config.upper.unwrap().as_os_str().as_bytes(), path);
        config.flags.read_only
    });
}

#[test]
fn fuzzed_id_maps_are_one_to_one() {
    Fuzzer::text("id maps", &["0:1000:1:1:100000:65536", ":0:1:1,5:7:2"]).run(|ranges| {
        let Some(Config { users, .. }) = parse(&[b"uidmapping=", ranges].concat()) else {
            return false;
        };
        for id in users.ranges.iter().flat_map(|it| [it.stored, it.stored + (it.length - 1)]) {
            assert_ne!(users.shown_owner(id), u32::MAX);
            assert_eq!(users.stored(users.shown_owner(id)), id);
        }
        true
    });
}

#[test]
fn fuzzed_acls_and_capabilities_come_back_from_a_mapping() {
    // Swaps 0 and 1. No range can hold the last id.
    let map = parse(b"uidmapping=0:1:1:1:0:1:2:2:4294967293").unwrap().users;
    let ids = Ids { users: map.clone(), groups: map };
    let round_trip = move |name: &str, value: &[u8]| {
        let shown = ids.shown_xattr(name.as_ref(), value.into());
        (shown != value, ids.stored_xattr(name.as_ref(), shown))
    };
    let round_trip = std::sync::Arc::new(round_trip);
    let has_no_id = |value: &[u8]| value.windows(4).any(|word| word == [0xff; 4]);

    let entry = |tag, id| [tag, 0, 6, 0, id, 0, 0, 0];
    let entries = [entry(1, 0), entry(2, 1), entry(4, 0), entry(8, 9), entry(16, 0), entry(32, 0)];
    let translate = round_trip.clone();
    Fuzzer::text("binary ACLs", &[[&[2, 0, 0, 0], entries.as_flattened()].concat()]).run(
        move |value| {
            assert!(translate(acl::ACCESS, value).1 == value || has_no_id(value));
            acl::set_owner_entry(&mut value.to_vec(), 0o700);
            let inherited = acl::inherit(value, 0o640);
            inherited.inspect(|(_, permissions)| assert_eq!(permissions & !0o640, 0)).is_ok()
        },
    );

    let sets = [4; 16];
    let sound =
        [[&[1, 0, 0, 2], &sets[..]].concat(), [&[1, 0, 0, 3], &sets[..], &[1, 0, 0, 0]].concat()];
    Fuzzer::text("capabilities", &sound).run(move |value| {
        let (is_mapped, back) = round_trip(CAPABILITY, value);
        assert_eq!(back.get(4..20), value.get(4..20));
        is_mapped
    });
}

const SECRET: &str = "secret";

/// Layers in `home`, with symlinks to a folder beside them.
fn make_layers(home: &Path) -> Config {
    for folder in ["outside/secret", "base/old/sub", "top/dir", "upper/dir", "work/work"] {
        fs::create_dir_all(home.join(folder)).unwrap();
    }
    for file in ["outside/file", "base/data", "top/file", "upper/copy"] {
        let text = if file.starts_with("outside") { SECRET } else { "inside" };
        fs::write(home.join(file), text).unwrap();
    }
    symlink("../outside", home.join("base/link")).unwrap();
    let mut config =
        parse(b"userxattr,redirect_dir=on,metacopy=on,xattr_permissions,fsync=0").unwrap();
    config.lowers = vec![home.join("top"), home.join("base")];
    (config.upper, config.work) = (Some(home.join("upper")), Some(home.join("work")));
    config.checked().unwrap()
}

/// Reads all below `dir`, and goes on after errors as a mount does.
fn read_all(overlay: &Overlay, dir: NodeId) -> Result<()> {
    let read = |name: &str| {
        let Some(found) = overlay.lookup(dir, name.as_ref())? else { return Ok(()) };
        assert_ne!(name, SECRET);
        match found.metadata.kind {
            FileKind::Directory => read_all(overlay, found.id),
            FileKind::Symlink => overlay.read_link(found.id).map(drop),
            FileKind::File => {
                let mut data = [0; SECRET.len()];
                overlay.read(found.id, 0, &mut data)?;
                assert_ne!(data, SECRET.as_bytes());
                Ok(())
            }
            _ => Ok(()),
        }
    };
    ["dir", "sub", "file", "copy", SECRET].map(read).into_iter().collect()
}

/// Each line is `PATH KEY=VALUE` for an attribute, or else the name of a note in the work folder.
#[test]
fn fuzzed_markers_and_notes_lead_nowhere_outside() {
    let sound = [
        "top/dir overlay.redirect=/old/sub\nupper/dir overlay.redirect=old",
        "top/dir overlay.redirect=/link\nupper/dir overlay.opaque=x\nupper/dir overlay.impure=y",
        "top/file overlay.metacopy=\ntop/file overlay.redirect=/data",
        "upper/copy overlay.metacopy=\nupper/copy overlay.redirect=data\n#filling:INO:420:6",
        "upper/copy overlay.plyfs.source=\u{1}RAWdata\n#mode:INO:0",
        "top/file containers.override_stat=1:2:0777:symlink\nupper/copy overlay.whiteout=y",
    ];
    Fuzzer::text("markers and notes", &sound).rounds(100).run(|lines| {
        let home = TempDir::new().unwrap();
        let config = make_layers(home.path());
        let ino = home.path().join("upper/copy").metadata().unwrap().ino();
        for line in String::from_utf8_lossy(lines).lines() {
            // What the filesystem refuses, no layer can hold.
            match line.split_once(' ').and_then(|(path, rest)| Some((path, rest.split_once('=')?)))
            {
                Some((
                    path @ ("top/dir" | "top/file" | "upper/dir" | "upper/copy"),
                    (key, value),
                )) => {
                    let value: Vec<_> = value.split("RAW").map(str::as_bytes).collect();
                    let (key, value) = (format!("user.{key}"), value.join(&ino.to_le_bytes()[..]));
                    let _ = setxattr(home.path().join(path), key, &value, XattrFlags::empty());
                }
                _ => {
                    let note = line.replace("INO", &ino.to_string()).replace('/', "");
                    let _ = fs::write(home.path().join("work/work").join(note), "");
                }
            }
        }
        Overlay::open(&config).is_ok_and(|overlay| {
            let outcomes = [overlay.check(false).map(drop), read_all(&overlay, NodeId::ROOT)];
            outcomes.iter().all(Result::is_ok)
        })
    });
}
