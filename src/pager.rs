//! Long reports, which a terminal gets in colour and through a pager, as from git.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::output;

/// Users' text in `styled` must be inert already.
pub(crate) fn show(styled: &str) -> Result<()> {
    let text = match AutoStream::choice(&io::stdout()) {
        ColorChoice::Never => anstream::adapter::strip_str(styled).to_string(),
        _ => styled.into(),
    };
    let pager = ["PLYFS_PAGER", "PAGER"].into_iter().find_map(env::var_os);
    if !io::stdout().is_terminal()
        || text.is_empty()
        || pager.as_ref().is_some_and(|it| it.is_empty())
    {
        return output::print_bytes(text.as_bytes());
    }
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(pager.unwrap_or("command -v less >/dev/null && exec less; exec cat".into()));
    // It leaves if all fits on the screen, passes colours on, and leaves the screen as it is.
    shell.env("LESS", env::var_os("LESS").unwrap_or("FRX".into()));
    let mut pager = shell.stdin(Stdio::piped()).spawn().context("cannot start the pager")?;
    // Ctrl-C is the pager's, which must not outlive this process on the terminal.
    let before = SigSet::from(Signal::SIGINT).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let written = pager.stdin.take().map_or(Ok(()), |mut input| input.write_all(text.as_bytes()));
    pager.wait().context("cannot wait for the pager")?;
    before.thread_set_mask()?;
    output::unless_closed(written)
}
