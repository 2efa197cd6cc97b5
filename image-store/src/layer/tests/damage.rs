//! Damaged files give errors, never a panic or a hang.

use std::fs::{self, File};
use std::io;

use plyfs_erofs::{self as erofs, Blob, Image, Tree};
use plyfs_fuzz::Fuzzer;
use plyfs_layer_index::{FileKind, Index, Layers, Rules};

use super::super::{acl_text, apply, pax, rebuild};
use super::{Built, entry, layer, plain_recipe, shell};
use crate::fuzz::mend_checksums;

fn sample() -> Vec<u8> {
    let records: [(_, &[u8]); 3] = [
        ("SCHILY.xattr.user.a", b"value"),
        ("SCHILY.acl.access", b"user::rw-,user:7:r--,group::r--,mask::r--,other::---"),
        ("mtime", b"-1.5"),
    ];
    let sparse = |name, format| {
        shell(&format!(
            "truncate -s 8K f; printf x >>f; truncate -s 20K f; mv f {name}; chmod 644 {name}
             tar -cSb1 --hole-detection=raw --mtime=@0 --owner=:0 --group=:0 --format={format} {name} |
                 head -c -1024"
        ))
    };
    let pax = "posix --pax-option=delete=atime,delete=ctime --sparse-version";
    let many: String = (0..24).map(|number| format!("many/{number:0200} ")).collect();
    [
        entry("attributes=text", &records, |_| {}),
        sparse("old", "gnu"),
        sparse("records", &format!("{pax}=0.0")),
        sparse("list", &format!("{pax}=0.1")),
        sparse("data", &format!("{pax}=1.0")),
        layer(&format!("d/ d/e/f=1 l->d l/g=2 h=>d/g .wh.x d/.wh..wh..opq {many}")),
    ]
    .concat()
}

fn read_recipe(built: &Built, recipe: &[u8]) -> [io::Result<()>; 2] {
    fs::write(built.path("other"), recipe).unwrap();
    let [blob, recipe] = ["1.erofs", "other"].map(|name| File::open(built.path(name)).unwrap());
    let mut tree = Tree::default();
    let applied = apply(&mut tree, &recipe, 1).and_then(|()| write_index(&tree));
    [applied, rebuild(&blob, &recipe, &mut io::sink())]
}

fn write_index(tree: &Tree) -> io::Result<()> {
    erofs::write(tree, &[Blob { tag: "1".into(), blocks: 1 }], &tempfile::tempfile()?, 0).map(drop)
}

/// Asks all that a mount can ask, and goes on after errors as a mount does.
fn read_image(built: &Built) -> io::Result<()> {
    let mut layers = Layers::default();
    layers.image = Some(built.files());
    let index = Index::open(&layers, Rules::default(), 8)?;
    let (mut pending, mut outcome) = (vec![index.root()], Ok(()));
    while let Some(entry) = pending.pop() {
        let asked = index.metadata(&entry).and_then(|metadata| match metadata.kind {
            FileKind::Directory => index.names(&entry, 0)?.try_for_each(|(_, name)| {
                pending.extend(index.lookup(&entry, name)?.map(|(child, _)| child));
                Ok(())
            }),
            FileKind::File => {
                let contents = index.open_data(&entry)?;
                let _ = (contents.next_data(0), contents.next_hole(0));
                Ok(contents.read_at(&mut [0; 9], metadata.size.saturating_sub(4)).map(drop)?)
            }
            FileKind::Symlink => index.read_link(&entry).map(drop),
            _ => Ok(()),
        });
        outcome = outcome.and(asked).and(index.xattr_names(&entry).map(drop));
    }
    write_index(&Image::open(&built.path("index"))?.to_tree()?)?;
    Ok(outcome?)
}

#[test]
fn fuzzed_tars_are_refused_or_come_back_exactly() {
    let fuzzer = Fuzzer::blocks("tars", &[sample()]).rounds(200);
    fuzzer.run(|tar| Built::try_new(&[mend_checksums(tar)]).is_ok());
}

