//! The system calls that change a filesystem, and the files that each names.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use Effect::{Create, Data, Link, Other, RemoveXattr, Rename, SetXattr, Sync};
use Operand::{At, Fd, Named};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Data,
    Sync,
    Rename,
    Link,
    SetXattr,
    RemoveXattr,
    /// Counts only with flags that create or truncate, which are in this argument.
    Create(usize),
    Other,
}

/// Which arguments name a file.
#[derive(Clone, Copy)]
enum Operand {
    Fd(usize),
    Named(usize),
    /// A directory, and a path in the next argument.
    At(usize),
}

type Row = (libc::c_long, &'static str, Effect, &'static [Operand]);

macro_rules! rows {
    ($($effect:expr, $operands:expr => $($call:ident)+;)+) => {
        &[$($((libc::$call, stringify!($call), $effect, &$operands)),+),+]
    };
}

const EVERYWHERE: &[Row] = rows! {
    Data, [Fd(0)] => SYS_write SYS_writev SYS_pwrite64 SYS_pwritev SYS_pwritev2 SYS_ioctl;
    Data, [Fd(2)] => SYS_copy_file_range SYS_splice;
    Sync, [Fd(0)] => SYS_fsync SYS_fdatasync SYS_syncfs;
    Rename, [At(0), At(2)] => SYS_renameat2;
    Link, [At(0), At(2)] => SYS_linkat;
    SetXattr, [Fd(0)] => SYS_fsetxattr;
    SetXattr, [Named(0)] => SYS_setxattr SYS_lsetxattr;
    RemoveXattr, [Fd(0)] => SYS_fremovexattr;
    RemoveXattr, [Named(0)] => SYS_removexattr SYS_lremovexattr;
    Create(2), [At(0)] => SYS_openat SYS_openat2;
    Other, [Fd(0)] => SYS_ftruncate SYS_fallocate SYS_fchmod SYS_fchown;
    Other, [Named(0)] => SYS_truncate;
    Other, [At(0)] => SYS_mkdirat SYS_mknodat SYS_unlinkat SYS_fchmodat SYS_fchownat SYS_utimensat;
    Other, [At(1)] => SYS_symlinkat;
};

#[cfg(target_arch = "x86_64")]
const HERE: &[Row] = rows! {
    Data, [Fd(0)] => SYS_sendfile;
    Rename, [At(0), At(2)] => SYS_renameat;
    Rename, [Named(0), Named(1)] => SYS_rename;
    Link, [Named(0), Named(1)] => SYS_link;
    Create(1), [Named(0)] => SYS_open;
    Other, [Named(0)] => SYS_creat SYS_mkdir SYS_mknod SYS_rmdir SYS_unlink;
    Other, [Named(0)] => SYS_chmod SYS_chown SYS_lchown;
    Other, [Named(1)] => SYS_symlink;
    Other, [At(0)] => SYS_fchmodat2;
};
#[cfg(not(target_arch = "x86_64"))]
const HERE: &[Row] = &[];

pub(crate) fn numbers() -> impl Iterator<Item = libc::c_long> {
    EVERYWHERE.iter().chain(HERE).map(|row| row.0)
}

/// A call that a program is about to make.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    name: &'static str,
    pub(crate) effect: Effect,
    /// One file, or the old and the new name.
    pub(crate) paths: Vec<PathBuf>,
    pub(crate) xattr: String,
}

impl Call {
    /// `None` if the call changes no file.
    pub(crate) fn decode(call: &libc::seccomp_notif) -> Option<Self> {
        let &(number, name, effect, operands) =
            EVERYWHERE.iter().chain(HERE).find(|row| row.0 as i32 == call.data.nr)?;
        let caller = Caller { thread: call.pid, arguments: call.data.args };
        let changes = match effect {
            Create(index) => {
                let flags = match number {
                    libc::SYS_openat2 => u64::from_ne_bytes(*caller.memory(index)?.first_chunk()?),
                    _ => caller.arguments[index],
                };
                let unnamed = libc::O_TMPFILE & !libc::O_DIRECTORY;
                flags as i32 & (libc::O_CREAT | libc::O_TRUNC | unnamed) != 0
            }
            _ if number == libc::SYS_ioctl => {
                [libc::FICLONE, libc::FICLONERANGE].contains(&(caller.arguments[1] as _))
            }
            _ => true,
        };
        changes.then_some(())?;
        let paths = operands.iter().map(|&operand| caller.path(operand)).collect::<Option<_>>()?;
        let xattr = match effect {
            SetXattr | RemoveXattr => caller.string(1)?.display().to_string(),
            _ => String::new(),
        };
        Some(Self { name: name.trim_start_matches("SYS_"), effect, paths, xattr })
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}", self.name)?;
        self.paths.iter().try_for_each(|path| write!(out, " {}", path.display()))?;
        if self.xattr.is_empty() { Ok(()) } else { write!(out, " {}", self.xattr) }
    }
}

struct Caller {
    thread: u32,
    arguments: [u64; 6],
}

impl Caller {
    fn memory(&self, index: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; libc::PATH_MAX as usize];
        let memory = File::open(format!("/proc/{}/mem", self.thread)).ok()?;
        let length = memory.read_at(&mut bytes, self.arguments[index]).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    fn string(&self, index: usize) -> Option<PathBuf> {
        Some(OsStr::from_bytes(self.memory(index)?.split(|&byte| byte == 0).next()?).into())
    }

    /// `None` for a pipe or a socket.
    fn opened(&self, fd: i32) -> Option<PathBuf> {
        let link = if fd == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        let path = fs::read_link(format!("/proc/{}/{link}", self.thread)).ok()?;
        path.is_absolute().then_some(path)
    }

    fn path(&self, operand: Operand) -> Option<PathBuf> {
        let (dir, path) = match operand {
            Fd(index) => (self.arguments[index] as i32, PathBuf::new()),
            Named(index) => (libc::AT_FDCWD, self.string(index)?),
            At(index) => (self.arguments[index] as i32, self.string(index + 1).unwrap_or_default()),
        };
        let (dir, rest): (_, &Path) = match path.strip_prefix("/proc/self/fd") {
            Ok(rest) => {
                let mut parts = rest.iter();
                (parts.next()?.to_str()?.parse().ok()?, parts.as_path())
            }
            Err(_) => (dir, &path),
        };
        Some(self.opened(dir)?.join(rest).components().collect())
    }
}
