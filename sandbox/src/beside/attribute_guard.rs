//! Landlock lets a process change a real file's mode, owner, times and attributes, and connect to
//! any socket. A seccomp filter brings those calls here, where they pass only inside the view.
//!
//! The kernel reads a call's path again after it has passed. So this stops mistakes, but not a
//! program that sets out to race it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::libc::{self, c_long};
use rustix::fs::{Mode, OFlags, open, openat};
use rustix::io::Errno;

use super::Limits;
use crate::sys::seccomp::{self, Action, Call, Rule, Test};

/// How a call names its file, by the positions of its arguments.
#[derive(Clone, Copy)]
enum Target {
    /// The first is a descriptor.
    Descriptor,
    /// The first is a path.
    Path,
    /// The same, but a symlink at its end is not followed.
    Link,
    /// A folder's descriptor and a path come first, and this one holds the `AT_` flags.
    At(Option<usize>),
    /// The second is a socket address, and the third its length.
    Socket,
}

/// Calls this new have one number on all architectures.
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;
const FILE_SETATTR: c_long = 469;

const CALLS: &[(c_long, Target)] = &[
    (libc::SYS_fchmod, Target::Descriptor),
    (libc::SYS_fchown, Target::Descriptor),
    (libc::SYS_fsetxattr, Target::Descriptor),
    (libc::SYS_fremovexattr, Target::Descriptor),
    (libc::SYS_setxattr, Target::Path),
    (libc::SYS_removexattr, Target::Path),
    (libc::SYS_lsetxattr, Target::Link),
    (libc::SYS_lremovexattr, Target::Link),
    (libc::SYS_fchmodat, Target::At(None)),
    (FCHMODAT2, Target::At(Some(3))),
    (libc::SYS_fchownat, Target::At(Some(4))),
    (libc::SYS_utimensat, Target::At(Some(3))),
    (SETXATTRAT, Target::At(Some(2))),
    (REMOVEXATTRAT, Target::At(Some(2))),
    (FILE_SETATTR, Target::At(Some(4))),
    (libc::SYS_connect, Target::Socket),
];
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(c_long, Target)] = &[
    (libc::SYS_chmod, Target::Path),
    (libc::SYS_chown, Target::Path),
    (libc::SYS_lchown, Target::Link),
    (libc::SYS_utime, Target::Path),
    (libc::SYS_utimes, Target::Path),
    (libc::SYS_futimesat, Target::At(None)),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(c_long, Target)] = &[];
/// `FS_IOC_SETFLAGS`, `FS_IOC_FSSETXATTR`, `FS_IOC_SETVERSION` and `FS_IOC_ENABLE_VERITY`.
const IOCTLS: [u32; 4] = [0x4008_6602, 0x401c_5820, 0x4008_7602, 0x4080_6685];

/// Confines this thread, and returns the descriptor on which its calls arrive.
pub(super) fn install() -> io::Result<OwnedFd> {
    let rule = |tests: &[Test], action| Rule { tests: tests.to_vec(), action };
    let missing = Action::Fail(Errno::NOSYS);
    // The calls of other architectures have other numbers, and io_uring passes no filter.
    let mut rules = vec![
        rule(&[Test::Foreign], missing),
        rule(&[Test::X32], missing),
        rule(&[Test::Number(libc::SYS_io_uring_setup)], missing),
    ];
    // Each datagram names its own socket, where the filter cannot read it.
    let is_local = Test::argument(0, libc::AF_UNIX as u32);
    for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
        let is_kind = Test::Argument { position: 1, mask: 0xf, value: kind as u32 };
        let tests = [Test::Number(libc::SYS_socket), is_local, is_kind];
        rules.push(rule(&tests, Action::Fail(Errno::ACCESS)));
    }
    let calls = CALLS.iter().chain(OLDER_CALLS);
    rules.extend(calls.map(|&(number, _)| rule(&[Test::Number(number)], Action::Ask)));
    let is_ioctl = Test::Number(libc::SYS_ioctl);
    rules.extend(IOCTLS.map(|request| rule(&[is_ioctl, Test::argument(1, request)], Action::Ask)));
    rules.extend(seccomp::no_typing());
    seccomp::install_asking(&rules)
}

