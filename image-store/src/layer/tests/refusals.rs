//! Layers that are refused, by an error that names the entry.

use std::io::{self, Read};

use tar::EntryType;
use tempfile::tempfile;

use super::super::{ingest, limits};
use super::{Built, entry, layer};

#[track_caller]
fn refused(tar: Vec<u8>, name: &str, cause: &str) {
    let error = Built::try_new(&[tar]).err().expect("the layer is taken").to_string();
    assert!(error.starts_with(&format!("entry \"{name}")) && error.contains(cause), "{error}");
}

fn with_records(records: &[(&str, &str)]) -> Vec<u8> {
    let records: Vec<_> = records.iter().map(|(key, value)| (*key, value.as_bytes())).collect();
    entry("f", &records, |_| {})
}

/// What stops `start` followed by `piece` without end.
fn endless(start: &[u8], piece: &[u8]) -> String {
    struct Cycle<'a>(&'a [u8], &'a [u8]);
    impl Read for Cycle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.0.is_empty() {
                self.0 = self.1;
            }
            self.0.read(buffer)
        }
    }
    let outcome = ingest(&mut Cycle(start, piece), &tempfile().unwrap(), &tempfile().unwrap());
    outcome.err().unwrap().to_string()
}

#[test]
fn path_that_leaves_the_root() {
    for word in ["../f", "d/../../f", "../.wh.f"] {
        refused(layer(word), word, "leaves the image's root");
    }
}

#[test]
fn whiteout_of_no_name() {
    for word in ["d/.wh.", "d/.wh..", "d/.wh..."] {
        refused(layer(word), word, "names no entry");
    }
}

#[test]
fn hard_link_to_nothing_or_a_directory() {
    refused(layer("l=>f f"), "l", "\"f\", which is missing");
    refused(layer("d/ l=>d"), "l", "the directory \"d\"");
}

#[test]
fn what_linux_cannot_hold() {
    refused(layer(".=text"), ".", "root must be a directory");
    refused(layer(&"n".repeat(256)), "nnn", "255 bytes");
    refused(layer(&("n".repeat(256) + "/f")), "nnn", "255 bytes");
    refused(layer(&format!("l->{}", "t".repeat(4096))), "l", "symlink");
    refused(with_records(&[("path", "a\0b")]), "a", "NUL");
    refused(with_records(&[("uid", "4294967296")]), "f", "no such uid");
    refused(entry("f", &[], |header| header.set_entry_type(EntryType::new(b'M'))), "f", "volume");
}

#[test]
fn tar_cut_short_or_damaged() {
    let mut tar = layer("a=1 b=text");
    refused(tar[..1538].into(), "b", "cut short");
    refused(tar[..1100].into(), "a", "after it, the tar is cut short");
    tar[1030] ^= 1;
    refused(tar, "a", "header is damaged");
}

#[test]
fn sparse_map_that_overlaps_or_overflows() {
    for map in ["0,1", "5,0,4,0", "10,0", "18446744073709551615,2"] {
        refused(with_records(&[("GNU.sparse.size", "9"), ("GNU.sparse.map", map)]), "f", "map");
    }
}

#[test]
fn limit_on_depth() {
    Built::of(&[&"d/".repeat(4096)]);
    refused(layer(&"d/".repeat(4097)), "d/d/", "4096 names in a path");
    let half = "d/".repeat(2000);
    refused(layer(&format!("l->{half} l/{half}{half}f")), "l/d/", "4096 names in a path");
}

#[test]
fn limit_on_symlinks() {
    refused(layer("a->b b->a a/f"), "a/f", "255 symlinks");
}

#[test]
fn limit_on_unpacked_size_comes_before_the_data() {
    refused(entry("f", &[], |header| header.set_size(1 << 43)), "f", "bytes of file data");
    let hole = with_records(&[("GNU.sparse.size", "3000000000000"), ("GNU.sparse.map", "0,0")]);
    refused(hole.repeat(2), "f", "bytes of file data");
}

#[test]
fn limit_on_sparse_pieces() {
    let records: [(_, &[u8]); 2] = [("GNU.sparse.major", b"1"), ("GNU.sparse.realsize", b"9")];
    let tar = entry("f=2000000\n", &records, |header| header.set_size(512));
    refused(tar, "f", "pieces in a sparse file");
}

#[test]
fn limit_on_attributes() {
    let (large, too_large) = ("v".repeat(60_000), "v".repeat(65_536));
    refused(with_records(&[("SCHILY.xattr.user.a", &too_large)]), "f", "in one attribute");
    let keys = ["a", "b", "c", "d", "e"].map(|name| format!("SCHILY.xattr.user.{name}"));
    let records = keys.each_ref().map(|key| (key.as_str(), large.as_str()));
    refused(with_records(&records), "f", "attributes of one entry");
}

#[test]
fn limit_on_headers() {
    let extension = &with_records(&[("comment", "again")])[..1024];
    let error = endless(&entry("f", &[], |_| {}), extension);
    assert!(error.starts_with("entry \"f\"") && error.contains("bytes of headers"), "{error}");
}

#[test]
fn limit_on_bytes_after_the_end() {
    assert!(endless(&layer("f"), &[0; 1 << 16]).contains("after the end of a tar"));
}

#[test]
#[ignore = "reads 5 GB of tar: minutes without --release"]
fn limits_on_entries_and_names() {
    let link = entry("l=>f", &[], |_| {});
    assert!(endless(&entry("f", &[], |_| {}), &link).contains(&limits::ENTRIES.most.to_string()));
    let long = entry(&format!("{}f", "/".repeat(1 << 20)), &[], |_| {});
    assert!(endless(&[], &long).contains("bytes of names"));
}
