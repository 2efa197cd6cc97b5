//! `plyfs manual`: the help as man pages, and shell completions.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use serde_json::json;

use crate::output::{self, Format};

pub(crate) const EXIT_STATUS: &str = "Exit status:
  0  success
  1  failure, or `check` left a problem
  2  a malformed command line
  3  `apply` met conflicts in a workspace, and applied nothing
  `run` gives its command's, or 125 if plyfs failed, 126 if the command could not
  be executed, and 127 if it was not found";

/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/plyfs"),
    (Shell::Zsh, "zsh/site-functions/_plyfs"),
    (Shell::Fish, "fish/vendor_completions.d/plyfs.fish"),
];

#[derive(Args)]
#[command(after_help = "Example:\n  plyfs manual ~/.local/share")]
pub(crate) struct ManualArgs {
    #[command(flatten)]
    format: Format,
    /// A `share` folder, created if missing
    dir: PathBuf,
}

pub(crate) fn manual(args: &ManualArgs, plyfs: Command) -> Result<()> {
    let mut command = plyfs.disable_help_subcommand(true);
    command.build();
    let mut files = Vec::new();
    add_pages(&command, &mut files)?;
    for (shell, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "plyfs", &mut script);
        files.push((name.into(), with_workspace_names(shell, &String::from_utf8(script)?).into()));
    }
    let (mut written, mut text) = (Vec::new(), String::new());
    for (name, contents) in files {
        let path = args.dir.join(name);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, contents))
            .with_context(|| format!("cannot write {path:?}"))?;
        text += &(output::inert(&path) + "\n");
        written.push(output::lossy(&path));
    }
    output::print(args.format, &json!({ "files": written }), text)
}

fn add_pages(command: &Command, files: &mut Vec<(String, Vec<u8>)>) -> io::Result<()> {
    // clap_mangen would run the lines of the examples together.
    let man = Man::new(command.clone().after_help(None).after_long_help(None).version(None))
        .source(concat!("plyfs ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    let mut rest = Roff::new();
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    rest.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in examples.lines().skip(1).take_while(|line| *line != "Exit status:") {
        rest.text([roman(line)]);
    }
    rest.control("SH", ["EXIT STATUS"]);
    for line in EXIT_STATUS.lines().skip(1) {
        rest.text([roman(line)]);
    }
    page.write_all(rest.control("fi", []).to_roff().as_bytes())?;
    files.push((format!("man/man1/{}", man.get_filename()), page));
    let mut shown = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    shown.try_for_each(|inner| add_pages(inner, files))
}

/// clap's scripts know no values that change, so each gets a part that asks plyfs for the names.
fn with_workspace_names(shell: Shell, script: &str) -> String {
    match shell {
        Shell::Bash => script.to_owned() + include_str!("completions/workspaces.bash"),
        Shell::Fish => script.to_owned() + include_str!("completions/workspaces.fish"),
        _ => {
            let takes_name = ["'-W+[", "'--workspace=[", "':workspace --", "'*::workspaces --"];
            let lines = script.split_inclusive('\n').map(|line| {
                match takes_name.iter().any(|start| line.starts_with(start)) {
                    true => line.replace(
                        ":_default'",
                        ":{compadd -- $(plyfs workspace list --quiet 2>/dev/null)}'",
                    ),
                    false => line.into(),
                }
            });
            lines.collect()
        }
    }
}
