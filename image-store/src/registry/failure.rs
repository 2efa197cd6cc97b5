//! Which failures are worth another try, and what to tell users about the others.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;
use std::{iter, thread};

use reqwest::StatusCode;
use serde_json::Value;

/// How long a registry may say nothing.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const PAUSES: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_secs(1), Duration::from_secs(3)];

pub(super) type Answer<T> = Result<T, Failure>;

pub(super) enum Failure {
    Request(reqwest::Error),
    /// With the answer's body.
    Status(StatusCode, Vec<u8>),
    Other(io::Error),
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // A storage's URL holds a signature.
        Self::Request(error.without_url())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error)
    }
}

pub(super) fn retrying<T>(mut attempt: impl FnMut() -> Answer<T>) -> io::Result<T> {
    for pause in PAUSES {
        match attempt() {
            Err(failure) if failure.may_pass() => {
                tracing::warn!("trying again in {pause:?}: {}", failure.explain());
                thread::sleep(pause);
            }
            answer => return answer.map_err(Failure::explain),
        }
    }
    attempt().map_err(Failure::explain)
}

impl Failure {
    pub(super) fn silence() -> Self {
        io::Error::new(ErrorKind::TimedOut, "the registry does not answer").into()
    }

    fn may_pass(&self) -> bool {
        match self {
            Self::Request(error) => !is_about_tls(error) && !error.is_builder(),
            Self::Status(status, _) => matches!(status.as_u16(), 408 | 429 | 500 | 502..=504),
            Self::Other(error) => {
                matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::UnexpectedEof)
            }
        }
    }

    pub(super) fn explain(self) -> io::Error {
        const SIGN_IN: &str = "check the name, and sign in with `podman login` or `docker login`, \
                               or give --authfile";
        const LONGEST_SHOWN: usize = 500;
        let deepest = |error| causes(error).last().map(ToString::to_string).unwrap_or_default();
        let (cause, hint) = match &self {
            Self::Request(error) if is_about_tls(error) => (
                format!("TLS failed: {}", deepest(error)),
                Some("for a registry without a trusted certificate, give --tls-verify=false"),
            ),
            Self::Request(error) => (format!("{error}: {}", deepest(error)), None),
            Self::Status(StatusCode::UNAUTHORIZED, body) => {
                (format!("the registry wants a valid password{}", quote(body)), Some(SIGN_IN))
            }
            Self::Status(status, body) => (
                format!("the registry says {status}{}", quote(body)),
                (*status == StatusCode::FORBIDDEN).then_some(SIGN_IN),
            ),
            Self::Other(error) => (error.to_string(), None),
        };
        // Much of it is the registry's text, which a terminal must not act on.
        let cause: String = cause.chars().filter(|c| !c.is_control()).take(LONGEST_SHOWN).collect();
        io::Error::other(hint.map(|hint| format!("{cause}; {hint}")).unwrap_or(cause))
    }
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

fn is_about_tls(error: &reqwest::Error) -> bool {
    causes(error).any(<dyn Error>::is::<rustls::Error>)
}

#[test]
fn fuzzed_registry_errors_are_inert() {
    let sound = r#"{"errors": [{"code": "DENIED", "message": "no\u001b[2J entry"}]}"#;
    plyfs_fuzz::Fuzzer::text("registry errors", &[sound]).run(|body| {
        let shown = Failure::Status(StatusCode::NOT_FOUND, body.into()).explain().to_string();
        assert!(!shown.contains(char::is_control), "{shown:?}");
        !shown.contains('{')
    });
}
