//! All that describes an image. `layer/tests/damage.rs` fuzzes its layers.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use plyfs_fuzz::Fuzzer;
use serde_json::json;
use tempfile::TempDir;

use crate::location::{Location, split_tag};
use crate::oci::manifest::{self, Blobs, Descriptor};
use crate::oci::{Config, Digest};
use crate::store::catalog::{canonical, read_image};
use crate::{Platform, Store, Transfer, source};

const CONFIG: &str = r#"{"os":"linux","architecture":"arm","variant":"v7","history":[{"empty_layer":true}],
    "config":{"Env":["A=b"],"WorkingDir":"/srv","User":"7:8","Entrypoint":null,"Cmd":["sh"]},
    "rootfs":{"type":"layers","diff_ids":[]}}"#;

fn descriptor(bytes: &[u8]) -> String {
    format!(r#""digest":"{}","size":{}"#, Digest::of(bytes), bytes.len())
}

fn manifest_text() -> String {
    let (config, layer) = (descriptor(CONFIG.as_bytes()), descriptor(b"layer"));
    format!(
        r#"{{"schemaVersion":2,"config":{{{config}}},"layers":[{{"mediaType":"tar",{layer}}}]}}"#
    )
}

fn index_text() -> String {
    let (image, tag) = (descriptor(manifest_text().as_bytes()), manifest::TAG);
    format!(
        r#"{{"manifests":[{{{image},"platform":{{"os":"unknown"}},"artifactType":"x"}},
        {{{image},"annotations":{{"{tag}":"1"}},"platform":{{"os":"linux","architecture":"arm"}}}}]}}"#
    )
}

struct Documents([String; 2]);

impl Blobs for Documents {
    fn blob(&self, blob: &Descriptor) -> io::Result<Box<dyn Read + '_>> {
        let found = self.0.iter().find(|text| Digest::of(text) == blob.digest);
        Ok(Box::new(found.ok_or(io::ErrorKind::NotFound)?.as_bytes()))
    }
}

/// Messages quote the image, and go to a terminal.
fn is_taken<T>(outcome: io::Result<T>) -> bool {
    outcome.inspect_err(|error| assert!(!error.to_string().contains('\x1b'), "{error}")).is_ok()
}

#[test]
fn fuzzed_manifests_and_indexes() {
    let blobs = Documents([CONFIG.into(), manifest_text()]);
    Fuzzer::text("manifests", &[manifest_text(), index_text()]).rounds(1000).run(move |bytes| {
        let top = manifest::Document::parse(bytes);
        is_taken(top.and_then(|top| manifest::choose(&blobs, top, None)))
    });
}

#[test]
fn fuzzed_configurations_take_another_layer() {
    Fuzzer::text("configurations", &[CONFIG]).rounds(1000).run(|bytes| {
        is_taken(Config::parse(bytes.into()).and_then(|old| {
            let new = old.with_layer(Digest::of("layer"), json!({ "created": "now" }))?;
            assert_eq!(new.diff_ids(), [old.diff_ids(), &[Digest::of("layer")]].concat());
            assert_eq!((new.process, new.platform), (old.process, old.platform));
            Ok(())
        }))
    });
}

#[test]
fn fuzzed_digests_and_platforms_come_back() {
    Fuzzer::text("digests", &[Digest::of("").to_string()]).run(|bytes| {
        let digest = Digest::try_from(String::from_utf8_lossy(bytes).into_owned());
        is_taken(digest.inspect(|digest| assert_eq!(digest.to_string().as_bytes(), bytes)))
    });
    Fuzzer::text("platforms", &["linux/arm/v7", "x86_64"]).run(|bytes| {
        let platform = String::from_utf8_lossy(bytes).parse::<Platform>();
        is_taken(platform.inspect(|platform| assert_eq!(platform.distance(platform), Some(0))))
    });
}

