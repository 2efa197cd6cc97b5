//! The entries of a tar. Every byte goes through a [`Source`], so that none is lost.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use plyfs_erofs::{Body, Extent, Inode, can_hold_xattr};
use plyfs_layer_index::{Device, FileKind, Namespace, Rules, Timestamp};

use super::header::{self, BLOCK, Header, until_nul};
use super::pax::{Records, XATTR_PREFIX};
use super::sparse::Layout;
use super::{acl_text, in_entry, limits};
use crate::error::refuse;
use crate::layer::owners::HOST_LABEL;

const ACCESS_ACL: &str = "system.posix_acl_access";
const LONGEST_TARGET: usize = 4095;

pub(super) trait Source {
    /// Fills `buffer` with bytes that are no file's data. It stays short only at the end.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Passes the data of a file, and returns the block of the blob at which that starts.
    fn file(&mut self, layout: &Layout) -> io::Result<u32>;

    /// Tells the user of an oddity. A stored layer is read again and again, and says nothing.
    fn remark(&self, _text: fmt::Arguments<'_>) {}
}

pub(super) struct TarEntry {
    pub(super) path: Vec<u8>,
    pub(super) content: Content,
    /// The type in its header, and the records before that.
    #[cfg_attr(not(feature = "registry"), expect(dead_code, reason = "only a push needs them"))]
    pub(super) stated: (u8, Records),
}

pub(super) enum Content {
    Inode(Inode),
    HardLink(Vec<u8>),
}

pub(super) struct TarReader<'a> {
    source: &'a mut dyn Source,
    previous: Option<Vec<u8>>,
}

impl<'a> TarReader<'a> {
    pub(super) fn new(source: &'a mut dyn Source) -> Self {
        Self { source, previous: None }
    }

    pub(super) fn next(&mut self) -> io::Result<Option<TarEntry>> {
        let found = self.headers().map_err(|error| match &self.previous {
            Some(path) => {
                in_entry(path, io::Error::new(error.kind(), format!("after it, {error}")))
            }
            None => error,
        });
        let Some((header, pax)) = found? else { return Ok(None) };
        let path = pax
            .get("GNU.sparse.name")
            .or(pax.get("path"))
            .map_or_else(|| header.path(), Into::into);
        let content = self.content(&header, &pax, &path).map_err(|error| in_entry(&path, error))?;
        self.previous = Some(path.clone());
        Ok(Some(TarEntry { path, content, stated: (header.kind(), pax) }))
    }

    /// An entry's own header, with what the extension headers before it say.
    fn headers(&mut self) -> io::Result<Option<(Header, Records)>> {
        let (mut pax, mut total) = (Records::default(), 0_u64);
        loop {
            let mut header = Header([0; BLOCK]);
            let length = self.source.read(&mut header.0)?;
            if header.0 == [0; BLOCK] && pax.0.is_empty() {
                return Ok(None);
            }
            if length < BLOCK && (self.previous.is_some() || total > 0) {
                return Err(cut_short());
            }
            if length < BLOCK || !header.is_sound() {
                return Err(refuse("it is not a tar, or a header is damaged"));
            }
            if !b"xXgLKV".contains(&header.kind()) {
                return Ok(Some((header, pax)));
            }
            let size: u64 = header.number(header::SIZE)?;
            total = total.saturating_add(size).saturating_add(BLOCK as u64);
            limits::HEADER.check(total)?;
            let mut data = vec![0; size as usize];
            read_exactly(self.source, &mut data)?;
            self.skip_padding(size)?;
            match header.kind() {
                b'x' | b'X' => pax.extend(&data)?,
                b'L' => pax.0.push(("path".into(), until_nul(&data).into())),
                b'K' => pax.0.push(("linkpath".into(), until_nul(&data).into())),
                b'g' => self.pass_global(&data),
                // A volume's label.
                _ => {}
            }
        }
    }

    /// Container tools ignore global records, where GNU tar applies them to all later entries.
    fn pass_global(&self, data: &[u8]) {
        let mut global = Records::default();
        if global.extend(data).is_ok()
            && let Some(key) = ["uid", "gid", "mtime"].iter().find(|key| global.get(key).is_some())
        {
            self.source.remark(format_args!("a global PAX header sets {key}, and is ignored"));
        }
    }

