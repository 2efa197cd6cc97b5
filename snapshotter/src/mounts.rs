//! The mounts that containerd is told to make. The kernel serves them, so they outlast plyfs.

use std::path::{Path, PathBuf};

use plyfs_overlay::is_real_root;

use crate::folder::Folder;

pub(crate) struct Mount {
    pub kind: &'static str,
    pub source: String,
    pub options: Vec<String>,
}

impl Mount {
    /// `lowers` are topmost first. Overlayfs needs two layers, so a single one is bound.
    pub(crate) fn writable(folder: &Folder, lowers: &[PathBuf]) -> Self {
        if lowers.is_empty() {
            return Self::bind(&folder.layer(), "rw");
        }
        let (work, upper) = (text(&folder.work()), text(&folder.layer()));
        Self::overlay(vec![format!("workdir={work}"), format!("upperdir={upper}")], lowers)
    }

    pub(crate) fn read_only(folder: &Folder, lowers: &[PathBuf]) -> Self {
        match lowers {
            [] => Self::bind(&folder.layer(), "ro"),
            [only] => Self::bind(only, "ro"),
            _ => Self::overlay(Vec::new(), lowers),
        }
    }

    fn bind(source: &Path, access: &str) -> Self {
        Self { kind: "bind", source: text(source), options: vec![access.into(), "rbind".into()] }
    }

    fn overlay(mut options: Vec<String>, lowers: &[PathBuf]) -> Self {
        let lowers: Vec<_> = lowers.iter().map(|lower| text(lower)).collect();
        options.push(format!("lowerdir={}", lowers.join(":")));
        // With an index, the kernel would refuse an upper that is in use, or whose lower has moved
        // from FUSE to EROFS.
        options.push("index=off".into());
        // Without redirects, renaming a folder of the image fails. Only real root may have them.
        options.push(if is_real_root() { "redirect_dir=on" } else { "userxattr" }.into());
        Self { kind: "overlay", source: "overlay".into(), options }
    }
}

/// Whether containerd, which knows no escapes, can pass paths below `root` to the kernel.
pub(crate) fn can_name(root: &Path) -> bool {
    root.to_str().is_some_and(|text| !text.contains([',', ':', '\\', '"']))
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}
