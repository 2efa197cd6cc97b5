//! Layers from tar to index and back. `conformance/images` compares them with other readers.

mod damage;
mod engine;
mod refusals;
mod rules;
mod writers;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use plyfs_erofs::{self as erofs, BLOCK_SIZE, Blob, Body, Image, Inode, InodeId, Tree};
use plyfs_layer_index::ImageFiles;
use tar::{EntryType, Header};
use tempfile::TempDir;

use super::{apply, ingest, rebuild};

/// An image, with the tree that its index holds.
struct Built {
    folder: TempDir,
    tree: Tree,
}

impl Built {
    /// Also checks that each tar comes back exactly.
    fn try_new(tars: &[impl AsRef<[u8]>]) -> io::Result<Self> {
        let (folder, mut tree, mut blobs) = (TempDir::new()?, Tree::default(), Vec::new());
        let create = |name: String| File::create_new(folder.path().join(name));
        for (tar, device) in tars.iter().map(AsRef::as_ref).zip(1..) {
            let (blob, recipe) =
                (create(format!("{device}.erofs"))?, create(format!("{device}.recipe"))?);
            ingest(&mut &*tar, &blob, &recipe)?;
            let blocks = (blob.metadata()?.len() / BLOCK_SIZE) as u32;
            let mut rebuilt = Vec::new();
            rebuild(&blob, &recipe, &mut rebuilt).unwrap();
            assert!(rebuilt == tar, "layer {device} comes back changed");
            apply(&mut tree, &recipe, device)?;
            blobs.push(Blob { tag: device.to_string(), blocks });
        }
        erofs::write(&tree, &blobs, &create("index".into())?, 0).unwrap();
        let tree = Image::open(&folder.path().join("index")).unwrap().to_tree().unwrap();
        Ok(Self { folder, tree })
    }

    fn new(tars: &[impl AsRef<[u8]>]) -> Self {
        Self::try_new(tars).unwrap()
    }

    fn of(layers: &[&str]) -> Self {
        Self::new(&layers.iter().map(|words| layer(words)).collect::<Vec<_>>())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn files(&self) -> ImageFiles {
        ImageFiles::new("test".into(), self.path("index"), self.path(""))
    }

    fn id(&self, path: &str) -> InodeId {
        let names = Path::new(path).iter();
        names.fold(Tree::ROOT, |dir, name| self.tree.entries(dir).unwrap()[name])
    }

    fn inode(&self, path: &str) -> &Inode {
        &self.tree[self.id(path)]
    }

    fn xattr(&self, path: &str, name: &str) -> Option<&[u8]> {
        self.inode(path).xattrs.get(Path::new(name).as_os_str()).map(Vec::as_slice)
    }

    /// At most `most` bytes of a file from `offset` on.
    fn read(&self, path: &str, offset: u64, most: u64) -> Vec<u8> {
        let Body::File(extent) = self.inode(path).body else { panic!("{path} is no file") };
        let mut data = vec![0; most.min(extent.size - offset) as usize];
        if !data.is_empty() {
            let blob = File::open(self.path(&format!("{}.erofs", extent.device))).unwrap();
            blob.read_exact_at(&mut data, u64::from(extent.block) * BLOCK_SIZE + offset).unwrap();
        }
        data
    }

    /// All below `dir`, in the words of [`layer`].
    fn words(&self, dir: &str) -> Vec<String> {
        let mut words = Vec::new();
        for (name, &id) in self.tree.entries(self.id(dir)).unwrap() {
            let path = format!("{dir}{}", name.display());
            match &self.tree[id].body {
                Body::Directory(_) => {
                    words.push(format!("{path}/"));
                    words.extend(self.words(&format!("{path}/")));
                }
                Body::Symlink(target) => words.push(format!("{path}->{}", target.display())),
                Body::File(extent) if extent.size > 0 => {
                    words.push(format!("{path}={}", self.read(&path, 0, 99).escape_ascii()));
                }
                _ => words.push(path),
            }
        }
        words
    }
}

/// A tar of words: `dir/`, `empty`, `file=text`, `symlink->target` and `link=>target`.
fn layer(words: &str) -> Vec<u8> {
    let entries = words.split_whitespace().map(|word| entry(word, &[], |_| {}));
    entries.flatten().chain([0; 1024]).collect()
}

/// One word of a [`layer`], with PAX `records` and a header that `change` has seen.
fn entry(word: &str, records: &[(&str, &[u8])], change: impl FnOnce(&mut Header)) -> Vec<u8> {
    let (kind, (path, rest)) =
        [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)]
            .into_iter()
            .find_map(|(mark, kind)| Some((kind, word.split_once(mark)?)))
            .unwrap_or(match word.ends_with('/') {
                true => (EntryType::Directory, (word, "")),
                false => (EntryType::Regular, (word, "")),
            });
    let (data, link) = if kind.is_file() { (rest, "") } else { ("", rest) };
    let (mut header, mut records) = (Header::new_ustar(), records.to_vec());
    let fields = header.as_old_mut();
    for (key, text, field) in
        [("path", path, &mut fields.name), ("linkpath", link, &mut fields.linkname)]
    {
        if text.as_bytes().read(field).unwrap() < text.len() {
            records.push((key, text.as_bytes()));
        }
    }
    header.set_entry_type(kind);
    header.set_mode(0o700);
    header.set_size(data.len() as u64);
    change(&mut header);
    header.set_cksum();
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_pax_extensions(records).unwrap();
    builder.append(&header, data.as_bytes()).unwrap();
    builder.get_ref().clone()
}

/// What `script` prints when it runs in an empty folder.
fn shell(script: &str) -> Vec<u8> {
    let (folder, mut command) = (TempDir::new().unwrap(), Command::new("sh"));
    let output = command.args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The recipe of an image's first layer, without its compression.
fn plain_recipe(built: &Built) -> Vec<u8> {
    zstd::decode_all(&fs::read(built.path("1.recipe")).unwrap()[..]).unwrap()
}
