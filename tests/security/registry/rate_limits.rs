//! Registries that say "not now".

use std::time::{Duration, Instant};

use super::{User, challenge, repository, token};
use crate::http::{Request, Response, Server};

fn busy(status: u16, seconds: &str) -> Response {
    Response::with_header(status, "Retry-After", seconds)
}

#[test]
fn no_request_comes_before_the_time_in_retry_after() {
    let (mut repository, mut opens) = (repository(), None);
    let registry = Server::start(move |request| match (&*request.method, opens) {
        ("HEAD", None) => {
            opens = Some(Instant::now() + Duration::from_secs(1));
            busy(429, "1")
        }
        (_, Some(time)) if Instant::now() < time => Response::of(400, "too early"),
        _ => repository(request),
    });
    User::of(&registry).push().unwrap();
}

#[test]
fn every_kind_of_request_is_tried_five_times() {
    let kinds: [fn(&Request) -> bool; 5] = [
        |it| it.path == "/v2/",
        |it| it.path.starts_with("/token"),
        |it| it.path.contains("/manifests/"),
        |it| it.method == "PUT" && it.path.contains("/uploads/"),
        |it| it.method == "GET" && it.path.contains("/blobs/"),
    ];
    for (is_limited, status) in kinds.into_iter().zip([429, 429, 503, 429, 429]) {
        let limiter = || {
            let mut tries = 0;
            move |request: &Request| {
                tries += usize::from(is_limited(request));
                (is_limited(request) && tries % 5 != 0).then(|| busy(status, "0"))
            }
        };
        let (mut limit, mut token_limit, mut repository) = (limiter(), limiter(), repository());
        let tokens = Server::start(move |it| token_limit(it).unwrap_or(token("token-for-all")));
        let challenge = challenge(&tokens);
        let registry = Server::start(move |request| match limit(request) {
            Some(refusal) => refusal,
            None if request.authorization.is_some() => repository(request),
            None => challenge(),
        });
        let user = User::of(&registry);
        user.push().and_then(|()| user.pull()).unwrap();
    }
}

#[test]
fn a_rate_limit_that_does_not_pass_is_an_error() {
    for (seconds, tries) in [("0", 5), ("21600", 1), ("18446744073709551615", 1)] {
        let registry = Server::start(move |_| busy(429, seconds));
        let refusal = User::of(&registry).pull().unwrap_err();
        assert!(refusal.contains(&format!("try again in {seconds} seconds")), "{refusal}");
        assert_eq!(registry.take_requests().len(), tries);
    }
}
