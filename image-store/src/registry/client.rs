//! Requests to one registry: signing in, following redirects, and who gets to see credentials.
//!
//! Redirects are followed here, because reqwest gives the credentials back to another origin that
//! redirects to itself. oci-client has no way to turn that off, or to bound an answer's size.

use std::io;

use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderValue, LOCATION, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use reqwest::{Certificate, Method, RequestBuilder, Response, StatusCode, Url};

use super::credentials::Login;
use super::failure::{Answer, Failure, PATIENCE};
use super::sign_in::{Challenge, basic, bearer};
use crate::error::{Context, refuse};

const MOST_REDIRECTS: usize = 10;
/// Of a token or an error.
const LONGEST_NOTE: u64 = 1 << 20;

/// Adds headers and a body, anew for each time that a request is sent.
pub(super) type Fill<'a> = &'a dyn Fn(RequestBuilder) -> io::Result<RequestBuilder>;

pub(super) struct Client {
    http: reqwest::Client,
    /// The registry's `/v2/`.
    pub(super) home: Url,
    /// What a token must allow.
    scope: String,
    login: Option<Login>,
    insecure: bool,
    authorization: Mutex<Option<HeaderValue>>,
}

impl Client {
    pub(super) fn new(
        home: Url,
        scope: String,
        login: Option<Login>,
        authorities: Vec<Certificate>,
        insecure: bool,
    ) -> io::Result<Self> {
        // It fails only if the program has chosen a provider, which then serves.
        #[allow(deprecated, reason = "ring has no post-quantum exchange, but builds anywhere")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let http = reqwest::Client::builder()
            .redirect(Policy::none())
            .tls_danger_accept_invalid_certs(insecure)
            .tls_certs_merge(authorities)
            .connect_timeout(PATIENCE / 4)
            .user_agent(concat!("plyfs/", env!("CARGO_PKG_VERSION")));
        let http = http.build().map_err(|error| Failure::from(error).explain()).about(
            "cannot set up TLS; install ca-certificates, or point SSL_CERT_FILE at a certificate",
        )?;
        Ok(Self { http, home, scope, login, insecure, authorization: Mutex::default() })
    }

    /// Finds out whether the registry is there, and signs in if it asks for that.
    pub(super) async fn greet(&self) -> Answer<()> {
        let answer = self.follow(&Method::GET, &self.home, None, &Ok).await?;
        self.sign_in(&answer).await.map(drop)
    }

    /// Gives only an answer that says success. A token that has run out is renewed.
    pub(super) async fn send(&self, method: Method, url: &Url, fill: Fill<'_>) -> Answer<Response> {
        let known = self.authorization.lock().clone();
        let for_home = |value| (&self.home, value);
        let mut answer = self.follow(&method, url, known.map(for_home), fill).await?;
        if let Some(new) = self.sign_in(&answer).await? {
            answer = self.follow(&method, url, Some(for_home(new)), fill).await?;
        }
        successful(answer).await
    }

    /// Meets the challenge in `answer`, if it has one and is the registry's own.
    async fn sign_in(&self, answer: &Response) -> Answer<Option<HeaderValue>> {
        if answer.status() != StatusCode::UNAUTHORIZED || !same_origin(answer.url(), &self.home) {
            return Ok(None);
        }
        let mut headers = answer.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let password = self.login.as_ref().map(basic).transpose()?;
        let new = match headers.find_map(|header| Challenge::parse(header.as_bytes(), &self.scope))
        {
            None => return Ok(None),
            Some(Challenge::Password) => password,
            Some(Challenge::Token(server)) => Some(self.token_from(&server, password).await?),
        };
        self.authorization.lock().clone_from(&new);
        Ok(new)
    }

    async fn token_from(&self, server: &Url, password: Option<HeaderValue>) -> Answer<HeaderValue> {
        if password.is_some() && server.scheme() != "https" && !self.insecure {
            return Err(Failure::Other(refuse(
                "the registry's token server has no TLS; to send it the password all the same, \
                 give --tls-verify=false",
            )));
        }
        let answer =
            self.follow(&Method::GET, server, password.map(|it| (server, it)), &Ok).await?;
        Ok(bearer(&start_of(successful(answer).await?, LONGEST_NOTE).await?)?)
    }

    /// `secret` goes only to the origin of the URL that comes with it.
    async fn follow(
        &self,
        method: &Method,
        url: &Url,
        secret: Option<(&Url, HeaderValue)>,
        fill: Fill<'_>,
    ) -> Answer<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let mut request = fill(self.http.request(method.clone(), url.clone()))?;
            if let Some((_, value)) = secret.as_ref().filter(|(owner, _)| same_origin(owner, &url))
            {
                request = request.header(AUTHORIZATION, value);
            }
            let answer = request.send().await?;
            let (status, origin) = (answer.status(), url.origin().ascii_serialization());
            tracing::debug!("{method} {origin}{}: {status}", url.path());
            match status.as_u16() {
                301..=303 if method.is_safe() => url = location(&answer)?,
                307 | 308 => url = location(&answer)?,
                _ => return Ok(answer),
            }
        }
        Err(refuse(format_args!("the registry redirects more than {MOST_REDIRECTS} times")).into())
    }
}

fn same_origin(a: &Url, b: &Url) -> bool {
    a.origin() == b.origin()
}

async fn successful(answer: Response) -> Answer<Response> {
    match answer.status() {
        status if status.is_success() => Ok(answer),
        status => Err(Failure::Status(status, start_of(answer, LONGEST_NOTE).await?)),
    }
}

pub(super) fn location(answer: &Response) -> io::Result<Url> {
    let header = answer.headers().get(LOCATION);
    let url = header.and_then(|header| answer.url().join(header.to_str().ok()?).ok());
    url.ok_or_else(|| refuse("the registry's answer lacks a valid Location"))
}

/// The body, which is cut off soon after `enough` bytes.
pub(super) async fn start_of(mut answer: Response, enough: u64) -> Answer<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() as u64 <= enough
        && let Some(chunk) = answer.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
