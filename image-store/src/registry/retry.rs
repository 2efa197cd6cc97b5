//! How long to wait before another try, and when to give up.

use std::time::{Duration, SystemTime};
use std::{io, thread};

use httpdate::parse_http_date;
use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use super::failure::{Answer, Failure};

/// In milliseconds.
const PAUSES: &[u64] = &[500, 1000, 3000];
/// A rate limit takes longer to pass. These are skopeo's.
const PAUSES_WHEN_BUSY: &[u64] = &[2000, 4000, 8000, 16_000];
/// Of all the pauses for one request.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) fn retrying<T>(mut attempt: impl FnMut() -> Answer<T>) -> io::Result<T> {
    let (mut tries, mut time_left) = (0, LONGEST_WAIT);
    loop {
        let failure = match attempt() {
            Err(failure) if failure.may_pass() => failure,
            answer => return answer.map_err(Failure::explain),
        };
        let (pauses, asked) = match failure {
            Failure::Status(StatusCode::TOO_MANY_REQUESTS, _, asked)
            | Failure::Status(_, _, asked @ Some(_)) => (PAUSES_WHEN_BUSY, asked),
            _ => (PAUSES, None),
        };
        let error = failure.explain();
        let pause = pauses.get(tries).map(|&usual| asked.unwrap_or(Duration::from_millis(usual)));
        let Some(pause) = pause.filter(|&pause| pause <= time_left) else {
            let advice = asked.map(|asked| format!("; try again in {} seconds", asked.as_secs()));
            return Err(io::Error::other(format!("{error}{}", advice.unwrap_or_default())));
        };
        tracing::warn!("trying again in {pause:.1?}: {error}");
        thread::sleep(pause);
        (tries, time_left) = (tries + 1, time_left - pause);
    }
}

/// Reads `Retry-After`, which is seconds or a date. One that makes no sense asks for nothing.
pub(super) fn pause_asked(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| parse_http_date(text(name)?).ok();
    match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        // By the registry's own clock, since this machine's may be wrong.
        Err(_) => {
            date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok()
        }
    }
}

/// The three forms of a date are the examples of RFC 9110.
#[test]
fn retry_after_is_seconds_or_a_date() {
    for (value, seconds) in [
        ("120", Some(120)),
        ("Sun, 06 Nov 1994 08:49:37 GMT", Some(37)),
        ("Sunday, 06-Nov-94 08:49:37 GMT", Some(37)),
        ("Sun Nov  6 08:49:37 1994", Some(37)),
        ("Sun, 06 Nov 1994 08:48:00 GMT", None),
        ("-1", None),
        ("soon", None),
    ] {
        let headers = [(RETRY_AFTER, value), (DATE, "Sun, 06 Nov 1994 08:49:00 GMT")];
        let headers = headers.into_iter().map(|(name, text)| (name, text.parse().unwrap()));
        assert_eq!(pause_asked(&headers.collect()), seconds.map(Duration::from_secs), "{value}");
    }
}
