//! Asking a credential helper, by Docker's protocol.

use std::io::{self, ErrorKind, Write};
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::credentials::Login;
use super::failure::inert;
use crate::error::{Context, refuse};

/// The one failure that means that the helper works, and has no password.
const NOT_FOUND: &str = "credentials not found in native keychain";
/// In place of a user's name, it says that the secret is an identity token.
const TOKEN: &str = "<token>";
const WAY_OUT: &str = "take it out of this file, or give another --authfile";

#[derive(Deserialize)]
struct Reply {
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Secret")]
    secret: Option<String>,
}

/// The error's kind is `NotFound` if the helper is not installed.
pub(super) fn ask(helper: &str, server: &str) -> io::Result<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().map_err(|error| {
        let text = format!("cannot run {program}: {error}; install it, {WAY_OUT}");
        io::Error::new(error.kind(), text)
    })?;
    let asked = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output().about(&program)?;
    match asked {
        // A helper with one password need not read the question.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        asked => asked.about(&program)?,
    }
    let broken = |what: &str| refuse(format_args!("{program} {what}; repair it, {WAY_OUT}"));
    if !output.status.success() {
        let status = output.status;
        return match String::from_utf8_lossy(&output.stdout).trim() {
            NOT_FOUND => Ok(None),
            // The start of a reply might hold the password.
            text if text.is_empty() || text.contains('{') => {
                Err(broken(&format!("failed ({status})")))
            }
            text => Err(broken(&format!("failed ({status}): {}", inert(text)))),
        };
    }
    let Reply { username, secret } = serde_json::from_slice(&output.stdout)
        .map_err(|_| broken("gave an answer that is not JSON"))?;
    let user = username.unwrap_or_default();
    Ok(secret.filter(|secret| !secret.is_empty()).map(|secret| match &*user {
        TOKEN => Login::IdentityToken(secret),
        _ => Login::Password { user, password: secret },
    }))
}
