//! OCI layouts, written and read without any of plyfs's code.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const NAME: &str = "org.opencontainers.image.ref.name";

/// Every other layer is compressed.
pub(crate) fn write(layout: &Path, tag: &str, tars: &[Vec<u8>]) -> Result<()> {
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let add = |kind: &str, bytes: &[u8]| {
        let (digest, size) = (digest(bytes)?, bytes.len());
        let kind = format!("application/vnd.oci.image.{kind}");
        let descriptor = json!({"mediaType": kind, "digest": digest, "size": size});
        fs::write(blob(layout, &descriptor)?, bytes)?;
        anyhow::Ok(descriptor)
    };
    let (mut layers, mut diff_ids) = (Vec::new(), Vec::new());
    for tar in tars {
        diff_ids.push(digest(&tar[..])?);
        layers.push(if layers.len() % 2 == 0 {
            let mut packed = Vec::new();
            flate2::read::GzEncoder::new(&tar[..], flate2::Compression::fast())
                .read_to_end(&mut packed)?;
            add("layer.v1.tar+gzip", &packed)?
        } else {
            add("layer.v1.tar", tar)?
        });
    }
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    let config =
        json!({"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs});
    let config = add("config.v1+json", config.to_string().as_bytes())?;
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
    let mut manifest = add("manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["annotations"] = json!({NAME: tag});
    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    fs::write(layout.join("index.json"), index.to_string())?;
    Ok(fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?)
}

/// The digest of each layer's tar, from its bytes rather than from what the image claims.
pub(crate) fn tar_digests(layout: &Path, tag: &str) -> Result<Vec<String>> {
    let parse = |path: PathBuf| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(path)?)?);
    let index = parse(layout.join("index.json"))?;
    let mut manifests = index["manifests"].as_array().into_iter().flatten();
    let tagged = manifests.find(|manifest| manifest["annotations"][NAME] == tag);
    let manifest = parse(blob(layout, tagged.context("the layout lacks the tag")?)?)?;
    let layers = manifest["layers"].as_array().context("the manifest has no layers")?;
    let of_layer = |layer: &Value| {
        let file = fs::File::open(blob(layout, layer)?)?;
        match layer["mediaType"].as_str().unwrap_or_default() {
            kind if kind.ends_with("gzip") => digest(flate2::read::MultiGzDecoder::new(file)),
            kind if kind.ends_with("zstd") => digest(zstd::Decoder::new(file)?),
            _ => digest(file),
        }
    };
    layers.iter().map(of_layer).collect()
}

fn digest(mut bytes: impl Read) -> Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut bytes, &mut hash)?;
    Ok(format!("sha256:{:x}", hash.finalize()))
}

fn blob(layout: &Path, descriptor: &Value) -> Result<PathBuf> {
    let digest = descriptor["digest"].as_str().context("a descriptor has no digest")?;
    Ok(layout.join("blobs").join(digest.replace(':', "/")))
}
