//! Auth files, credential helpers and identity tokens, as Docker writes and reads them.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use super::{PASSWORD, User, basic, challenge, fields, repository, token};
use crate::http::{Response, Server};

/// `me:wrong`
const WRONG: &str = "bWU6d3Jvbmc=";
const KNOWS: &str = r#"echo '{"Username": "me", "Secret": "hunter2"}'"#;
const KNOWS_NONE: &str = "echo credentials not found in native keychain; exit 1";

/// A registry that has `app`, and gives it only for the password if `is_private`.
fn stocked(is_private: bool) -> (Server, User) {
    let mut repository = repository();
    let registry = Server::start(move |request| match request.authorization == basic() {
        false if is_private => Response::with_header(401, "WWW-Authenticate", "Basic realm=mock"),
        _ => repository(request),
    });
    let user = User::of(&registry);
    user.push().unwrap();
    (registry, user)
}

impl User {
    /// The shell runs the file `get`, since a new program may be "busy" while other tests fork.
    fn install_helper(&self, script: &str) {
        let program = self.home.path().join("docker-credential-test");
        if !program.is_symlink() {
            symlink("/bin/sh", program).unwrap();
        }
        fs::write(self.home.path().join("get"), script).unwrap();
    }
}

#[test]
fn the_keys_of_a_web_login_are_not_taken_for_the_password() {
    let (registry, user) = stocked(true);
    let url = format!("https://{}/v1/", registry.host);
    for real in [&url, &registry.host] {
        user.keep(json!({ "auths": {
            real: { "auth": PASSWORD },
            format!("{url}access-token"): { "auth": WRONG },
            format!("{url}refresh-token"): { "auth": WRONG },
        } }));
        // The order of a hash table would be right now and then.
        (0..4).for_each(|_| user.pull().unwrap());
    }
}

#[test]
fn auth_files_are_read_as_go_reads_them() {
    let (registry, user) = stocked(true);
    let wrapped = format!("{}\n{}\n", &PASSWORD[..8], &PASSWORD[8..]);
    let entry = json!({ "auth": wrapped, "username": null, "email": "me@example.test" });
    user.keep(json!({ "auths": { &registry.host: entry, "other": null }, "credsStore": null }));
    user.pull().unwrap();
    let (_, user) = stocked(false);
    user.keep("\n");
    user.pull().unwrap();
}

#[test]
fn the_store_comes_before_a_password_in_the_file() {
    let (registry, user) = stocked(true);
    let host = &registry.host;
    user.install_helper(&format!("read -r server; [ $server = {host} ] && {KNOWS}"));
    for auths in [json!({}), json!({ host: {} }), json!({ host: { "auth": WRONG } })] {
        user.keep(json!({ "auths": auths, "credsStore": "test" }));
        user.pull().unwrap();
    }
    let written = json!({ host: { "auth": PASSWORD } });
    user.install_helper(KNOWS_NONE);
    for store in ["test", "absent"] {
        user.keep(json!({ "auths": written, "credsStore": store }));
        user.pull().unwrap();
    }
    user.install_helper("exit 1");
    user.keep(json!({ "auths": written, "credsStore": "test", "credHelpers": { host: "" } }));
    user.pull().unwrap();
    let for_namespace = json!({ format!("{host}/app"): { "auth": PASSWORD } });
    user.keep(json!({ "auths": for_namespace, "credsStore": "test" }));
    user.pull().unwrap();
}

#[test]
fn a_broken_helper_is_not_one_without_a_password() {
    let (registry, user) = stocked(false);
    let host = &registry.host;
    let files = |name| {
        [
            json!({ "credHelpers": { host: name } }),
            json!({ "auths": { host: {} }, "credsStore": name }),
        ]
    };
    for file in files("test") {
        user.keep(file);
        for script in [KNOWS_NONE, r#"echo '{"Username": "", "Secret": ""}'"#] {
            user.install_helper(script);
            user.pull().unwrap();
        }
        for (script, cause) in [
            (r"printf 'the keychain is \033[2Jlocked'; exit 1", "locked"),
            (&format!("{KNOWS}; exit 3"), "status: 3"),
            ("kill -KILL $$", "SIGKILL"),
            ("echo hunter2", "not JSON"),
        ] {
            user.install_helper(script);
            let refusal = user.pull().unwrap_err();
            assert!(
                refusal.contains("docker-credential-test") && refusal.contains(cause),
                "{refusal}"
            );
        }
    }
    for file in files("absent") {
        user.keep(file);
        assert!(user.pull().unwrap_err().contains("cannot run docker-credential-absent"));
    }
}

#[test]
fn an_identity_token_buys_tokens_by_oauth() {
    let tokens = Server::start(|request| {
        let form = str::from_utf8(&request.body).unwrap();
        let wanted =
            [("grant_type", "refresh_token"), ("refresh_token", "hunter2"), ("service", "mock")];
        let is_sound = request.method == "POST"
            && wanted.iter().all(|(name, value)| fields(form, name) == [*value])
            && fields(form, "client_id").len() == 1
            && fields(form, "scope")[0].starts_with("repository:app:pull");
        match is_sound {
            true => Response::of(200, r#"{"access_token": "token-for-all"}"#),
            false => Response::of(400, r#"{"error": "invalid_grant"}"#),
        }
    });
    let (challenge, mut repository) = (challenge(&tokens), repository());
    let registry = Server::start(move |request| match request.authorization.as_deref() {
        Some("Bearer token-for-all") => repository(request),
        _ => challenge(),
    });
    let (user, host) = (User::of(&registry), &registry.host);
    // `me:`, with no password.
    user.keep(json!({ "auths": { host: { "auth": "bWU6", "identitytoken": "hunter2" } } }));
    user.push().and_then(|()| user.pull()).unwrap();
    user.install_helper(r#"echo '{"Username": "<token>", "Secret": "hunter2"}'"#);
    user.keep(json!({ "credHelpers": { host: "test" } }));
    user.pull().unwrap();

    tokens.take_requests();
    user.keep(json!({ "auths": { host: { "registrytoken": "token-for-all" } } }));
    user.pull().unwrap();
    assert!(tokens.take_requests().is_empty());

    user.keep(json!({ "auths": { host: { "identitytoken": "old" } } }));
    let refusal = user.pull().unwrap_err();
    assert!(refusal.contains("invalid_grant") && refusal.contains("docker login"), "{refusal}");
}

#[test]
fn an_identity_token_follows_no_redirect_to_another_origin() {
    let other = Server::start(|_| token("token-for-all"));
    let target = format!("http://{}/token", other.host);
    let challenge =
        challenge(&Server::start(move |_| Response::with_header(307, "Location", &target)));
    let registry = Server::start(move |_| challenge());
    let user = User::of(&registry);
    user.keep(json!({ "auths": { &registry.host: { "identitytoken": "hunter2" } } }));
    user.pull().unwrap_err();
    let seen = other.take_requests();
    assert!(!seen.is_empty() && seen.iter().all(|it| it.method == "POST" && it.body.is_empty()));
}
