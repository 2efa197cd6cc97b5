//! Finding the image that a source means.

mod compression;
mod files;

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub(crate) use self::compression::decompress;
use self::files::{Copied, Files, seekable};
use crate::Transfer;
use crate::disk::{exists, is_folder};
use crate::error::{Context, refuse};
use crate::location::{Form, Location, split_tag};
use crate::oci::go_json::{self, or_empty};
use crate::oci::manifest::{self, Blobs, Chosen, Descriptor, Document};
use crate::oci::{Config, Digest};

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
    #[serde(default, deserialize_with = "or_empty")]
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
    let path = &*at.path;
    let folder = || Files::Folder(path.into());
    let archive = || match is_folder(path)? {
        true => Ok(folder()),
        false => seekable(path, scratch).and_then(Files::archive),
    };
    let single = |source| match at.tag {
        None => Ok(source),
        Some(tag) => Err(refuse(format_args!("{path:?} is a single layer, without a tag {tag:?}"))),
    };
    match at.form {
        #[cfg(feature = "registry")]
        Form::Registry => {
            use crate::registry::{Conf, Reference, Registry};
            let image = Reference::parse(&path.to_string_lossy())?;
            let (registry, top) = Registry::to_pull(&Conf::read()?, &[image], how)?;
            from_manifest(Box::new(registry), top, how)
        }
        #[cfg(not(feature = "registry"))]
        Form::Registry => Err(crate::location::no_registries()),
        Form::Unstated if !exists(path)? => {
            Err(refuse("there is no such file or folder; for a registry, write docker://REFERENCE"))
        }
        Form::Layout => from_layout(folder(), at.tag, how),
        Form::OciArchive => from_layout(archive()?, at.tag, how),
        Form::DockerArchive => from_saved(archive()?, at.tag, how),
        Form::Tar => Ok(Source::Tar(File::open(path)?)),
        Form::Folder if is_copied(&folder())? => from_copied(folder(), at.tag, how),
        Form::Folder => Ok(Source::Folder(path.into())),
        Form::Unstated if is_folder(path)? => {
            from_any(folder(), at.tag, how)?.map_or_else(|| single(Source::Folder(path.into())), Ok)
        }
        Form::Unstated => {
            let mut tar = seekable(path, scratch)?;
            let image = match Files::archive(tar.try_clone()?) {
                Ok(files) => from_any(files, at.tag, how)?,
                Err(error) if error.raw_os_error().is_some() => return Err(error),
                // The reader of layers takes more, and says better what is wrong.
                Err(_) => None,
            };
            image.map_or_else(|| tar.rewind().and_then(|()| single(Source::Tar(tar))), Ok)
        }
    }
}

