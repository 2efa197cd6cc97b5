//! What the tests of real mounts share.

use std::env;
use std::process::Command;

pub(crate) fn run_again_in_namespaces() {
    let sudo = if rustix::process::geteuid().is_root() { "" } else { "sudo --non-interactive" };
    let line = format!("{sudo} timeout -s KILL 60 unshare --mount --pid --kill-child --mount-proc");
    let words = Vec::from_iter(line.split_whitespace());
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).arg(env::current_exe().unwrap()).arg("--include-ignored");
    assert!(command.status().unwrap().success());
}
