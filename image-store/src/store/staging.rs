//! A new image's files, out of sight until all of them are good.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::{panic, thread};

use plyfs_erofs::{self as erofs, Touch};
use tempfile::{TempDir, TempPath};

use crate::disk::{exists, sync_folder, temporary_in};
use crate::error::Context;
use crate::layer::merge::{Merge, if_sound};
use crate::oci::{Config, Digest};
use crate::store::{INDEXES, LAYERS, SCRATCH, catalog, index};
use crate::{Imported, Store, layer};

pub(crate) struct Staging<'a> {
    store: &'a Store,
    name: &'a str,
    folder: TempDir,
    /// The index of the image beneath the one new layer, and what that layer touches.
    pub(crate) commit: Option<(PathBuf, Vec<(PathBuf, Touch)>)>,
    /// Last, so that it outlasts the folder.
    _lock: File,
}

pub(crate) struct StagedLayer {
    pub(crate) diff_id: Digest,
    /// The blob and the recipe.
    files: [TempPath; 2],
}

impl StagedLayer {
    pub(crate) fn paths(&self) -> [PathBuf; 2] {
        self.files.each_ref().map(|path| path.to_path_buf())
    }
}

impl Store {
    /// Begins the image `name`. Nothing is pruned until it is published or dropped.
    pub(crate) fn stage<'a>(&'a self, name: &'a str) -> io::Result<Staging<'a>> {
        let (name, _lock) = (catalog::canonical(name)?, self.lock_to_add()?);
        Ok(Staging {
            store: self,
            name,
            folder: TempDir::new_in(self.root.join(SCRATCH))?,
            commit: None,
            _lock,
        })
    }

    pub(crate) fn has_layer(&self, diff_id: Digest) -> io::Result<bool> {
        let [blob, recipe] = self.layer_paths(diff_id);
        Ok(is_sound(&blob)? && exists(&recipe)?)
    }
}

impl Staging<'_> {
    pub(crate) fn scratch(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn ingest(&self, tar: &mut dyn Read) -> io::Result<StagedLayer> {
        let files = [temporary_in(self.scratch())?, temporary_in(self.scratch())?];
        let diff_id = layer::ingest(tar, files[0].as_file(), files[1].as_file())?;
        files.iter().try_for_each(|file| file.as_file().sync_all())?;
        Ok(StagedLayer { diff_id, files: files.map(|file| file.into_temp_path()) })
    }

    /// Takes in the tar that `write` gives.
    pub(crate) fn ingest_written(
        &self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<StagedLayer> {
        let (mut reader, writer) = io::pipe()?;
        thread::scope(|scope| {
            let ingest =
                thread::Builder::new().spawn_scoped(scope, move || self.ingest(&mut reader))?;
            let mut writer = BufWriter::with_capacity(1 << 16, writer);
            let written = write(&mut writer).and_then(|()| writer.flush());
            drop(writer);
            match (written, ingest.join().unwrap_or_else(|cause| panic::resume_unwind(cause))) {
                (Err(error), Err(cause)) if error.kind() == ErrorKind::BrokenPipe => Err(cause),
                (written, layer) => written.and(layer),
            }
        })
    }

    /// `new` are those of the image's layers that the store lacks.
    pub(crate) fn publish(self, config: &Config, new: Vec<StagedLayer>) -> io::Result<Imported> {
        let new_layers = self.place(config.diff_ids(), new)?;
        self.name(config, new_layers, None)
    }

    /// Puts the layers and the index in place. Returns how many layers the store still lacked.
    pub(crate) fn place(&self, diff_ids: &[Digest], new: Vec<StagedLayer>) -> io::Result<usize> {
        let index = self.index(diff_ids, &new)?;
        let new_layers = self.place_layers(new)?;
        index.map_or(Ok(()), |(index, path)| place(index, &path))?;
        sync_folder(&self.store.root.join(INDEXES)).map(|()| new_layers)
    }

    /// The same without an index.
    pub(crate) fn place_layers(&self, new: Vec<StagedLayer>) -> io::Result<usize> {
        let (store, mut new_layers) = (self.store, 0);
        for StagedLayer { diff_id, files: [blob, recipe] } in new {
            if !store.has_layer(diff_id)? {
                let [blob_path, recipe_path] = store.layer_paths(diff_id);
                recipe.persist(&recipe_path).at(&recipe_path)?;
                place(blob, &blob_path)?;
                new_layers += 1;
            }
        }
        // Also when nothing is new: whoever put it there may have been killed before syncing.
        sync_folder(&store.root.join(LAYERS)).map(|()| new_layers)
    }

    /// The last step, after [`place`](Self::place). `manifest` is that of a pull.
    pub(crate) fn name(
        self,
        config: &Config,
        new_layers: usize,
        manifest: Option<Digest>,
    ) -> io::Result<Imported> {
        Ok(Imported { new_layers, ..self.store.set_name(self.name, config, manifest)? })
    }

    /// The new index and the path that it is to have, unless the store has one.
    fn index(
        &self,
        ids: &[Digest],
        new: &[StagedLayer],
    ) -> io::Result<Option<(TempPath, PathBuf)>> {
        let chains = Digest::chains(ids);
        if is_sound(&self.store.index_of(chains[ids.len()])?)? {
            return Ok(None);
        }
        let whole = self.store.index_path(chains[ids.len()]);
        if let (Some((parent, paths)), [layer]) = (&self.commit, new)
            && let Some(patch) = index::write_patch(parent, (layer, paths), &whole, self.scratch())?
        {
            return Ok(Some(patch));
        }
        Ok(Some((self.merge(ids, &chains, new)?, whole)))
    }

    /// Writes a whole index, starting from the stored one that has most of these layers.
    fn merge(
        &self,
        ids: &[Digest],
        chains: &[Digest],
        new: &[StagedLayer],
    ) -> io::Result<TempPath> {
        let stored = |count| {
            let merge =
                self.store.index_of(chains[count]).and_then(|it| Merge::read(&it)).transpose()?;
            Some(merge.map(|merge| (count, merge)))
        };
        let (merged, mut merge) =
            (1..ids.len()).rev().find_map(stored).transpose()?.unwrap_or_default();
        for (below, &id) in ids.iter().enumerate().skip(merged) {
            let paths = match new.iter().find(|layer| layer.diff_id == id) {
                Some(layer) => layer.paths(),
                None => self.store.layer_paths(id),
            };
            merge.add(id, &paths).about(format_args!("layer {} ({id})", below + 1))?;
        }
        let index = temporary_in(self.scratch())?;
        merge.write(index.as_file())?;
        index.as_file().sync_all()?;
        Ok(index.into_temp_path())
    }
}

/// Whether an EROFS file is there, and whole as far as its superblock tells.
fn is_sound(path: &Path) -> io::Result<bool> {
    Ok(if_sound(erofs::Image::open(path))?.is_some())
}

/// A sound file that is already there stays, since a mount may hold its lock.
pub(super) fn place(file: TempPath, path: &Path) -> io::Result<()> {
    match file.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed),
        Err(failed) if !is_sound(path)? => failed.path.persist(path),
        _ => Ok(()),
    }
    .at(path)
}
