//! The error of every filesystem operation: an errno, and a cause where the errno says too little.

use std::{fmt, io};

use rustix::io::Errno;

/// The result of a filesystem operation.
pub type Result<T> = std::result::Result<T, Error>;

/// A failed filesystem operation.
#[derive(Clone, Debug)]
pub struct Error {
    errno: Errno,
    cause: Option<Box<str>>,
}

impl Error {
    /// The errno that a program should see.
    pub fn errno(&self) -> i32 {
        self.errno.raw_os_error()
    }

    /// What an operator should be told. Everyday errors such as a missing name have no cause.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    #[doc(hidden)]
    pub fn because(errno: Errno, cause: impl Into<Box<str>>) -> Self {
        let cause = Some(cause.into());
        Self { errno, cause }
    }

    #[doc(hidden)]
    pub fn is(&self, errno: Errno) -> bool {
        self.errno == errno
    }

    /// Whether the layers themselves forbid the entry, so that asking again changes nothing.
    #[doc(hidden)]
    pub fn is_refusal(&self) -> bool {
        [Errno::PERM, Errno::ACCESS, Errno::INVAL, Errno::LOOP].contains(&self.errno)
    }

    /// Puts what was being done in front of the cause.
    #[doc(hidden)]
    pub fn during(self, action: impl fmt::Display) -> Self {
        match &self.cause {
            Some(cause) => Self::because(self.errno, format!("{action}: {cause}")),
            None => Self::because(self.errno, action.to_string()),
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(errno) => errno.into(),
            None => Self::because(Errno::IO, error.to_string()),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let plain = io::Error::from(error.errno);
        match error.cause {
            Some(_) => io::Error::new(plain.kind(), error),
            None => plain,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => write!(f, "{cause}: {}", self.errno),
            None => self.errno.fmt(f),
        }
    }
}

impl std::error::Error for Error {}
