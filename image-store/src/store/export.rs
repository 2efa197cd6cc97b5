//! Giving an image back, with the diff IDs and the configuration that it came with.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use flate2::write::GzEncoder;
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::destination::{Archive, Destination, Layout};
use crate::disk::{holding, temporary_in};
use crate::error::{Context, refuse};
use crate::location::{Form, Location, split_tag};
use crate::oci::manifest::{self, Descriptor};
use crate::oci::{Config, Digest, Hashing};
use crate::parallel::{Turn, in_parallel};
use crate::{Store, Transfer, layer};

/// Nearly the size of the usual level 6, in much less time.
const GZIP_LEVEL: u32 = 3;

/// An exported image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The digest of its configuration.
    pub id: String,
    /// The digest of its manifest. A Docker archive has none.
    pub digest: Option<String>,
}

impl Store {
    /// Writes the image `name` to `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]`,
    /// `docker-archive:FILE[:NAME]` or `docker://REFERENCE`.
    pub fn export(&self, name: &str, to: &OsStr, how: &Transfer<'_>) -> io::Result<Exported> {
        let _lock = self.lock_to_read()?;
        let (config, to) = (self.config(name)?, Location::parse(to)?);
        self.finish(name)?;
        let tag = to.tag.unwrap_or(split_tag(name).1);
        let send = |destination: &dyn Destination| self.send(&config, destination, how).map(Some);
        let digest = match to.form {
            Form::Layout => send(&Layout::open(&to.path, tag)?)?,
            Form::OciArchive => {
                let archive = Archive::create(&to.path, name, to.tag)?;
                send(&archive).and_then(|digest| archive.finish().map(|()| digest))?
            }
            Form::DockerArchive => {
                let archive = Archive::create(&to.path, name, to.tag)?;
                self.each_layer(&config, |number, diff_id, stop, turn| {
                    let mut tar = temporary_in(archive.scratch())?;
                    self.rebuild(diff_id, how.watch(&mut tar, (number, "packing"), None, stop))?;
                    turn.wait();
                    archive.add_saved_layer(diff_id, tar.reopen()?)
                })?;
                archive.finish_saved(&config).map(|()| None)?
            }
            #[cfg(feature = "registry")]
            Form::Registry => {
                use crate::registry::{Conf, Reference, Registry};
                let (image, scratch) =
                    (Reference::parse(&to.path.to_string_lossy())?, self.scratch()?);
                send(&Registry::to_push(&Conf::read()?, image, scratch.path(), how)?)?
            }
            #[cfg(not(feature = "registry"))]
            Form::Registry => return Err(crate::location::no_registries()),
            Form::Folder | Form::Tar | Form::Unstated => {
                return Err(refuse(
                    "write the destination as oci:DIR[:TAG], oci-archive:FILE, \
                     docker-archive:FILE or docker://REFERENCE",
                ));
            }
        };
        Ok(Exported { id: Digest::of(&config.bytes).into(), digest: digest.map(Into::into) })
    }

    /// Returns the manifest's digest.
    fn send(
        &self,
        config: &Config,
        to: &dyn Destination,
        how: &Transfer<'_>,
    ) -> io::Result<Digest> {
        let layers = self.each_layer(config, |number, diff_id, stop, turn| {
            let (blob, file) = self.compress((number, diff_id), to.scratch(), how, stop)?;
            if to.keeps_order() {
                turn.wait();
            }
            let mut sent = how.watch(io::sink(), (number, "sending"), Some(blob.size), stop);
            to.add_blob(&blob, file, &mut sent).map(|()| blob)
        })?;
        let blob = Descriptor::of(manifest::CONFIG, &config.bytes);
        to.add_blob(&blob, holding(&config.bytes, to.scratch())?, &mut io::sink())?;
        let layers: Vec<_> = config.diff_ids().iter().map(|diff_id| &layers[diff_id]).collect();
        let manifest = manifest::write(&blob, &layers);
        to.add_manifest(&manifest).map(|()| Digest::of(manifest))
    }

    /// Writes a layer as a blob, in `scratch`. The same layer always gives the same bytes.
    pub(super) fn compress(
        &self,
        (number, diff_id): (usize, Digest),
        scratch: &Path,
        how: &Transfer<'_>,
        stop: &AtomicBool,
    ) -> io::Result<(Descriptor, NamedTempFile)> {
        let file = Hashing::new(temporary_in(scratch)?);
        let mut gzip = GzEncoder::new(file, flate2::Compression::new(GZIP_LEVEL));
        self.rebuild(diff_id, how.watch(&mut gzip, (number, "packing"), None, stop))?;
        let file = gzip.finish()?;
        Ok((Descriptor::new(manifest::GZIP_LAYER, file.result()), file.inner))
    }

    /// Runs `work` once for each distinct layer.
    fn each_layer<R: Send + Sync>(
        &self,
        config: &Config,
        work: impl Fn(usize, Digest, &AtomicBool, &Turn<'_>) -> io::Result<R> + Sync,
    ) -> io::Result<HashMap<Digest, R>> {
        let mut seen = HashSet::new();
        let layers: Vec<_> = (1..).zip(config.diff_ids()).filter(|it| seen.insert(it.1)).collect();
        let done = in_parallel(&layers, |&(number, &id), stop, turn| {
            Ok((id, work(number, id, stop, turn).about(format_args!("layer {number} ({id})"))?))
        })?;
        Ok(done.into_iter().collect())
    }

    pub(crate) fn rebuild(&self, diff_id: Digest, out: impl Write) -> io::Result<()> {
        let paths = self.layer_paths(diff_id);
        let [blob, recipe] = paths.each_ref().map(|path| File::open(path).at(path));
        let mut tar = BufWriter::with_capacity(1 << 16, Hashing::new(out));
        layer::rebuild(&blob?, &recipe?, &mut tar)?;
        tar.flush()?;
        tar.get_ref().result().0.expect(diff_id, "diff ID").about(format_args!(
            "the stored layer is damaged; delete {:?} and import the image again",
            paths[0]
        ))
    }
}
