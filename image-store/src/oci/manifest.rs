//! Manifests and indexes, in OCI's and Docker's forms, and the way through them to one image.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Platform;
use crate::error::{Context, refuse};
use crate::oci::go_json::{self, Keys, or_empty};
use crate::oci::{Config, Digest, Verified};

pub(crate) const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const GZIP_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
pub(crate) const TAG: &str = "org.opencontainers.image.ref.name";
pub(crate) const NAME: &str = "io.containerd.image.name";
pub(crate) const LARGEST_DOCUMENT: u64 = 32 << 20;
const MOST_DOCUMENTS: u32 = 100;
#[rustfmt::skip]
const KEYS: Keys = &[
    "config", "layers", "manifests", "mediaType", "digest", "size", "annotations", "artifactType",
    "platform", "os", "architecture", "variant",
];

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default, deserialize_with = "or_empty")]
    pub(crate) media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    #[serde(skip_serializing)]
    platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) annotations: BTreeMap<String, String>,
    #[serde(skip_serializing)]
    artifact_type: Option<String>,
}

/// A manifest, or else an index.
#[derive(Deserialize)]
pub(crate) struct Document {
    #[serde(skip)]
    pub(crate) bytes: Vec<u8>,
    config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(crate) layers: Vec<Descriptor>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(crate) manifests: Vec<Descriptor>,
}

/// The one image that was chosen.
pub(crate) struct Chosen {
    pub(crate) config: Config,
    pub(crate) layers: Vec<Descriptor>,
    #[cfg_attr(not(feature = "registry"), expect(dead_code, reason = "only a pull keeps it"))]
    pub(crate) manifest: Vec<u8>,
}

/// Where what descriptors name is to be had. Nothing is verified yet.
pub(crate) trait Blobs: Sync {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>>;

    fn manifest(&self, manifest: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        self.blob(manifest)
    }

    /// A file by its name, where there is such a thing.
    fn member(&self, _name: &str) -> io::Result<Box<dyn Read + '_>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Document {
    pub(crate) fn parse(bytes: &[u8]) -> io::Result<Self> {
        Ok(Self { bytes: bytes.into(), ..go_json::parse(bytes, KEYS)? })
    }
}

impl Descriptor {
    pub(crate) fn new(media_type: &str, (digest, size): (Digest, u64)) -> Self {
        let (platform, annotations, artifact_type) = Default::default();
        Self { media_type: media_type.into(), digest, size, platform, annotations, artifact_type }
    }

    pub(crate) fn of(media_type: &str, bytes: &[u8]) -> Self {
        Self::new(media_type, (Digest::of(bytes), bytes.len() as u64))
    }

    /// A layer as an OCI manifest names it, where Docker's has a type of its own.
    #[cfg(feature = "registry")]
    pub(crate) fn in_oci_terms(&self) -> Self {
        let compression = ["gzip", "zstd"].into_iter().find(|it| self.media_type.ends_with(it));
        let suffix = compression.map(|name| format!("+{name}")).unwrap_or_default();
        Self { media_type: GZIP_LAYER.replace("+gzip", &suffix), ..self.clone() }
    }

    /// Where an OCI layout has it.
    pub(crate) fn path(&self) -> String {
        format!("blobs/sha256/{}", self.digest.hex())
    }

    /// Not an attestation, a signature or some other file that an index lists.
    pub(crate) fn may_be_image(&self) -> bool {
        let kind = &self.media_type;
        (kind.is_empty() || kind.contains("manifest") || kind.contains("index"))
            && !self.annotations.contains_key("vnd.docker.reference.type")
            && self.platform.as_ref().is_none_or(|platform| platform.os != "unknown")
            && (self.artifact_type.as_ref()).is_none_or(|kind| {
                kind.is_empty() || kind == CONFIG || kind.contains("docker.container.image")
            })
    }

    fn read(&self, stream: io::Result<Box<dyn Read + '_>>) -> io::Result<Vec<u8>> {
        read_document(Verified::new(stream?, self.digest, self.size))
    }
}

pub(crate) fn read_document(stream: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match stream.take(LARGEST_DOCUMENT + 1).read_to_end(&mut bytes)? as u64 > LARGEST_DOCUMENT {
        true => Err(refuse(format_args!("plyfs takes at most {LARGEST_DOCUMENT} bytes of JSON"))),
        false => Ok(bytes),
    }
}

pub(crate) fn write(config: &Descriptor, layers: &[&Descriptor]) -> Vec<u8> {
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
    manifest.to_string().into()
}

/// The image that `top` offers for the platform.
pub(crate) fn choose(
    blobs: &dyn Blobs,
    top: Document,
    asked: Option<&Platform>,
) -> io::Result<Chosen> {
    let wanted = asked.cloned().unwrap_or_else(Platform::native);
    let mut search = Search { blobs, wanted, others: BTreeSet::new(), documents: 0 };
    search.visit(top, asked.is_none())?.ok_or_else(|| match Vec::from_iter(search.others) {
        others if others.is_empty() => refuse("it holds no OCI or Docker schema 2 image"),
        others => refuse(format_args!(
            "it has no image for {}; choose with --platform from {}",
            search.wanted,
            others.join(", ")
        )),
    })
}

struct Search<'a> {
    blobs: &'a dyn Blobs,
    wanted: Platform,
    others: BTreeSet<String>,
    documents: u32,
}

impl Search<'_> {
    /// With `any`, there has been no choice so far, and an only image is taken whatever it is for.
    fn visit(&mut self, at: Document, any: bool) -> io::Result<Option<Chosen>> {
        if let Some(config) = at.config {
            let config = (config.read(self.blobs.blob(&config)).and_then(Config::parse))
                .about(format_args!("configuration {}", config.digest))?;
            let suits = self.distance(&config.platform, any).is_some();
            return Ok(suits.then_some(Chosen { config, layers: at.layers, manifest: at.bytes }));
        }
        let offers: Vec<_> = at.manifests.into_iter().filter(Descriptor::may_be_image).collect();
        let any = any && offers.len() == 1;
        let rank = |offer: Descriptor| match &offer.platform {
            Some(platform) => Some((self.distance(platform, any)?, offer)),
            None => Some((u32::MAX, offer)),
        };
        let mut offers: Vec<_> = offers.into_iter().filter_map(rank).collect();
        offers.sort_by_key(|&(distance, _)| distance);
        for (_, offer) in offers {
            self.documents += 1;
            if self.documents > MOST_DOCUMENTS {
                return Err(refuse(format_args!("plyfs reads at most {MOST_DOCUMENTS} manifests")));
            }
            let document = (offer.read(self.blobs.manifest(&offer)))
                .and_then(|bytes| Document::parse(&bytes))
                .about(format_args!("manifest {}", offer.digest))?;
            // An index's word on the platform counts for more than the configuration's.
            if let Some(found) = self.visit(document, any || offer.platform.is_some())? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn distance(&mut self, offered: &Platform, any: bool) -> Option<u32> {
        self.others.insert(offered.to_string());
        self.wanted.distance(offered).or(any.then_some(0))
    }
}
