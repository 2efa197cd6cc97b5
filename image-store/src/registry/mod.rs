//! Pulling from and pushing to registries, behind blocking calls.

mod credentials;
mod download;
mod retry;

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::stream;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, Result as Answer};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::header::HeaderValue;
use tempfile::NamedTempFile;
use tokio::runtime::{self, Runtime};
use tokio::time::timeout;

use self::download::Download;
use self::retry::{PATIENCE, explain, retrying, silent};
use crate::Transfer;
use crate::destination::Destination;
use crate::manifest::{self, Blobs, Descriptor, Document};
use crate::support::{Context, refuse};

const ACCEPTED: [&str; 4] = [
    manifest::INDEX,
    manifest::MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

pub(crate) struct Registry {
    client: Client,
    image: Reference,
    auth: RegistryAuth,
    scratch: PathBuf,
    runtime: Runtime,
}

impl Registry {
    /// Also gives the manifest or index that `reference` names.
    pub(crate) fn to_pull(reference: &Path, how: &Transfer<'_>) -> io::Result<(Self, Document)> {
        let registry = Self::connect(reference, RegistryOperation::Pull, PathBuf::new(), how)?;
        let top = serde_json::from_slice(&registry.pull_manifest(&registry.image)?);
        Ok((registry, top.about("its manifest")?))
    }

    pub(crate) fn to_push(
        reference: &Path,
        scratch: &Path,
        how: &Transfer<'_>,
    ) -> io::Result<Self> {
        if reference.to_string_lossy().contains('@') {
            return Err(refuse("push to a tag, not to a digest"));
        }
        Self::connect(reference, RegistryOperation::Push, scratch.into(), how)
    }

    fn connect(
        reference: &Path,
        purpose: RegistryOperation,
        scratch: PathBuf,
        how: &Transfer<'_>,
    ) -> io::Result<Self> {
        let image: Reference = reference.to_string_lossy().parse().map_err(|error| {
            refuse(format_args!("{error}; write it as docker://[HOST[:PORT]/]name[:TAG|@DIGEST]"))
        })?;
        // It fails only if the program has chosen a provider, which then serves.
        #[allow(deprecated, reason = "ring has no post-quantum exchange, but builds anywhere")]
        drop(rustls::crypto::ring::default_provider().install_default());
        // oci-client would panic over this.
        reqwest::Client::builder().build().map_err(|error| explain(error.into())).about(
            "cannot set up TLS; install ca-certificates, or point SSL_CERT_FILE at a certificate",
        )?;
        let client = |protocol| {
            let config = ClientConfig {
                protocol,
                accept_invalid_certificates: how.insecure,
                extra_root_certificates: credentials::authorities(image.registry())?,
                // Registries disagree about chunks.
                use_monolithic_push: true,
                connect_timeout: Some(PATIENCE / 4),
                user_agent: concat!("plyfs/", env!("CARGO_PKG_VERSION")),
                ..ClientConfig::default()
            };
            Client::try_from(config).map_err(explain)
        };
        let mut registry = Self {
            client: client(ClientProtocol::Https)?,
            auth: credentials::find(&image, how.auth_file.as_deref())?,
            image: image.clone(),
            scratch,
            runtime: runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?,
        };
        let sign_in = |to: &Self| to.wait(to.client.auth(&to.image, &to.auth, purpose));
        if how.insecure && matches!(sign_in(&registry), Err(Failure::RequestError(_))) {
            registry.client = client(ClientProtocol::Http)?;
        }
        retrying(|| sign_in(&registry)).map(|_| registry)
    }

    fn wait<T>(&self, request: impl Future<Output = Answer<T>>) -> Answer<T> {
        self.runtime.block_on(async { timeout(PATIENCE, request).await.map_err(|_| silent())? })
    }

    /// oci-client checks the digest, if `image` has one.
    fn pull_manifest(&self, image: &Reference) -> io::Result<Vec<u8>> {
        let pull = || self.wait(self.client.pull_manifest_raw(image, &self.auth, &ACCEPTED));
        Ok(retrying(pull)?.0.into())
    }

    /// Takes as long as it needs, while bytes keep going.
    fn upload(&self, blob: &Descriptor, file: File, progress: &mut dyn Write) -> Answer<()> {
        const CHUNK: u64 = 1 << 18;
        const TICK: Duration = Duration::from_millis(100);
        let unreported = Arc::new(AtomicU64::new(0));
        let (sent, digest) = (unreported.clone(), blob.digest.to_string());
        let chunks = stream::iter(std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            match (&file).take(CHUNK).read_to_end(&mut chunk) {
                Ok(0) => None,
                Ok(count) => {
                    Some(Ok(chunk.into())).inspect(|_| _ = sent.fetch_add(count as u64, Relaxed))
                }
                Err(error) => Some(Err(error.into())),
            }
        }));
        self.runtime.block_on(async {
            let push = self.client.push_blob_stream(&self.image, chunks, &digest, Some(blob.size));
            let (mut push, mut last_sent) = (pin!(push), Instant::now());
            // A registry may check a large blob for minutes before it answers.
            while last_sent.elapsed() < 5 * PATIENCE {
                if let Ok(answer) = timeout(TICK, &mut push).await {
                    return answer.map(drop);
                }
                if io::copy(&mut io::repeat(0).take(unreported.swap(0, Relaxed)), progress)? > 0 {
                    last_sent = Instant::now();
                }
            }
            Err(silent())
        })
    }
}

impl Blobs for Registry {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(Download::new(self, blob)))
    }

    fn manifest(&self, manifest: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        let image = self.image.clone_with_digest(manifest.digest.into());
        Ok(Box::new(Cursor::new(self.pull_manifest(&image)?)))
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
        let digest = blob.digest.to_string();
        // Some refuse the question about a new repository. The upload tells what is wrong.
        retrying(|| match self.wait(self.client.blob_exists(&self.image, &digest)) {
            Ok(true) => Ok(()),
            _ => self.upload(blob, file.reopen()?, progress),
        })
    }

    fn add_manifest(&self, bytes: &[u8]) -> io::Result<()> {
        let kind = || HeaderValue::from_static(manifest::MANIFEST);
        retrying(|| self.wait(self.client.push_manifest_raw(&self.image, bytes.to_vec(), kind())))
            .map(drop)
    }
}
