//! Challenges that ask for something other than the usual token.

use super::{User, challenge, fields, repository, token};
use crate::http::{Response, Server};

/// Its tokens spell out what they allow.
fn generous() -> Server {
    Server::start(|request| {
        token(&format!("token-for {} ", fields(&request.path, "scope").join(" ")))
    })
}

fn asking(status: u16, tokens: &str, scope: &str) -> Response {
    let rest = format!(r#"scope="{scope}",error="insufficient_scope""#);
    let value = format!(r#"Bearer realm="http://{tokens}/token",{rest}"#);
    Response::with_header(status, "WWW-Authenticate", &value)
}

#[test]
fn a_token_gets_the_scopes_that_a_challenge_asks_for() {
    for (status, extra) in [(401, "repository:base:pull"), (403, "repository:app:read a:b:c")] {
        let tokens = generous();
        let (challenge, host, mut repository) =
            (challenge(&tokens), tokens.host.clone(), repository());
        let registry = Server::start(move |request| match &request.authorization {
            Some(token) if request.path.contains("/blobs/") && !token.contains(extra) => {
                asking(status, &host, extra)
            }
            Some(token) if token.contains("repository:app:pull") => repository(request),
            _ => challenge(),
        });
        let user = User::of(&registry);
        user.push().unwrap();
        tokens.take_requests();
        user.pull().unwrap();
        assert_eq!(tokens.take_requests().len(), 2, "the wider token is kept");
    }
}

#[test]
fn endless_new_scopes_end() {
    let (tokens, mut numbers) = (generous().host, 0..);
    let registry = Server::start(move |_| {
        asking(401, &tokens, &format!("repository:{}:pull", numbers.next().unwrap()))
    });
    assert!(User::of(&registry).pull().unwrap_err().contains("valid password"));
}

#[test]
fn a_token_is_renewed_when_only_the_ping_had_a_challenge() {
    let (challenge, mut repository, mut is_due) = (challenge(&generous()), repository(), false);
    let registry = Server::start(move |request| {
        is_due = !is_due;
        match request.authorization {
            None => challenge(),
            Some(_) if is_due => Response::of(401, ""),
            Some(_) => repository(request),
        }
    });
    let user = User::of(&registry);
    user.push().and_then(|()| user.pull()).unwrap();
}

#[test]
fn a_token_is_preferred_to_a_password_in_any_header() {
    let (tokens, mut repository) = (generous().host, repository());
    let offers = format!("Basic realm=mock\r\nWWW-Authenticate: Bearer realm=\"http://{tokens}/\"");
    let registry = Server::start(move |request| match &request.authorization {
        Some(token) if token.starts_with("Bearer") => repository(request),
        _ => Response::with_header(401, "WWW-Authenticate", &offers),
    });
    let user = User::of(&registry);
    user.keep("{}");
    user.push().unwrap();
}
