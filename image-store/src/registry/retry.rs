//! Which failures are worth another try, and what to tell users about the others.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;
use std::{iter, thread};

use oci_client::errors::{OciDistributionError as Failure, OciErrorCode, Result as Answer};

/// How long a registry may say nothing.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const PAUSES: [Duration; 3] =
    [Duration::from_millis(500), Duration::from_secs(1), Duration::from_secs(3)];

pub(super) fn silent() -> Failure {
    io::Error::new(ErrorKind::TimedOut, "the registry does not answer").into()
}

pub(super) fn retrying<T>(mut attempt: impl FnMut() -> Answer<T>) -> io::Result<T> {
    for pause in PAUSES {
        match attempt() {
            Err(failure) if may_pass(&failure) => {
                tracing::warn!("trying again in {pause:?}: {}", explain(failure));
                thread::sleep(pause);
            }
            answer => return answer.map_err(explain),
        }
    }
    attempt().map_err(explain)
}

fn may_pass(failure: &Failure) -> bool {
    match failure {
        Failure::RequestError(error) => !is_about_tls(error) && !error.is_builder(),
        Failure::ServerError { code, .. } => matches!(code, 408 | 429 | 500 | 502..=504),
        Failure::RegistryError { envelope, .. } => {
            envelope.errors.iter().any(|error| error.code == OciErrorCode::Toomanyrequests)
        }
        Failure::IoError(error) => {
            matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionAborted)
        }
        _ => false,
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

pub(super) fn explain(failure: Failure) -> io::Error {
    const SIGN_IN: &str = "check the name, and sign in with `podman login` or `docker login`, \
                           or give --authfile";
    const LONGEST_SHOWN: usize = 500;
    let deepest = |error| causes(error).last().map(ToString::to_string).unwrap_or_default();
    let (cause, hint) = match &failure {
        Failure::RequestError(error) if is_about_tls(error) => (
            format!("TLS failed: {}", deepest(error)),
            Some("for a registry without a trusted certificate, give --tls-verify=false"),
        ),
        Failure::RequestError(error) => (format!("{error}: {}", deepest(error)), None),
        Failure::IoError(error) => (deepest(error), None),
        Failure::UnauthorizedError { .. } | Failure::ServerError { code: 401, .. } => {
            ("the registry wants a valid password".into(), Some(SIGN_IN))
        }
        Failure::AuthenticationFailure(_) | Failure::ServerError { code: 403, .. } => {
            (failure.to_string(), Some(SIGN_IN))
        }
        Failure::RegistryError { envelope, .. } => {
            let said: Vec<_> = envelope.errors.iter().map(|error| &*error.message).collect();
            let is_denied = envelope.errors.iter().any(|it| it.code == OciErrorCode::Denied);
            (format!("the registry says: {}", said.join("; ")), is_denied.then_some(SIGN_IN))
        }
        _ => (failure.to_string(), None),
    };
    // Much of it is the registry's text, which a terminal must not act on.
    let cause: String = cause.chars().filter(|c| !c.is_control()).take(LONGEST_SHOWN).collect();
    io::Error::other(hint.map(|hint| format!("{cause}; {hint}")).unwrap_or(cause))
}