/// Answers calls for as long as this process lives. Without an answer, they fail.
pub(super) fn judge(listener: &OwnedFd, limits: &Limits, scopes_sockets: bool) {
    let verdict = |call: &Call| {
        let target = CALLS.iter().chain(OLDER_CALLS).find(|(number, _)| *number == call.number);
        let is_allowed = match target.map_or(Target::Descriptor, |(_, target)| *target) {
            Target::Socket => may_connect(call, limits, scopes_sockets)?,
            target => limits.may_change(&file_of(call, target)?),
        };
        if is_allowed { Ok(()) } else { Err(Errno::ACCESS.into()) }
    };
    let error = seccomp::answer_calls(listener, verdict);
    tracing::warn!("the command can no longer change attributes: {error}");
}

impl Limits {
    /// A pipe or a socket without a file has no absolute path.
    fn may_change(&self, real: &Path) -> bool {
        real.is_relative()
            || real.as_os_str().as_bytes().starts_with(b"/memfd:")
            || real.starts_with("/dev/pts")
            || self.writable.iter().any(|writable| real.starts_with(writable))
    }
}

fn may_connect(call: &Call, limits: &Limits, scopes_sockets: bool) -> io::Result<bool> {
    let mut address =
        vec![0; size_of::<libc::sockaddr_un>().min(call.arguments[2] as u32 as usize)];
    memory_of(call)?.read_exact_at(&mut address, call.arguments[1])?;
    Ok(match address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()) {
        None => true,
        // Landlock judges an abstract name, if it can.
        Some([] | [0, ..]) => scopes_sockets,
        Some(path) => {
            let real = resolve(call, libc::AT_FDCWD, until_nul(path), OFlags::empty())?;
            limits.may_change(&real) || limits.sockets.contains(&real)
        }
    })
}

fn file_of(call: &Call, target: Target) -> io::Result<PathBuf> {
    let [first, second, ..] = call.arguments;
    let (start, address, flags) = match target {
        Target::Descriptor | Target::Socket => (first as i32, 0, 0),
        Target::Path => (libc::AT_FDCWD, first, 0),
        Target::Link => (libc::AT_FDCWD, first, libc::AT_SYMLINK_NOFOLLOW),
        Target::At(flags) => {
            (first as i32, second, flags.map_or(0, |at| call.arguments[at] as i32))
        }
    };
    // A read ends where the mapped memory does.
    let mut path = [0; libc::PATH_MAX as usize];
    if address != 0 {
        memory_of(call)?.read_at(&mut path, address)?;
    }
    let mut follow = OFlags::empty();
    follow.set(OFlags::NOFOLLOW, flags & libc::AT_SYMLINK_NOFOLLOW != 0);
    resolve(call, start, until_nul(&path), follow)
}

fn memory_of(call: &Call) -> io::Result<File> {
    File::open(format!("/proc/{}/mem", call.thread))
}

fn until_nul(text: &[u8]) -> &Path {
    OsStr::from_bytes(text.split(|&byte| byte == 0).next().unwrap_or_default()).as_ref()
}

/// The real path of what the caller means by `path`, from its descriptor `start`.
fn resolve(call: &Call, start: i32, path: &Path, follow: OFlags) -> io::Result<PathBuf> {
    let process = PathBuf::from(format!("/proc/{}", call.thread));
    let start = match start {
        libc::AT_FDCWD => process.join("cwd"),
        _ => process.join(format!("fd/{start}")),
    };
    if path.as_os_str().is_empty() {
        return fs::read_link(start);
    }
    // Here these would mean this process.
    let own = [("/proc/self", ""), ("/proc/thread-self", ""), ("/dev/fd", "fd")];
    let own = own.iter().find_map(|(own, same)| {
        path.strip_prefix(own).ok().map(|rest| process.join(same).join(rest))
    });
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let path = own.as_deref().unwrap_or(path);
    let start = open(if path.is_absolute() { process } else { start }, flags, Mode::empty())?;
    let file = openat(start, path, flags | follow, Mode::empty())?;
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
