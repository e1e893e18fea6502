//! One HTTP or HTTPS exchange on a connection of its own, for checks and artifacts.

use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::http::{HeaderValue, Request, Response, header};
use hyper_util::rt::TokioIo;
use muster_api::transport::{Credulous, provider};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::{Position, Url};

/// The machine's certificate authorities, read when they are first needed.
static AUTHORITIES: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(store)
});

/// What an HTTPS server has to prove.
#[derive(Clone, Copy, Default)]
pub(crate) struct Trust<'a> {
    pub(crate) skip_verification: bool,
    /// If not the URL's host.
    pub(crate) server_name: Option<&'a str>,
}

/// Sends `request` to `url`, whatever its own URI says. Errors do not quote the URL, which may hold secrets.
pub(crate) async fn send(
    url: &Url,
    mut request: Request<Body>,
    trust: Trust<'_>,
) -> Result<Response<Body>, String> {
    let is_encrypted = match url.scheme() {
        "http" => false,
        "https" => true,
        other => return Err(format!("{other}: is neither http: nor https:")),
    };
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let authority = &url[Position::BeforeHost..Position::AfterPort];
    let target = url[Position::BeforePath..Position::AfterQuery].parse();
    *request.uri_mut() = target.map_err(|error| format!("the URL's path is not valid: {error}"))?;
    let headers = request.headers_mut();
    let own_host = HeaderValue::from_str(authority).map_err(|error| error.to_string())?;
    headers.entry(header::HOST).or_insert(own_host);
    headers
        .entry(header::USER_AGENT)
        .or_insert(HeaderValue::from_static("muster"));

    let unreachable = |error| format!("cannot connect to {authority}: {error}");
    let port = url.port_or_known_default().unwrap_or_default();
    let socket = TcpStream::connect((host, port))
        .await
        .map_err(unreachable)?;
    if !is_encrypted {
        return exchange(socket, request).await;
    }
    let name = ServerName::try_from(trust.server_name.unwrap_or(host).to_owned());
    let name = name.map_err(|error| error.to_string())?;
    let connector = connector(trust).map_err(|error| error.to_string())?;
    exchange(
        connector.connect(name, socket).await.map_err(unreachable)?,
        request,
    )
    .await
}

pub(crate) async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> Result<Response<Body>, String> {
    let broken = |error| format!("the connection broke: {error}");
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    // It ends when the answer is read or dropped.
    tokio::spawn(connection);
    Ok(sender
        .send_request(request)
        .await
        .map_err(broken)?
        .map(Body::new))
}

fn connector(trust: Trust<'_>) -> Result<TlsConnector, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions()?;
    let builder = match trust.skip_verification {
        true => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Credulous)),
        false => builder.with_root_certificates(AUTHORITIES.clone()),
    };
    Ok(Arc::new(builder.with_no_client_auth()).into())
}