#[test]
fn fuzzed_pax_records_come_back() {
    let records = [pax::encode(b"mtime", b"-1.5"), pax::encode(b"size", b"7\n=")].concat();
    Fuzzer::text("PAX records", &[records]).run(|bytes| {
        let read = |bytes: &[u8]| {
            let mut records = pax::Records::default();
            records.extend(bytes).ok().map(|()| records.0)
        };
        let Some(records) = read(bytes) else { return false };
        let written: Vec<_> = records.iter().flat_map(|(key, it)| pax::encode(key, it)).collect();
        assert_eq!(read(&written), Some(records));
        true
    });
    Fuzzer::text("PAX times", &["-1.5", "1700000000.123456789012"]).run(|text| {
        let read = |text: &[u8]| pax::Records(vec![(b"t".into(), text.into())]).time("t").ok()?;
        let Some(time) = read(text) else { return false };
        assert_eq!(read(pax::format_time(time).as_bytes()), Some(time));
        true
    });
}

#[test]
fn fuzzed_acl_texts_give_whole_entries() {
    let sound =
        ["user::rw-,user:7:r--,group::r--,mask::r--,other::---", "u:me:r-x:7 # note\ng:root:r"];
    Fuzzer::text("ACL texts", &sound)
        .run(|text| acl_text::parse(text).inspect(|acl| assert_eq!(acl.len() % 8, 4)).is_some());
}

#[test]
fn fuzzed_recipes_under_a_right_checksum() {
    let built = Built::new(&[sample()]);
    Fuzzer::blocks("recipes", &[plain_recipe(&built)]).rounds(200).run(move |recipe| {
        read_recipe(&built, &zstd::encode_all(recipe, 1).unwrap()).iter().any(Result::is_ok)
    });
}

#[test]
fn fuzzed_indexes_and_blobs() {
    let built = Built::new(&[sample()]);
    let sound = ["index", "1.erofs"].map(|name| fs::read(built.path(name)).unwrap());
    Fuzzer::blocks("EROFS", &sound).rounds(300).run(move |image| {
        fs::remove_file(built.path("index")).and(fs::write(built.path("index"), image)).unwrap();
        read_image(&built).is_ok()
    });
}

#[test]
fn no_damage_to_a_recipe_goes_unnoticed() {
    let built = Built::new(&[[layer("d/ d/f=text"), vec![0; 200_000]].concat()]);
    let sound = fs::read(built.path("1.recipe")).unwrap();
    for at in 0..sound.len() {
        let mut flipped = sound.clone();
        flipped[at] ^= 0x80;
        let is_harmless = zstd::decode_all(&flipped[..]).ok() == Some(plain_recipe(&built));
        for damaged in [&sound[..at]].into_iter().chain((!is_harmless).then_some(&flipped[..])) {
            for outcome in read_recipe(&built, damaged) {
                let error = outcome.expect_err("the damage goes unnoticed").to_string();
                assert!(error.contains("import it again"), "byte {at}: {error}");
            }
        }
    }
}

#[test]
fn newer_recipe_is_refused_as_such() {
    let built = Built::of(&["f"]);
    let newer = [b"plyfs recipe 2", &plain_recipe(&built)[14..]].concat();
    for outcome in read_recipe(&built, &zstd::encode_all(&newer[..], 1).unwrap()) {
        assert!(outcome.unwrap_err().to_string().contains("a newer plyfs"));
    }
}

#[test]
fn newer_erofs_is_refused_as_such() {
    const LAST_REQUIRED_FEATURES: usize = 1024 + 83;
    let built = Built::of(&["f"]);
    let mut index = fs::read(built.path("index")).unwrap();
    index[LAST_REQUIRED_FEATURES] = 0x80;
    fs::write(built.path("index"), index).unwrap();
    let refusal = read_image(&built).unwrap_err().to_string();
    assert!(refusal.contains("a newer plyfs"), "{refusal}");
}

#[test]
fn short_or_missing_blob_is_an_error_and_not_a_short_file() {
    let built = Built::of(&["f=text"]);
    read_image(&built).unwrap();
    File::options().write(true).open(built.path("1.erofs")).unwrap().set_len(4098).unwrap();
    assert!(read_image(&built).unwrap_err().to_string().contains("past the end of its layer"));
    let [_, rebuilt] = read_recipe(&built, &fs::read(built.path("1.recipe")).unwrap());
    assert!(rebuilt.unwrap_err().to_string().contains("damaged"));
    fs::remove_file(built.path("1.erofs")).unwrap();
    assert!(read_image(&built).unwrap_err().to_string().contains("is missing"));
}
