//! Keeps web pages away from an API that has no access control.
//!
//! Any page can make a browser send a request to the loopback address. Such a request names the
//! page in `Origin`, or, if the page's own name was pointed here, in `Host`.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Error;

/// Middleware, for [`axum::middleware::from_fn`].
pub async fn refuse_browsers(request: Request, next: Next) -> Response {
    match objection(request.headers()) {
        Some(reason) => Error::new(StatusCode::FORBIDDEN, reason).into_response(),
        None => next.run(request).await,
    }
}

fn objection(headers: &HeaderMap) -> Option<&'static str> {
    let host = headers.get(header::HOST).map(|host| host.as_bytes());
    if host.is_some_and(|host| !is_loopback(host)) {
        return Some("the Host header must be localhost or a loopback address");
    }
    let origin = headers.get(header::ORIGIN)?.as_bytes();
    let same = host.is_some() && origin.strip_prefix(b"http://") == host;
    (!same).then_some("requests from web pages of another origin are refused")
}

fn is_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_callers_pass() {
        for (host, origin, passes) in [
            ("127.0.0.1", None, true),
            ("LOCALHOST:4646", None, true),
            ("[::1]:4646", None, true),
            ("localhost:4646", Some("http://localhost:4646"), true),
            ("localhost:4646", Some("http://localhost:8000"), false),
            ("127.0.0.1:4646", Some("null"), false),
            ("example.com:4646", None, false),
            ("127.0.0.1.example.com", None, false),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert(header::HOST, host.parse().unwrap());
            headers.extend(origin.map(|origin| (header::ORIGIN, origin.parse().unwrap())));
            assert_eq!(objection(&headers).is_none(), passes, "{host} {origin:?}");
        }
    }
}
