//! A private line between two processes of plyfs. It closes when either ends, however it ends.

#[cfg(target_os = "linux")]
mod descriptors;

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// It carries whole messages.
pub struct Channel(UnixStream);

impl Channel {
    #[cfg(target_os = "linux")]
    pub(crate) fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other)))
    }

    /// Waits while the other side does not read.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_vec(message)?;
        (&self.0).write_all(&[&text.len().to_ne_bytes(), text.as_slice()].concat())
    }

    /// `None` once the other side has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        self.receive_up_to(usize::MAX)
    }

    /// As [`receive`](Self::receive), from a side that is not trusted.
    pub fn receive_up_to<T: DeserializeOwned>(&self, longest: usize) -> io::Result<Option<T>> {
        let mut length = [0; size_of::<usize>()];
        match (&self.0).read_exact(&mut length) {
            Err(error) if is_hang_up(&error) => return Ok(None),
            read => read?,
        }
        let length = Some(usize::from_ne_bytes(length)).filter(|&length| length <= longest);
        let mut text = vec![0; length.ok_or(ErrorKind::InvalidData)?];
        (&self.0).read_exact(&mut text)?;
        Ok(Some(serde_json::from_slice(&text)?))
    }

    /// Tells the other side that nothing more will come.
    #[cfg(target_os = "linux")]
    pub(crate) fn hang_up(&self) -> io::Result<()> {
        self.0.shutdown(std::net::Shutdown::Write)
    }
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(stream)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::NotConnected
    )
}
