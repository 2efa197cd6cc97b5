//! Reading a blob from a registry, going on from the same byte when the connection breaks.

use std::io::{self, Cursor, ErrorKind, Read};

use futures_util::StreamExt;
use oci_client::client::{BlobResponse, SizedStream};
use oci_client::errors::Result as Answer;

use super::Registry;
use super::retry::retrying;
use crate::manifest::Descriptor;

pub(super) struct Download<'a> {
    registry: &'a Registry,
    digest: String,
    size: u64,
    /// The answer, and where in the blob its next chunk lies.
    body: Option<(SizedStream, u64)>,
    received: u64,
    chunk: Cursor<Vec<u8>>,
}

impl<'a> Download<'a> {
    pub(super) fn new(registry: &'a Registry, blob: &Descriptor) -> Self {
        let (digest, size) = (blob.digest.into(), blob.size);
        Self { registry, digest, size, body: None, received: 0, chunk: Cursor::default() }
    }

    fn request(&self) -> Answer<(SizedStream, u64)> {
        let (Registry { client, image, .. }, digest) = (self.registry, self.digest.as_str());
        if self.received == 0 {
            return Ok((self.registry.wait(client.pull_blob_stream(image, digest))?, 0));
        }
        let rest = client.pull_blob_stream_partial(image, digest, self.received, None);
        Ok(match self.registry.wait(rest)? {
            BlobResponse::Partial(body) => (body, self.received),
            BlobResponse::Full(body) => (body, 0),
        })
    }

    /// After a failure there is no body, so the next call asks anew.
    fn next_chunk(&mut self) -> Answer<Vec<u8>> {
        let (mut body, mut at) = self.body.take().map_or_else(|| self.request(), Ok)?;
        loop {
            let chunk = self.registry.wait(async { Ok(body.stream.next().await) })?;
            let chunk = (chunk.unwrap_or_else(|| Err(ErrorKind::UnexpectedEof.into())))
                .map_err(|error| io::Error::new(ErrorKind::ConnectionAborted, error))?;
            let known = (self.received - at) as usize;
            at += chunk.len() as u64;
            if at > self.received {
                (self.body, self.received) = (Some((body, at)), at);
                return Ok(chunk[known..].to_vec());
            }
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_used_up = self.chunk.position() == self.chunk.get_ref().len() as u64;
        if is_used_up && self.received < self.size {
            self.chunk = Cursor::new(retrying(|| self.next_chunk())?);
        }
        self.chunk.read(buffer)
    }
}
