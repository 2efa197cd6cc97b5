//! Pulling and pushing by the OCI distribution specification, behind blocking calls.

mod client;
mod conf;
mod credentials;
mod download;
mod failure;
mod helper;
mod proxy;
mod ranges;
mod reference;
mod retry;
mod sign_in;
mod tls;

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::stream;
use reqwest::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, RequestBuilder, StatusCode, Url};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::runtime::{self, Runtime};
use tokio::time::timeout;

use self::client::{Client, location, start_of};
pub(crate) use self::conf::Conf;
use self::conf::Place;
use self::download::Download;
use self::failure::{Answer, Failure, PATIENCE};
pub(crate) use self::ranges::Setback;
pub(crate) use self::reference::Reference;
use self::retry::retrying;
use self::sign_in::Scopes;
use crate::Transfer;
use crate::destination::Destination;
use crate::error::{Context, refuse};
use crate::oci::Digest;
use crate::oci::manifest::{self, Blobs, Descriptor, Document, LARGEST_DOCUMENT, read_document};

const ACCEPTED: [&str; 4] = [
    manifest::INDEX,
    manifest::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

pub(crate) struct Registry {
    client: Client,
    image: Reference,
    scratch: PathBuf,
    runtime: Runtime,
    /// How long it may say nothing.
    patience: Duration,
}

impl Registry {
    /// The first registry or mirror that has one of `images`, with the manifest or index that it gave.
    pub(crate) fn to_pull(
        conf: &Conf,
        images: &[Reference],
        how: &Transfer<'_>,
    ) -> io::Result<(Self, Document)> {
        let places = images.iter().map(|image| conf.sources(image));
        let mut places = places.collect::<io::Result<Vec<_>>>()?.into_iter().flatten().peekable();
        let mut failures = Vec::new();
        while let Some(place) = places.next() {
            let (name, is_last) = (place.image.whole(), places.peek().is_none());
            let found = Self::connect(place, "pull", is_last, how).and_then(Self::with_top);
            match found {
                Err(error) if is_last && failures.is_empty() => return Err(error),
                Err(error) => failures.push(format!("\n  {name}: {error}")),
                found => return found,
            }
        }
        Err(io::Error::other(format!("no registry gave it:{}", failures.concat())))
    }

    fn with_top(self) -> io::Result<(Self, Document)> {
        let top = self.pull_manifest(&self.image.version())?;
        if let Some(stated) = self.image.digest {
            Digest::of(&top).expect(stated, "digest").about("its manifest")?;
        }
        Ok((self, Document::parse(&top).about("its manifest")?))
    }

    pub(crate) fn to_push(
        conf: &Conf,
        image: Reference,
        scratch: &Path,
        how: &Transfer<'_>,
    ) -> io::Result<Self> {
        if image.digest.is_some() {
            return Err(refuse("push to a tag, not to a digest"));
        }
        Ok(Self {
            scratch: scratch.into(),
            ..Self::connect(conf.place(image), "pull,push", true, how)?
        })
    }

    /// Unless it is the `last_resort`, a registry that is down gets no second try.
    fn connect(
        place: Place,
        actions: &str,
        last_resort: bool,
        how: &Transfer<'_>,
    ) -> io::Result<Self> {
        let Place { image, insecure, blocked_by } = place;
        if let Some(file) = blocked_by {
            let name = image.without_version();
            return Err(refuse(format_args!("{name} is blocked in {file:?}")));
        }
        let insecure = how.insecure || insecure && !how.always_verify;
        let home = |scheme| {
            let url = format!("{scheme}://{}/v2/", image.server());
            Url::parse(&url)
                .map_err(|error| refuse(format_args!("{error}; write the registry as HOST[:PORT]")))
        };
        let (secure, plain) = (home("https")?, home("http")?);
        let client = Client::new(
            secure.clone(),
            Scopes::of(&image.repository, actions),
            credentials::find(&image, how)?,
            tls::config(&image.registry, insecure)?,
            insecure,
        )?;
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let patience = how.patience.unwrap_or(PATIENCE);
        let mut registry = Self { client, image, scratch: PathBuf::new(), runtime, patience };
        let mut greet = || registry.greet(&secure, insecure.then_some(&plain));
        if last_resort { retrying(greet) } else { greet().map_err(Failure::explain) }?;
        Ok(registry)
    }

    /// `HOST/NAME`
    pub(crate) fn repository(&self) -> String {
        self.image.without_version()
    }

    /// The same, with the tag or the digest.
    pub(crate) fn reference(&self) -> String {
        self.image.whole()
    }

    /// Settles where the registry is, and signs in. TLS is tried first each time.
    fn greet(&mut self, secure: &Url, plain: Option<&Url>) -> Answer<()> {
        let ping = |home: &Url| self.wait(self.client.ping(home)).map(|it| (home.clone(), it));
        let (home, answer) = match (ping(secure), plain) {
            (Err(failure @ Failure::Request(..)), Some(plain)) => match ping(plain)? {
                // This is what a TLS server says to plain HTTP.
                (_, answer) if answer.status() == StatusCode::BAD_REQUEST => return Err(failure),
                found => found,
            },
            (found, _) => found?,
        };
        self.client.home = home;
        self.wait(self.client.greet(answer))
    }

    fn url(&self, kind: &str, name: &str) -> Url {
        let mut url = self.client.home.clone();
        url.set_path(&format!("/v2/{}/{kind}/{name}", self.image.repository));
        url
    }

    fn blob_url(&self, blob: &Descriptor) -> Url {
        self.url("blobs", &blob.digest.to_string())
    }

    fn wait<T>(&self, request: impl Future<Output = Answer<T>>) -> Answer<T> {
        let limited =
            async { timeout(self.patience, request).await.map_err(|_| Failure::silence())? };
        self.runtime.block_on(limited)
    }

    fn pull_manifest(&self, name: &str) -> io::Result<Vec<u8>> {
        let url = self.url("manifests", name);
        let fill = |request: RequestBuilder| Ok(request.header(ACCEPT, ACCEPTED.join(", ")));
        let pull = async || {
            start_of(self.client.send(Method::GET, &url, &fill).await?, LARGEST_DOCUMENT).await
        };
        read_document(&retrying(|| self.wait(pull()))?[..])
    }

    /// Whether the repository has `blob`.
    pub(crate) fn has(&self, blob: &Descriptor) -> io::Result<bool> {
        let url = self.blob_url(blob);
        retrying(|| match self.wait(self.client.send(Method::HEAD, &url, &Ok)) {
            // Some refuse the question about a new repository. The upload tells what is wrong.
            Err(failure @ Failure::Status(..)) if !failure.may_pass() => Ok(false),
            answer => answer.map(|_| true),
        })
    }

    /// Asks the registry to take `blob` from the repository `HOST/NAME`, and tells whether it did.
    /// Whatever keeps it from that, an upload is the way out, and reports a fault that lasts.
    pub(crate) fn mount(&self, blob: &Descriptor, from: &str) -> bool {
        let from = from.split_once('/').filter(|(host, _)| *host == self.image.registry);
        let Some((_, from)) = from.filter(|(_, from)| *from != self.image.repository) else {
            return false;
        };
        let mut url = self.url("blobs", "uploads/");
        url.query_pairs_mut()
            .append_pair("mount", &blob.digest.to_string())
            .append_pair("from", from);
        let answer = self.wait(async {
            self.client.also_pull_from(from).await?;
            self.client.send(Method::POST, &url, &without_body).await
        });
        answer.is_ok_and(|answer| answer.status() == StatusCode::CREATED)
    }

    pub(crate) fn send(
        &self,
        blob: &Descriptor,
        file: PathBuf,
        progress: &mut dyn Write,
    ) -> io::Result<()> {
        retrying(|| self.upload(blob, &file, progress))
    }

    /// In one piece, since registries disagree about chunks. It takes as long as it needs, while
    /// bytes keep going.
    fn upload(&self, blob: &Descriptor, file: &Path, progress: &mut dyn Write) -> Answer<()> {
        const TICK: Duration = Duration::from_millis(100);
        let begun = self.wait(self.client.send(
            Method::POST,
            &self.url("blobs", "uploads/"),
            &without_body,
        ))?;
        let mut url = location(&begun)?;
        url.query_pairs_mut().append_pair("digest", &blob.digest.to_string());
        let unreported = Arc::new(AtomicU64::new(0));
        let fill = |request: RequestBuilder| {
            let request = request.header(CONTENT_TYPE, "application/octet-stream");
            let body = counted_body(File::open(file)?, unreported.clone());
            Ok(request.header(CONTENT_LENGTH, blob.size).body(body))
        };
        self.runtime.block_on(async {
            let mut push = pin!(self.client.send(Method::PUT, &url, &fill));
            let mut last_sent = Instant::now();
            // A registry may check a large blob for minutes before it answers.
            while last_sent.elapsed() < 5 * PATIENCE {
                if let Ok(answer) = timeout(TICK, &mut push).await {
                    return answer.map(drop);
                }
                if io::copy(&mut io::repeat(0).take(unreported.swap(0, Relaxed)), progress)? > 0 {
                    last_sent = Instant::now();
                }
            }
            Err(Failure::silence())
        })
    }
}

fn without_body(request: RequestBuilder) -> io::Result<RequestBuilder> {
    Ok(request.header(CONTENT_LENGTH, 0))
}

fn counted_body(mut data: impl Read + Send + 'static, sent: Arc<AtomicU64>) -> Body {
    const CHUNK: u64 = 1 << 18;
    Body::wrap_stream(stream::iter(std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        let read = data.by_ref().take(CHUNK).read_to_end(&mut chunk);
        sent.fetch_add(chunk.len() as u64, Relaxed);
        read.map(|count| (count > 0).then_some(chunk)).transpose()
    })))
}

impl Blobs for Registry {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::new(self, blob)))
    }

    fn manifest(&self, manifest: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(Cursor::new(self.pull_manifest(&manifest.digest.to_string())?)))
    }
}

impl Destination for Registry {
    fn scratch(&self) -> &Path {
        &self.scratch
    }

    fn add_blob(
        &self,
        blob: &Descriptor,
        file: NamedTempFile,
        progress: &mut dyn Write,
    ) -> io::Result<()> {
        if self.has(blob)? { Ok(()) } else { self.send(blob, file.path().into(), progress) }
    }

    fn add_manifest(&self, bytes: &[u8]) -> io::Result<()> {
        let url = self.url("manifests", &self.image.version());
        // One that was pulled may be Docker's.
        let fields: Value = serde_json::from_slice(bytes).unwrap_or_default();
        let kind = ACCEPTED.into_iter().find(|&kind| fields["mediaType"] == kind);
        let kind = kind.unwrap_or(manifest::MANIFEST);
        let fill =
            |request: RequestBuilder| Ok(request.header(CONTENT_TYPE, kind).body(bytes.to_vec()));
        retrying(|| self.wait(self.client.send(Method::PUT, &url, &fill))).map(drop)
    }
}
