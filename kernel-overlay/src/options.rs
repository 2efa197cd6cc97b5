//! Spells a configuration in the kernel's options.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use plyfs_overlay::{Config, RedirectDir, is_real_root};

use crate::Error;

const MAX_LOWERS: usize = 500;

/// An option other than a layer: its name, and its value unless it is a flag.
pub(crate) type Feature = (&'static str, Option<&'static str>);

/// The options for `config`, unless the kernel is known to refuse or drop one.
pub(crate) fn features(config: &Config) -> Result<Vec<Feature>, Error> {
    refuse_unsupported(config)?;
    let switch = |on| Some(if on { "on" } else { "off" });
    // Always spelt out, because the module's parameters can change the defaults.
    let mut features = vec![("index", switch(config.index)), ("metacopy", switch(config.metacopy))];
    if config.user_xattr {
        // This implies redirect_dir=nofollow.
        features.push(("userxattr", None));
    } else {
        let redirect = config.redirect_dir.unwrap_or(RedirectDir::On);
        features.push(("redirect_dir", Some(redirect.name())));
    }
    if config.volatile {
        features.push(("volatile", None));
    }
    let passed_on = config.kernel_options.iter();
    features.extend(passed_on.map(|(&name, &value)| (name, Some(value))));
    Ok(features)
}

fn refuse_unsupported(config: &Config) -> Result<(), Error> {
    const NEEDS_TRUSTED: &str = "it needs real root and no userxattr";
    let refuse = |option: String, reason| Err(Error::Unsupported { option, reason });
    if config.image.is_some() {
        return refuse("image".into(), "it needs the image as a folder");
    }
    let layers = config.lowers.len() + config.data_lowers.len();
    if layers > MAX_LOWERS {
        return refuse(format!("{layers} lower layers"), "it takes at most 500");
    }
    // `fsync=0` and `timeout` are missing here, because the view is the same without them.
    let only_in_plyfs = [
        (config.oci_whiteouts, "oci_whiteouts=on"),
        (config.stat_override.is_some(), "xattr_permissions"),
        (!config.users.ranges.is_empty(), "uidmapping"),
        (!config.groups.ranges.is_empty(), "gidmapping"),
        (config.users.squash.is_some(), "squash_to_uid or squash_to_root"),
        (config.groups.squash.is_some(), "squash_to_gid"),
        (config.static_nlink, "static_nlink"),
        (config.no_acl, "noacl"),
        (config.no_xattrs, "noxattrs"),
        (config.ino_32_bits, "ino32_t"),
    ];
    if let Some((_, option)) = only_in_plyfs.into_iter().find(|(given, _)| *given) {
        return refuse(option.into(), "it has no such option, and would show another tree");
    }
    if let Some(name) = config.selinux_labels.keys().next() {
        return refuse((*name).into(), "plyfs passes labels to FUSE alone");
    }
    if config.index && !is_real_root() {
        return refuse("index=on".into(), "it needs real root");
    }
    if config.user_xattr && config.metacopy {
        return refuse("metacopy=on".into(), NEEDS_TRUSTED);
    }
    match config.redirect_dir {
        Some(mode @ (RedirectDir::On | RedirectDir::Follow)) if config.user_xattr => {
            refuse(format!("redirect_dir={}", mode.name()), NEEDS_TRUSTED)
        }
        _ => Ok(()),
    }
}

/// `path` as `lowerdir=`, `upperdir=` and `workdir=` take it.
pub(crate) fn escaped(path: &Path) -> OsString {
    let mut text = Vec::new();
    for &byte in path.as_os_str().as_bytes() {
        if matches!(byte, b'\\' | b',' | b':') {
            text.push(b'\\');
        }
        text.push(byte);
    }
    OsString::from_vec(text)
}

/// All layers and `features` in one string, as mount(2) takes them.
pub(crate) fn joined(config: &Config, features: &[Feature]) -> OsString {
    let mut text = OsString::new();
    let mut add = |prefix: &str, path: &Path| {
        text.push(prefix);
        text.push(escaped(path));
    };
    for (position, lower) in config.lowers.iter().enumerate() {
        add(if position == 0 { "lowerdir=" } else { ":" }, lower);
    }
    config.data_lowers.iter().for_each(|data| add("::", data));
    config.upper.iter().for_each(|dir| add(",upperdir=", dir));
    config.work.iter().for_each(|dir| add(",workdir=", dir));
    for (name, value) in features {
        text.push(format!(",{name}"));
        text.extend(value.map(|value| OsString::from(format!("={value}"))));
    }
    text
}
