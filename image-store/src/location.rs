//! Where an image comes from or goes, as skopeo spells it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::disk::{exists, is_folder, with_home};
use crate::error::refuse;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Layout,
    OciArchive,
    DockerArchive,
    Folder,
    Tar,
    Registry,
    /// A bare path.
    Unstated,
}

pub(crate) struct Location<'a> {
    pub(crate) form: Form,
    /// For a registry, the reference.
    pub(crate) path: PathBuf,
    pub(crate) tag: Option<&'a str>,
}

impl<'a> Location<'a> {
    pub(crate) fn parse(text: &'a OsStr) -> io::Result<Self> {
        let location = Self::split(text)?;
        let mut names = location.path.iter();
        match (names.next(), names.next()) {
            (None, _) => Err(refuse("the path or the reference is empty")),
            (Some(first), Some(_))
                if first.as_bytes().starts_with(b"~") && !exists(first.as_ref())? =>
            {
                Err(refuse(format_args!("write the whole path of the home folder {first:?}")))
            }
            _ => Ok(location),
        }
    }

    fn split(text: &'a OsStr) -> io::Result<Self> {
        const PREFIXES: [(&str, Form); 6] = [
            ("oci:", Form::Layout),
            ("oci-archive:", Form::OciArchive),
            ("docker-archive:", Form::DockerArchive),
            ("dir:", Form::Folder),
            ("tar:", Form::Tar),
            ("docker://", Form::Registry),
        ];
        let text = text.as_bytes();
        let stated =
            |(prefix, form): (&str, _)| Some((form, text.strip_prefix(prefix.as_bytes())?));
        let (form, rest) = PREFIXES.into_iter().find_map(stated).unwrap_or((Form::Unstated, text));
        let path = |end: usize| with_home(OsStr::from_bytes(&rest[..end]).as_ref());
        let whole = || Ok(Self { form, path: path(rest.len())?, tag: None });
        if matches!(form, Form::Folder | Form::Tar | Form::Registry) || !rest.contains(&b':') {
            return whole();
        }
        // Both a path and a tag may hold colons. The path is the longest that exists, or else ends
        // at the first colon that is not in the name of an existing folder.
        let (mut first, mut placed, mut existing) = (None, None, None);
        for end in (0..=rest.len()).filter(|&at| rest.get(at).is_none_or(|&byte| byte == b':')) {
            let path = path(end)?;
            first.get_or_insert(end);
            if exists(&path)? {
                existing = Some(end);
            } else if !has_colon(&path) && path.parent().map_or(Ok(false), is_folder)? {
                placed = Some(end);
            }
        }
        let end = existing.or(placed).or(first);
        match end.and_then(|end| Some((end, str::from_utf8(rest.get(end + 1..)?).ok()?))) {
            Some((end, tag)) => {
                Ok(Self { form, path: path(end)?, tag: Some(tag).filter(|tag| !tag.is_empty()) })
            }
            None => whole(),
        }
    }
}

fn has_colon(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().contains(&b':'))
}

/// The repository and the tag of a name such as `host:5000/app:1`.
pub(crate) fn split_tag(name: &str) -> (&str, &str) {
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"))
}

#[cfg(not(feature = "registry"))]
pub(crate) fn no_registries() -> io::Error {
    refuse("this plyfs was built without the `registry` feature")
}
