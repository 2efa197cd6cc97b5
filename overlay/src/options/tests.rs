//! The expected values follow the kernel's `Documentation/filesystems/overlayfs.rst`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{Config, ConfigError, RedirectDir};

fn parse(options: &str) -> Result<Config, ConfigError> {
    let mut config = Config::default();
    config.apply_options(options).map(|()| config)
}

fn paths<const N: usize>(names: [&str; N]) -> [PathBuf; N] {
    names.map(PathBuf::from)
}

#[test]
fn escapes_and_data_layers() {
    let config = parse(r",lowerdir=a\:b:c\,d:e\\:f=g::h::i,,upperdir=u:\,v,").unwrap();
    assert_eq!(config.lowers, paths(["a:b", "c,d", r"e\", "f=g"]));
    assert_eq!(config.data_lowers, paths(["h", "i"]));
    assert_eq!(config.upper, Some("u:,v".into()));
}

#[test]
fn appended_layers_keep_colons_and_backslashes() {
    let config = parse(r"lowerdir+=a:b,lowerdir+=c\d\,e,datadir+=f::g").unwrap();
    assert_eq!(config.lowers, paths(["a:b", r"c\d,e"]));
    assert_eq!(config.data_lowers, paths(["f::g"]));
}

#[test]
fn paths_need_not_be_utf8() {
    let mut config = Config::default();
    let options = OsStr::from_bytes(b"lowerdir=\xff");
    config.apply_options(options).unwrap();
    assert_eq!(config.lowers, [OsStr::from_bytes(b"\xff")]);
}

#[test]
fn later_options_win() {
    let long =
        "lowerdir=a::b,ro,index=on,noatime,volatile,lowerdir=c,rw,index=off,relatime,fsync=auto";
    assert_eq!(parse(long).unwrap(), parse("lowerdir=c").unwrap());
}

#[test]
fn malformed_options_are_refused() {
    for options in [
        "lowerdir",
        "lowerdir=:a",
        "lowerdir=::a",
        "lowerdir=a:",
        "lowerdir=a::",
        "lowerdir=a:::b",
        "lowerdir=a::b:c",
        "lowerdir+=a,datadir+=b,lowerdir+=c",
        "upperdir=",
        "index",
        "xino=maybe",
        "volatile=off",
        "uidmapping=0:1",
        "uidmapping=0:1:0",
        "uidmapping=0:4294967295:1",
        "uidmapping=0:100:10:9:200:1",
        "gidmapping=0:100:10:50:109:1",
        "squash_to_uid=root",
        "xattr_permissions=3",
        "timeout=-1",
        "context=\"a,ro",
    ] {
        let refused = matches!(parse(options), Err(ConfigError::BadValue { .. }));
        assert!(refused, "{options}");
    }
}

#[test]
fn only_near_misses_get_a_suggestion() {
    for (typed, meant) in [
        ("WorkDir", Some("workdir")),
        ("lowerdirs", Some("lowerdir")),
        ("user_xattr", Some("userxattr")),
        ("redirect", Some("redirect_dir")),
        ("banana", None),
    ] {
        let Err(ConfigError::UnknownOption { suggestion, .. }) = parse(typed) else {
            panic!("{typed} was accepted");
        };
        assert_eq!(suggestion, meant);
    }
}

#[test]
fn checking_resolves_paths_and_dependencies_once() {
    let here = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let here = here.canonicalize().unwrap();
    let mut config =
        parse("lowerdir=src/./options/,upperdir=src/../new/upper/,metacopy=on").unwrap();
    config.create_upper = true;
    let checked = config.checked().unwrap();
    assert_eq!(checked.lowers, [here.join("src/options")]);
    assert_eq!(checked.work, Some(here.join("new/upper.work")));
    assert_eq!(checked.redirect_dir, Some(RedirectDir::On));
    assert_eq!(checked.checked().unwrap(), checked);
    assert!(!here.join("new").exists());
}

#[test]
fn mappings_as_tools_and_manuals_write_them() {
    let ranges = [(0, 1000, 1), (1, 110_000, 65_536)];
    let ranges = ranges.map(|(stored, shown, length)| super::IdRange { stored, shown, length });
    for value in ["0:1000:1:1:110000:65536", ":0:1000:1:1:110000:65536", "0:1000:1,1:110000:65536"]
    {
        let config = parse(&format!("gidmapping={value},ro")).unwrap();
        assert_eq!(config.groups.ranges, ranges);
        assert!(config.users.is_identity() && config.flags.read_only);
    }
}

#[test]
fn only_a_label_is_quoted() {
    let config = parse(r#"upperdir="a,context="u:r:t:s0:c1,c2",ro,workdir=b""#).unwrap();
    assert_eq!(config.selinux_labels["context"], "u:r:t:s0:c1,c2");
    assert_eq!((config.upper, config.work), (Some("\"a".into()), Some("b\"".into())));
    assert!(config.flags.read_only);
}
