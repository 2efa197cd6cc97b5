//! Drives the real `plyfs` binary through the shell scenarios in `scenarios/`.
//!
//! A line `test_NAME() { # as root userns user` there is one test for each identity that it names.
//! Each runs in mount, process and network namespaces of its own, under a time limit.

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use libtest_mimic::{Arguments, Failed, Trial};

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands");

fn main() -> ExitCode {
    let can_run = as_root("true").status().is_ok_and(|s| s.success());
    let may_skip = env::var("CI").as_deref() != Ok("true");
    let skip = !can_run && may_skip;
    if skip {
        eprintln!("SKIPPED: the command tests need root, or sudo without a password");
    }
    let fixtures = env::var_os("PLYFS_FIXTURES");
    let fixtures =
        fixtures.unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/target/fixtures").into());
    let lacks = |name| may_skip && !Path::new(&fixtures).join(name).exists();
    let (skip_real_images, skip_containerd) = (lacks("oci"), lacks("containerd"));
    if skip_real_images || skip_containerd {
        eprintln!("SKIPPED: the tests of a real image or of containerd need ci/fixtures");
    }
    let mut trials = Vec::new();
    for file in fs::read_dir(Path::new(HERE).join("scenarios")).unwrap() {
        let file = file.unwrap().path();
        let topic = file.file_stem().unwrap().to_str().unwrap();
        // The other scenarios expect what only Linux can do.
        if topic != "self_test" && (topic == "portable") != cfg!(feature = "portable") {
            continue;
        }
        let text = fs::read_to_string(&file).unwrap();
        for line in text.lines().filter_map(|line| line.strip_prefix("test_")) {
            let (name, identities) =
                line.split_once("() { # as ").expect("a test says who runs it");
            for identity in identities.split(' ') {
                let words = [topic, name, identity].map(String::from);
                let trial = Trial::test(words.join("::"), move || run(&words));
                let lacks_fixture = skip_real_images && name.contains("real_image")
                    || skip_containerd && topic.starts_with("snapshotter");
                trials.push(trial.with_ignored_flag(skip || lacks_fixture));
            }
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn as_root(program: &str) -> Command {
    if rustix::process::geteuid().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.args(["--non-interactive", "--preserve-env=PLYFS_FIXTURES,PLYFS_SEED", program]);
    sudo
}

fn run(words: &[String; 3]) -> Result<(), Failed> {
    let output = as_root(&format!("{HERE}/harness/isolate.sh"))
        .arg(env!("CARGO_BIN_EXE_plyfs"))
        .arg(cfg!(feature = "libfuse3").to_string())
        .args(words)
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(());
    }
    let said = [output.stdout, output.stderr].concat();
    Err(format!("{}\n{}", output.status, String::from_utf8_lossy(&said)).into())
}
