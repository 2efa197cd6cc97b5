//! Adding an image to an OCI layout.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::{Destination, LAYOUT_MARK, index_with};
use crate::disk::{is_vacant, replace, replace_with, sync_folder};
use crate::error::{Context, refuse};
use crate::lock::FolderLock;
use crate::oci::manifest::{Descriptor, MANIFEST};

pub(crate) struct Layout<'a> {
    folder: &'a Path,
    tag: &'a str,
}

impl<'a> Layout<'a> {
    pub(crate) fn open(folder: &'a Path, tag: &'a str) -> io::Result<Self> {
        fs::create_dir_all(folder).at(folder)?;
        let (mark, vacant) = (folder.join("oci-layout"), is_vacant(folder)?);
        match mark.try_exists()? {
            true => {}
            false if vacant => replace_with(&mark, LAYOUT_MARK, folder)?,
            false => return Err(refuse("that folder is neither empty nor an OCI layout")),
        }
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        sync_folder(&folder.join("blobs")).map(|()| Self { folder, tag })
    }
}

impl Destination for Layout<'_> {
    fn scratch(&self) -> &Path {
        self.folder
    }

    fn add_blob(
        &self,
        blob: &Descriptor,
        file: NamedTempFile,
        _: &mut dyn Write,
    ) -> io::Result<()> {
        replace(&self.folder.join(blob.path()), file)
    }

    fn add_manifest(&self, manifest: &[u8]) -> io::Result<()> {
        let (image, index) = (Descriptor::of(MANIFEST, manifest), self.folder.join("index.json"));
        replace_with(&self.folder.join(image.path()), manifest, self.folder)?;
        // Other exports may be adding their tags.
        let _lock = FolderLock::wait_for(self.folder)?;
        let old = fs::read(&index).if_there()?;
        replace_with(&index, &index_with(old.as_deref(), image, self.tag).at(&index)?, self.folder)
    }
}
