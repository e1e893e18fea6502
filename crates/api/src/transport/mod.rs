//! How agents reach each other: plain TCP, or TLS on which both ends show a certificate.
//!
//! As in Nomad, a certificate's name is its role: `server.REGION.nomad` or `client.REGION.nomad`.

mod authority;
mod certificate;
mod credentials;
pub mod pem;
mod skip_verification;
mod socket;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use self::authority::{Authority, AuthorityError, NewKey, Pair};
pub use self::certificate::{Certificate, Subject};
pub use self::credentials::{
    Configured, Credentials, MAX_NAME_LENGTH, Published, Renewed, Role, TlsSettings, is_agent_name,
    node_certificate_name, provider,
};
pub use self::skip_verification::SkipVerification;
pub use self::socket::{Peer, Socket};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Plain by default.
#[derive(Clone, Debug, Default)]
pub struct Transport(Option<Arc<Credentials>>);

impl Transport {
    pub fn secured(credentials: Arc<Credentials>) -> Self {
        Self(Some(credentials))
    }

    /// Connects to a server. Under TLS, whoever answers has to prove that it is one.
    pub async fn dial(&self, address: &str) -> io::Result<Socket> {
        self.reach(Role::Server, address).await
    }

    /// Likewise for a node's HTTP port.
    pub async fn dial_node(&self, address: &str) -> io::Result<Socket> {
        self.reach(Role::Client, address).await
    }

    async fn reach(&self, role: Role, address: &str) -> io::Result<Socket> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let Some(credentials) = &self.0 else {
            return Ok(Socket::plain(tcp));
        };
        let connector = TlsConnector::from(credentials.current().dialling.clone());
        let (name, peer) = match role {
            Role::Server => (credentials.server_name(), Peer::Server),
            Role::Client => (credentials.client_name()?, Peer::Node(None)),
        };
        let stream = in_time(connector.connect(name, tcp)).await?;
        credentials.unless_revoked(Socket::secured(stream.into(), peer))
    }

    /// Takes up a connection from another agent. It may take seconds, so give it a task of its own.
    pub async fn accept(&self, tcp: TcpStream) -> io::Result<Socket> {
        tcp.set_nodelay(true)?;
        let Some(credentials) = &self.0 else {
            return Ok(Socket::plain(tcp));
        };
        let acceptor = TlsAcceptor::from(credentials.current().agents.clone());
        let stream = in_time(acceptor.accept(tcp)).await?;
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let peer = certificate.and_then(|certificate| credentials.identify(certificate));
        let peer = peer.ok_or_else(|| {
            io::Error::other("its certificate is neither a server's nor a client's of this region")
        })?;
        // The leader turns a revoked node away itself, and tells it why.
        let is_node = matches!(peer, Peer::Node(_));
        let socket = Socket::secured(stream.into(), peer);
        if is_node {
            Ok(socket)
        } else {
            credentials.unless_revoked(socket)
        }
    }

    /// Likewise for a connection to the HTTP port.
    pub async fn accept_user(&self, mut tcp: TcpStream) -> io::Result<Socket> {
        tcp.set_nodelay(true)?;
        let Some(credentials) = &self.0 else {
            return Ok(Socket::plain(tcp));
        };
        in_time(turn_away_plain_http(&mut tcp)).await?;
        let acceptor = TlsAcceptor::from(credentials.current().users.clone());
        let stream = in_time(acceptor.accept(tcp)).await?;
        credentials.unless_revoked(Socket::secured(stream.into(), Peer::User))
    }

    /// The one that this agent shows.
    pub fn certificate(&self) -> Option<Certificate> {
        Some(self.0.as_ref()?.certificate())
    }

    pub fn is_secured(&self) -> bool {
        self.0.is_some()
    }
}

/// Otherwise whoever forgot the `s` of `https` is shown the bytes of a TLS alert.
async fn turn_away_plain_http(tcp: &mut TcpStream) -> io::Result<()> {
    let mut first = [0];
    tcp.peek(&mut first).await?;
    if !first[0].is_ascii_uppercase() {
        return Ok(());
    }
    let answer = "HTTP/1.0 400 Bad Request\r\n\r\nthis agent speaks TLS: use https://\n";
    tcp.write_all(answer.as_bytes()).await?;
    tcp.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the answer.
    tokio::io::copy(tcp, &mut tokio::io::sink()).await?;
    Err(io::Error::other("the caller speaks plain HTTP"))
}

async fn in_time<T>(handshake: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "the TLS handshake took too long");
    let finished = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await;
    (finished.map_err(late)?).map_err(|error| io::Error::new(error.kind(), format!("TLS: {error}")))
}
