//! Errors, with the codes on which containerd acts.
//!
//! No I/O error becomes `NotFound` by itself, since containerd would take the snapshot for gone.

use std::fmt::Display;

use tonic::{Code, Status};

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub(crate) struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    pub(crate) fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Code::Unknown, format_args!("{error:#}"))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(error.code, error.message)
    }
}
