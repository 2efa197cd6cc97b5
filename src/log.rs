//! Where log events go: to stderr, or to a file once the server has detached.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use plyfs_host::MountEntry;
use plyfs_overlay::Config;
use tracing::level_filters::LevelFilter;

use crate::output;

/// A log file longer than this is renamed to `NAME.old`.
const MAX_BYTES: u64 = 4 << 20;

static DETACHED: OnceLock<Detached> = OnceLock::new();

struct Detached {
    file: Option<PathBuf>,
    /// Starts each line, since all of a user's servers share the file.
    prefix: String,
}

/// Starts logging to stderr, at the level that `PLYFS_LOG` names, or else at `debug` if asked.
pub(crate) fn start(debug: bool) {
    let named = env::var("PLYFS_LOG").ok().filter(|name| !name.is_empty());
    let level = named.map_or(if debug { LevelFilter::DEBUG } else { LevelFilter::WARN }, |name| {
        name.parse().unwrap_or_else(|_| {
            output::note("PLYFS_LOG must be off, error, warn, info, debug or trace; using warn");
            LevelFilter::WARN
        })
    });
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_writer(|| Destination)
        .log_internal_errors(false)
        .init();
}

/// The log file for a detached server: the first usual place that is not part of its own overlay.
pub(crate) fn choose_file(config: &Config, mountpoint: &Path) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let chosen = variable("PLYFS_LOG_FILE").and_then(|file| std::path::absolute(file).ok());
    let state = variable("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.or_else(|| Some(Path::new(&variable("HOME")?).join(".local/state")));
    let runtime = variable("XDG_RUNTIME_DIR").map_or("/run".into(), PathBuf::from);
    let usual = state.into_iter().chain([runtime]);
    let usual = usual.map(|folder| folder.join("plyfs/server.log"));
    (chosen.into_iter().chain(usual)).find(|file| is_outside(file, config, mountpoint))
}

fn is_outside(file: &Path, config: &Config, mountpoint: &Path) -> bool {
    let Some(place) = file.ancestors().find_map(|path| path.canonicalize().ok()) else {
        return false;
    };
    let device = |path| MountEntry::device_of(path).ok();
    let mut layers = (config.lowers.iter().chain(&config.data_lowers)).chain(&config.upper);
    !place.starts_with(mountpoint)
        && !layers.any(|layer| place.starts_with(layer) && device(&place) == device(layer))
}

/// Sends all later events and panics to `file`, which is created when the first one comes.
pub(crate) fn detach(file: Option<PathBuf>, mountpoint: &Path) {
    let prefix = format!("{}[{}] ", output::inert(mountpoint), std::process::id());
    DETACHED.get_or_init(|| Detached { file, prefix });
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
}

/// Reports the error that ends this process.
pub(crate) fn fatal(error: &anyhow::Error) {
    match DETACHED.get() {
        Some(_) => tracing::error!("{error:#}"),
        None => output::note(format_args!("{error:#}")),
    }
}

/// Takes one whole event per write.
struct Destination;

impl Write for Destination {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        match DETACHED.get() {
            None => io::stderr().write_all(event)?,
            Some(Detached { file: None, .. }) => {}
            Some(Detached { file: Some(file), prefix }) => {
                append(file, &[prefix.as_bytes(), event].concat())?
            }
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Opens the file anew each time, so that the server keeps no filesystem busy.
fn append(path: &Path, line: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(folder)?;
    }
    let mut options = File::options();
    let mut file = options.append(true).create(true).mode(0o600).open(path)?;
    file.write_all(line)?;
    if file.metadata()?.len() > MAX_BYTES {
        let mut old = path.as_os_str().to_owned();
        old.push(".old");
        fs::rename(path, old)?;
    }
    Ok(())
}
