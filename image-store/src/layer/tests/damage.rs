//! Damaged files give errors, never a panic or a hang. `PLYFS_FUZZ_ROUNDS` makes a longer run, and
//! `PLYFS_FUZZ_SEED` starts it elsewhere.

use std::fs::{self, File};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::time::Duration;

use fastrand::Rng;
use plyfs_layer_index::erofs::{self, Blob, Image, Tree};
use plyfs_layer_index::{FileKind, Index, Layers, Rules};

use super::super::{apply, rebuild};
use super::{Built, entry, layer, plain_recipe, shell};

/// A round takes milliseconds.
const PATIENCE: Duration = Duration::from_secs(60);

/// Has `try_out` read mutants of `sound`, of which it must take some and refuse some.
fn fuzz(
    sound: Vec<u8>,
    mut try_out: impl FnMut(Vec<u8>, &mut Rng) -> io::Result<()> + Send + 'static,
) {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, rounds) = (setting("PLYFS_FUZZ_SEED", 0), setting("PLYFS_FUZZ_ROUNDS", 1000));
    let (seeds, (sender, outcomes)) = (first..first + rounds, channel());
    let used: Vec<_> = (0..sound.len()).filter(|&at| sound[at] != 0).collect();
    let mut round = move |seed| {
        let random = &mut Rng::with_seed(seed);
        try_out(mutant(&sound, &used, random), random).is_ok()
    };
    std::thread::spawn(move || {
        (first..first + rounds)
            .try_for_each(|seed| sender.send(catch_unwind(AssertUnwindSafe(|| round(seed))).ok()))
    });
    let taken = seeds.filter(|seed| match outcomes.recv_timeout(PATIENCE) {
        Ok(outcome) => outcome.unwrap_or_else(|| panic!("seed {seed} panics")),
        Err(_) => panic!("seed {seed} hangs"),
    });
    let taken = taken.count() as u64;
    assert!(rounds < 100 || (1..rounds).contains(&taken), "{taken} of {rounds} were taken");
}

/// Changes fall near the `used` bytes, since most of each format is padding.
fn mutant(sound: &[u8], used: &[usize], random: &mut Rng) -> Vec<u8> {
    const PATCHES: [&[u8]; 10] = [
        &[0; 8],
        &[0xff; 8],
        &[0xff, 0xff, 0xff, 0x7f],
        &[0x80],
        b"77777777777",
        b"9999999999",
        b"/../",
        b".wh.",
        b"\n",
        b"-",
    ];
    let mut bytes = sound.to_vec();
    for _ in 0..random.usize(1..=4) {
        let mut place = || (used[random.usize(..used.len())] + random.usize(..4)) % sound.len();
        let (at, other) = (place(), place());
        let patch = match random.usize(..4) {
            0 => vec![sound[at] ^ 1 << random.u8(..8)],
            1 => vec![random.u8(..)],
            2 => sound[other..].iter().take(random.usize(1..32)).copied().collect(),
            _ => PATCHES[random.usize(..PATCHES.len())].into(),
        };
        bytes[at..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = new);
    }
    if random.usize(..20) == 0 {
        bytes.truncate(random.usize(..sound.len()));
    }
    bytes
}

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
    let sound = sample();
    let is_header = |&at: &usize| sound[at + 257..].starts_with(b"ustar");
    let headers: Vec<_> = (0..sound.len()).step_by(512).filter(is_header).collect();
    fuzz(sound, move |mut tar, random| {
        // Or else the checksums would keep nearly every change from the parser.
        for &at in headers.iter().filter(|_| random.usize(..200) > 0) {
            let Some(block) = tar.get_mut(at..at + 512) else { break };
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        Built::try_new(&[tar]).map(drop)
    });
}

#[test]
fn fuzzed_recipes_under_a_right_checksum() {
    let built = Built::new(&[sample()]);
    fuzz(plain_recipe(&built), move |recipe, _| {
        let [applied, rebuilt] = read_recipe(&built, &zstd::encode_all(&recipe[..], 1)?);
        applied.or(rebuilt)
    });
}

#[test]
fn fuzzed_indexes_and_blobs() {
    for source in ["index", "1.erofs"] {
        let built = Built::new(&[sample()]);
        fuzz(fs::read(built.path(source)).unwrap(), move |image, _| {
            fs::remove_file(built.path("index"))
                .and(fs::write(built.path("index"), image))
                .unwrap();
            read_image(&built)
        });
    }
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
