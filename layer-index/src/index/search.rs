//! The lookup of one name down the layers: whiteouts, opaque directories, redirects and metacopy.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use rustix::io::Errno;

use super::Usage;
use crate::markers::oci::whiteout_of;
use crate::markers::{self, Markers, Redirect};
use crate::source::{Found, LayerDir};
use crate::tree::Listing;
use crate::tree::{Data, Dir, Entry, Form, Located};
use crate::{Error, FileKind, Index, Metadata, Result};

/// Redirects can rewrite a path once per layer and name; this keeps a crafted layer from growing it.
const LONGEST_REDIRECT: usize = 4096;

pub(crate) struct Search<'a> {
    index: &'a Index,
    parent: &'a Arc<Dir>,
    name: &'a OsStr,
    /// What the remaining layers are asked for instead of `name`.
    redirect: Option<Redirect>,
    /// No layer further down can contribute.
    done: bool,
    metadata: Option<Metadata>,
    parts: Vec<Arc<LayerDir>>,
    file: Option<File>,
}

enum Position {
    Listed(u32),
    InImage(u32),
}

struct File {
    folder: Arc<LayerDir>,
    position: Option<Position>,
    is_bare: bool,
    /// `None` while a metacopy file's data is being looked for.
    data: Option<Data>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(index: &'a Index, parent: &'a Arc<Dir>, name: &'a OsStr) -> Self {
        Self {
            index,
            parent,
            name,
            redirect: None,
            done: false,
            metadata: None,
            parts: Vec::new(),
            file: None,
        }
    }

    pub(crate) fn run(mut self) -> Result<Option<(Entry, Metadata)>> {
        let mut layer = 0;
        while !self.done {
            let searched = match self.redirect.clone() {
                None => self.try_next_part(self.name, layer)?,
                Some(Redirect::Sibling(name)) => self.try_next_part(&name, layer)?,
                Some(Redirect::Absolute(path)) => self.try_path(&path, layer)?,
            };
            let Some(searched) = searched else { break };
            layer = searched + 1;
        }
        self.finish()
    }