    fn content(&mut self, header: &Header, pax: &Records, path: &[u8]) -> io::Result<Content> {
        let link = pax.get("linkpath").unwrap_or(header.link());
        let device = || -> io::Result<_> {
            let device = Device {
                major: header.number(header::MAJOR)?,
                minor: header.number(header::MINOR)?,
            };
            let fits = Device::from_packed(device.packed()) == device;
            fits.then_some(device).ok_or_else(|| refuse("Linux has no such device number"))
        };
        let stored = || pax.number("size")?.map_or_else(|| header.number(header::SIZE), Ok);
        let body = match header.kind() {
            b'1' => return Ok(Content::HardLink(link.into())),
            b'2' if link.is_empty() || link.len() > LONGEST_TARGET || link.contains(&0) => {
                return Err(refuse("Linux cannot hold a symlink with its target"));
            }
            b'2' => Body::Symlink(OsString::from_vec(link.into())),
            b'3' => Body::CharDevice(device()?),
            b'4' => Body::BlockDevice(device()?),
            b'5' => Body::Directory(BTreeMap::new()),
            0 if path.ends_with(b"/") => Body::Directory(BTreeMap::new()),
            b'6' => Body::Fifo,
            // From an incremental backup, with a list of its names as data.
            b'D' => self.skip(stored()?).map(|()| Body::Directory(BTreeMap::new()))?,
            b'M' => {
                return Err(refuse(
                    "it goes on from another volume; unpack all with `tar -M`, and import the folder",
                ));
            }
            kind => {
                // As POSIX says.
                if ![0, b'0', b'7', b'S'].contains(&kind) {
                    self.source.remark(format_args!(
                        "the entry \"{}\" has the unknown type '{}', and is taken as a file",
                        path.escape_ascii(),
                        kind.escape_ascii()
                    ));
                }
                let stored = stored()?;
                let layout = Layout::read(self.source, header, pax, stored)?;
                let block = self.source.file(&layout)?;
                self.skip_padding(stored)?;
                // Only now, since stored recipes have a file's record for such a folder.
                match layout.size == 0 && path.ends_with(b"/") {
                    true => Body::Directory(BTreeMap::new()),
                    false => Body::File(Extent { device: 0, block, size: layout.size }),
                }
            }
        };
        let id = |key, field| -> io::Result<u32> {
            match pax.number::<i64>(key)?.map_or_else(|| header.number(field), Ok)? {
                // To chown(2) this means no change, so the entry stays root's.
                -1 | 0xffff_ffff => Ok(0),
                // Some systems have signed ids, and call nobody -2.
                id @ -0x8000_0000..0xffff_ffff => Ok(id as u32),
                id => Err(refuse(format_args!("Linux has no such {key} as {id}"))),
            }
        };
        let whole_seconds =
            || header.number(header::MTIME).map(|seconds| Timestamp { seconds, nanoseconds: 0 });
        Ok(Content::Inode(Inode {
            permissions: match body {
                Body::Symlink(_) => 0o777,
                _ => (header.number::<i64>(header::MODE)? & 0o7777) as u32,
            },
            uid: id("uid", header::UID)?,
            gid: id("gid", header::GID)?,
            mtime: pax.time("mtime")?.map_or_else(whole_seconds, Ok)?,
            xattrs: xattrs(self.source, pax, body.kind())?,
            body,
        }))
    }

    fn skip(&mut self, size: u64) -> io::Result<()> {
        limits::NAMES.check(size)?;
        for done in (0..size).step_by(BLOCK) {
            read_exactly(self.source, &mut [0; BLOCK][..(size - done).min(BLOCK as u64) as usize])?;
        }
        self.skip_padding(size)
    }

    /// Some writers leave out the last entry's.
    fn skip_padding(&mut self, size: u64) -> io::Result<()> {
        let padding = (size.wrapping_neg() % BLOCK as u64) as usize;
        self.source.read(&mut [0; BLOCK][..padding]).map(drop)
    }
}

/// The attributes that a Linux filesystem would hold after unpacking. The others stay in the recipe.
fn xattrs(
    source: &dyn Source,
    pax: &Records,
    kind: FileKind,
) -> io::Result<BTreeMap<OsString, Vec<u8>>> {
    let mut xattrs = BTreeMap::new();
    for (key, name) in
        [("SCHILY.acl.access", ACCESS_ACL), ("SCHILY.acl.default", "system.posix_acl_default")]
    {
        let is_also_binary = pax.get(&format!("SCHILY.xattr.{name}")).is_some();
        match pax.get(key).filter(|_| !is_also_binary).map(acl_text::parse) {
            Some(Some(acl)) => drop(xattrs.insert(name.into(), acl)),
            Some(None) => source.remark(format_args!(
                "an ACL names users or groups without their ids, and is left out"
            )),
            None => {}
        }
    }
    for (key, value) in &pax.0 {
        let Some(name) = key.strip_prefix(XATTR_PREFIX) else { continue };
        // As an overlay stores them for one that is stacked on it, so that they are no markers.
        let escape = |name: OsString, namespace| {
            let mut rules = Rules::default();
            rules.namespace = namespace;
            rules.stored_name(&name)
        };
        let namespaces = [Namespace::Trusted, Namespace::User].into_iter();
        xattrs.insert(namespaces.fold(OsString::from_vec(name.into()), escape), value.clone());
    }
    let takes_user_xattrs = matches!(kind, FileKind::File | FileKind::Directory);
    xattrs.retain(|name: &OsString, value| {
        can_hold_xattr(name, b"")
            && (takes_user_xattrs || !name.as_bytes().starts_with(b"user."))
            && !(name == ACCESS_ACL && acl_text::is_trivial(value))
            && name != HOST_LABEL
    });
    let mut total = 0;
    for (name, value) in &xattrs {
        limits::XATTR.check(value.len() as u64)?;
        // The whole name outweighs what EROFS adds to the rest of it, but for the padding.
        total += (name.len() + value.len() + 3) as u64;
    }
    limits::XATTRS.check(total).map(|()| xattrs)
}

pub(super) fn read_exactly(source: &mut dyn Source, buffer: &mut [u8]) -> io::Result<()> {
    if source.read(buffer)? < buffer.len() { Err(cut_short()) } else { Ok(()) }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the tar is cut short")
}
