//! How a registry asks for credentials, and the headers that answer it.

use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use reqwest::header::HeaderValue;
use serde_json::Value;

use super::credentials::Login;
use crate::error::refuse;

pub(super) enum Challenge {
    Password,
    /// Where to get one, with the password if there is any.
    Token(Url),
}

impl Challenge {
    /// Reads a `WWW-Authenticate` header.
    pub(super) fn parse(header: &[u8], scope: &str) -> Option<Self> {
        let offers = http_auth::parse_challenges(str::from_utf8(header).ok()?).ok()?;
        let offer = |scheme| offers.iter().find(|offer| offer.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = offer("Bearer") else { return offer("Basic").map(|_| Self::Password) };
        let value = |wanted| {
            let found = bearer.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut url = Url::parse(&value("realm")?).ok()?;
        let service = value("service").map(|service| ("service", service));
        url.query_pairs_mut().append_pair("scope", scope).extend_pairs(service);
        Some(Self::Token(url))
    }
}

pub(super) fn basic(Login { user, password }: &Login) -> io::Result<HeaderValue> {
    secret(&format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
}

/// From a token server's answer.
pub(super) fn bearer(answer: &[u8]) -> io::Result<HeaderValue> {
    let fields: Value = serde_json::from_slice(answer).unwrap_or_default();
    let given = |name| fields[name].as_str().filter(|token| !token.is_empty());
    let token = given("token").or_else(|| given("access_token"));
    secret(&format!("Bearer {}", token.ok_or_else(|| refuse("the token server gave no token"))?))
}

fn secret(text: &str) -> io::Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|_| refuse("the token is malformed"))?;
    value.set_sensitive(true);
    Ok(value)
}

#[test]
fn fuzzed_challenges_and_tokens() {
    let sound =
        [r#"Bearer realm="https://a.test/t?b=c",service="d\"e""#, "Other a=b, basic realm=x"];
    plyfs_fuzz::Fuzzer::text("challenges", &sound).run(|header| {
        let challenge = Challenge::parse(header, "app:pull");
        if let Some(Challenge::Token(url)) = &challenge {
            assert!(url.query_pairs().any(|pair| pair == ("scope".into(), "app:pull".into())));
        }
        challenge.is_some()
    });
    let sound =
        [r#"{"token": "a.b\tc"}"#, r#"{"token": "", "access_token": "d", "expires_in": 6}"#];
    plyfs_fuzz::Fuzzer::text("tokens", &sound).run(|answer| {
        bearer(answer).inspect(|value| assert!(!value.as_bytes().contains(&b'\n'))).is_ok()
    });
}
