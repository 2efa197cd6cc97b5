//! The files of a layout or an archive, which is read in place.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use super::compression::{Compression, decompress};
use crate::disk::{exists, find, paths_in};
use crate::error::{Context, refuse};
use crate::layer::{BLOCK, limits};
use crate::oci::Digest;
use crate::oci::manifest::{Blobs, Descriptor, LARGEST_DOCUMENT, read_document};

pub(crate) enum Files {
    Folder(PathBuf),
    Archive(File, HashMap<PathBuf, Member>),
}

/// What `skopeo copy` writes for `dir:`, with the blobs beside the manifest.
pub(super) struct Copied(pub(super) Files);

pub(crate) enum Member {
    Data {
        start: u64,
        size: u64,
    },
    /// `docker save` stores a repeated layer so.
    Link(PathBuf),
}

struct Stretch<'a> {
    file: &'a File,
    at: u64,
}

/// Bounds what is read, and so the memory for a list of members. Skipping their data is free.
struct Rationed<'a>(io::Take<&'a File>);

/// The tar at `path`, or if that is compressed or a pipe, a plain copy without a name in `scratch`.
pub(super) fn seekable(path: &Path, scratch: &Path) -> io::Result<File> {
    let (file, mut start) = (File::open(path)?, [0; BLOCK]);
    if file.metadata()?.is_file() {
        let count = file.read_at(&mut start, 0)?;
        if Compression::of(&start[..count])? == Compression::None {
            return Ok(file);
        }
    }
    let mut copy = tempfile::tempfile_in(scratch)?;
    let most = limits::UNPACKED.most;
    if io::copy(&mut decompress(file)?.take(most), &mut copy)? == most {
        return Err(refuse(format_args!("plyfs takes at most {most} bytes in an archive")));
    }
    copy.rewind().map(|()| copy)
}

impl Files {
    pub(super) fn archive(file: File) -> io::Result<Self> {
        const MOST_HEADER_BYTES: u64 = 64 << 20;
        let mut members = HashMap::new();
        let mut tar = tar::Archive::new(Rationed((&file).take(MOST_HEADER_BYTES)));
        for entry in tar.entries_with_seek()? {
            let entry = entry.map_err(|error| match error.raw_os_error() {
                Some(_) => error,
                None => refuse("it is no image archive, or a damaged one"),
            })?;
            let (path, target) = (clean(&entry.path()?), entry.link_name()?.unwrap_or_default());
            let member = match entry.header().entry_type() {
                EntryType::Link => Member::Link(clean(&target)),
                EntryType::Symlink => Member::Link(clean(&path.join("..").join(target))),
                EntryType::Directory => continue,
                _ => Member::Data { start: entry.raw_file_position(), size: entry.size() },
            };
            members.insert(path, member);
        }
        Ok(Self::Archive(file, members))
    }

    /// A file's bytes, and how many they are.
    pub(super) fn open(&self, name: &str) -> io::Result<(Box<dyn Read + '_>, u64)> {
        const MOST_LINKS: usize = 8;
        let mut path = &clean(name.as_ref());
        match self {
            Self::Folder(folder) => {
                let path = folder.join(path);
                // Opening a pipe would wait for ever.
                if !path.metadata().at(&path)?.is_file() {
                    return Err(refuse(format_args!("{path:?} is no regular file")));
                }
                let file = File::open(&path).at(&path)?;
                let size = file.metadata()?.len();
                return Ok((Box::new(file), size));
            }
            Self::Archive(file, members) => {
                for _ in 0..MOST_LINKS {
                    match members.get(path) {
                        Some(&Member::Data { start, size }) => {
                            return Ok((Box::new(Stretch { file, at: start }.take(size)), size));
                        }
                        Some(Member::Link(target)) => path = target,
                        None => break,
                    }
                }
            }
        }
        Err(io::Error::new(io::ErrorKind::NotFound, format!("the archive has no {name:?}")))
    }

    /// The size of a regular file, if there is one.
    pub(super) fn size(&self, name: &str) -> io::Result<Option<u64>> {
        match self {
            Self::Folder(folder) => {
                let found = find(&folder.join(clean(name.as_ref())))?;
                Ok(found.filter(|found| found.is_file()).map(|found| found.len()))
            }
            Self::Archive(..) => Ok(self.open(name).if_there()?.map(|(_, size)| size)),
        }
    }

    pub(super) fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.size(name)?.is_some())
    }

    /// Tells an OCI archive that was cut off before its index from a layer.
    pub(super) fn has_blobs(&self) -> bool {
        matches!(self, Self::Archive(_, members) if members.keys().any(|it| it.starts_with("blobs/sha256")))
    }

    /// Whether there is an `ID/layer.tar`, as in all archives of Docker before version 25.
    pub(super) fn has_layer_folders(&self) -> io::Result<bool> {
        let is_id = |path: &Path| Digest::in_name(path).is_some();
        match self {
            Self::Folder(folder) => {
                let folders = paths_in(folder)?.into_iter().filter(|path| is_id(path));
                let mut found = folders.map(|path| exists(&path.join("layer.tar")));
                found.find(|found| !matches!(found, Ok(false))).unwrap_or(Ok(false))
            }
            Self::Archive(_, members) => Ok(members.keys().any(|path| {
                path.iter().count() == 2
                    && path.ends_with("layer.tar")
                    && path.parent().is_some_and(is_id)
            })),
        }
    }

    pub(super) fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        read_document(self.open(name)?.0).about(name)
    }

    /// A file that could be one of an image's documents, if there is one.
    pub(super) fn document(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let size = self.size(name)?.filter(|&size| size <= LARGEST_DOCUMENT);
        size.map(|_| self.read(name)).transpose()
    }
}

impl Blobs for Files {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        self.member(&blob.path())
    }

    fn member(&self, name: &str) -> io::Result<Box<dyn Read + '_>> {
        Ok(self.open(name)?.0)
    }
}

impl Blobs for Copied {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        self.0.member(&blob.digest.hex())
    }

    fn manifest(&self, manifest: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        self.0.member(&format!("{}.manifest.json", manifest.digest.hex()))
    }
}

impl Read for Stretch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.at).inspect(|&count| self.at += count as u64)
    }
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.limit() == 0 { Err(refuse("too many headers")) } else { self.0.read(buffer) }
    }
}

impl Seek for Rationed<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(to)
    }
}

/// `path` below the root, without `.` and `..`.
fn clean(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, part| {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
        clean
    })
}
