//! Imports go one way between the folders and files at the top of each crate's `src`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// For each top-level module, the others that it names.
type Imports = BTreeMap<String, BTreeSet<String>>;

/// The engine's modules. Each may use only those before it.
const ENGINE: [&str; 14] = [
    "sys", "posix", "options", "work", "inode", "upper", "tree", "records", "copy_up", "overlay",
    "ops", "changes", "apply", "pause",
];

/// The crates that are not yet held to this. In `bench`, `report` and `comparison` use each other.
const EXEMPT: [&str; 1] = ["bench"];

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The words and signs of a source file, without comments and without the tests at its end.
fn tokens(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let mut spaced = String::new();
    for sign in lines.flat_map(|line| line.split("//").next().unwrap().chars().chain([' '])) {
        match sign.is_alphanumeric() || sign == '_' {
            true => spaced.push(sign),
            false => spaced.extend([' ', sign, ' ']),
        }
    }
    spaced.split_whitespace().map(Into::into).collect()
}

/// The first name of each path in the use tree that `tokens` start with.
fn first_names(tokens: &[String]) -> Vec<&String> {
    let (mut names, mut depth) = (Vec::new(), 0);
    for pair in tokens.windows(2) {
        depth += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match depth {
            0 if names.is_empty() => return vec![&pair[0]],
            0 => break,
            1 if pair[0] == "{" || pair[0] == "," => names.push(&pair[1]),
            _ => {}
        }
    }
    names
}

/// What the files at `path` take from the crate's root, which is `depth` times `super` away.
fn names_from_root(path: &Path, depth: usize, found: &mut BTreeSet<String>) {
    let stem = path.file_stem().unwrap();
    if stem == "tests" || stem == "fuzz" {
        return;
    }
    if path.is_dir() {
        for child in entries(path) {
            names_from_root(&child, depth + usize::from(!child.ends_with("mod.rs")), found);
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let tokens = tokens(path);
        for prefix in [vec!["crate", ":", ":"], ["super", ":", ":"].repeat(depth)] {
            for (at, _) in tokens.windows(prefix.len()).enumerate().filter(|(_, it)| *it == prefix)
            {
                found.extend(first_names(&tokens[at + prefix.len()..]).into_iter().cloned());
            }
        }
    }
}

fn imports(src: &Path) -> Imports {
    let (mut names, mut root) = (Imports::new(), Vec::new());
    for path in entries(src) {
        match path.file_stem().unwrap().to_str().unwrap() {
            "lib" | "main" => root.extend(tokens(&path)),
            module => names_from_root(&path, 1, names.entry(module.into()).or_default()),
        }
    }
    // A name that the root re-exports stands for its module.
    let mut homes: BTreeMap<_, _> = names.keys().map(|module| (module, module)).collect();
    for statement in root.split(|token| token == ";") {
        let mut path = statement.iter().skip_while(|token| *token != "use");
        if let Some(module) = path.find(|token| names.contains_key(*token)) {
            path.for_each(|name| _ = homes.entry(name).or_insert(module));
        }
    }
    let modules_of = |(module, used): (&String, &BTreeSet<String>)| {
        let words = used.iter().filter(|name| name.starts_with(char::is_alphabetic));
        let others = words.filter_map(|name| homes.get(name)).filter(|home| **home != module);
        (module.clone(), others.map(|home| home.to_string()).collect())
    };
    names.iter().map(modules_of).collect()
}

/// What is left once every module that no cycle can pass through is taken away.
fn cycles(mut imports: Imports) -> Imports {
    loop {
        let before = imports.clone();
        imports.retain(|module, used| {
            used.retain(|other| before.contains_key(other));
            !used.is_empty() && before.values().any(|used| used.contains(module))
        });
        if imports == before {
            return imports;
        }
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn no_crate_has_a_cycle_through_a_folder() {
    let mut found = BTreeMap::new();
    for package in entries(workspace()).into_iter().chain([workspace().into()]) {
        let src = package.join("src");
        let is_exempt = EXEMPT.iter().any(|name| package == workspace().join(name));
        if package.join("Cargo.toml").exists() && src.exists() && !is_exempt {
            let cycles = cycles(imports(&src));
            if cycles.keys().any(|module| src.join(module).is_dir()) {
                found.insert(src, cycles);
            }
        }
    }
    assert!(found.is_empty(), "these modules import each other: {found:#?}");
}

#[test]
fn the_engine_keeps_its_order() {
    let imports = imports(&workspace().join("overlay/src"));
    for (at, module) in ENGINE.iter().enumerate() {
        for used in &imports[*module] {
            assert!(ENGINE[..at].contains(&used.as_str()), "{module} uses {used}");
        }
    }
}

#[test]
fn a_cycle_is_found_through_re_exports_and_super() {
    let src = tempfile::tempdir().unwrap();
    fs::create_dir(src.path().join("a")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; pub use b::{One, Two};"),
        ("a/inner.rs", "use crate::{c::{self, Other}, Two};"),
        ("b.rs", "use super::a::Thing;"),
        ("c.rs", "// crate::a::Thing"),
    ] {
        fs::write(src.path().join(file), text).unwrap();
    }
    assert_eq!(Vec::from_iter(cycles(imports(src.path())).into_keys()), ["a", "b"]);
}
