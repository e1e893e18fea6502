//! The first bytes on a connection to a server: what it is for and, for a node, where to go.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Error, in_time};
use crate::transport::{Socket, Transport};

const MAGIC: [u8; 4] = *b"MSTR";
pub(super) const VERSION: u8 = 1;
const SERVER: u8 = b's';
/// Short, because a server that is cut off says nothing, and another may be fine.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Purpose {
    Node = b'n',
    /// Servers replicating, voting or joining.
    Raft = b'r',
    /// HTTP that one server passes to another.
    Forward = b'f',
    /// An agent that checks in with the leader about its certificate.
    CheckIn = b'c',
}

/// A server's first words to a node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Directions {
    pub route: Route,
    /// The RPC addresses of all the servers.
    pub servers: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// This server leads, and the session starts.
    Here,
    There(String),
    NoLeader,
}

/// Connects to a server's RPC port.
pub async fn dial(transport: &Transport, address: &str, purpose: Purpose) -> io::Result<Socket> {
    let introduced = async {
        let mut socket = transport.dial(address).await?;
        // A write that was given up during a partition must not arrive after it, and undo later ones.
        if purpose == Purpose::Forward {
            socket.discard_unsent_on_drop()?;
        }
        say(&mut socket, purpose as u8).await?;
        match hear(&mut socket).await? {
            (VERSION, SERVER) => Ok(socket),
            (VERSION, _) => Err(Error::Foreign),
            (version, _) => Err(Error::Version(version)),
        }
    };
    timeout(DIAL_TIMEOUT, introduced)
        .await?
        .map_err(|error| match error {
            Error::Io(error) => error,
            other => io::Error::other(other),
        })
}

/// The server's half of [`dial`]. Only a server's certificate is good for replicating and forwarding.
pub async fn greet(socket: &mut Socket) -> Result<Purpose, Error> {
    let (version, kind) = in_time(hear(socket)).await?;
    let mut purposes = [
        Purpose::Node,
        Purpose::Raft,
        Purpose::Forward,
        Purpose::CheckIn,
    ]
    .into_iter();
    let purpose = purposes
        .find(|it| *it as u8 == kind)
        .ok_or(Error::Foreign)?;
    if matches!(purpose, Purpose::Raft | Purpose::Forward) && !socket.may_be_server() {
        return Err(Error::NotAServer);
    }
    say(socket, SERVER).await?;
    match version {
        VERSION => Ok(purpose),
        _ => Err(Error::Version(version)),
    }
}

pub async fn direct(socket: &mut Socket, directions: &Directions) -> Result<(), Error> {
    let encoded = rmp_serde::to_vec_named(directions)?;
    let length = u16::try_from(encoded.len())
        .map_err(|_| Error::TooLarge(encoded.len(), u16::MAX.into()))?;
    socket
        .write_all(&[&length.to_be_bytes()[..], &encoded].concat())
        .await?;
    Ok(socket.flush().await?)
}

pub(super) async fn read_directions(socket: &mut Socket) -> Result<Directions, Error> {
    let mut encoded = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut encoded).await?;
    Ok(rmp_serde::from_slice(&encoded)?)
}

async fn say(socket: &mut Socket, kind: u8) -> io::Result<()> {
    socket
        .write_all(&[&MAGIC[..], &[VERSION, kind]].concat())
        .await?;
    socket.flush().await
}

async fn hear(socket: &mut Socket) -> Result<(u8, u8), Error> {
    let mut theirs = [0; MAGIC.len() + 2];
    socket.read_exact(&mut theirs).await?;
    let [magic @ .., version, kind] = theirs;
    (magic == MAGIC)
        .then_some((version, kind))
        .ok_or(Error::Foreign)
}
