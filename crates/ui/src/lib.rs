//! The web console: static files, which learn all that they show from the HTTP API.

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

/// Nothing inline runs, nothing comes from elsewhere, and no text can be assigned as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
/// What every page is, until its script has read the address.
const SHELL: &str = "assets/index.html";

struct Asset {
    path: &'static str,
    tag: &'static str,
    text: &'static str,
}

const ASSETS: &[Asset] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));

/// `/ui` with everything below it, and `/`, which leads there.
pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let home = get(async || Redirect::temporary("/ui/"));
    Router::new()
        .route("/", home.clone())
        .route("/ui", home)
        .route("/ui/", get(serve))
        .route("/ui/{*rest}", get(serve))
}

async fn serve(uri: Uri, headers: HeaderMap) -> Response {
    let named = uri.path().strip_prefix("/ui/");
    let path = named.filter(|it| it.starts_with("assets/"));
    let Some(asset) = ASSETS.iter().find(|it| it.path == path.unwrap_or(SHELL)) else {
        return (StatusCode::NOT_FOUND, "the console has no such file").into_response();
    };
    let kind = match asset.path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let head = [
        (header::CONTENT_TYPE, kind),
        // The browser asks each time, and so notices an upgrade.
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, asset.tag),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    match headers.get(header::IF_NONE_MATCH) {
        Some(tag) if tag == asset.tag => (StatusCode::NOT_MODIFIED, head).into_response(),
        _ => (head, asset.text).into_response(),
    }
}
