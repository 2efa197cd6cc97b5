//! How a command starts in an image: what the image says, and what the user says over that.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use plyfs_image_store::{Image, Process};
use plyfs_overlay::{ChangeSet, Config, FileKind, Side};
use plyfs_sandbox::{Command, Identity, Volume};
use rustix::io::Errno;

use super::user::User;
use super::volume;
use crate::{enter_namespace, is_denied, layers};

/// Of `/etc/passwd` and `/etc/group`.
const LARGEST_TABLE: usize = 64 << 20;

/// What the user says, in podman's spellings.
pub struct Overrides<'a> {
    pub command: &'a [OsString],
    pub use_entrypoint: bool,
    pub variables: &'a [OsString],
    pub folder: Option<&'a Path>,
    pub user: Option<&'a str>,
    pub volumes: &'a [OsString],
    /// Whether the command gets the caller's `TERM`.
    pub has_terminal: bool,
}

pub struct Container {
    pub image: Image,
    pub words: Vec<OsString>,
    pub environment: BTreeMap<OsString, OsString>,
    pub folder: PathBuf,
    /// `USER[:GROUP]`
    pub user_name: String,
    /// Outer ones first.
    pub volumes: Vec<Volume>,
    pub(super) user: User,
}

impl Container {
    /// `config` is checked, and has `image` as its bottom layer.
    pub fn new(image: Image, given: &Overrides<'_>, config: &Config) -> Result<Self> {
        let (words, volumes) = (words(&image, given)?, volumes(given.volumes)?);
        if let Some(folder) = given.folder {
            ensure!(folder.is_absolute(), "in an image, the folder {folder:?} must start with /");
        }
        let folder = given.folder.map_or_else(|| own_folder(&image), Into::into);
        let user_name = given.user.filter(|name| !name.is_empty()).unwrap_or(&image.process.user);
        let [passwd, group] = as_root(|| tables(config, &volumes))?;
        let user = User::find(user_name, &passwd, &group).with_context(|| {
            let name = &image.files.name;
            format!("cannot run as {user_name:?} in the image {name:?}, so give another --user")
        })?;

        let home = user.home.as_ref().unwrap_or(&folder);
        let mut environment = BTreeMap::from([
            ("PATH".into(), Process::DEFAULT_PATH.into()),
            ("HOME".into(), home.into()),
        ]);
        environment.extend(
            env::var_os("TERM").filter(|_| given.has_terminal).map(|it| ("TERM".into(), it)),
        );
        let own = image.process.env.iter().filter_map(|item| item.split_once('='));
        environment.extend(own.map(|(name, value)| (name.into(), value.into())));
        environment.extend(variables(given.variables)?);
        Ok(Self { user_name: user_name.into(), image, words, environment, folder, volumes, user })
    }

    /// Moves this process to where the image's users exist, and has `command` run as its own.
    pub fn enter(&self, command: &mut Command) -> Result<()> {
        enter_namespace(Identity::Root).context("--image needs a mount namespace")?;
        command.credentials = Some(self.user.credentials()?);
        Ok(())
    }

    /// The image's working folder is made if it is missing. One that the user names is not.
    pub(super) fn folder_to_make(&self) -> Option<&Path> {
        (self.folder == own_folder(&self.image)).then_some(&self.folder)
    }
}

/// Tries `read` again as the root of the run's namespace, if the user alone may not do it.
pub fn as_root<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    read().or_else(|error| match is_denied(&error) && enter_namespace(Identity::Root).is_ok() {
        true => read(),
        false => Err(error),
    })
}

/// `NAME=VALUE` sets a variable. `NAME` hands on the caller's, and `PREFIX*` all that start so.
pub fn variables(given: &[OsString]) -> Result<Vec<(OsString, OsString)>> {
    let mut variables = Vec::new();
    for text in given {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let (name, value) = (parts.next().unwrap_or_default().trim_ascii_start(), parts.next());
        ensure!(!name.is_empty(), "the variable {text:?} has no name; write it as NAME=VALUE");
        let is_meant = |known: &[u8]| {
            name.strip_suffix(b"*").map_or(known == name, |it| known.starts_with(it))
        };
        match value {
            Some(value) => {
                variables.push([name, value].map(|it| OsStr::from_bytes(it).into()).into())
            }
            None => {
                variables.extend(env::vars_os().filter(|(known, _)| is_meant(known.as_bytes())))
            }
        }
    }
    Ok(variables)
}

fn words(image: &Image, given: &Overrides<'_>) -> Result<Vec<OsString>> {
    let Process { entrypoint, cmd, .. } = &image.process;
    // `ENTRYPOINT [""]` is how an image takes back that of its base.
    let is_used = *entrypoint != [""] && (given.command.is_empty() || given.use_entrypoint);
    let own = entrypoint
        .iter()
        .filter(|_| is_used)
        .chain(cmd.iter().filter(|_| given.command.is_empty()));
    let words: Vec<_> = own.map(OsString::from).chain(given.command.iter().cloned()).collect();
    ensure!(
        !words.is_empty(),
        "the image {:?} names no command; give one after `--`",
        image.files.name
    );
    Ok(words)
}

fn volumes(given: &[OsString]) -> Result<Vec<Volume>> {
    let parse =
        |text: &OsString| volume::parse(text).with_context(|| format!("the volume {text:?}"));
    let mut volumes = given.iter().map(parse).collect::<Result<Vec<_>>>()?;
    volumes.sort_by(|a, b| a.path.cmp(&b.path));
    if let Some(pair) = volumes.windows(2).find(|pair| pair[0].path == pair[1].path) {
        bail!("two volumes are to be at {:?}; leave one out", pair[0].path);
    }
    Ok(volumes)
}

fn own_folder(image: &Image) -> PathBuf {
    Path::new("/").join(&image.process.working_dir)
}

/// `/etc/passwd` and `/etc/group` as the command will see them. A missing one is empty.
fn tables(config: &Config, volumes: &[Volume]) -> Result<[String; 2]> {
    let mut config = config.clone();
    layers::image::keep_owners(&mut config);
    if !config.upper.as_deref().map_or(Ok(false), fs::exists)? {
        config.upper = None;
    }
    let view = ChangeSet::open(&config)?;
    let read = |path: &Path| -> Result<Vec<u8>> {
        let inside =
            |it: &Volume| Some(it.host.iter().chain(path.strip_prefix(&it.path).ok()?).collect());
        if let Some(real) = volumes.iter().rev().find_map::<PathBuf, _>(inside) {
            return Ok(if real.is_file() { fs::read(real)? } else { Vec::new() });
        }
        let real = match view.real_path(Side::After, path) {
            Err(error) if error.is(Errno::LOOP) => return Ok(Vec::new()),
            real => real?,
        };
        match view.metadata(Side::After, &real)?.is_some_and(|found| found.kind == FileKind::File) {
            true => Ok(view.read(Side::After, &real, LARGEST_TABLE)?),
            false => Ok(Vec::new()),
        }
    };
    let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
        let text =
            read(path.as_ref()).with_context(|| format!("cannot read the image's {path}"))?;
        anyhow::Ok(String::from_utf8_lossy(&text).into_owned())
    });
    Ok([passwd?, group?])
}
