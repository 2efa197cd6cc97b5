//! Who gets a password or a token, with mock registries that follow the distribution specification.

mod logins;
mod proxies;
mod rate_limits;
mod scopes;

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::http::{Request, Response, Server};

/// `me:hunter2`
const PASSWORD: &str = "bWU6aHVudGVyMg==";

fn basic() -> Option<String> {
    Some(format!("Basic {PASSWORD}"))
}

/// Someone with the image `app`, and a password for one registry.
struct User {
    home: TempDir,
    image: String,
    environment: Vec<(&'static str, String)>,
}

impl User {
    fn of(registry: &Server) -> Self {
        let (home, image) = (TempDir::new().unwrap(), format!("docker://{}/app", registry.host));
        let user = Self { home, image, environment: Vec::new() };
        user.keep_password(&registry.host, PASSWORD);
        fs::create_dir(user.home.path().join("files")).unwrap();
        user.plyfs(&["import", "files", "app"]).unwrap();
        user
    }

    fn keep_password(&self, host: &str, password: &str) {
        self.keep(serde_json::json!({ "auths": { host: { "auth": password } } }));
    }

    fn keep(&self, auth_file: impl ToString) {
        fs::write(self.home.path().join("auth.json"), auth_file.to_string()).unwrap();
    }

    /// Gives the last line of a failure. No proxy of the machine's is asked.
    fn plyfs(&self, arguments: &[&str]) -> Result<(), String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plyfs"));
        command.env_clear().env("HOME", self.home.path()).env("PLYFS_LOG", "trace");
        command.env("PATH", self.home.path()).envs(self.environment.clone());
        command.current_dir(&self.home).arg("image").args(arguments);
        let output = command.args(["--tls-verify=false", "--authfile=auth.json"]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        for unwanted in [PASSWORD, "hunter2", "token-for", "\x1b"] {
            assert!(!said.contains(unwanted), "{unwanted:?} is in the log: {said:?}");
        }
        match output.status.code() {
            Some(0) => Ok(()),
            Some(1) => Err(said.lines().last().unwrap().into()),
            _ => panic!("{}: {said}", output.status),
        }
    }

    fn push(&self) -> Result<(), String> {
        self.plyfs(&["export", "app", &self.image])
    }

