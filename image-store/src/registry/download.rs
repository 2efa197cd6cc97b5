//! Reading a blob from a registry, going on from the same byte when the connection breaks.

use std::io::{self, Cursor, ErrorKind, Read};

use reqwest::header::RANGE;
use reqwest::{Method, Response, StatusCode, Url};

use super::Registry;
use super::failure::Answer;
use super::retry::retrying;
use crate::oci::manifest::Descriptor;

pub(super) struct Download<'a> {
    registry: &'a Registry,
    url: Url,
    size: u64,
    /// The answer, and where in the blob its next chunk lies.
    body: Option<(Response, u64)>,
    received: u64,
    chunk: Cursor<Vec<u8>>,
}

impl<'a> Download<'a> {
    pub(super) fn new(registry: &'a Registry, blob: &Descriptor) -> Self {
        let (url, size) = (registry.blob_url(blob), blob.size);
        Self { registry, url, size, body: None, received: 0, chunk: Cursor::default() }
    }

    fn request(&self) -> Answer<(Response, u64)> {
        let Self { registry, url, received, .. } = self;
        let body = registry.wait(registry.client.send(Method::GET, url, &|request| {
            Ok(if *received > 0 {
                request.header(RANGE, format!("bytes={received}-"))
            } else {
                request
            })
        }))?;
        let start = if body.status() == StatusCode::PARTIAL_CONTENT { *received } else { 0 };
        Ok((body, start))
    }

    /// After a failure there is no body, so the next call asks anew.
    fn next_chunk(&mut self) -> Answer<Vec<u8>> {
        let (mut body, mut at) = self.body.take().map_or_else(|| self.request(), Ok)?;
        loop {
            let chunk = self.registry.wait(async { Ok(body.chunk().await?) })?;
            let chunk = chunk.ok_or(io::Error::from(ErrorKind::UnexpectedEof))?;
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