    fn listing(&self) -> Result<Option<&'a Listing>> {
        match self.index.prefers_probing(self.parent) {
            true => Ok(None),
            false => self.index.listing(self.parent),
        }
    }

    /// Looks in the parent's next part, from `layer` down, that has `name`. Returns its layer.
    fn try_next_part(&mut self, name: &OsStr, layer: usize) -> Result<Option<usize>> {
        let parts = &self.parent.parts;
        let next = match self.listing()? {
            Some(listing) => {
                let mut candidates =
                    listing.positions(name).map(|at| (&parts[listing.part(at)], Some(at)));
                candidates.find(|(part, _)| part.layer >= layer)
            }
            None => parts.iter().find(|part| part.layer >= layer).map(|part| (part, None)),
        };
        let Some((part, position)) = next else {
            return Ok(None);
        };
        if self.has_whiteout_file(name, part.layer)? {
            return Ok(None);
        }
        self.try_name(part, name, position)?;
        Ok(Some(part.layer))
    }

    /// Whether a `.wh.` file above `layer` hides `name`. It does not act on its own layer.
    fn has_whiteout_file(&self, name: &OsStr, layer: usize) -> Result<bool> {
        if !self.index.rules().oci_whiteouts || self.parent.parts[0].layer >= layer {
            return Ok(false);
        }
        let (marker, parts) = (whiteout_of(name), &self.parent.parts);
        if let Some(listing) = self.listing()? {
            return Ok(listing.positions(&marker).any(|at| parts[listing.part(at)].layer < layer));
        }
        for part in parts.iter().take_while(|part| part.layer < layer) {
            if part.has(&marker, self.index.descriptors())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn try_path(&mut self, path: &[OsString], layer: usize) -> Result<Option<usize>> {
        let (Some(root), Some((name, ancestors))) =
            (self.index.top().parts.get(layer).cloned(), path.split_last())
        else {
            return Ok(None);
        };
        let mut folder = root;
        for (depth, ancestor) in ancestors.iter().enumerate() {
            self.heed_whiteout_file(&folder, ancestor)?;
            match self.index.find_in(&folder, ancestor)? {
                Found::Dir(below, _, markers) => {
                    self.heed(&folder, ancestor, &markers, ancestors.len() - depth)?;
                    folder = below;
                }
                found => {
                    self.done |= !matches!(found, Found::Nothing);
                    return Ok(Some(layer));
                }
            }
        }
        self.heed_whiteout_file(&folder, name)?;
        self.try_name(&folder, name, None)?;
        Ok(Some(layer))
    }

    fn heed_whiteout_file(&mut self, folder: &LayerDir, name: &OsStr) -> Result<()> {
        self.done |= self.index.rules().oci_whiteouts
            && folder.has(&whiteout_of(name), self.index.descriptors())?;
        Ok(())
    }

    fn try_name(
        &mut self,
        folder: &Arc<LayerDir>,
        name: &OsStr,
        position: Option<u32>,
    ) -> Result<()> {
        let listed = self.parent.merged().zip(position);
        let seems_dir = listed.is_some_and(|(listing, at)| listing.is_dir(at));
        let found = match self.metadata.filter(|_| seems_dir && !self.parts.is_empty()) {
            Some(merged) => {
                folder.find_part(name, merged, self.index.rules(), self.index.descriptors())
            }
            None => self.index.find_in(folder, name),
        };
        match found? {
            Found::Nothing => {}
            Found::Dir(part, metadata, markers) if self.file.is_none() => {
                self.metadata.get_or_insert(metadata);
                self.parts.push(part);
                self.heed(folder, name, &markers, 0)?;
            }
            Found::Other(metadata, markers, in_image) if self.parts.is_empty() => {
                let position = in_image.map(Position::InImage).or(position.map(Position::Listed));
                self.take_file(folder, name, position, metadata, &markers)?;
            }
            // A whiteout, or a type that does not merge with what is above it.
            _ => self.done = true,
        }
        Ok(())
    }

    fn take_file(
        &mut self,
        folder: &Arc<LayerDir>,
        name: &OsStr,
        position: Option<Position>,
        metadata: Metadata,
        markers: &Markers,
    ) -> Result<()> {
        match &mut self.file {
            None => {
                let (folder, data) = (folder.clone(), (!markers.metacopy).then_some(Data::Here));
                self.file = Some(File { folder, position, is_bare: markers.bare, data });
                self.metadata = Some(metadata);
            }
            Some(file) if metadata.kind == FileKind::File && !markers.metacopy => {
                file.data = Some(Data::Below(folder.clone(), name.into()));
            }
            Some(_) => {}
        }
        if !markers.metacopy {
            self.done = true;
            return Ok(());
        }
        let redirect = markers.redirect().map_err(|error| folder.blame(name, error))?;
        if self.index.rules().metacopy {
            return redirect.map_or(Ok(()), |redirect| self.follow(redirect, 0));
        }
        // Naming data-only layers is consent enough to follow a path into them, but nowhere else.
        if !matches!(redirect, Some(Redirect::Absolute(_))) || self.index.data_roots.is_empty() {
            return Err(folder.blame(name, markers::metacopy_refused()));
        }
        (self.redirect, self.done) = (redirect, true);
        Ok(())
    }

    /// Acts on the markers of a directory that is `height` names above the one searched for.
    fn heed(
        &mut self,
        folder: &LayerDir,
        name: &OsStr,
        markers: &Markers,
        height: usize,
    ) -> Result<()> {
        let follow = self.index.rules().follow_redirects;
        let top = follow.then(|| self.index.top());
        if top
            .as_ref()
            .unwrap_or(self.parent)
            .parts
            .last()
            .is_some_and(|last| last.layer == folder.layer)
        {
            return Ok(());
        }
        if markers.opaque {
            self.done = true;
            return Ok(());
        }
        match markers.redirect().map_err(|error| folder.blame(name, error))? {
            None => Ok(()),
            Some(redirect) if follow => self.follow(redirect, height),
            Some(_) => Err(folder.blame(name, markers::redirect_refused())),
        }
    }

    fn follow(&mut self, redirect: Redirect, height: usize) -> Result<()> {
        // A path from the root also leads out from under an opaque ancestor.
        self.done &= !matches!(redirect, Redirect::Absolute(_));
        let Some(Redirect::Absolute(path)) = &mut self.redirect else {
            self.redirect = Some(redirect);
            return Ok(());
        };
        let renamed = path.len() - 1 - height;
        match redirect {
            Redirect::Sibling(name) => path[renamed] = name,
            Redirect::Absolute(start) => drop(path.splice(..=renamed, start)),
        }
        if path.len() > LONGEST_REDIRECT {
            let cause = format!(
                "the redirects of {:?} lead more than {LONGEST_REDIRECT} names deep",
                self.name
            );
            return Err(Error::because(Errno::LOOP, cause));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Option<(Entry, Metadata)>> {
        let Some(mut metadata) = self.metadata else {
            return Ok(None);
        };
        let parent = self.parent.clone();
        let Some(File { folder, position, is_bare, data }) = self.file.take() else {
            let dir = Dir::new(Some(parent), self.name, self.parts);
            return Ok(Some((Entry(Form::Dir(dir)), metadata)));
        };
        let data = match data {
            Some(data) => data,
            None => self
                .data_only_copy()?
                .ok_or_else(|| folder.blame(self.name, markers::metacopy_data_missing()))?,
        };
        self.index.count_data_blocks(&data, &mut metadata)?;
        let source = match (position, &data) {
            (Some(Position::Listed(position)), Data::Here) if self.index.usage != Usage::Live => {
                Form::Listed { parent, position, is_bare }
            }
            (Some(Position::InImage(position)), Data::Here) => Form::InImage { parent, position },
            _ => {
                let (name, version, pinned) = (self.name.into(), (&metadata).into(), None);
                Form::Located(
                    Located { parent, folder, name, data, version, is_bare, pinned }.into(),
                )
            }
        };
        Ok(Some((Entry(source), metadata)))
    }

    /// Data-only layers are plain folders: their markers mean nothing.
    fn data_only_copy(&self) -> Result<Option<Data>> {
        let Some(Redirect::Absolute(path)) = &self.redirect else {
            return Ok(None);
        };
        let (Some((name, ancestors)), [_, ..]) = (path.split_last(), &*self.index.data_roots)
        else {
            return Ok(None);
        };
        'layers: for root in &self.index.data_roots {
            let mut folder = root.clone();
            for ancestor in ancestors {
                match self.index.find_in(&folder, ancestor)? {
                    Found::Dir(below, ..) => folder = below,
                    _ => continue 'layers,
                }
            }
            if matches!(self.index.find_in(&folder, name)?, Found::Other(found, ..) if found.kind == FileKind::File)
            {
                return Ok(Some(Data::Below(folder, name.as_os_str().into())));
            }
        }
        Ok(Some(Data::Missing))
    }
}