/// The image that `files` are in any form, or `None` if they are just files.
fn from_any(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Option<Source>> {
    let listed = files.document("manifest.json")?;
    let is_saved = listed.is_some_and(|it| saved_images(&it).is_ok_and(|list| !list.is_empty()));
    let is_layout = files.has("oci-layout")? || files.has_blobs();
    if is_copied(&files)? {
        from_copied(files, tag, how).map(Some)
    } else if is_saved && !(is_layout && index_serves(&files, tag, how)?) {
        from_saved(files, tag, how).map(Some)
    } else if is_layout {
        from_layout(files, tag, how).map(Some)
    } else if files.has_layer_folders()? {
        from_saved(files, tag, how).map(Some)
    } else {
        Ok(None)
    }
}

/// Docker writes both lists. Its index can be empty, or name platforms that the archive lacks.
fn index_serves(files: &Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<bool> {
    let Some(index) = layout_index(files, tag).if_there()? else { return Ok(false) };
    Ok(!index.manifests.is_empty()
        && manifest::choose(files, index, how.platform.as_ref()).if_there()?.is_some())
}

fn is_copied(files: &Files) -> io::Result<bool> {
    let is_marked = |text: Vec<u8>| text.starts_with(b"Directory Transport Version: ");
    Ok(files.has("manifest.json")? && files.document("version")?.is_some_and(is_marked))
}

fn saved_images(list: &[u8]) -> io::Result<Vec<Saved>> {
    go_json::parse(list, &["Config", "RepoTags", "Layers"]).about("manifest.json")
}

fn from_manifest(origin: Box<dyn Blobs>, top: Document, how: &Transfer<'_>) -> io::Result<Source> {
    let Chosen { config, layers, .. } = manifest::choose(&*origin, top, how.platform.as_ref())?;
    let list = layers.into_iter().map(Layer::Blob).collect();
    Ok(Source::Image(config.into(), Layers { list, origin }))
}

fn from_copied(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Source> {
    if let Some(tag) = tag {
        return Err(refuse(format_args!("it holds one image, without a tag {tag:?}")));
    }
    let top = Document::parse(&files.read("manifest.json")?).about("manifest.json")?;
    from_manifest(Box::new(Copied(files)), top, how)
}

fn from_layout(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Source> {
    let index = layout_index(&files, tag)?;
    from_manifest(Box::new(files), index, how)
}

/// The index, with only the images that `tag` means.
fn layout_index(files: &Files, tag: Option<&str>) -> io::Result<Document> {
    let mut index = Document::parse(&files.read("index.json")?).about("index.json")?;
    index.manifests.retain(Descriptor::may_be_image);
    index.manifests = tagged(index.manifests, tag, |image| {
        let keys = [manifest::NAME, manifest::TAG];
        keys.iter().filter_map(|&key| image.annotations.get(key).cloned()).collect()
    })?;
    Ok(index)
}

fn from_saved(files: Files, tag: Option<&str>, how: &Transfer<'_>) -> io::Result<Source> {
    if !files.has("manifest.json")? && files.has_layer_folders()? {
        return Err(refuse(
            "it is from `docker save`, but has no manifest.json: it is cut short, or older than \
             Docker 1.10; save the image again",
        ));
    }
    let images = saved_images(&files.read("manifest.json")?)?;
    let images = tagged(images, tag, |image| image.repo_tags.clone())?;
    let [image] = <[_; 1]>::try_from(images).map_err(|images| {
        refuse(format_args!("it holds {} such images; choose one with :@0, :@1...", images.len()))
    })?;
    let bytes = files.read(&image.config)?;
    if let Some(stated) = Digest::in_name(image.config.as_ref()) {
        Digest::of(&bytes).expect(stated, "digest").about("the configuration")?;
    }
    let config = Config::parse(bytes)?;
    if let Some(asked) = how.platform.as_ref().filter(|it| it.distance(&config.platform).is_none())
    {
        return Err(refuse(format_args!("its image is for {}, not {asked}", config.platform)));
    }
    let member = |name: String| Ok(Layer::Member { size: files.size(&name)?, name });
    let list = image.layers.into_iter().map(member).collect::<io::Result<_>>()?;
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
        (_, Some(tag)) if images.is_empty() => Err(io::Error::new(
            ErrorKind::NotFound,
            format!("it has no tag {tag:?}; it has {all:?}"),
        )),
        _ => Ok(images),
    }
}

/// `app`, `app:1` and `1` may each stand for a name such as `docker.io/library/app:1`.
fn is_short_for(short: &str, name: &str) -> bool {
    let ((repository, tag), (wanted, wanted_tag)) = (split_tag(name), split_tag(short));
    let is_same = repository == wanted || repository.ends_with(&format!("/{wanted}"));
    is_same && tag == wanted_tag || name != repository && tag == short
}

pub(crate) fn open_blob<'a>(
    from: &'a dyn Blobs,
    layer: &Descriptor,
) -> io::Result<Box<dyn Read + 'a>> {
    match layer.media_type.ends_with("+encrypted") {
        true => Err(refuse("it is encrypted; decrypt the image with `skopeo copy` first")),
        false => from.blob(layer),
    }
}

impl Layers {
    pub(crate) fn open(&self, layer: &Layer) -> io::Result<Box<dyn Read + '_>> {
        match layer {
            Layer::Blob(blob) => open_blob(&*self.origin, blob),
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
