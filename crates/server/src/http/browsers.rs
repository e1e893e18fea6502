//! Keeps the pages of other sites away from the API.
//!
//! Any page can make a browser send a request to an agent that the browser can reach. Such a
//! request names the page in `Origin` or `Sec-Fetch-Site`, or, if the page's own name was pointed
//! at the agent, in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Error;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// What an agent may be called, beside `localhost` and any IP address.
#[derive(Clone)]
pub enum HostNames {
    /// Under TLS the browser has held the name against the certificate.
    Any,
    Only(Arc<[String]>),
}

/// Middleware, for [`axum::middleware::from_fn_with_state`].
pub async fn refuse_browsers(
    State(names): State<HostNames>,
    request: Request,
    next: Next,
) -> Response {
    match objection(&names, request.headers()) {
        Some(reason) => Error::new(StatusCode::FORBIDDEN, reason).into_response(),
        None => next.run(request).await,
    }
}

fn objection(names: &HostNames, headers: &HeaderMap) -> Option<&'static str> {
    let text = |name| headers.get(name).map(|value| value.as_bytes());
    let host = text(header::HOST);
    if host.is_some_and(|host| !names.include(host)) {
        return Some("the Host header must be an IP address, localhost or in http_allowed_hosts");
    }
    let foreign = |origin: &[u8]| {
        let authority = (origin.strip_prefix(b"http://")).or(origin.strip_prefix(b"https://"));
        host.is_none() || authority != host
    };
    // A GET for an image has no `Origin`.
    let refused = text(header::ORIGIN).is_some_and(foreign)
        || text(FETCH_SITE).is_some_and(|site| site != b"same-origin" && site != b"none");
    refused.then_some("requests from web pages of another origin are refused")
}

impl HostNames {
    fn include(&self, host: &[u8]) -> bool {
        let Self::Only(names) = self else {
            return true;
        };
        Authority::try_from(host).is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name.parse::<IpAddr>().is_ok()
                || name.eq_ignore_ascii_case("localhost")
                || names.iter().any(|each| each.eq_ignore_ascii_case(name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_agents_own_pages_and_other_programs_pass() {
        let names = HostNames::Only(["s1.test".into()].into());
        for (host, more, passes) in [
            ("127.0.0.1", None, true),
            ("LOCALHOST:4646", None, true),
            ("[::1]:4646", None, true),
            ("10.0.0.1:4646", None, true),
            ("S1.test:4646", None, true),
            (
                "s1.test:4646",
                Some(("origin", "http://s1.test:4646")),
                true,
            ),
            ("s1.test:4646", Some(("origin", "http://s1.test:80")), false),
            ("127.0.0.1:4646", Some(("origin", "null")), false),
            ("127.0.0.1", Some(("sec-fetch-site", "none")), true),
            ("127.0.0.1", Some(("sec-fetch-site", "same-site")), false),
            ("127.0.0.1", Some(("sec-fetch-site", "cross-site")), false),
            ("example.com:4646", None, false),
            ("127.0.0.1.example.com", None, false),
        ] {
            let mut headers = HeaderMap::new();
            for (name, value) in more.into_iter().chain([("host", host)]) {
                headers.insert(name, value.parse().unwrap());
            }
            assert_eq!(
                objection(&names, &headers).is_none(),
                passes,
                "{host} {more:?}"
            );
        }
    }
}
