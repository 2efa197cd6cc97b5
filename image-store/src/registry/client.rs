//! Requests to one registry: signing in, following redirects, and who gets to see credentials.
//!
//! Redirects are followed here, because reqwest gives the credentials back to another origin that
//! redirects to itself. oci-client has no way to turn that off, or to bound an answer's size.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, LOCATION, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use reqwest::{Method, Proxy, RequestBuilder, Response, StatusCode, Url};
use rustls::ClientConfig;

use super::credentials::Login;
use super::failure::{Answer, Failure, PATIENCE};
use super::proxy::Proxies;
use super::retry::pause_asked;
use super::sign_in::{Challenge, Scopes, TokenServer, basic, bearer, token_in};
use crate::error::refuse;

const MOST_REDIRECTS: usize = 10;
/// Of a token or an error.
const LONGEST_NOTE: u64 = 1 << 20;

/// Adds headers and a body, anew for each time that a request is sent.
pub(super) type Fill<'a> = &'a dyn Fn(RequestBuilder) -> io::Result<RequestBuilder>;

pub(super) struct Client {
    http: reqwest::Client,
    proxies: Arc<Proxies>,
    /// The registry's `/v2/`.
    pub(super) home: Url,
    login: Option<Login>,
    pub(super) insecure: bool,
    scopes: Mutex<Scopes>,
    /// The last one, since some registries state it only at `/v2/`.
    challenge: Mutex<Option<Challenge>>,
    authorization: Mutex<Option<HeaderValue>>,
}

enum Secret {
    Header(HeaderValue),
    Form(String),
}

impl Client {
    pub(super) fn new(
        home: Url,
        scopes: Scopes,
        login: Option<Login>,
        tls: ClientConfig,
        insecure: bool,
    ) -> io::Result<Self> {
        let proxies = Arc::new(Proxies::from_environment());
        let routes = proxies.clone();
        let http = reqwest::Client::builder()
            .redirect(Policy::none())
            .tls_backend_preconfigured(tls)
            // `follow` has reported a bad proxy before a request gets here.
            .proxy(Proxy::custom(move |url| routes.choose(url)?.url().ok()))
            .connect_timeout(PATIENCE / 4)
            .user_agent(concat!("plyfs/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            http: http.build().map_err(|error| Failure::from(error).explain())?,
            proxies,
            home,
            login,
            insecure,
            scopes: Mutex::new(scopes),
            challenge: Mutex::default(),
            authorization: Mutex::default(),
        })
    }

    /// Finds out whether a registry is at `home`. Its answer says how to sign in.
    pub(super) async fn ping(&self, home: &Url) -> Answer<Response> {
        self.follow(&Method::GET, home, None, &Ok).await
    }

    /// Signs in if the answer to a ping asks for that.
    pub(super) async fn greet(&self, answer: Response) -> Answer<()> {
        if let Some(challenge) = self.challenge_in(&answer) {
            self.widen_scopes(&challenge);
            return self.sign_in(challenge).await.map(drop);
        }
        // A refusal is left to the request for the image, whose answer says more.
        match successful(answer).await {
            Err(failure) if failure.may_pass() => Err(failure),
            _ => Ok(()),
        }
    }

    /// Gives only an answer that says success. A token that has run out, or that allows too
    /// little, is renewed.
    pub(super) async fn send(&self, method: Method, url: &Url, fill: Fill<'_>) -> Answer<Response> {
        let known = self.authorization.lock().clone();
        let for_home = |value| (&self.home, Secret::Header(value));
        let mut answer = self.follow(&method, url, known.map(for_home), fill).await?;
        let mut is_fresh = false;
        while let Some(challenge) = self.challenge_in(&answer)
            && (self.widen_scopes(&challenge) || !is_fresh)
            && let Some(new) = self.sign_in(challenge).await?
        {
            answer = self.follow(&method, url, Some(for_home(new)), fill).await?;
            is_fresh = true;
        }
        successful(answer).await
    }

