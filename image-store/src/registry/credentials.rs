//! Passwords and certificates, from where podman and Docker keep them.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use base64::prelude::{BASE64_STANDARD, Engine};
use oci_spec::distribution::Reference;
use reqwest::Certificate;
use serde::Deserialize;

use crate::config::or_empty;
use crate::disk::{paths_in, variable};
use crate::error::{Context, refuse};

/// What Docker calls its own registry in these files.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

pub(super) struct Login {
    pub(super) user: String,
    pub(super) password: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AuthFile {
    #[serde(deserialize_with = "or_empty")]
    auths: HashMap<String, Entry>,
    #[serde(deserialize_with = "or_empty")]
    cred_helpers: HashMap<String, String>,
    creds_store: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
}

/// The first file that knows the image's registry decides.
pub(super) fn find(image: &Reference, given: Option<&Path>) -> io::Result<Option<Login>> {
    if let Some(path) = given {
        path.metadata().at(path)?;
    }
    let chosen = given.map(Path::to_owned).or_else(|| variable("REGISTRY_AUTH_FILE"));
    for path in chosen.map_or_else(usual_files, |path| vec![path]) {
        let Some(bytes) = fs::read(&path).if_there().at(&path)? else { continue };
        // The parser's message might quote a password.
        let file: AuthFile = serde_json::from_slice(&bytes).map_err(|error| {
            refuse(format_args!("{path:?} is not an auth file: see line {}", error.line()))
        })?;
        if let Some(auth) = file.find(image).at(&path)? {
            return Ok(Some(auth));
        }
    }
    Ok(None)
}

fn usual_files() -> Vec<PathBuf> {
    let in_home = |name| Some(env::home_dir()?.join(name));
    let uid = rustix::process::getuid().as_raw();
    let runtime = variable("XDG_RUNTIME_DIR").map(|it| it.join("containers/auth.json"));
    let runtime = runtime.or_else(|| {
        Some(PathBuf::from(format!("/run/containers/{uid}/auth.json"))).filter(|it| it.exists())
    });
    let config = variable("XDG_CONFIG_HOME").or_else(|| in_home(".config"));
    let docker = variable("DOCKER_CONFIG").or_else(|| in_home(".docker"));
    let others = [(config, "containers/auth.json"), (docker, "config.json")];
    runtime
        .into_iter()
        .chain(others.into_iter().filter_map(|(it, name)| Some(it?.join(name))))
        .collect()
}

impl AuthFile {
    fn find(&self, image: &Reference) -> io::Result<Option<Login>> {
        let host = scope_of(image.registry());
        if let Some((_, helper)) = self.cred_helpers.iter().find(|(key, _)| scope_of(key) == host) {
            return ask(helper, host);
        }
        // The entry for the longest part of the name counts.
        let name = format!("{host}/{}", image.repository());
        let entry = iter::successors(Some(&*name), |name| Some(name.rsplit_once('/')?.0))
            .find_map(|scope| self.auths.iter().find(|(key, _)| scope_of(key) == scope));
        match entry.map(|(_, entry)| entry.auth()).transpose()? {
            Some(None) if !self.creds_store.is_empty() => ask(&self.creds_store, host),
            found => Ok(found.flatten()),
        }
    }
}

/// Old keys are URLs, whose paths mean nothing.
fn scope_of(key: &str) -> &str {
    let url = key.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    match url.unwrap_or(key).trim_end_matches('/') {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        scope => scope,
    }
}

impl Entry {
    fn auth(&self) -> io::Result<Option<Login>> {
        let basic =
            |user: &str, password: &str| Login { user: user.into(), password: password.into() };
        if self.auth.is_empty() {
            return Ok((!self.password.is_empty()).then(|| basic(&self.username, &self.password)));
        }
        let pair =
            BASE64_STANDARD.decode(&self.auth).ok().and_then(|it| String::from_utf8(it).ok());
        match pair.as_ref().and_then(|pair| pair.split_once(':')) {
            Some((user, password)) => Ok(Some(basic(user, password))),
            None => Err(refuse("an \"auth\" is not USER:PASSWORD in base64; sign in again")),
        }
    }
}

/// Asks a credential helper, which fails if it has no password for `host`.
fn ask(helper: &str, host: &str) -> io::Result<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().about(format_args!("cannot run {program}"))?;
    let server = if host == "docker.io" { DOCKER_HUB } else { host };
    let asked = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(server.as_bytes()));
    let answer = child.wait_with_output()?;
    if !answer.status.success() {
        return Ok(None);
    }
    asked.about(&program)?;
    let entry = serde_json::from_slice::<Entry>(&answer.stdout);
    entry.map_err(|_| refuse(format_args!("{program} gave an answer that is not JSON")))?.auth()
}

/// The certificates that are trusted for `host` alone.
pub(super) fn authorities(host: &str) -> io::Result<Vec<Certificate>> {
    let own = env::home_dir().map(|home| home.join(".config/containers"));
    let mut certificates = Vec::new();
    for folder in own.into_iter().chain(["/etc/containers", "/etc/docker"].map(PathBuf::from)) {
        let folder = folder.join("certs.d").join(host);
        for path in if folder.is_dir() { paths_in(&folder)? } else { Vec::new() } {
            if path.extension() == Some("crt".as_ref()) {
                let data = fs::read(&path).at(&path)?;
                let bundle = Certificate::from_pem_bundle(&data);
                certificates.extend(bundle.map_err(|_| refuse("it is not PEM")).at(&path)?);
            }
        }
    }
    Ok(certificates)
}

#[test]
fn fuzzed_auth_files_give_no_password_of_another_host() {
    let sound = r#"{"auths": {"https://mine.test/v1/": {"auth": "bWU6c2VjcmV0"}, "mine.test/team":
        {"Username": "me", "Secret": "secret"}, "mine.test.other": {"password": "x"}}, "credHelpers": null}"#;
    let [mine, other] =
        ["mine.test/team/app", "mine.test:1/team/app"].map(|it| it.parse().unwrap());
    plyfs_fuzz::Fuzzer::text("auth files", &[sound]).run(move |bytes| {
        let Ok(AuthFile { auths, .. }) = serde_json::from_slice(bytes) else { return false };
        // Without its helpers, which are programs.
        let file = AuthFile { auths, ..AuthFile::default() };
        let is_named = String::from_utf8_lossy(bytes).contains("mine.test:1");
        assert!(is_named || file.find(&other).unwrap().is_none());
        file.find(&mine).is_ok_and(|auth| auth.is_some())
    });
}
