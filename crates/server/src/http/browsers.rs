//! Keeps the pages of other sites away from the API.
//!
//! Any page can make a browser send a request to an agent that the browser can reach. Such a
//! request names the page in `Origin` or `Sec-Fetch-Site`, or, if the page's own name was pointed
//! at the agent, in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Error;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const FETCH_DESTINATION: HeaderName = HeaderName::from_static("sec-fetch-dest");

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
    match objection(&names, &request) {
        Some(reason) => Error::new(StatusCode::FORBIDDEN, reason).into_response(),
        None => next.run(request).await,
    }
}

fn objection(names: &HostNames, request: &Request) -> Option<&'static str> {
    let text = |name| request.headers().get(name).map(|value| value.as_bytes());
    let host = text(header::HOST);
    if host.is_some_and(|host| !names.include(host)) {
        return Some("the Host header must be an IP address, localhost or in http_allowed_hosts");
    }
    let foreign = |origin: &[u8]| {
        let authority = (origin.strip_prefix(b"http://")).or(origin.strip_prefix(b"https://"));
        host.is_none() || authority != host
    };
    // Any page may link to the console, whose pages hold no data and change nothing by being opened.
    let is_link = request.method() == Method::GET
        && text(FETCH_DESTINATION).is_some_and(|kind| kind == b"document")
        && (request.uri() == "/" || request.uri().path().split('/').nth(1) == Some("ui"));
    // A GET for an image has no `Origin`.
    let is_from_elsewhere =
        text(FETCH_SITE).is_some_and(|site| site != b"same-origin" && site != b"none");
    let refused = text(header::ORIGIN).is_some_and(foreign) || (is_from_elsewhere && !is_link);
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
            let mut request = Request::default();
            for (name, value) in more.into_iter().chain([("host", host)]) {
                request.headers_mut().insert(name, value.parse().unwrap());
            }
            assert_eq!(
                objection(&names, &request).is_none(),
                passes,
                "{host} {more:?}"
            );
        }
    }

    #[test]
    fn another_site_may_only_link_to_the_console() {
        for (method, host, path, destination, passes) in [
            ("GET", "localhost", "/", "document", true),
            ("GET", "localhost", "/ui/jobs/web", "document", true),
            ("GET", "localhost", "/ui/jobs/web", "iframe", false),
            ("GET", "localhost", "/ui/assets/main.js", "script", false),
            ("GET", "localhost", "/v1/client/gc", "document", false),
            ("GET", "localhost", "/uix", "document", false),
            ("POST", "localhost", "/ui/", "document", false),
            ("GET", "example.com", "/ui/", "document", false),
        ] {
            let request = (Request::builder().method(method).uri(path))
                .header("host", host)
                .header(FETCH_SITE, "cross-site")
                .header(FETCH_DESTINATION, destination);
            let request = request.body(Default::default()).unwrap();
            let objection = objection(&HostNames::Only([].into()), &request);
            assert_eq!(objection.is_none(), passes, "{method} {path} {destination}");
        }
    }
}
