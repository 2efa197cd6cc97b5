//! The way into a view that another process serves.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use crate::Channel;

/// What a command needs in order to [join](crate::Sandbox::join) a shared view.
pub struct Entrance {
    pub(crate) mountpoint: PathBuf,
    /// The command can reach this socket of the server.
    pub(crate) socket: PathBuf,
    /// Those in which the view is mounted, if not in ours.
    #[cfg_attr(target_os = "macos", expect(dead_code, reason = "there are none"))]
    pub(crate) namespaces: Vec<OwnedFd>,
}

impl Entrance {
    /// Tells a command where it has the server's socket.
    pub const SOCKET_VARIABLE: &str = "PLYFS_WORKSPACE_SOCKET";

    /// Takes what [`admit`](crate::SharedView::admit) has sent.
    pub fn receive(server: &Channel, mountpoint: PathBuf, socket: PathBuf) -> io::Result<Self> {
        let namespaces = match server.receive()?.ok_or(io::ErrorKind::UnexpectedEof)? {
            #[cfg(target_os = "linux")]
            1_usize.. => server.receive_descriptors()?,
            0_usize => Vec::new(),
            #[cfg(not(target_os = "linux"))]
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok(Self { mountpoint, socket, namespaces })
    }
}
