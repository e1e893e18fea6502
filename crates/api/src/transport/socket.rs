//! A connection, and who is at its other end.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::Certificate;

/// What the other end has proved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    /// There is no TLS, so it is taken at its word.
    Unchecked,
    Server,
    /// With the node's name, if its certificate was made for one node.
    Node(Option<String>),
    User,
}

pub struct Socket {
    stream: Stream,
    peer: Peer,
}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl Socket {
    pub(super) fn plain(tcp: TcpStream) -> Self {
        Self {
            stream: Stream::Plain(tcp),
            peer: Peer::Unchecked,
        }
    }

    pub(super) fn secured(tls: TlsStream<TcpStream>, peer: Peer) -> Self {
        let stream = Stream::Tls(Box::new(tls));
        Self { stream, peer }
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The one that the other end has shown.
    pub fn certificate(&self) -> Option<Certificate> {
        match &self.stream {
            Stream::Plain(_) => None,
            Stream::Tls(tls) => Certificate::read(tls.get_ref().1.peer_certificates()?.first()?),
        }
    }

    /// Otherwise the kernel goes on sending what was written, for minutes after the socket is dropped.
    pub(crate) fn discard_unsent_on_drop(&self) -> io::Result<()> {
        match &self.stream {
            Stream::Plain(tcp) => tcp.set_zero_linger(),
            Stream::Tls(tls) => tls.get_ref().0.set_zero_linger(),
        }
    }

    /// Whether it may be told, and believed about, what only servers share.
    pub fn may_be_server(&self) -> bool {
        matches!(self.peer, Peer::Unchecked | Peer::Server)
    }
}

macro_rules! on_stream {
    ($socket:ident.$method:ident($($argument:expr),*)) => {
        match &mut $socket.get_mut().stream {
            Stream::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        on_stream!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_stream!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_stream!(self.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self.poll_shutdown(cx))
    }
}