#[test]
fn fuzzed_locations_and_names() {
    let sound = ["oci:folder:app:1", "docker://host:5000/app:1", "docker-archive:a.tar:@0", "x"];
    Fuzzer::text("locations", &sound).run(|bytes| {
        let location = Location::parse(OsStr::from_bytes(bytes));
        is_taken(location.inspect(|at| assert!(bytes.ends_with(at.tag.unwrap_or("").as_bytes()))))
    });
    Fuzzer::text("image names", &["host:5000/team/app:1.2", "app:latest"]).run(|bytes| {
        is_taken(canonical(&String::from_utf8_lossy(bytes)).inspect(|name| {
            // The kernel backend makes a folder of it.
            assert!(!name.is_empty() && !name.starts_with(['.', '/']));
            assert!(name.starts_with(split_tag(name).0));
        }))
    });
}

#[test]
fn fuzzed_records_of_the_catalog() {
    let (home, config) = (TempDir::new().unwrap(), Config::parse(CONFIG.into()).unwrap());
    let store = Store::open(Some(home.path())).unwrap();
    store.lock_file().and_then(|_| store.set_name("app", &config, None)).unwrap();
    let record = store.root.join(crate::store::IMAGES).join(Digest::of("app").hex());
    Fuzzer::text("the catalog", &[fs::read(&record).unwrap()]).rounds(300).run(move |bytes| {
        let _kept = &home;
        fs::remove_file(&record).and(fs::write(&record, bytes)).unwrap();
        let read = read_image(&record).inspect(|(_, read)| assert_eq!(read.bytes, config.bytes));
        [is_taken(store.image("app")), is_taken(store.list()), is_taken(read)] == [true; 3]
    });
}

#[test]
fn fuzzed_pins_and_store_versions() {
    for (name, is_pin) in [("pins", true), ("the store's version", false)] {
        let home = TempDir::new().unwrap();
        let store = Store::open(Some(home.path())).unwrap();
        store.lock_file().unwrap();
        let chain = Digest::of("").hex();
        let (file, sound) = match is_pin {
            true => (format!("pins/{chain}"), format!("{chain}\n/gone/lower.vmdk")),
            false => ("version".into(), "plyfs store 1\n".into()),
        };
        Fuzzer::text(name, &[sound]).rounds(300).run(move |bytes| {
            fs::write(home.path().join(&file), bytes).unwrap();
            is_taken(store.exists().and_then(|_| store.pinned()))
        });
    }
}

fn archive(members: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, text) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        if let Some(target) = text.strip_prefix("->") {
            header.set_entry_type(tar::EntryType::Symlink);
            tar.append_link(&mut header, name, target).unwrap();
        } else {
            header.set_size(text.len() as u64);
            tar.append_data(&mut header, name, text.as_bytes()).unwrap();
        }
    }
    tar.into_inner().unwrap()
}

/// Or else the checksums would keep nearly every change to a header from the parser.
pub(crate) fn mend_checksums(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

#[test]
fn fuzzed_archives() {
    let (manifest, index) = (manifest_text(), index_text());
    let blob = |text: &str| Descriptor::of("", text.as_bytes()).path();
    let saved = r#"[{"Config":"config.json","RepoTags":["app:1"],"Layers":["a/layer.tar"]}]"#;
    let docker = [
        ("manifest.json", saved),
        ("config.json", CONFIG),
        ("b", "layer"),
        ("a/layer.tar", "->../b"),
    ];
    let oci = [
        ("index.json", &*index),
        (&blob(&manifest), &manifest),
        (&blob(CONFIG), CONFIG),
        (&blob("layer"), "layer"),
    ];
    let home = TempDir::new().unwrap();
    Fuzzer::blocks("archives", &[archive(&docker), archive(&oci)]).rounds(300).run(move |tar| {
        let file = tempfile::NamedTempFile::new_in(&home).unwrap();
        fs::write(&file, mend_checksums(tar)).unwrap();
        let at = Location { tag: Some("1"), ..Location::parse(file.path().as_ref()).unwrap() };
        is_taken(source::open(&at, home.path(), &Transfer::default()).and_then(|source| {
            let source::Source::Image(_, layers) = source else { panic!("a layer has no tag") };
            let read = |layer| io::copy(&mut layers.open(layer)?, &mut io::sink()).map(drop);
            layers.list.iter().try_for_each(read)
        }))
    });
}
