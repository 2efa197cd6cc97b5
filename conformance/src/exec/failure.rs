//! The two ways in which a step fails: the filesystem refuses, or the script is wrong.

use rustix::io::Errno;

pub(super) enum Failure {
    /// An observation like any other.
    Refused(Errno),
    /// Ends the run.
    Script(anyhow::Error),
}

/// A step's facts, as `field=value` words.
pub(super) type Outcome<T = String> = Result<T, Failure>;

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Refused(errno)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Script(error)
    }
}

/// The C name of `errno`, which unlike its number is the same on every system.
pub(super) fn errno_name(errno: Errno) -> String {
    macro_rules! names {
        ($($name:ident)*) => { [$((libc::$name, stringify!($name))),*] };
    }
    let known = names!(
        E2BIG EACCES EAGAIN EBADF EBUSY ECONNABORTED EEXIST EFAULT EFBIG EINVAL EIO EISDIR ELOOP
        EMFILE EMLINK ENAMETOOLONG ENODATA ENODEV ENOENT ENOMEM ENOSPC ENOSYS ENOTCONN ENOTDIR
        ENOTEMPTY ENXIO EOPNOTSUPP EOVERFLOW EPERM ERANGE EROFS ESPIPE ESTALE ETXTBSY EXDEV
    );
    let number = errno.raw_os_error();
    let name = known.iter().find(|(known, _)| *known == number);
    name.map_or_else(|| format!("errno{number}"), |(_, name)| (*name).into())
}

/// A value, or the name of the error that came in its place.
pub(super) fn or_errno(value: rustix::io::Result<String>) -> String {
    value.unwrap_or_else(errno_name)
}
