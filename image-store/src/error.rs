//! Errors with their circumstances.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

pub(crate) fn refuse(cause: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.to_string())
}

pub(crate) trait Context<T> {
    /// Says what the error is about.
    fn about(self, subject: impl Display) -> io::Result<T>;
    fn at(self, path: &Path) -> io::Result<T>;
    /// `None` if the error is that there is no such thing.
    fn if_there(self) -> io::Result<Option<T>>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn about(self, subject: impl Display) -> io::Result<T> {
        let blame = |error: io::Error| io::Error::new(error.kind(), format!("{subject}: {error}"));
        self.map_err(Into::into).map_err(blame)
    }

    fn at(self, path: &Path) -> io::Result<T> {
        self.about(format_args!("{path:?}"))
    }

    fn if_there(self) -> io::Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}
