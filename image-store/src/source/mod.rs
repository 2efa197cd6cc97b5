//! Finding the image that a source means.

mod compression;
mod files;

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub(crate) use self::compression::decompress;
use self::files::{Files, seekable};
use crate::Transfer;
use crate::config::{Config, or_empty};
use crate::digest::Digest;
use crate::error::{Context, refuse};
use crate::location::{Form, Location, split_tag};
use crate::manifest::{self, Blobs, Descriptor, Document, read_document};

pub(crate) enum Source {
    Image(Box<Config>, Layers),
    /// A single layer, perhaps compressed.
    Tar(File),
    Folder(PathBuf),
}

pub(crate) struct Layers {
    pub(crate) list: Vec<Layer>,
    origin: Box<dyn Blobs>,
}

/// One image of a Docker archive.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    #[serde(default, deserialize_with = "or_empty")]
    repo_tags: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    layers: Vec<String>,
}

pub(crate) enum Layer {
    Blob(Descriptor),
    /// A file of a Docker archive, which only its diff ID vouches for.
    Member {
        name: String,
        size: Option<u64>,
    },
}

pub(crate) fn open(at: &Location<'_>, scratch: &Path, how: &Transfer<'_>) -> io::Result<Source> {
    let path = at.path;
    let archive = || seekable(path, scratch).and_then(Files::archive);
    let single = |source| match at.tag {
        None => Ok(source),
        Some(tag) => Err(refuse(format_args!("{path:?} is a single layer, without a tag {tag:?}"))),
    };
    match at.form {
        #[cfg(feature = "registry")]
        Form::Registry => {
            let (registry, top) = crate::registry::Registry::to_pull(path, how)?;
            from_manifest(Box::new(registry), top, how)
        }
        #[cfg(not(feature = "registry"))]
        Form::Registry => Err(crate::location::no_registries()),
        Form::Unstated if !path.try_exists()? => {
            Err(refuse("there is no such file or folder; for a registry, write docker://REFERENCE"))
        }
        Form::Layout => from_layout(Files::Folder(path.into()), at.tag, how),
        Form::OciArchive => from_layout(archive()?, at.tag, how),
        Form::DockerArchive => from_saved(archive()?, at.tag, how),
        Form::Tar => Ok(Source::Tar(File::open(path)?)),
        Form::Unstated if path.join("oci-layout").exists() => {
            from_layout(Files::Folder(path.into()), at.tag, how)
        }
        Form::Unstated if !path.is_dir() => {
            let mut tar = seekable(path, scratch)?;
            match Files::archive(tar.try_clone()?) {
                Ok(files) if is_saved(&files) && !files.has("index.json") => {
                    from_saved(files, at.tag, how)
                }
                Ok(files) if files.has("oci-layout") || files.has_blobs() => {
                    from_layout(files, at.tag, how)
                }
                _ => tar.rewind().and_then(|()| single(Source::Tar(tar))),
            }
        }
        Form::Folder | Form::Unstated => single(Source::Folder(path.into())),
    }
}

fn is_saved(files: &Files) -> bool {
    files.json::<Vec<Saved>>("manifest.json").is_ok_and(|images| !images.is_empty())
}

fn from_manifest(origin: Box<dyn Blobs>, top: Document, how: &Transfer<'_>) -> io::Result<Source> {
    let (config, layers) = manifest::choose(&*origin, top, how.platform.as_ref())?;
    let list = layers.into_iter().map(Layer::Blob).collect();
    Ok(Source::Image(config.into(), Layers { list, origin }))
}

fn from_layout(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Source> {
    let mut index: Document = files.json("index.json")?;
    index.manifests.retain(Descriptor::may_be_image);
    index.manifests = tagged(index.manifests, tag, |image| {
        let keys = ["io.containerd.image.name", manifest::TAG];
        keys.iter().filter_map(|&key| image.annotations.get(key).cloned()).collect()
    })?;
    from_manifest(Box::new(files), index, how)
}

fn from_saved(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Source> {
    let images =
        tagged(files.json("manifest.json")?, tag, |image: &Saved| image.repo_tags.clone())?;
    let [image] = <[_; 1]>::try_from(images).map_err(|images| {
        refuse(format_args!("it holds {} such images; choose one with :@0, :@1...", images.len()))
    })?;
    let bytes = read_document(files.open(&image.config)?.0)?;
    if let Some(stated) = Digest::in_name(image.config.as_ref()) {
        Digest::of(&bytes).expect(stated, "digest").about("the configuration")?;
    }
    let config = Config::parse(bytes)?;
    if let Some(asked) = how.platform.as_ref().filter(|it| it.distance(&config.platform).is_none())
    {
        return Err(refuse(format_args!("its image is for {}, not {asked}", config.platform)));
    }
    let member = |name: String| Layer::Member { size: files.open(&name).ok().map(|it| it.1), name };
    let list = image.layers.into_iter().map(member).collect();
    Ok(Source::Image(config.into(), Layers { list, origin: Box::new(files) }))
}

/// Those of `images` that `tag` means. Several may share a name, one for each platform.
fn tagged<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> io::Result<Vec<T>> {
    let all: BTreeSet<_> = images.iter().flat_map(&names).collect();
    let is_exact = tag.is_some_and(|tag| all.contains(tag));
    let is_meant = |name: &String, tag: &str| match is_exact {
        true => name == tag,
        false => is_short_for(tag, name),
    };
    let place = tag.and_then(|tag| tag.strip_prefix('@')?.parse::<usize>().ok());
    match (tag, place) {
        (_, Some(place)) => images = images.into_iter().skip(place).take(1).collect(),
        (Some(tag), _) => images.retain(|it| names(it).iter().any(|name| is_meant(name, tag))),
        (None, _) => {}
    }
    let left: BTreeSet<_> = images.iter().filter_map(|it| names(it).into_iter().next()).collect();
    match (left.len() > 1, tag) {
        (true, _) => Err(refuse(format_args!("it holds several images; add :TAG, one of {all:?}"))),
        (_, Some(tag)) if images.is_empty() => {
            Err(refuse(format_args!("it has no tag {tag:?}; it has {all:?}")))
        }
        _ => Ok(images),
    }
}

/// `app`, `app:1` and `1` may each stand for a name such as `docker.io/library/app:1`.
fn is_short_for(short: &str, name: &str) -> bool {
    let ((repository, tag), (wanted, wanted_tag)) = (split_tag(name), split_tag(short));
    let is_same = repository == wanted || repository.ends_with(&format!("/{wanted}"));
    is_same && tag == wanted_tag || name != repository && tag == short
}

impl Layers {
    pub(crate) fn open(&self, layer: &Layer) -> io::Result<Box<dyn Read + '_>> {
        match layer {
            Layer::Blob(blob) if blob.media_type.ends_with("+encrypted") => {
                Err(refuse("it is encrypted; decrypt the image with `skopeo copy` first"))
            }
            Layer::Blob(blob) => self.origin.blob(blob),
            Layer::Member { name, .. } => self.origin.member(name),
        }
    }
}

impl Layer {
    pub(crate) fn size(&self) -> Option<u64> {
        match self {
            Self::Blob(blob) => Some(blob.size),
            Self::Member { size, .. } => *size,
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blob(blob) => blob.digest.fmt(f),
            Self::Member { name, .. } => name.escape_debug().fmt(f),
        }
    }
}
