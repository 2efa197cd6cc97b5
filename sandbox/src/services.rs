//! The machine's devices and sockets that a command may still reach. None holds or changes files.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use crate::{Network, Sandbox, View};

/// Patterns, of which a folder stands for all in it.
#[cfg(target_os = "linux")]
pub(crate) const DEVICES: [&str; 14] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/fuse",
    "/dev/kvm",
    "/dev/net/tun",
    "/dev/snd",
    "/dev/dri",
    "/dev/kfd",
    "/dev/dxg",
    "/dev/nvidia*",
];
/// Where the C library looks up users and groups. A folder stands for all the sockets in it.
const USER_LOOKUPS: [&str; 5] = [
    "/var/run/nscd/socket",
    "/run/systemd/userdb",
    "/var/lib/sss/pipes/nss",
    "/run/nslcd/socket",
    "/run/samba/winbindd/pipe",
];
/// Where it looks up hosts.
const HOST_LOOKUPS: [&str; 3] = [
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/avahi-daemon/socket",
    "/var/run/mDNSResponder",
];

/// Those that are there, by their real paths.
pub(crate) fn reachable_sockets(sandbox: &Sandbox<'_>) -> Vec<PathBuf> {
    if let View::Image(_) = sandbox.view {
        return Vec::new();
    }
    let hosts = HOST_LOOKUPS.into_iter().filter(|_| sandbox.network == Network::Host);
    let mut paths: Vec<PathBuf> = USER_LOOKUPS.into_iter().chain(hosts).map(Into::into).collect();
    let inside = paths.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    paths.extend(inside.collect::<Vec<_>>());
    paths.extend(sandbox.command.variable("SSH_AUTH_SOCK"));
    // What cannot be looked at here could not be reached without plyfs either.
    paths.retain(|path| path.metadata().is_ok_and(|found| found.file_type().is_socket()));
    let mut sockets: Vec<_> = paths.iter().flat_map(fs::canonicalize).collect();
    sockets.sort();
    sockets.dedup();
    sockets
}
