//! How a registry asks for credentials, and the headers that answer it.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::Url;
use reqwest::header::HeaderValue;
use serde_json::Value;
use url::form_urlencoded;

use crate::error::refuse;

#[derive(Clone)]
pub(super) enum Challenge {
    Password,
    /// With the scopes that the token must have, between spaces.
    Token(TokenServer, String),
}

#[derive(Clone)]
pub(super) struct TokenServer {
    pub(super) realm: Url,
    service: Option<String>,
}

/// What a token must allow, each as `TYPE:NAME:ACTION,ACTION`.
#[derive(Clone)]
pub(super) struct Scopes(Vec<String>);

impl Challenge {
    /// Reads `WWW-Authenticate` headers. A token comes first, since it may need no password.
    pub(super) fn parse<'a>(headers: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let texts = headers.filter_map(|header| str::from_utf8(header).ok());
        let offers: Vec<_> = texts.flat_map(ChallengeParser::new).flatten().collect();
        let offer = |scheme| offers.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
        offer("Bearer").and_then(Self::token).or(offer("Basic").map(|_| Self::Password))
    }

    fn token(offer: &ChallengeRef<'_>) -> Option<Self> {
        let value = |wanted| {
            let found = offer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped()).filter(|value| !value.is_empty())
        };
        let realm = Url::parse(&value("realm")?).ok()?;
        let server = TokenServer { realm, service: value("service") };
        Some(Self::Token(server, value("scope").unwrap_or_default()))
    }
}

impl TokenServer {
    /// Where to get a token, with the password if there is any.
    pub(super) fn url(&self, scopes: &Scopes) -> Url {
        let mut url = self.realm.clone();
        url.query_pairs_mut()
            .extend_pairs(scopes.0.iter().map(|scope| ("scope", scope)))
            .extend_pairs(self.service.iter().map(|service| ("service", service)));
        url
    }

    /// What to post to the realm, to get a token for an identity token.
    pub(super) fn form(&self, scopes: &Scopes, identity_token: &str) -> String {
        form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "refresh_token")
            .append_pair("refresh_token", identity_token)
            .append_pair("client_id", "plyfs")
            .append_pair("scope", &scopes.0.join(" "))
            .extend_pairs(self.service.iter().map(|service| ("service", service)))
            .finish()
    }
}

impl Scopes {
    pub(super) fn of(repository: &str, actions: &str) -> Self {
        Self(vec![format!("repository:{repository}:{actions}")])
    }

    /// Takes in those of a challenge, and tells whether any allows something new.
    pub(super) fn widen(&mut self, wanted: &str) -> bool {
        const MOST: usize = 32;
        let before = self.0.len();
        for scope in wanted.split_whitespace() {
            if self.0.len() < MOST && !self.0.iter().any(|held| covers(held, scope)) {
                self.0.push(scope.into());
            }
        }
        self.0.len() > before
    }
}

fn covers(held: &str, wanted: &str) -> bool {
    let [(resource, allowed), (other, actions)] =
        [held, wanted].map(|scope| scope.rsplit_once(':').unwrap_or((scope, "")));
    resource == other && actions.split(',').all(|action| allowed.split(',').any(|it| it == action))
}

pub(super) fn basic(user: &str, password: &str) -> io::Result<HeaderValue> {
    secret(&format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

pub(super) fn bearer(token: &str) -> io::Result<HeaderValue> {
    secret(&format!("Bearer {token}"))
}

/// From a token server's answer.
pub(super) fn token_in(answer: &[u8]) -> io::Result<HeaderValue> {
    let fields: Value = serde_json::from_slice(answer).unwrap_or_default();
    let given = |name| fields[name].as_str().filter(|token| !token.is_empty());
    let token = given("token").or_else(|| given("access_token"));
    bearer(token.ok_or_else(|| refuse("the token server gave no token"))?)
}

fn secret(text: &str) -> io::Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|_| refuse("the token is malformed"))?;
    value.set_sensitive(true);
    Ok(value)
}

#[test]
fn fuzzed_challenges_and_tokens() {
    let sound = [
        r#"Bearer realm="https://a.test/t?b=c",service="d\"e",scope="f:g:h i""#,
        "Other a=b, basic realm=x",
    ];
    plyfs_fuzz::Fuzzer::text("challenges", &sound).run(|header| {
        let challenge = Challenge::parse([header].into_iter());
        if let Some(Challenge::Token(server, wanted)) = &challenge {
            let mut scopes = Scopes::of("app", "pull");
            scopes.widen(wanted);
            assert!(!scopes.widen(wanted));
            let own = ("scope".into(), "repository:app:pull".into());
            assert!(server.url(&scopes).query_pairs().any(|pair| pair == own));
        }
        challenge.is_some()
    });
    let sound =
        [r#"{"token": "a.b\tc"}"#, r#"{"token": "", "access_token": "d", "expires_in": 6}"#];
    plyfs_fuzz::Fuzzer::text("tokens", &sound).run(|answer| {
        token_in(answer).inspect(|value| assert!(!value.as_bytes().contains(&b'\n'))).is_ok()
    });
}
