//! An agent's check-in: it learns whom to trust, and gets a new certificate when one is due.
//!
//! It has a connection of its own, so that nothing but the certificate which opened that says who is asking.

use std::collections::BTreeSet;

use muster_model::time::Span;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Error, Purpose, in_time, reach_leader};
use crate::transport::{Published, Socket, Transport};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_ANSWER_BYTES: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// In PEM form, for the next certificate.
    pub public_key: String,
    /// The ids of the published authorities that the agent has stored.
    pub trusts: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub published: Published,
    /// In PEM form.
    pub certificate: Option<String>,
    /// Why there is none, although one is due.
    pub refusal: Option<String>,
    pub again_in: Span,
}

/// `address` is any server's.
pub async fn ask(transport: &Transport, address: &str, request: &Request) -> Result<Answer, Error> {
    let (mut socket, _) = reach_leader(transport, address, Purpose::CheckIn).await?;
    send(&mut socket, request).await?;
    in_time(receive(&mut socket, MAX_ANSWER_BYTES)).await
}

/// The leader's half of [`ask`].
pub async fn serve(
    mut socket: Socket,
    answer: impl FnOnce(Request) -> Answer,
) -> Result<(), Error> {
    let request = in_time(receive(&mut socket, MAX_REQUEST_BYTES)).await?;
    in_time(send(&mut socket, &answer(request))).await
}

async fn send(socket: &mut Socket, message: &impl Serialize) -> Result<(), Error> {
    let encoded = rmp_serde::to_vec_named(message)?;
    let length = u32::try_from(encoded.len()).unwrap_or(u32::MAX);
    socket
        .write_all(&[&length.to_be_bytes()[..], &encoded].concat())
        .await?;
    Ok(socket.flush().await?)
}

async fn receive<T: DeserializeOwned>(socket: &mut Socket, limit: usize) -> Result<T, Error> {
    let length = socket.read_u32().await? as usize;
    if length > limit {
        return Err(Error::TooLarge(length, limit));
    }
    let mut encoded = vec![0; length];
    socket.read_exact(&mut encoded).await?;
    Ok(rmp_serde::from_slice(&encoded)?)
}
