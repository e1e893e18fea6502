//! A client for the HTTP API, which muster and Nomad share.
//!
//! Each endpoint is a method of [`Client`] that returns a [`Call`]. Refine the call, then await it.

mod call;
mod endpoints;
mod stream;
mod tls;
mod watch;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderValue, StatusCode, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

pub use call::{Call, Reply};
pub use stream::{Chunks, Documents};
pub use tls::TlsOptions;
pub use watch::Watch;

pub const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum Error {
    #[error("{0:?} is not an agent's address: write it as http://HOST:PORT or https://HOST:PORT")]
    Address(String),
    #[error("cannot set up TLS: {0}")]
    Tls(String),
    #[error("the agent's address cannot hold a user name or password; use a token")]
    Credentials,
    #[error("the token holds characters that an HTTP header cannot")]
    Token,
    #[error("cannot make the request: {0}")]
    Request(http::Error),
    #[error("cannot make the request: {0}")]
    Body(Arc<serde_json::Error>),
    #[error("no agent answers at {address}: {cause}")]
    #[diagnostic(help("start one with `muster agent -dev`, or give its address in MUSTER_ADDR"))]
    Unreachable { address: String, cause: String },
    #[error("no secure connection to {address}: {cause}")]
    #[diagnostic(help("see -ca-cert, -client-cert, -client-key and -tls-server-name"))]
    Handshake { address: String, cause: String },
    #[error("the connection to the agent broke: {0}")]
    Broken(String),
    #[error("the agent did not answer within {} seconds", .0.as_secs())]
    TimedOut(Duration),
    #[error("{message} (HTTP {})", status.as_u16())]
    Refused { status: StatusCode, message: String },
    #[error("the agent's answer cannot be read: {0}")]
    Answer(String),
}

impl Error {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == StatusCode::NOT_FOUND)
    }

    /// Whether the servers have no connection to the node that was to answer, or lost it meanwhile.
    pub fn is_node_away(&self) -> bool {
        matches!(self, Self::Refused { status, message }
            if *status == StatusCode::BAD_GATEWAY || message.starts_with("No path to node"))
    }

    /// Whether the agent may only be restarting.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Broken(_) | Self::TimedOut(_) => true,
            Self::Refused { status, .. } => *status == StatusCode::SERVICE_UNAVAILABLE,
            _ => false,
        }
    }
}

/// Cheap to clone; clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    address: String,
    namespace: Option<String>,
    region: Option<String>,
    token: Option<HeaderValue>,
}

impl Client {
    /// `address` is `http://HOST:PORT`, perhaps with a path that a proxy wants; `http://` is optional.
    pub fn new(address: &str) -> Result<Self, Error> {
        Self::with_tls(address, &TlsOptions::default())
    }

    /// The options count only for an address that starts with `https://`.
    pub fn with_tls(address: &str, tls: &TlsOptions) -> Result<Self, Error> {
        if address.contains('@') {
            return Err(Error::Credentials);
        }
        let scheme = if address.contains("://") {
            ""
        } else {
            "http://"
        };
        let base = format!("{scheme}{}", address.trim().trim_end_matches('/'));
        let uri = base.parse::<Uri>().ok().filter(|uri| uri.query().is_none());
        let secure = match uri.as_ref().and_then(Uri::scheme_str) {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(Error::Address(address.into())),
        };
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = tls.connector(connector, secure)?;
        Ok(Self {
            http: legacy::Client::builder(TokioExecutor::new()).build(connector),
            address: base,
            namespace: None,
            region: None,
            token: None,
        })
    }

    pub fn with_token(mut self, token: &str) -> Result<Self, Error> {
        let mut value = HeaderValue::from_str(token).map_err(|_| Error::Token)?;
        value.set_sensitive(true);
        self.token = Some(value);
        Ok(self)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn with_region(mut self, region: &str) -> Self {
        self.region = Some(region.into());
        self
    }

    /// `*` makes lists cover every namespace.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            ..self.clone()
        }
    }

    /// For a route that has no method here. `path` is what follows `/v1/`.
    pub fn get(&self, path: &[&str]) -> Call<serde_json::Value> {
        Call::new(self, http::Method::GET, path)
    }

    /// For a request whose body names the namespaces.
    pub fn without_namespace(&self) -> Self {
        Self {
            namespace: None,
            ..self.clone()
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }
}

/// Leaves out the token.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({})", self.address)
    }
}

/// The innermost cause: hyper's own messages say only which layer failed.
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}

/// Whether TLS is what failed. An `io::Error` does not name what it wraps as its source.
fn is_about_tls(error: &(dyn std::error::Error + 'static)) -> bool {
    let wrapped = error.downcast_ref().and_then(std::io::Error::get_ref);
    error.is::<rustls::Error>()
        || wrapped.is_some_and(|wrapped| is_about_tls(wrapped))
        || error.source().is_some_and(is_about_tls)
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::routing::get;
    use serde_json::{Value, json};

    use super::*;

    async fn serve(router: Router) -> Client {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::new(&listener.local_addr().unwrap().to_string()).unwrap();
        tokio::spawn(async { axum::serve(listener, router).await });
        client
    }

    #[tokio::test]
    async fn ids_and_parameters_stay_text() {
        let echo = async |uri: Uri| ([("X-Nomad-Index", "7")], json!(uri.to_string()).to_string());
        let client = serve(Router::new().fallback(echo))
            .await
            .in_namespace("a&b");
        let reply = client.job("x/y?é").raw().reply().await.unwrap();
        assert_eq!(reply.value, "/v1/job/x%2Fy%3F%C3%A9?namespace=a%26b");
        assert_eq!(reply.index, 7);
    }

    #[tokio::test]
    async fn a_node_that_broke_off_its_answer_is_away() {
        let refuse = async || (StatusCode::BAD_GATEWAY, "node n did not answer");
        let client = serve(Router::new().fallback(refuse)).await;
        assert!(client.job("a").await.unwrap_err().is_node_away());
    }

    #[tokio::test]
    async fn a_refusal_keeps_its_message() {
        let refuse = async || (StatusCode::NOT_FOUND, "job not found\n");
        let client = serve(Router::new().fallback(refuse)).await;
        let error = client.job("a").await.unwrap_err();
        assert!(error.is_not_found());
        assert_eq!(error.to_string(), "job not found (HTTP 404)");
    }

    #[tokio::test]
    async fn a_stream_is_cut_into_documents_wherever_its_chunks_end() {
        let chunks = [r#"{"a":1}{"a""#, ":2}\n", "{}"];
        let body = async move || {
            axum::body::Body::from_stream(futures::stream::iter(
                chunks.map(Ok::<_, std::io::Error>),
            ))
        };
        let client = serve(Router::new().route("/v1/event/stream", get(body))).await;
        let mut stream = client.events().stream().await.unwrap().documents();
        let mut seen: Vec<Value> = Vec::new();
        while let Some(document) = stream.next().await.unwrap() {
            seen.push(document);
        }
        assert_eq!(seen, [json!({"a": 1}), json!({"a": 2}), json!({})]);
    }

    #[test]
    fn only_http_addresses_are_taken() {
        assert!(matches!(Client::new("u:p@a:1"), Err(Error::Credentials)));
        assert!(matches!(Client::new("unix:///a"), Err(Error::Address(_))));
        assert!(matches!(Client::new("a b"), Err(Error::Address(_))));
    }
}
