//! The changes that are interrupted. Each is one step to the program that makes it.

use std::fs::{self, File, Permissions};
use std::io::{Result, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, lchown, symlink};

use rustix::fs::{CWD, RenameFlags, XattrFlags};

/// Makes the lower layer, for the user `$1`. Files that get a synced append end on a block, or
/// ext4 itself would commit their new size without the data.
pub(crate) const LOWER: &str = "
    mkdir -p a/b tree/sub empty read-only
    for file in file tool linked a/b/deep tree/one tree/sub/two read-only/file; do
        echo \"the data of $file\" >$file
    done
    truncate -s 4096 file linked a/b/deep
    echo start >sparse; truncate -s 64K sparse; echo middle >>sparse; truncate -s 128K sparse
    ln linked a/linked; ln -s file symlink; mkfifo pipe; mknod device c 1 3
    chown -hR $1:$1 .
    setfattr -n user.note -v kept file tool a
    chmod 4755 tool; chmod 555 read-only
    [ $1 != 0 ] || setfattr -n security.capability -v 0sAQAAAgAgAAAAAAAAAAAAAAAAAAA= tool
    find . -exec touch -h -d @1000000000 {} +";

/// A file that a power cut may take, and that is no part of any tree.
pub(crate) const UNSYNCED: &str = "unsynced";

#[derive(Clone, Copy)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) options: &'static str,
    /// A script that runs in the mount before the change.
    pub(crate) before: &'static str,
    /// Then this is written to the file [`UNSYNCED`], with no more than a `syncfs` of the mount.
    pub(crate) unsynced: Option<&'static str>,
    /// Runs in the mount.
    pub(crate) change: fn() -> Result<()>,
    pub(crate) needs_root: bool,
    /// The aspects that only a mount by plyfs puts right after a crash.
    pub(crate) repaired: &'static [&'static str],
}

impl Case {
    pub(crate) fn ends_in_fsync(&self) -> bool {
        self.name.starts_with("fsync")
    }

    /// Runs in the mount.
    pub(crate) fn write_unsynced(&self) -> Result<()> {
        let Some(data) = self.unsynced else { return Ok(()) };
        fs::write(UNSYNCED, data)?;
        Ok(rustix::fs::syncfs(File::open(".")?)?)
    }

    fn after(self, before: &'static str) -> Self {
        Self { before, ..self }
    }

    fn with_unsynced(self, data: &'static str) -> Self {
        Self { unsynced: Some(data), ..self }
    }

    fn as_root(self, options: &'static str) -> Self {
        Self { options, needs_root: true, ..self }
    }

    fn repairing(self, repaired: &'static [&'static str]) -> Self {
        Self { repaired, ..self }
    }

    fn indexed(self) -> Self {
        Self { options: "index=on", ..self.repairing(&["links"]) }
    }

    fn on_metacopy(self, repaired: &'static [&'static str]) -> Self {
        self.as_root("metacopy=on").after("chmod g+w file").repairing(repaired)
    }
}

pub(crate) fn all() -> Vec<Case> {
    let case = |name, change: fn() -> Result<()>| Case {
        name,
        change,
        options: "",
        before: "",
        unsynced: None,
        needs_root: false,
        repaired: &[],
    };
    let emptied = "rm -r tree/one tree/sub";
    vec![
        case("copy-up/file", || append("file").map(drop)),
        case("copy-up/parents", || append("a/b/deep").map(drop)),
        case("copy-up/sparse", || chmod("sparse")),
        case("copy-up/setuid", || set_xattr("tool")),
        case("copy-up/directory", || chmod("a")),
        case("copy-up/pipe", || chmod("pipe")),
        case("copy-up/symlink", || lchown("symlink", Some(7), None)).as_root(""),
        case("copy-up/device", || chmod("device")).as_root(""),
        case("copy-up/read-only", || append("read-only/file").map(drop)).repairing(&["mode"]),
        case("truncate/part", || truncate("file", 4)),
        case("truncate/all", || truncate("file", 0)),
        case("truncate/longer", || truncate("file", 9000)),
        case("metacopy/attributes", || chmod("file")).as_root("metacopy=on"),
        case("metacopy/rename", || fs::rename("file", "a/new")).as_root("metacopy=on"),
        case("metacopy/data", || append("file").map(drop)).on_metacopy(&["mtime"]),
        case("metacopy/truncate", || truncate("file", 0)).on_metacopy(&["mtime", "size"]),
        case("create/file", || create("a/new")),
        case("create/link", || fs::hard_link("file", "a/new")),
        case("whiteout/create", || create("file")).after("rm file"),
        case("whiteout/mkdir", || fs::create_dir("tree")).after("rm -r tree"),
        case("whiteout/symlink", || symlink("a", "file")).after("rm file"),
        case("whiteout/link", || fs::hard_link("sparse", "file")).after("rm file"),
        case("unlink/lower", || fs::remove_file("a/b/deep")),
        case("unlink/copied", || fs::remove_file("file")).after("echo more >>file"),
        case("rmdir/lower", || fs::remove_dir("empty")),
        case("rmdir/merged", || fs::remove_dir("tree")).after(emptied),
        case("rename/file", || fs::rename("file", "a/new")),
        case("rename/over-file", || fs::rename("file", "sparse")),
        case("rename/exchange", || exchange("file", "a/b/deep")),
        case("rename/over-directory", || fs::rename("empty", "tree")).after(emptied),
        case("rename/over-whiteout", || fs::rename("new", "tree")).after("rm -r tree; mkdir new"),
        case("rename/subtree", || fs::rename("tree", "a/new")).after("rm tree/one"),
        case("rename/exchange-subtree", || exchange("tree", "file")),
        case("rename/redirect", || fs::rename("tree", "a/new")).as_root("redirect_dir=on"),
        case("index/write", || append("linked").map(drop)).indexed(),
        case("index/unlink", || fs::remove_file("linked")).indexed(),
        case("fsync/parents", || append("a/b/deep")?.sync_all()),
        case("fsync/data", || append("file")?.sync_data()),
        case("fsync/synchronous-write", || append_with("file", libc::O_DSYNC).map(drop)),
        case("fsync/replace", || replace("file")).with_unsynced("new"),
        case("fsync/replace-copy", || replace("file")).after("chmod g+w file").with_unsynced("new"),
        case("fsync/index", || append("linked")?.sync_all()).indexed(),
        case("fsync/metacopy", || append("file")?.sync_data()).on_metacopy(&["mtime"]),
    ]
}

fn append(path: &str) -> Result<File> {
    append_with(path, 0)
}

fn append_with(path: &str, flags: i32) -> Result<File> {
    let mut file = File::options().append(true).custom_flags(flags).open(path)?;
    file.write_all(b"appended\n")?;
    Ok(file)
}

fn replace(path: &str) -> Result<()> {
    // A second try, after the sync has failed, finds the rename done.
    if fs::exists(UNSYNCED)? {
        fs::rename(UNSYNCED, path)?;
    }
    File::open(".")?.sync_all()
}

fn create(path: &str) -> Result<()> {
    File::options().write(true).create_new(true).mode(0o664).open(path).map(drop)
}

fn truncate(path: &str, length: u64) -> Result<()> {
    File::options().write(true).open(path)?.set_len(length)
}

fn chmod(path: &str) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(0o750))
}

fn set_xattr(path: &str) -> Result<()> {
    Ok(rustix::fs::setxattr(path, "user.new", b"value", XattrFlags::empty())?)
}

fn exchange(one: &str, other: &str) -> Result<()> {
    Ok(rustix::fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}
