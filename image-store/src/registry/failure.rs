//! Which failures are worth another try, and what to tell users about the others.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::iter;
use std::time::Duration;

use reqwest::StatusCode;
use rustls::AlertDescription::{BadCertificate, CertificateRequired, UnknownCA};
use serde_json::Value;

/// How long a registry may say nothing.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

pub(super) type Answer<T> = Result<T, Failure>;

pub(super) enum Failure {
    /// With the variable that names the proxy, if the request went to one.
    Request(reqwest::Error, Option<&'static str>),
    /// With the answer's body, and the pause that it asks for.
    Status(StatusCode, Vec<u8>, Option<Duration>),
    Other(io::Error),
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // A storage's URL holds a signature.
        Self::Request(error.without_url(), None)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error)
    }
}

impl Failure {
    pub(super) fn silence() -> Self {
        io::Error::new(ErrorKind::TimedOut, "the registry does not answer").into()
    }

    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Request(error, _) => tls_error(error).is_none() && !error.is_builder(),
            Self::Status(status, ..) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504),
            Self::Other(error) => {
                matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::UnexpectedEof)
            }
        }
    }

    pub(super) fn explain(self) -> io::Error {
        const SIGN_IN: &str = "check the name, and sign in with `podman login` or `docker login`, \
                               or give --authfile";
        const TRUST: &str = "put the registry's certificate in \
                             ~/.config/containers/certs.d/HOST[:PORT]/ca.crt, or give \
                             --tls-verify=false";
        const IDENTIFY: &str = "put a client certificate that the registry accepts in \
                                ~/.config/containers/certs.d/HOST[:PORT]/, as client.cert and \
                                client.key";
        const PROXY: &str = "write the proxy as http://USER:PASSWORD@HOST:PORT";
        let (cause, hint) = match &self {
            Self::Request(error, proxy) => {
                let route = proxy.map(|it| format!(" through the proxy in ${it}"));
                let deepest = causes(error).last().map(ToString::to_string);
                let rest =
                    format!("{}: {}", route.unwrap_or_default(), deepest.unwrap_or_default());
                match tls_error(error) {
                    Some(rustls::Error::AlertReceived(
                        BadCertificate | CertificateRequired | UnknownCA,
                    )) => (format!("TLS failed{rest}"), Some(IDENTIFY)),
                    Some(_) => (format!("TLS failed{rest}"), Some(TRUST)),
                    None => (format!("{error}{rest}"), None),
                }
            }
            Self::Status(StatusCode::UNAUTHORIZED, body, _) => {
                (format!("the registry wants a valid password{}", quote(body)), Some(SIGN_IN))
            }
            Self::Status(StatusCode::PROXY_AUTHENTICATION_REQUIRED, ..) => {
                ("the proxy wants a valid password".into(), Some(PROXY))
            }
            Self::Status(status, body, _) => (
                format!("the registry says {status}{}", quote(body)),
                (*status == StatusCode::FORBIDDEN).then_some(SIGN_IN),
            ),
            Self::Other(error) => (error.to_string(), None),
        };
        let cause = inert(&cause);
        io::Error::other(hint.map(|hint| format!("{cause}; {hint}")).unwrap_or(cause))
    }
}

/// The start of another program's text, without anything that a terminal would act on.
pub(super) fn inert(text: &str) -> String {
    const LONGEST_SHOWN: usize = 500;
    text.chars().filter(|c| !c.is_control()).take(LONGEST_SHOWN).collect()
}

/// The messages in an error of the distribution specification, or else the whole text.
fn quote(body: &[u8]) -> String {
    let fields: Value = serde_json::from_slice(body).unwrap_or_default();
    let errors = fields["errors"].as_array().into_iter().flatten();
    let messages: Vec<_> = errors.filter_map(|error| error["message"].as_str()).collect();
    match (&messages[..], body.trim_ascii()) {
        ([], []) => String::new(),
        ([], text) => format!(": {}", String::from_utf8_lossy(text)),
        _ => format!(": {}", messages.join("; ")),
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The `source` of an `io::Error` skips the error that it wraps.
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => Some(wrapper.get_ref()?),
        None => error.source(),
    })
}

fn tls_error(error: &reqwest::Error) -> Option<&rustls::Error> {
    causes(error).find_map(<dyn Error>::downcast_ref)
}

#[test]
fn fuzzed_registry_errors_are_inert() {
    let sound = r#"{"errors": [{"code": "DENIED", "message": "no\u001b[2J entry"}]}"#;
    plyfs_fuzz::Fuzzer::text("registry errors", &[sound]).run(|body| {
        let shown = Failure::Status(StatusCode::NOT_FOUND, body.into(), None).explain().to_string();
        assert!(!shown.contains(char::is_control), "{shown:?}");
        !shown.contains('{')
    });
}
