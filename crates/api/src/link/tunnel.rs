//! HTTP over a link, one stream for each request.

use axum::Router;
use axum::body::Body;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt};
use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio_util::compat::FuturesAsyncReadCompatExt;

use super::Error;
use super::session::{Opener, Stream};

/// As an extension of a request, it cuts the answer off once its future ends.
#[derive(Clone)]
pub struct Until(Shared<BoxFuture<'static, ()>>);

impl Until {
    pub fn new(end: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(end.boxed().shared())
    }
}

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
        let until = request.extensions_mut().remove::<Until>();
        let mut response = sender.send_request(request).await?;
        if let Some(caller) = caller
            && response.status() == StatusCode::SWITCHING_PROTOCOLS
        {
            let relay = relay(caller, hyper::upgrade::on(&mut response)).boxed();
            match until.clone() {
                Some(Until(end)) => {
                    drop(tokio::spawn(futures::future::select(relay, end).map(drop)))
                }
                None => drop(tokio::spawn(relay)),
            }
        }
        Ok(response.map(|body| match until {
            Some(Until(end)) => {
                Body::from_stream(Body::new(body).into_data_stream().take_until(end))
            }
            None => Body::new(body),
        }))
    }
}

/// Joins two connections once both have been upgraded.
pub async fn relay(caller: OnUpgrade, callee: OnUpgrade) {
    if let Ok((caller, callee)) = tokio::try_join!(caller, callee) {
        let (mut caller, mut callee) = (TokioIo::new(caller), TokioIo::new(callee));
        // Either side hanging up is the ordinary end.
        let _ = tokio::io::copy_bidirectional(&mut caller, &mut callee).await;
    }
}

pub(super) fn answer(stream: Stream, router: Router) {
    let connection = server::conn::http1::Builder::new()
        .title_case_headers(true)
        .serve_connection(
            TokioIo::new(stream.compat()),
            TowerToHyperService::new(router),
        );
    tokio::spawn(connection.with_upgrades());
}
