//! The project that the jobs work on: a git repository of the machine's headers and Python's
//! library, with a small program in C, one in Rust, and packages for npm.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::Result;

use crate::corpus::{Scale, evenly, regular_files};
use crate::programs::{isolated, output_of, python_library};
use crate::trees::copy;

const EDITED_FILES: usize = 500;
const C_FILES: usize = 24;
const CRATES: usize = 4;
const PACKAGES: usize = 40;
const FILES_IN_A_PACKAGE: usize = 25;

pub(crate) fn fill(root: &Path, scale: Scale) -> Result<()> {
    for (source, name) in [("/usr/include".into(), "include"), (python_library()?, "python")] {
        let files = regular_files(&source)?;
        for file in evenly(&files, scale.of(files.len()).min(files.len())) {
            copy(file, &root.join(name).join(file.strip_prefix(&source)?))?;
        }
    }
    // So that grep finds something, however few of the headers were taken.
    fs::write(root.join("include/project.h"), "#define lock pthread_mutex_lock\n")?;
    c_program(&root.join("c"), scale)?;
    rust_program(&root.join("rust"))?;
    packages(&root.join("node"), scale)?;
    fs::create_dir(root.join("archive"))?;
    fs::write(root.join(".gitignore"), "/archive\n")?;
    run(root, "tar -cf archive/python.tar --transform s/^python/unpacked/ python")?;
    repository(root, scale)
}

fn run(folder: &Path, command: &str) -> Result<()> {
    let words: Vec<_> = command.split(' ').collect();
    output_of(&mut isolated(words[0], &words[1..], folder)).map(drop)
}

/// It is on `main`, and the branch `edited` has changed some headers.
fn repository(root: &Path, scale: Scale) -> Result<()> {
    let commit =
        "git -c user.name=bench -c user.email=bench@localhost commit --all --message=files";
    for command in ["git init --initial-branch=main", "git config gc.auto 0"] {
        run(root, command)?;
    }
    // With this threshold the files go straight into a pack, as they are after a clone.
    for command in ["git -c core.bigFileThreshold=1 add .", commit, "git checkout -b edited"] {
        run(root, command)?;
    }
    let headers = regular_files(&root.join("include"))?;
    for header in evenly(&headers, scale.of(EDITED_FILES).min(headers.len())) {
        File::options().append(true).open(header)?.write_all(b"/* edited */\n")?;
    }
    for command in [commit, "git repack -adq --window=0", "git checkout main"] {
        run(root, command)?;
    }
    // Git reads again each file that is as new as its index.
    run(root, "find . -name .git -prune -o -type f -mmin -60 -exec touch -d 2020-01-01 {} +")?;
    run(root, "git update-index --refresh")
}

fn c_program(root: &Path, scale: Scale) -> Result<()> {
    const HEAD: &str = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n";
    fs::create_dir(root)?;
    let mut calls = String::new();
    for number in 1..scale.of(C_FILES) {
        let body = format!("printf(\"%zu\\n\", strlen(name) * {number});");
        let source = format!("{HEAD}void part{number}(const char *name) {{ {body} }}\n");
        fs::write(root.join(format!("part{number}.c")), source)?;
        calls += &format!("void part{number}(const char *); part{number}(\"part\");\n");
    }
    fs::write(root.join("main.c"), format!("{HEAD}int main(void) {{\n{calls}}}\n"))?;
    let rules = "CFLAGS = -O2\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n";
    Ok(fs::write(root.join("Makefile"), rules)?)
}

fn rust_program(root: &Path) -> Result<()> {
    let write = |folder: &Path, name: &str, more: &str, file: &str, source: &str| {
        fs::create_dir_all(folder.join("src"))?;
        let manifest = format!("[package]\nname = \"{name}\"\nedition = \"2021\"\n{more}");
        fs::write(folder.join("Cargo.toml"), manifest)?;
        fs::write(folder.join("src").join(file), source)
    };
    let library = "pub fn words(text: &str) -> usize {\n    \
                   text.split(' ').collect::<std::collections::BTreeSet<_>>().len()\n}\n";
    let (mut dependencies, mut calls) = ("[workspace]\n[dependencies]\n".to_owned(), String::new());
    for name in (0..CRATES).map(|number| format!("part{number}")) {
        write(&root.join(&name), &name, "", "lib.rs", library)?;
        dependencies += &format!("{name}.path = \"{name}\"\n");
        calls += &format!("    println!(\"{{}}\", {name}::words(\"a b a\"));\n");
    }
    Ok(write(root, "program", &dependencies, "main.rs", &format!("fn main() {{\n{calls}}}\n"))?)
}

/// Archives that npm installs without a registry.
fn packages(root: &Path, scale: Scale) -> Result<()> {
    let (package, mut dependencies) = (root.join("package"), serde_json::Map::new());
    fs::create_dir_all(package.join("lib"))?;
    for name in (0..scale.of(PACKAGES)).map(|number| format!("part{number}")) {
        let manifest = serde_json::json!({"name": name, "version": "1.0.0"});
        fs::write(package.join("package.json"), manifest.to_string())?;
        for file in 1..FILES_IN_A_PACKAGE {
            let source = format!("exports.f{file} = () => '{name}';\n").repeat(10 * file);
            fs::write(package.join(format!("lib/{file}.js")), source)?;
        }
        run(root, &format!("tar -czf {name}.tgz package"))?;
        dependencies.insert(name.clone(), format!("file:{name}.tgz").into());
    }
    fs::remove_dir_all(package)?;
    let manifest = serde_json::json!({"dependencies": dependencies});
    Ok(fs::write(root.join("package.json"), manifest.to_string())?)
}
