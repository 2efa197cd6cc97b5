//! What a Linux guest must not notice of a host that is a Mac.

use std::os::unix::ffi::OsStrExt;

use plyfs_fusefs::protocol::{Operation, Reply};
use plyfs_overlay::Result;
use rustix::io::Errno;

const POSIX_ACL: u32 = 1 << 20;
const LINUX_EIO: i32 = 5;
/// The attributes that Linux can ask for. Those of `system.` are ACLs, which macOS would not apply.
const NAMESPACES: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Host {
    Linux,
    MacOs,
}

/// Each row is an error's name and number on macOS, then on Linux. Each system's compiler checks
/// its own column.
macro_rules! errors {
    ($($theirs:ident $from:literal $ours:ident $to:literal,)*) => {
        #[cfg(target_os = "macos")]
        const _: () = { $(assert!(libc::$theirs == $from);)* };
        #[cfg(target_os = "linux")]
        const _: () = { $(assert!(libc::$ours == $to);)* };

        fn from_macos(errno: i32) -> i32 {
            match errno {
                $($from => $to,)*
                // Both have these from Unix.
                1..=10 | 12..=34 => errno,
                _ => LINUX_EIO,
            }
        }
    };
}

errors! {
    EDEADLK 11 EDEADLK 35,
    EAGAIN 35 EAGAIN 11,
    ENOTSUP 45 EOPNOTSUPP 95,
    ENOBUFS 55 ENOBUFS 105,
    ENOTCONN 57 ENOTCONN 107,
    ETIMEDOUT 60 ETIMEDOUT 110,
    ELOOP 62 ELOOP 40,
    ENAMETOOLONG 63 ENAMETOOLONG 36,
    ENOTEMPTY 66 ENOTEMPTY 39,
    EDQUOT 69 EDQUOT 122,
    ESTALE 70 ESTALE 116,
    ENOLCK 77 ENOLCK 37,
    ENOSYS 78 ENOSYS 38,
    EOVERFLOW 84 EOVERFLOW 75,
    ECANCELED 89 ECANCELED 125,
    EILSEQ 92 EILSEQ 84,
    ENOATTR 93 ENODATA 61,
    EBADMSG 94 EBADMSG 74,
    ENODATA 96 ENODATA 61,
    EPROTO 100 EPROTO 71,
    EOPNOTSUPP 102 EOPNOTSUPP 95,
}

fn is_shown(name: &[u8]) -> bool {
    NAMESPACES.iter().any(|namespace| name.starts_with(namespace))
}

impl Host {
    pub(super) const THIS: Self = if cfg!(target_os = "macos") { Self::MacOs } else { Self::Linux };

    /// Linux's number for an error of the host.
    pub(super) fn errno(self, errno: i32) -> i32 {
        if self == Self::MacOs { from_macos(errno) } else { errno }
    }

    pub(super) fn capabilities(self, wanted: u32) -> u32 {
        if self == Self::MacOs { wanted & !POSIX_ACL } else { wanted }
    }

    /// Has `handle` answer, with the attributes of macOS itself out of the guest's sight and reach.
    pub(super) fn answer(
        self,
        operation: Operation,
        handle: impl FnOnce(Operation) -> Result<Reply>,
    ) -> Result<Reply> {
        use Operation::*;
        match operation {
            _ if self == Self::Linux => handle(operation),
            GetXattr { name, .. } | SetXattr { name, .. } | RemoveXattr(name)
                if !is_shown(name.as_bytes()) =>
            {
                Err(Errno::NOTSUP.into())
            }
            ListXattr { room } => {
                let mut reply = handle(ListXattr { room: u32::MAX })?;
                let Reply::Bytes(names) = &mut reply else { return Ok(reply) };
                let all = names.0.split_inclusive(|&byte| byte == 0);
                names.0 = all.filter(|name| is_shown(name)).flatten().copied().collect();
                match names.0.len() as u32 {
                    size if room == 0 => Ok(Reply::Size(size)),
                    size if room < size => Err(Errno::RANGE.into()),
                    _ => Ok(reply),
                }
            }
            _ => handle(operation),
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use plyfs_fusefs::protocol::Bytes;

    use super::*;

    /// The numbers are those of XNU's `sys/errno.h`. Untranslated, a missing attribute would be
    /// `EPROTONOSUPPORT`, and a declined `OPEN` would fail every open with `EREMCHG`.
    #[test]
    fn a_macs_errors_get_linuxs_numbers() {
        let given = [2, 11, 28, 35, 45, 66, 78, 93, 79, 107];
        let wanted = {
            use libc::*;
            [ENOENT, EDEADLK, ENOSPC, EAGAIN, EOPNOTSUPP, ENOTEMPTY, ENOSYS, ENODATA, EIO, EIO]
        };
        assert_eq!(given.map(|errno| Host::MacOs.errno(errno)), wanted);
        assert_eq!(given.map(|errno| Host::Linux.errno(errno)), given);
    }

    #[test]
    fn a_guest_meets_no_attribute_of_macos_and_is_offered_no_acls() {
        let stored = |_| Ok(Reply::Bytes(Bytes(b"com.apple.quarantine\0user.a\0".into())));
        let list = |room| Host::MacOs.answer(Operation::ListXattr { room }, stored);
        assert!(matches!(list(0), Ok(Reply::Size(7))));
        assert!(matches!(list(7), Ok(Reply::Bytes(Bytes(names))) if names == b"user.a\0"));
        assert!(list(6).unwrap_err().is(Errno::RANGE));
        let remove = |name: &str| Host::MacOs.answer(Operation::RemoveXattr(name.into()), stored);
        assert!(remove("user.a").is_ok());
        for name in ["com.apple.quarantine", "system.posix_acl_access"] {
            assert!(remove(name).unwrap_err().is(Errno::NOTSUP));
        }
        let acls = fuse_backend_rs::abi::fuse_abi::FsOptions::POSIX_ACL.bits() as u32;
        assert_eq!(Host::MacOs.capabilities(u32::MAX), !acls);
    }
}
