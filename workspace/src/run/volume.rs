//! `-v HOST:PATH[:ro|:O]`: a real file or folder, shown in an image.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use plyfs_overlay::{Config, StatOverride, is_real_root};
use plyfs_sandbox::{Backend, Scratch, Volume, Writes};

use super::layout::with_upper_in;
use crate::layers::Created;
use crate::selection::without_dots;

/// A held volume gets its overlay from [`with_overlay`].
pub(super) fn parse(text: &OsStr) -> Result<Volume> {
    let parts: Vec<_> =
        text.as_bytes().split(|&byte| byte == b':').map(OsStr::from_bytes).collect();
    let (host, path, options) = match parts[..] {
        [host, path] if !host.is_empty() => (Path::new(host), Path::new(path), OsStr::new("")),
        [host, path, options] if !host.is_empty() => (host.as_ref(), path.as_ref(), options),
        _ => bail!("write it as HOST:PATH, HOST:PATH:ro or HOST:PATH:O"),
    };
    ensure!(path.is_absolute(), "its place in the image, {path:?}, must start with /");
    let path = without_dots(path);
    ensure!(path.parent().is_some(), "it cannot be the root; --lower lays a folder over the image");
    let (host, writes) = (find(host)?, writes(&options.to_string_lossy())?);
    ensure!(
        host.is_dir() || !matches!(writes, Writes::Held(_)),
        "only a folder can be held with :O"
    );
    Ok(Volume { host, path, writes })
}

fn writes(options: &str) -> Result<Writes> {
    // `z` and `Z` relabel for the SELinux domain of a container, which plyfs does not enter.
    let options = options.split(',').filter(|option| !["", "z", "Z"].contains(option));
    Ok(match options.collect::<Vec<_>>()[..] {
        [] | ["rw"] => Writes::Real,
        ["ro"] => Writes::Refused,
        ["O"] => Writes::Held(Box::default()),
        _ => bail!("give at most one of the options ro, rw and O"),
    })
}

fn find(given: &Path) -> Result<PathBuf> {
    // A shell leaves the tilde in `--volume=~/src:/src`.
    let in_home = given.strip_prefix("~").ok().zip(std::env::home_dir());
    let path = in_home.map_or(given.into(), |(rest, home)| home.join(rest));
    ensure!(
        path.as_os_str().as_bytes().contains(&b'/')
            || path == Path::new(".")
            || path == Path::new(".."),
        "to podman, {given:?} would be a named volume, and plyfs has none; for a path, write {:?}",
        Path::new(".").join(given)
    );
    match path.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{given:?} does not exist; create it or correct the path")
        }
        found => found.with_context(|| format!("cannot reach {given:?}")),
    }
}

/// The same volume, with an upper in `scratch` if it is held. `number` tells it from the others.
pub(super) fn with_overlay(
    volume: &Volume,
    number: usize,
    scratch: &Scratch,
    backend: Backend,
) -> Result<Volume> {
    let Writes::Held(_) = volume.writes else { return Ok(volume.clone()) };
    let mut config = Config::default();
    (config.lowers, config.discards, config.volatile) = (vec![volume.host.clone()], true, true);
    if let Backend::Fuse(_) = backend {
        config.live_lowers = true;
        // The server gives no file away.
        config.stat_override = (!is_real_root()).then_some(StatOverride::Containers);
    }
    // The scratch folder lies in a volume that is the machine's root.
    config.hidden.push(scratch.path().into());
    config.nested_layers = true;
    let config = with_upper_in(&config, &scratch.folder(&format!("volume-{number}"))?)?;
    Created::missing_folders(&config)?.keep();
    Ok(Volume { writes: Writes::Held(config.into()), ..volume.clone() })
}