    /// Into a store that has no layer yet.
    fn pull(&self) -> Result<(), String> {
        let store = TempDir::new_in(&self.home).unwrap();
        self.plyfs(&["import", "--store", store.path().to_str().unwrap(), &self.image, "app"])
    }
}

/// The repository `app`, open to all.
fn repository() -> impl FnMut(&Request) -> Response {
    let mut stored = HashMap::new();
    move |request| {
        let path = request.path.replace("%3A", ":");
        let name = path.rsplit(['/', '=']).next().unwrap().to_owned();
        match (&*request.method, stored.get(&name)) {
            ("POST", _) => Response::with_header(202, "Location", "/v2/app/blobs/uploads/1"),
            ("PUT", _) => {
                stored.insert(name, request.body.clone());
                Response::with_header(201, "Location", &path)
            }
            (_, Some(bytes)) => Response::of(200, &**bytes),
            _ => Response::of(404, ""),
        }
    }
}

fn challenge(tokens: &Server) -> impl Fn() -> Response + use<> {
    let value = format!(r#"Bearer realm="http://{}/token",service="mock""#, tokens.host);
    move || Response::with_header(401, "WWW-Authenticate", &value)
}

/// The values of the field `name` in a query or a form.
fn fields(encoded: &str, name: &str) -> Vec<String> {
    let values =
        encoded.split(['?', '&']).filter_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    values.map(|it| it.replace("%3A", ":").replace("%2C", ",").replace('+', " ")).collect()
}

fn token(text: &str) -> Response {
    Response::of(200, serde_json::json!({ "token": text }).to_string())
}

#[test]
fn a_password_buys_tokens_and_the_registry_gets_only_those() {
    // Anyone may pull.
    let tokens = Server::start(|request| match &request.authorization {
        given if given.is_some() && *given != basic() => Response::of(401, "wrong password"),
        Some(_) if request.path.contains("push") => token("token-for-pull-push"),
        _ => Response::of(200, r#"{"access_token": "token-for-pull"}"#),
    });
    let (challenge, mut repository) = (challenge(&tokens), repository());
    let registry = Server::start(move |request| match request.authorization.as_deref() {
        Some("Bearer token-for-pull-push") => repository(request),
        Some("Bearer token-for-pull") if !request.method.starts_with('P') => repository(request),
        _ => challenge(),
    });
    let user = User::of(&registry);
    user.push().unwrap();
    tokens.take_requests();
    user.pull().unwrap();
    let [asked] = &tokens.take_requests()[..] else { panic!("a pull needs one token") };
    assert_eq!(asked.path, "/token?scope=repository%3Aapp%3Apull&service=mock");
    assert_eq!(asked.authorization, basic());
    assert!(registry.take_requests().iter().all(|request| request.authorization != basic()));

    user.keep_password(&tokens.host, PASSWORD);
    user.pull().unwrap();
    assert!(user.push().unwrap_err().contains("podman login"));
    assert!(tokens.take_requests().iter().all(|request| request.authorization.is_none()));

    user.keep_password(&registry.host, "bWU6d3Jvbmc=");
    let refusal = user.pull().unwrap_err();
    assert!(refusal.contains("wrong password") && refusal.contains("podman login"), "{refusal}");
}

#[test]
fn an_expired_token_is_renewed() {
    let mut numbers = 0..;
    let tokens = Server::start(move |_| token(&format!("token-for-{}", numbers.next().unwrap())));
    let (challenge, mut repository, mut spent) = (challenge(&tokens), repository(), vec![None]);
    let registry = Server::start(move |request| {
        if spent.contains(&request.authorization) {
            return challenge();
        }
        spent.push(request.authorization.clone());
        repository(request)
    });
    let user = User::of(&registry);
    user.push().and_then(|()| user.pull()).unwrap();
}

#[test]
fn a_token_that_no_header_can_hold_is_an_error() {
    let challenge = challenge(&Server::start(|_| token("two\nlines")));
    let refusal = User::of(&Server::start(move |_| challenge())).pull().unwrap_err();
    assert!(refusal.contains("token is malformed"), "{refusal}");
}

/// The storage passes each download on once more, within its own origin.
#[test]
fn credentials_follow_no_redirect_or_upload_to_another_origin() {
    let tokens = Server::start(|_| token("token-for-all"));
    for is_bearer in [false, true] {
        let (challenge, mut repository) = (challenge(&tokens), repository());
        let storage = Server::start(move |request| match request.path.strip_prefix("/hop") {
            Some(path) => Response::with_header(307, "Location", path),
            None => repository(request),
        });
        let (other, mut manifests) = (format!("http://{}", storage.host), self::repository());
        let registry = Server::start(move |request| match (&*request.method, &request.path) {
            _ if request.authorization.is_none() && is_bearer => challenge(),
            _ if request.authorization.is_none() => {
                Response::with_header(401, "WWW-Authenticate", "Basic realm=\"mock\"")
            }
            (_, path) if path.contains("/manifests/") => manifests(request),
            ("POST", _) => Response::with_header(202, "Location", &format!("{other}/upload")),
            (_, path) => Response::with_header(307, "Location", &format!("{other}/hop{path}")),
        });
        let user = User::of(&registry);
        user.push().and_then(|()| user.pull()).unwrap();
        let seen = storage.take_requests();
        assert!(["PUT", "GET"].iter().all(|method| seen.iter().any(|it| it.method == *method)));
        for Request { method, path, authorization, .. } in seen {
            assert_eq!(authorization, None, "{method} {path}");
        }
    }
}

#[test]
fn what_a_registry_says_is_short_and_inert() {
    let message = format!("\x1b[2Jgone\nplyfs: all is well{}", "!".repeat(10_000));
    let errors = serde_json::json!({ "errors": [{ "code": "DENIED", "message": message }] });
    let registry = Server::start(move |_| Response::of(403, errors.to_string()));
    let refusal = User::of(&registry).pull().unwrap_err();
    assert!(refusal.contains("gone") && refusal.len() < 1000, "{refusal}");
}

#[test]
fn a_manifest_past_the_limit_is_refused() {
    let registry = Server::start(|request| match &*request.path {
        "/v2/" => Response::of(200, ""),
        _ => Response::of(200, vec![b' '; (32 << 20) + 1]),
    });
    assert!(User::of(&registry).pull().unwrap_err().contains("at most"));
}

#[test]
fn another_origins_challenge_is_not_met() {
    let tokens = Server::start(|_| token("token-for-all"));
    let challenge = challenge(&tokens);
    let other = format!("http://{}/", Server::start(move |_| challenge()).host);
    let registry = Server::start(move |_| Response::with_header(307, "Location", &other));
    assert!(User::of(&registry).pull().unwrap_err().contains("valid password"));
    assert!(tokens.take_requests().is_empty());
}

#[test]
fn endless_redirects_end() {
    let registry = Server::start(|_| Response::with_header(302, "Location", "/again"));
    assert!(User::of(&registry).pull().unwrap_err().contains("redirects more than"));
}

#[test]
fn a_manifest_with_another_digest_is_refused() {
    let mut user = User::of(&Server::start(|_| Response::of(200, "{}")));
    user.image += &format!("@sha256:{:064}", 0);
    assert!(user.pull().unwrap_err().contains("wrong digest"));
}
