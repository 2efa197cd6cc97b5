//! Asking for parts of a blob. Nothing that comes is trusted.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::{Method, Response, StatusCode};

use super::failure::{Answer, Failure};
use super::retry::retrying;
use super::{Conf, Reference, Registry};
use crate::Transfer;
use crate::oci::manifest::Descriptor;

/// A failed request, for a caller that decides itself when to try again.
pub(crate) struct Setback {
    pub(crate) error: io::Error,
    /// What the registry asks for.
    pub(crate) pause: Option<Duration>,
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        let pause = if let Failure::Status(_, _, pause) = failure { pause } else { None };
        Self { error: failure.explain(), pause }
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self { error, pause: None }
    }
}

/// An answer whose bytes are still coming.
pub(crate) struct Stream<'a> {
    registry: &'a Registry,
    body: Response,
    /// What is still to come. That is the whole blob if the registry ignores ranges.
    pub(crate) left: Range<u64>,
}

impl Registry {
    /// Connects to the registry of `reference` itself, and tries only once.
    pub(crate) fn at(reference: &str, how: &Transfer<'_>) -> io::Result<Self> {
        Self::connect(Conf::read()?.place(Reference::hosted(reference)?), "pull", false, how)
    }

    /// Whether any certificate will do.
    pub(crate) fn is_insecure(&self) -> bool {
        self.client.insecure
    }

    /// Asks once. `range` must not be empty.
    pub(crate) fn stream(
        &self,
        blob: &Descriptor,
        range: Range<u64>,
    ) -> Result<Stream<'_>, Setback> {
        Ok(self.request_range(blob, range)?)
    }

    /// All of `range`, with the usual retries. Fails at once if the registry ignores ranges.
    pub(crate) fn read_range(&self, blob: &Descriptor, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        retrying(|| {
            let rest = range.start + bytes.len() as u64..range.end;
            let mut stream = self.request_range(blob, rest.clone())?;
            if stream.left != rest {
                return Err(io::Error::other("the registry ignores range requests").into());
            }
            while let Some(piece) = stream.next_piece()? {
                bytes.extend(piece);
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    fn request_range(&self, blob: &Descriptor, range: Range<u64>) -> Answer<Stream<'_>> {
        let (url, span) = (self.blob_url(blob), format!("{}-{}", range.start, range.end - 1));
        let body = self.wait(self.client.send(Method::GET, &url, &|request| {
            Ok(request.header(RANGE, format!("bytes={span}")))
        }))?;
        if body.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(Stream { registry: self, body, left: 0..blob.size });
        }
        let given = body.headers().get(CONTENT_RANGE).and_then(|it| it.to_str().ok());
        // One that ends early is like one that is cut short.
        match given.is_some_and(|given| given.starts_with(&format!("bytes {}-", range.start))) {
            true => Ok(Stream { registry: self, body, left: range }),
            false => {
                Err(io::Error::other("the registry sends another range than it was asked for")
                    .into())
            }
        }
    }
}

impl Stream<'_> {
    /// The bytes at the start of [`left`](Self::left), or `None` at its end.
    pub(crate) fn take(&mut self) -> Result<Option<Vec<u8>>, Setback> {
        Ok(self.next_piece()?)
    }

    fn next_piece(&mut self) -> Answer<Option<Vec<u8>>> {
        if self.left.is_empty() {
            return Ok(None);
        }
        let piece = self.registry.wait(async { Ok(self.body.chunk().await?) })?;
        let short =
            || io::Error::new(ErrorKind::UnexpectedEof, "the registry's answer is cut short");
        let mut piece = Vec::from(piece.ok_or_else(short)?);
        piece.truncate((self.left.end - self.left.start).min(piece.len() as u64) as usize);
        self.left.start += piece.len() as u64;
        Ok(Some(piece))
    }
}
