//! A private socket, for a VMM or containerd to connect to.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fchmod};
use rustix::net::sockopt::{socket_acceptconn, socket_domain};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A listening socket. Its file, if it made one, goes when it is dropped.
pub struct Socket {
    listener: UnixListener,
    path: Option<PathBuf>,
}

impl Socket {
    /// Listens on `path`, for this user alone. It replaces a socket that nobody listens on.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let address = SocketAddrUnix::new(path)
            .map_err(|_| io::Error::other("a socket's path has at most 107 bytes"))?;
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // The file takes its mode from the socket.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        if let Ok(existing) = path.symlink_metadata() {
            if !existing.file_type().is_socket() {
                return Err(io::Error::other("it exists and is no socket; choose another path"));
            }
            // A listener of another type refuses this without noticing. A stream would be taken
            // for its client.
            let probe = UnixDatagram::unbound()?.connect(path);
            if !probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
                return Err(io::Error::other("another program listens there; choose another path"));
            }
            std::fs::remove_file(path)?;
        }
        net::bind(&socket, &address)?;
        let socket = Self { listener: socket.into(), path: Some(path.into()) };
        net::listen(&socket.listener, libc::SOMAXCONN)?;
        Ok(socket)
    }

    /// Takes a socket that another program has made.
    pub fn adopt(socket: OwnedFd) -> io::Result<Self> {
        if socket_domain(&socket) != Ok(AddressFamily::UNIX) || !socket_acceptconn(&socket)? {
            return Err(io::Error::other("it is no listening Unix socket"));
        }
        Ok(Self { listener: socket.into(), path: None })
    }

    /// The socket itself.
    pub fn listener(&self) -> &UnixListener {
        &self.listener
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.path.as_ref().map(std::fs::remove_file) {
            tracing::warn!("cannot remove the socket: {error}");
        }
    }
}
