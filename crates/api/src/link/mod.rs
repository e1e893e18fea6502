//! The connection between a node and a server.
//!
//! The node dials, and is directed to the leader. The socket then carries one yamux session. Its
//! first stream is for [messages](ToServer); every later one is an HTTP/1.1 exchange, which
//! either side may start through its [`Tunnel`] and the other answers with its `Router`.

pub mod check_in;
mod frames;
mod hand_over;
mod lookup;
mod message;
mod preamble;
mod session;
mod storage;
mod strays;
mod tunnel;

use std::io;
use std::time::Duration;

use axum::Router;
use futures::AsyncReadExt as _;
use yamux::Mode;

pub use frames::{Message, Receiver, Sender};
pub use hand_over::{DiskGrant, DiskSource, Estate, Succession};
pub use lookup::{Answer, Asker, CatalogNode, MAX_QUERIES, Query, VaultQuery};
pub use message::{Assignments, Registration, Secret, ToNode, ToServer};
pub use preamble::{Directions, Purpose, Route, dial, direct, greet};
pub use storage::{
    ATTACH_PATH, Attachment, ControllerCall, Creation, STILL_MOUNTED, STORAGE_PATH, StorageCall,
    StorageReply, VOLUME_IDENTITY, VolumeHandle,
};
pub use strays::{Fate, StopTerms, StrayVerdict};
pub use tunnel::{AskError, Tunnel, Until, relay};

use self::preamble::VERSION;
use crate::transport::{Peer, Socket, Transport};

