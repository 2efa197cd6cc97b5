//! What the library offers beyond the commands.

use std::fs::{self, File};
use std::path::Path;

use plyfs_image_store::{DiskOptions, Store, Transfer};
use tempfile::TempDir;

fn store_with(source: &Path, scratch: &TempDir) -> Store {
    let store = Store::open(Some(&scratch.path().join("store"))).unwrap();
    store.import(source.as_ref(), "app", &Transfer::default()).unwrap();
    store
}

fn layers_and_users(store: &Store) -> (usize, usize) {
    store.prune().map(|pruned| (pruned.layers, pruned.in_use)).unwrap()
}

#[test]
fn a_disk_or_a_lock_keeps_a_removed_image() {
    let (scratch, folder, holder) = [(); 3].map(|()| TempDir::new().unwrap()).into();
    let store = store_with(TempDir::path(&folder), &scratch);
    let image = store.image("app:latest").unwrap();
    let mut small = DiskOptions::default();
    small.size = 16 << 20;
    store.write_disks(&image, holder.path(), &small).unwrap();
    store.remove("app").unwrap();
    assert_eq!(layers_and_users(&store), (0, 1));

    let index = File::open(&image.files.index).unwrap();
    index.lock_shared().unwrap();
    drop(holder);
    assert_eq!(layers_and_users(&store), (0, 1));
    drop(index);
    assert_eq!(layers_and_users(&store), (1, 0));
    assert!(store.write_disks(&image, folder.path(), &small).is_err());
}

#[test]
fn an_image_without_layers_tells_how_to_run_it() {
    let scratch = TempDir::new().unwrap();
    let config = r#"{"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": null}, "config":
        {"Env": ["A=b"], "WorkingDir": "/srv", "User": "7:8", "Entrypoint": null, "Cmd": ["sh"]}}"#;
    let manifest = r#"[{"Config": "config.json", "RepoTags": null, "Layers": []}]"#;
    let mut tar = tar::Builder::new(Vec::new());
    for (name, text) in [("config.json", config), ("manifest.json", manifest)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    let archive = scratch.path().join("saved.tar");
    fs::write(&archive, tar.into_inner().unwrap()).unwrap();

    let process = store_with(&archive, &scratch).image("app").unwrap().process;
    assert_eq!((&*process.working_dir, &*process.user), ("/srv", "7:8"));
    assert_eq!([process.env, process.entrypoint, process.cmd], [&["A=b"][..], &[], &["sh"]]);
}
