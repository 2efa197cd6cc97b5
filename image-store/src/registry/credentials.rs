//! Passwords and tokens, from where podman and Docker keep them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::{env, fs, iter};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::Reference;
use super::helper;
use crate::Transfer;
use crate::disk::variable;
use crate::error::{Context, refuse};
use crate::oci::go_json::or_empty;

/// What Docker calls its own registry in these files.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

#[cfg_attr(test, derive(Debug, PartialEq))]
pub(super) enum Login {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, for the token server.
    IdentityToken(String),
    /// For the registry itself.
    RegistryToken(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AuthFile {
    #[serde(deserialize_with = "or_empty")]
    auths: BTreeMap<String, Option<Entry>>,
    #[serde(deserialize_with = "or_empty")]
    cred_helpers: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_empty")]
    creds_store: String,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Password")]
    password: Option<String>,
    #[serde(alias = "identityToken", alias = "IdentityToken")]
    identitytoken: Option<String>,
    #[serde(alias = "registryToken", alias = "RegistryToken")]
    registrytoken: Option<String>,
}

impl Transfer<'_> {
    /// Where its logins are looked for, in order.
    pub(crate) fn files_of_logins(&self) -> io::Result<Vec<PathBuf>> {
        match (&self.auth_files, &self.auth_file) {
            (Some(files), _) => Ok(files.clone()),
            (_, Some(given)) => given.metadata().at(given).map(|_| vec![given.clone()]),
            _ => variable("REGISTRY_AUTH_FILE").map_or_else(usual_files, |file| Ok(vec![file])),
        }
    }
}

/// The first file that knows the image's registry decides.
pub(super) fn find(image: &Reference, how: &Transfer<'_>) -> io::Result<Option<Login>> {
    for path in how.files_of_logins()? {
        let bytes = fs::read(&path).if_there().at(&path)?;
        // Docker takes an empty file for one without entries.
        let Some(bytes) = bytes.filter(|bytes| !bytes.trim_ascii().is_empty()) else { continue };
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

fn usual_files() -> io::Result<Vec<PathBuf>> {
    let in_home = |name| Some(env::home_dir()?.join(name));
    let runtime = match variable("XDG_RUNTIME_DIR") {
        Some(folder) => Some(folder.join("containers")),
        None => folder_in_run()?,
    };
    let config = variable("XDG_CONFIG_HOME").or_else(|| in_home(".config"));
    let docker = variable("DOCKER_CONFIG").or_else(|| in_home(".docker"));
    let files = [(runtime, "auth.json"), (config, "containers/auth.json"), (docker, "config.json")];
    Ok(files.into_iter().filter_map(|(folder, name)| Some(folder?.join(name))).collect())
}

/// Where podman signs in without a runtime folder.
fn folder_in_run() -> io::Result<Option<PathBuf>> {
    let folder = PathBuf::from(format!("/run/containers/{}", rustix::process::getuid().as_raw()));
    match folder.join(".").try_exists() {
        // Root's podman closes it to others, whose own podman then cannot have written there.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        answer => Ok(answer.at(&folder)?.then_some(folder)),
    }
}

impl AuthFile {
    fn find(&self, image: &Reference) -> io::Result<Option<Login>> {
        let host = scope_of(&image.registry);
        let server = server_name(host);
        let store = match best(&self.cred_helpers, host) {
            // Docker's way to exempt a registry from the store.
            Some((_, name)) if name.is_empty() => "",
            Some((key, name)) => {
                return match helper::ask(name, server)? {
                    // podman files a password under the key as it is written.
                    None if key != server => helper::ask(name, key),
                    login => Ok(login),
                };
            }
            None => &self.creds_store,
        };
        // The entry for the longest part of the name counts.
        let name = format!("{host}/{}", image.repository);
        let entry = iter::successors(Some(&*name), |name| Some(name.rsplit_once('/')?.0))
            .find_map(|scope| best(&self.auths, scope));
        let written = entry.and_then(|(_, entry)| entry.as_ref()).map_or(Ok(None), Entry::login)?;
        let is_for_namespace = entry.is_some_and(|(key, _)| scope_of(key) != host);
        if store.is_empty() || is_for_namespace && written.is_some() {
            return Ok(written);
        }
        // `docker login` leaves an empty entry for what it puts in the store.
        let is_in_store = entry.is_some() && written.is_none();
        match helper::ask(store, server) {
            // The file is often shared with a container that lacks the program.
            Err(error) if error.kind() == ErrorKind::NotFound && !is_in_store => {
                tracing::warn!("{error}");
                Ok(written)
            }
            stored => Ok(stored?.or(written)),
        }
    }
}

/// Of the keys that mean `scope`, the one that a login of today writes comes first.
fn best<'a, T>(entries: &'a BTreeMap<String, T>, scope: &str) -> Option<(&'a String, &'a T)> {
    // Docker's web login keeps the tokens of its session under these, beside the password.
    let is_session = |key: &str| {
        key.contains("://") && (key.ends_with("/access-token") || key.ends_with("/refresh-token"))
    };
    let exact = [scope, server_name(scope)].into_iter().find_map(|key| entries.get_key_value(key));
    exact.or_else(|| entries.iter().find(|(key, _)| scope_of(key) == scope && !is_session(key)))
}

fn server_name(host: &str) -> &str {
    if host == "docker.io" { DOCKER_HUB } else { host }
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
    fn login(&self) -> io::Result<Option<Login>> {
        let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let token = given(&self.registrytoken).map(Login::RegistryToken);
        if let Some(token) = token.or(given(&self.identitytoken).map(Login::IdentityToken)) {
            return Ok(Some(token));
        }
        let (user, password) = match given(&self.auth) {
            Some(auth) => decode(&auth).ok_or_else(|| {
                refuse("an \"auth\" is not USER:PASSWORD in base64; sign in again")
            })?,
            None => [&self.username, &self.password].map(|it| given(it).unwrap_or_default()).into(),
        };
        Ok((!user.is_empty() || !password.is_empty()).then_some(Login::Password { user, password }))
    }
}

fn decode(auth: &str) -> Option<(String, String)> {
    // The `base64` command breaks long lines, which Go reads past.
    let pair = BASE64_STANDARD.decode(auth.replace(['\r', '\n'], "")).ok()?;
    let (user, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
    Some((user.into(), password.trim_matches('\0').into()))
}

#[test]
fn docker_hubs_password_is_told_from_the_web_logins_tokens() {
    let found = |keys: &[&str]| {
        let entry = |key: &&str| (key.to_string(), serde_json::json!({ "identitytoken": key }));
        let auths: serde_json::Map<_, _> = keys.iter().map(entry).collect();
        let file = AuthFile::deserialize(serde_json::json!({ "auths": auths })).unwrap();
        file.find(&Reference::parse("debian").unwrap()).unwrap()
    };
    let [access, refresh] = ["access", "refresh"].map(|it| format!("{DOCKER_HUB}{it}-token"));
    assert_eq!(found(&[&access, &refresh]), None);
    for real in [DOCKER_HUB, "docker.io", "registry-1.docker.io", "docker.io/library"] {
        assert_eq!(found(&[&access, real, &refresh]), Some(Login::IdentityToken(real.into())));
    }
    let old = "http://index.docker.io";
    assert_eq!(found(&[old, DOCKER_HUB]), Some(Login::IdentityToken(DOCKER_HUB.into())));
}

#[test]
fn fuzzed_auth_files_give_no_password_of_another_host() {
    let sound = r#"{"auths": {"https://mine.test/v1/": {"auth": "bWU6c2VjcmV0"}, "mine.test/team":
        {"Username": "me", "Password": "secret"}, "mine.test.other": {"password": "x"}}, "credHelpers": null}"#;
    let [mine, other] =
        ["mine.test/team/app", "mine.test:1/team/app"].map(|it| Reference::parse(it).unwrap());
    plyfs_fuzz::Fuzzer::text("auth files", &[sound]).run(move |bytes| {
        let Ok(AuthFile { auths, .. }) = serde_json::from_slice(bytes) else { return false };
        // Without its helpers, which are programs.
        let file = AuthFile { auths, ..AuthFile::default() };
        let is_named = String::from_utf8_lossy(bytes).contains("mine.test:1");
        assert!(is_named || file.find(&other).unwrap().is_none());
        file.find(&mine).is_ok_and(|auth| auth.is_some())
    });
}
