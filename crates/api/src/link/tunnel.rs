//! HTTP over a link, one stream for each request.

use axum::Router;
use axum::body::Body;
use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio_util::compat::FuturesAsyncReadCompatExt;

use super::Error;
use super::session::Opener;

/// Sends HTTP requests to the other end's router. It does not keep the link open.
#[derive(Clone)]
pub struct Tunnel(Opener);

impl Tunnel {
    pub(super) fn new(opener: Opener) -> Self {
        Self(opener)
    }

    /// Passes a request on as it is. Both bodies stream, and an upgraded connection is relayed.
    pub async fn forward(&self, mut request: Request<Body>) -> Result<Response<Body>, Error> {
        let stream = TokioIo::new(self.0.open().await?.compat());
        let (mut sender, connection) = client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection.with_upgrades());
        let caller = request.extensions_mut().remove::<OnUpgrade>();
        let mut response = sender.send_request(request).await?;
        if let Some(caller) = caller
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            tokio::spawn(relay(caller, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Body::new))
    }
}

async fn relay(caller: OnUpgrade, callee: OnUpgrade) {
    if let Ok((caller, callee)) = tokio::try_join!(caller, callee) {
        let (mut caller, mut callee) = (TokioIo::new(caller), TokioIo::new(callee));
        // Either side hanging up is the ordinary end.
        let _ = tokio::io::copy_bidirectional(&mut caller, &mut callee).await;
    }
}

pub(super) fn answer(stream: yamux::Stream, router: Router) {
    let connection = server::conn::http1::Builder::new()
        .title_case_headers(true)
        .serve_connection(
            TokioIo::new(stream.compat()),
            TowerToHyperService::new(router),
        );
    tokio::spawn(connection.with_upgrades());
}
