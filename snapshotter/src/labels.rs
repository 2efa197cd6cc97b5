//! The labels and keys by which containerd says what a snapshot is for.

use tonic::Code;

use crate::error::{Error, Result};
use crate::folder::Owner;
use crate::record::Record;

const CHAIN_ID: &str = "containerd.io/snapshot.ref";
const IMAGE: &str = "containerd.io/snapshot/cri.image-ref";
const MANIFEST: &str = "containerd.io/snapshot/cri.manifest-digest";
const USER_MAP: &str = "containerd.io/snapshot/uidmapping";
const GROUP_MAP: &str = "containerd.io/snapshot/gidmapping";

impl Record {
    /// The chain ID of the layer that containerd wants to unpack here.
    pub(crate) fn chain_id(&self) -> Option<&str> {
        self.labels.get(CHAIN_ID).map(String::as_str)
    }

    /// That layer's image, by its digest, since a tag may have moved since containerd read it.
    pub(crate) fn image_reference(&self) -> Option<String> {
        let (image, manifest) = (self.labels.get(IMAGE)?, self.labels.get(MANIFEST)?);
        let name = image.split('@').next()?;
        let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        Some(format!("{}@{manifest}", tagged.map_or(name, |(repository, _)| repository)))
    }

    /// Whether it is to become a layer of an image. Keys are `NAMESPACE/NUMBER/KEY`.
    pub(crate) fn is_for_unpacking(&self) -> bool {
        let key = self.name.splitn(3, '/').last().unwrap_or_default();
        self.chain_id().is_some() || key.starts_with("extract-")
    }

    /// The host's ids for the root of a container that has a user namespace.
    pub(crate) fn mapped_root(&self) -> Result<Option<Owner>> {
        let root_in = |label| {
            let map = self.labels.get(label)?;
            let outside = |range: &str| range.strip_prefix("0:")?.split_once(':')?.0.parse().ok();
            Some(map.split(',').find_map(outside).ok_or_else(|| {
                let message = format!("the label {label} needs a range 0:ID:COUNT, not {map:?}");
                Error::new(Code::InvalidArgument, message)
            }))
        };
        Ok(match (root_in(USER_MAP).transpose()?, root_in(GROUP_MAP).transpose()?) {
            (None, None) => None,
            (user, group) => Some((user.unwrap_or(0), group.unwrap_or(0))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Kind;

    fn labelled(labels: [(&str, &str); 2]) -> Record {
        Record::new(Kind::Active, "key", "", labels.map(|(k, v)| (k.into(), v.into())).into())
    }

    #[test]
    fn an_image_is_named_by_its_manifest_alone() {
        for image in ["h:5/a", "h:5/a:tag", "h:5/a@sha256:index", "h:5/a:tag@sha256:index"] {
            let reference = labelled([(IMAGE, image), (MANIFEST, "sha256:m")]).image_reference();
            assert_eq!(reference.unwrap(), "h:5/a@sha256:m");
        }
        assert_eq!(labelled([(IMAGE, "h/a"), (CHAIN_ID, "sha256:c")]).image_reference(), None);
    }

    #[test]
    fn the_root_is_found_in_any_range() {
        let root = |users| labelled([(USER_MAP, users), (GROUP_MAP, "0:7:1")]).mapped_root();
        assert_eq!(root("1:100:9,0:5:1").unwrap(), Some((5, 7)));
        assert_eq!(root("1:100:9").unwrap_err().code, Code::InvalidArgument);
    }
}
