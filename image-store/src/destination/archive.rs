//! Writing an image as one tar, in OCI's form or in that of `docker save`.

use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::{Destination, LAYOUT_MARK, index_with};
use crate::disk::{private_folder_in, replace, temporary_in};
use crate::error::{Context, refuse};
use crate::location::split_tag;
use crate::oci::manifest::{Descriptor, MANIFEST, NAME};
use crate::oci::{Config, Digest};

pub(crate) struct Archive<'a> {
    tar: Mutex<tar::Builder<File>>,
    /// The file, and the name that it gets once it is whole. A pipe or a device has neither.
    staged: Option<(NamedTempFile, PathBuf)>,
    scratch: TempDir,
    /// The image's name in the store, and the name or tag that was asked for.
    name: &'a str,
    tag: Option<&'a str>,
}

impl<'a> Archive<'a> {
    pub(crate) fn create(path: &Path, name: &'a str, tag: Option<&'a str>) -> io::Result<Self> {
        let (file, staged, scratch) = match path.metadata().if_there()? {
            // Opening it anew fails for a socket, or for another user's pipe.
            _ if path == Path::new("/dev/stdout") => {
                (io::stdout().as_fd().try_clone_to_owned()?.into(), None, env::temp_dir())
            }
            Some(old) if !old.is_file() => (File::create(path)?, None, env::temp_dir()),
            old => {
                let path =
                    if old.is_some() { path.canonicalize() } else { std::path::absolute(path) }?;
                let folder = path.parent().ok_or_else(|| refuse("that is no file"))?.to_owned();
                folder.metadata().at(&folder)?;
                let staged = temporary_in(&folder)?;
                (staged.as_file().try_clone()?, Some((staged, path)), folder)
            }
        };
        let scratch = private_folder_in(&scratch)?;
        Ok(Self { tar: Mutex::new(tar::Builder::new(file)), staged, scratch, name, tag })
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.tar.into_inner().finish()?;
        self.staged.map_or(Ok(()), |(file, path)| replace(&path, file))
    }

    pub(crate) fn add_saved_layer(&self, diff_id: Digest, tar: File) -> io::Result<()> {
        self.add(&saved_layer(&diff_id), tar.metadata()?.len(), tar)
    }

    /// Ends a Docker archive.
    pub(crate) fn finish_saved(self, config: &Config) -> io::Result<()> {
        let name = format!("{}.json", Digest::of(&config.bytes).hex());
        let layers: Vec<_> = config.diff_ids().iter().map(saved_layer).collect();
        let tags = Vec::from_iter(as_docker_names(self.tag.unwrap_or(self.name)));
        let manifest = json!([{ "Config": name, "RepoTags": tags, "Layers": layers }]);
        self.add_bytes(&name, &config.bytes)?;
        self.add_bytes("manifest.json", manifest.to_string().as_bytes())?;
        self.finish()
    }

    fn add_bytes(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.add(name, bytes.len() as u64, bytes)
    }

    fn add(&self, name: &str, size: u64, data: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        self.tar.lock().append_data(&mut header, name, data)
    }
}

/// `REPOSITORY:TAG`, unless Docker and podman would refuse the whole archive over it.
fn as_docker_names(name: &str) -> Option<String> {
    let (repository, tag) = split_tag(name);
    let repository = repository.to_ascii_lowercase();
    let is_word = |part: &str| {
        let ends = [part.bytes().next(), part.bytes().last()];
        let mut marks = part.split(|c: char| c.is_ascii_alphanumeric());
        ends.iter().all(|end| end.is_some_and(|end| end.is_ascii_alphanumeric()))
            && marks.all(|run| matches!(run, "." | "_" | "__") || run.bytes().all(|it| it == b'-'))
    };
    let is_port = |port: &str| port.parse::<u16>().is_ok();
    let without_port = match repository.split_once(':') {
        Some((host, rest)) => {
            let (_, path) = rest.split_once('/').filter(|(port, _)| is_port(port))?;
            format!("{host}/{path}")
        }
        None => repository.clone(),
    };
    let is_tag = (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    (is_tag && without_port.split('/').all(is_word)).then(|| format!("{repository}:{tag}"))
}

fn saved_layer(diff_id: &Digest) -> String {
    format!("{}.tar", diff_id.hex())
}

impl Destination for Archive<'_> {
    fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    fn keeps_order(&self) -> bool {
        true
    }

    fn add_blob(
        &self,
        blob: &Descriptor,
        file: NamedTempFile,
        _: &mut dyn Write,
    ) -> io::Result<()> {
        self.add(&blob.path(), blob.size, file.reopen()?)
    }

    fn add_manifest(&self, manifest: &[u8]) -> io::Result<()> {
        let (repository, own_tag) = split_tag(self.name);
        let (mut image, tag) = (Descriptor::of(MANIFEST, manifest), self.tag.unwrap_or(own_tag));
        // Without this, podman and containerd take the tag for the whole name.
        let name =
            if tag.contains(['/', ':']) { tag.into() } else { format!("{repository}:{tag}") };
        image.annotations.extend(as_docker_names(&name).map(|name| (NAME.into(), name)));
        self.add_bytes(&image.path(), manifest)?;
        self.add_bytes("oci-layout", LAYOUT_MARK)?;
        self.add_bytes("index.json", &index_with(None, image, tag)?)
    }
}
