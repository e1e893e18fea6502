//! The connection between a node and a server.
//!
//! The node dials. After a short preamble each way, the socket carries one yamux session. Its
//! first stream is for [messages](ToServer); every later one is an HTTP/1.1 exchange, which
//! either side may start through its [`Tunnel`] and the other answers with its `Router`.

mod frames;
mod hand_over;
mod lookup;
mod message;
mod session;
mod tunnel;

use std::io;
use std::time::Duration;

use axum::Router;
use futures::AsyncReadExt as _;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use yamux::Mode;

use crate::transport::{Peer, Socket, Transport};

pub use frames::{MAX_MESSAGE_BYTES, Receiver, Sender};
pub use hand_over::{DiskGrant, DiskSource, Estate, Succession};
pub use lookup::{Answer, Asker, MAX_QUERIES, Query};
pub use message::{Assignments, Registration, Secret, ToNode, ToServer};
pub use tunnel::{Tunnel, Until};

const MAGIC: [u8; 4] = *b"MSTR";
const VERSION: u8 = 1;
const NODE: u8 = b'n';
const SERVER: u8 = b's';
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
    #[error("the connection is closed")]
    Closed,
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    TooLarge(usize),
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

/// Dials a server's RPC address. `router` answers the requests that the server forwards.
pub async fn connect(
    transport: &Transport,
    address: &str,
    router: Router,
) -> Result<NodeEnd, Error> {
    handshake(async {
        let mut socket = transport.dial(address).await?;
        exchange_preambles(&mut socket, NODE, SERVER).await?;
        session::start(socket, Mode::Client, router).await
    })
    .await
}

/// Takes up a connection to the RPC port. `router` answers the requests that the node forwards.
pub async fn accept(mut socket: Socket, router: Router) -> Result<ServerEnd, Error> {
    handshake(async {
        exchange_preambles(&mut socket, SERVER, NODE).await?;
        session::start(socket, Mode::Server, router).await
    })
    .await
}

async fn handshake<Out, In>(
    steps: impl Future<Output = Result<session::Session, Error>>,
) -> Result<Link<Out, In>, Error>
where
    In: serde::de::DeserializeOwned + Send + 'static,
{
    let session = tokio::time::timeout(HANDSHAKE_TIMEOUT, steps)
        .await
        .map_err(|_| Error::Silent)??;
    let (reader, writer) = session.control.split();
    Ok(Link {
        sender: Sender::new(writer),
        receiver: Receiver::new(reader),
        tunnel: Tunnel::new(session.opener),
        peer: session.peer,
    })
}

/// The side that dialled speaks first.
async fn exchange_preambles(socket: &mut Socket, own: u8, expected: u8) -> Result<(), Error> {
    let preamble = [&MAGIC[..], &[VERSION, own]].concat();
    if own == NODE {
        socket.write_all(&preamble).await?;
        socket.flush().await?;
    }
    let mut theirs = [0; MAGIC.len() + 2];
    socket.read_exact(&mut theirs).await?;
    let [magic @ .., version, kind] = theirs;
    if magic != MAGIC || kind != expected {
        return Err(Error::Foreign);
    }
    if own == SERVER {
        socket.write_all(&preamble).await?;
        socket.flush().await?;
    }
    if version == VERSION {
        Ok(())
    } else {
        Err(Error::Version(version))
    }
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use axum::routing::post;
    use http::Request;
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    async fn listen() -> (TcpListener, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        (listener, address)
    }

    async fn next(listener: &TcpListener) -> Socket {
        let (tcp, _) = listener.accept().await.unwrap();
        Transport::default().accept(tcp).await.unwrap()
    }

    async fn pair() -> (NodeEnd, ServerEnd) {
        let echo = || Router::new().route("/echo", post(|body: Body| async { body }));
        let (listener, address) = listen().await;
        let server = async { accept(next(&listener).await, echo()).await };
        let plain = Transport::default();
        tokio::try_join!(connect(&plain, &address, echo()), server).unwrap()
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
        let accepted = accept(next(&listener).await, Router::new()).await;
        assert!(matches!(accepted, Err(Error::Foreign)));
    }
}