    /// Renews the token so that it also reads `repository`. Not every registry would ask for that.
    pub(super) async fn also_pull_from(&self, repository: &str) -> Answer<()> {
        let Some(challenge @ Challenge::Token(..)) = self.challenge.lock().clone() else {
            return Ok(());
        };
        let (before, wanted) =
            (self.scopes.lock().clone(), format!("repository:{repository}:pull"));
        self.scopes.lock().widen(&wanted);
        // A token server that refuses this scope would refuse every later token too.
        self.sign_in(challenge).await.map(drop).inspect_err(|_| *self.scopes.lock() = before)
    }

    /// Only the registry's own challenge counts.
    fn challenge_in(&self, answer: &Response) -> Option<Challenge> {
        let headers = answer.headers().get_all(WWW_AUTHENTICATE).into_iter();
        let stated = || Challenge::parse(headers.map(HeaderValue::as_bytes));
        match answer.status() {
            _ if !same_origin(answer.url(), &self.home) => None,
            StatusCode::UNAUTHORIZED => stated().or_else(|| self.challenge.lock().clone()),
            // This is how RFC 6750 asks for another scope.
            StatusCode::FORBIDDEN => stated(),
            _ => None,
        }
    }

    fn widen_scopes(&self, challenge: &Challenge) -> bool {
        matches!(challenge, Challenge::Token(_, wanted) if self.scopes.lock().widen(wanted))
    }

    /// Gives nothing if there is nothing to meet `challenge` with.
    async fn sign_in(&self, challenge: Challenge) -> Answer<Option<HeaderValue>> {
        let new = match (&challenge, &self.login) {
            (Challenge::Password, Some(Login::Password { user, password })) => {
                basic(user, password)?
            }
            (Challenge::Password, _) => return Ok(None),
            (Challenge::Token(..), Some(Login::RegistryToken(token))) => bearer(token)?,
            (Challenge::Token(server, _), _) => self.token_from(server).await?,
        };
        *self.challenge.lock() = Some(challenge);
        *self.authorization.lock() = Some(new.clone());
        Ok(Some(new))
    }

    async fn token_from(&self, server: &TokenServer) -> Answer<HeaderValue> {
        let scopes = self.scopes.lock().clone();
        let (method, url, secret) = match &self.login {
            Some(Login::IdentityToken(token)) => {
                let form = Secret::Form(server.form(&scopes, token));
                (Method::POST, server.realm.clone(), Some(form))
            }
            Some(Login::Password { user, password }) => {
                (Method::GET, server.url(&scopes), Some(Secret::Header(basic(user, password)?)))
            }
            _ => (Method::GET, server.url(&scopes), None),
        };
        if secret.is_some() && url.scheme() != "https" && !self.insecure {
            return Err(Failure::Other(refuse(
                "the registry's token server has no TLS; to send it the password all the same, \
                 give --tls-verify=false",
            )));
        }
        let answer = self.follow(&method, &url, secret.map(|it| (&url, it)), &Ok).await?;
        match successful(answer).await {
            // This is how OAuth 2 refuses an identity token that has run out.
            Err(Failure::Status(StatusCode::BAD_REQUEST, body, _)) if method == Method::POST => {
                Err(Failure::Status(StatusCode::UNAUTHORIZED, body, None))
            }
            answer => Ok(token_in(&start_of(answer?, LONGEST_NOTE).await?)?),
        }
    }

    /// `secret` goes only to the origin of the URL that comes with it.
    async fn follow(
        &self,
        method: &Method,
        url: &Url,
        secret: Option<(&Url, Secret)>,
        fill: Fill<'_>,
    ) -> Answer<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            let request = fill(self.http.request(method.clone(), url.clone()))?;
            let request = match secret.as_ref().filter(|(owner, _)| same_origin(owner, &url)) {
                Some((_, Secret::Header(value))) => request.header(AUTHORIZATION, value),
                Some((_, Secret::Form(form))) => request
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(form.clone()),
                None => request,
            };
            let proxy = self.proxies.choose(&url);
            let proxy = proxy.map(|proxy| proxy.url().map(|_| proxy.variable)).transpose()?;
            let answer = request.send().await;
            let answer = answer.map_err(|error| Failure::Request(error.without_url(), proxy))?;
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
        status => {
            let pause = pause_asked(answer.headers());
            Err(Failure::Status(status, start_of(answer, LONGEST_NOTE).await?, pause))
        }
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