/// Servers may briefly disagree about who leads.
const MAX_REDIRECTS: usize = 3;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the other side does not speak muster's node protocol")]
    Foreign,
    #[error("the other side speaks version {0} of the node protocol, this side {VERSION}")]
    Version(u8),
    #[error("the other side did not answer within {HANDSHAKE_TIMEOUT:?}")]
    Silent,
    #[error("the other side's certificate is not a server's")]
    NotAServer,
    #[error("the servers have no leader")]
    NoLeader,
    #[error("the connection is closed")]
    Closed,
    #[error("a message of {0} bytes is over the limit of {1}")]
    TooLarge(usize, usize),
    #[error("cannot encode a message: {0}")]
    Encode(#[from] rmp_serde::encode::Error),
    #[error("cannot decode a message: {0}")]
    Decode(#[from] rmp_serde::decode::Error),
    #[error("the connection already carries {} requests", session::MAX_REQUESTS)]
    Busy,
    #[error(transparent)]
    Http(#[from] hyper::Error),
}

/// One end of a connection, which closes once `sender` and `receiver` are both dropped.
pub struct Link<Out, In> {
    pub sender: Sender<Out>,
    pub receiver: Receiver<In>,
    pub tunnel: Tunnel,
    pub peer: Peer,
}

pub type NodeEnd = Link<ToServer, ToNode>;
pub type ServerEnd = Link<ToNode, ToServer>;

/// Dials a server's RPC address, and follows its directions to the leader. `router` answers the
/// requests that the leader forwards. Also returns the addresses of all the servers.
pub async fn connect(
    transport: &Transport,
    address: &str,
    router: Router,
) -> Result<(NodeEnd, Vec<String>), Error> {
    let (socket, servers) = reach_leader(transport, address, Purpose::Node).await?;
    Ok((start(socket, Mode::Client, router).await?, servers))
}

async fn reach_leader(
    transport: &Transport,
    address: &str,
    purpose: Purpose,
) -> Result<(Socket, Vec<String>), Error> {
    let mut address = address.to_owned();
    for _ in 0..=MAX_REDIRECTS {
        let mut socket = dial(transport, &address, purpose).await?;
        let directions = in_time(preamble::read_directions(&mut socket)).await?;
        match directions.route {
            Route::Here => return Ok((socket, directions.servers)),
            Route::There(leader) => address = leader,
            Route::NoLeader => break,
        }
    }
    Err(Error::NoLeader)
}

/// Takes up a node's connection, after [`greet`] and [`direct`]. `router` answers the requests
/// that the node forwards.
pub async fn accept(socket: Socket, router: Router) -> Result<ServerEnd, Error> {
    start(socket, Mode::Server, router).await
}

async fn start<Out, In>(socket: Socket, mode: Mode, router: Router) -> Result<Link<Out, In>, Error>
where
    In: Message,
{
    let session = in_time(session::start(socket, mode, router)).await?;
    let (reader, writer) = session.control.split();
    Ok(Link {
        sender: Sender::new(writer),
        receiver: Receiver::new(reader),
        tunnel: Tunnel::new(session.opener),
        peer: session.peer,
    })
}

async fn in_time<T>(step: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let outcome = tokio::time::timeout(HANDSHAKE_TIMEOUT, step).await;
    outcome.map_err(|_| Error::Silent)?
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use axum::routing::post;
    use http::Request;
    use tokio::io::AsyncWriteExt;
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    async fn listen() -> (TcpListener, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        (listener, address)
    }

    async fn receive(listener: &TcpListener, route: Route) -> Result<Socket, Error> {
        let (tcp, _) = listener.accept().await?;
        let mut socket = Transport::default().accept(tcp).await?;
        assert_eq!(greet(&mut socket).await?, Purpose::Node);
        let servers = Vec::new();
        direct(&mut socket, &Directions { route, servers }).await?;
        Ok(socket)
    }

    #[tokio::test]
    async fn a_forwarded_request_that_is_given_up_is_not_delivered_later() {
        let (listener, address) = listen().await;
        let transport = Transport::default();
        let accepted = async {
            let mut socket = transport
                .accept(listener.accept().await.unwrap().0)
                .await
                .unwrap();
            greet(&mut socket).await.unwrap();
            socket
        };
        let (dialled, mut accepted) =
            tokio::join!(dial(&transport, &address, Purpose::Forward), accepted);
        // Nobody reads, so the end of this stays in the sender's kernel, as in a partition.
        let mut dialled = dialled.unwrap();
        let written = dialled.write(&vec![0; 16 << 20]).await.unwrap();
        drop(dialled);
        let mut arrived = Vec::new();
        let end = tokio::io::copy(&mut accepted, &mut arrived).await;
        assert_eq!(end.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
        assert!(arrived.len() < written);
    }

    /// By way of a follower.
    async fn pair() -> (NodeEnd, ServerEnd) {
        let echo = || Router::new().route("/echo", post(|body: Body| async { body }));
        let ((follower, address), (leader, leaders_address)) = (listen().await, listen().await);
        let server = async {
            receive(&follower, Route::There(leaders_address)).await?;
            accept(receive(&leader, Route::Here).await?, echo()).await
        };
        let plain = Transport::default();
        let ((node, _), server) =
            tokio::try_join!(connect(&plain, &address, echo()), server).unwrap();
        (node, server)
    }

    #[tokio::test]
    async fn a_last_message_arrives_before_the_close() {
        let (mut node, mut server) = pair().await;
        node.sender.send(&ToServer::Heartbeat).await.unwrap();
        assert!(matches!(
            server.receiver.receive().await,
            Ok(ToServer::Heartbeat)
        ));
        let reason = "no".repeat(400_000);
        let refusal = ToNode::Refused {
            reason: reason.clone(),
        };
        tokio::spawn(async move {
            server.sender.send(&refusal).await.unwrap();
            drop(server);
        });
        let received = node.receiver.receive().await;
        assert!(matches!(received, Ok(ToNode::Refused { reason: got }) if got == reason));
        assert!(matches!(node.receiver.receive().await, Err(Error::Closed)));
    }

    #[tokio::test]
    async fn requests_pass_both_ways() {
        let (node, server) = pair().await;
        let payload = vec![7u8; 1 << 20];
        for tunnel in [&node.tunnel, &server.tunnel] {
            let request = Request::post("/echo").body(Body::from(payload.clone()));
            let response = tunnel.forward(request.unwrap()).await.unwrap();
            let echoed = to_bytes(response.into_body(), usize::MAX).await.unwrap();
            assert_eq!(echoed, payload);
        }
    }

    #[tokio::test]
    async fn a_request_does_not_wait_for_ever_on_a_link_that_has_closed() {
        let (node, server) = pair().await;
        let endless = Body::from_stream(futures::stream::pending::<io::Result<Vec<u8>>>());
        let request = Request::post("/echo").body(endless).unwrap();
        let response = node.tunnel.forward(request).await.unwrap();
        drop((node, server));
        assert!(to_bytes(response.into_body(), usize::MAX).await.is_err());
    }

    #[tokio::test]
    async fn finished_requests_free_their_streams() {
        let (node, _server) = pair().await;
        for _ in 0..session::MAX_REQUESTS * 3 {
            let request = Request::post("/echo").body(Body::empty()).unwrap();
            assert_eq!(node.tunnel.forward(request).await.unwrap().status(), 200);
        }
    }

    #[tokio::test]
    async fn another_protocol_is_turned_away() {
        let (listener, address) = listen().await;
        let mut stranger = TcpStream::connect(address).await.unwrap();
        stranger.write_all(b"GET / HTTP/1.1\r\n").await.unwrap();
        let accepted = receive(&listener, Route::Here).await;
        assert!(matches!(accepted, Err(Error::Foreign)));
    }
}
