//! How a server reaches the others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use muster_api::link::{self, Purpose};
use muster_api::transport::{Socket, Transport};
use openraft::RaftNetworkFactory;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::network::v2::RaftNetworkV2;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::keys::KeyCheck;
use super::rollback::RollbackGuard;
use super::wire::{self, AppendResponse, Message, Request, Response};
use super::{Member, ServerId, Snapshot, Types, Vote};
use crate::locking::Lock;

/// A connection that takes longer than this, and than its bytes need, is given up for dead.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const SLOWEST_BYTES_PER_SECOND: f64 = 500_000.0;
const MAX_IDLE_PER_SERVER: usize = 4;
const COPY_BUFFER_BYTES: usize = 256 << 10;

type Connection = BufReader<Socket>;

/// Raft gives up on a heartbeat quickly. An exchange therefore runs in a task of its own, which
/// keeps the connection for the next, and a slow one holds no other up.
pub(super) struct Peers {
    transport: Transport,
    idle: Mutex<HashMap<String, Vec<Connection>>>,
    /// Raft's own copy of an address is not updated when a server moves.
    pub(super) addresses: Mutex<BTreeMap<ServerId, String>>,
}

impl Peers {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            transport,
            idle: Mutex::default(),
            addresses: Mutex::default(),
        }
    }

    pub(super) async fn ask(
        self: &Arc<Self>,
        address: &str,
        request: &Request,
    ) -> io::Result<Response> {
        let (peers, address, encoded) = (self.clone(), address.to_owned(), wire::encode(request)?);
        let exchange = tokio::spawn(async move {
            let limit = time_for(encoded.len() as u64);
            let answered = timeout(limit, peers.exchange(&address, &encoded)).await;
            if answered.is_err() {
                peers.idle.locked().remove(&address);
            }
            answered?
        });
        accepted(exchange.await??)
    }

    /// What the server with this id says of itself, if it is at that address.
    pub(super) async fn ping(self: &Arc<Self>, id: ServerId, address: &str) -> io::Result<Member> {
        match self.ask(address, &Request::To(id, Message::Ping)).await? {
            Response::Pong(member) => Ok(member),
            _ => Err(unexpected()),
        }
    }

    /// Every request is safe to repeat, as it is when the other end has closed an idle connection.
    async fn exchange(&self, address: &str, encoded: &[u8]) -> io::Result<Response> {
        let idle = self.idle.locked().get_mut(address).and_then(Vec::pop);
        if let Some(connection) = idle {
            if let Ok(response) = self.exchange_on(connection, address, encoded).await {
                return Ok(response);
            }
            self.idle.locked().remove(address);
        }
        let connection = self.dial(address).await?;
        self.exchange_on(connection, address, encoded).await
    }

    async fn exchange_on(
        &self,
        mut connection: Connection,
        address: &str,
        encoded: &[u8],
    ) -> io::Result<Response> {
        wire::send(&mut connection, encoded).await?;
        let response = wire::receive(&mut connection).await?;
        let mut idle = self.idle.locked();
        let idle = idle.entry(address.to_owned()).or_default();
        if idle.len() < MAX_IDLE_PER_SERVER {
            idle.push(connection);
        }
        Ok(response)
    }

    async fn dial(&self, address: &str) -> io::Result<Connection> {
        let socket = link::dial(&self.transport, address, Purpose::Raft).await?;
        Ok(BufReader::new(socket))
    }
}

fn time_for(bytes: u64) -> Duration {
    ANSWER_TIMEOUT + Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND)
}

fn accepted(response: Response) -> io::Result<Response> {
    match response {
        Response::Failed(reason) => Err(io::Error::other(reason)),
        response => Ok(response),
    }
}

pub(super) fn unexpected() -> io::Error {
    io::Error::other("the answer is to another question")
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    Unreachable::new(&error).into()
}

#[derive(Clone)]
pub(super) struct Network {
    pub(super) peers: Arc<Peers>,
    pub(super) rollback: Arc<RollbackGuard>,
    pub(super) keys: Arc<KeyCheck>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, id: ServerId, member: &Member) -> Peer {
        Peer {
            network: self.clone(),
            id,
            first_address: member.address.clone(),
        }
    }
}

pub(super) struct Peer {
    network: Network,
    id: ServerId,
    first_address: String,
}

impl Peer {
    fn address(&self) -> String {
        let addresses = self.network.peers.addresses.locked();
        (addresses.get(&self.id).unwrap_or(&self.first_address)).clone()
    }

    async fn ask(&self, message: Message) -> Result<Response, RPCError<Types>> {
        let request = Request::To(self.id, message);
        let answer = self.network.peers.ask(&self.address(), &request).await;
        answer.map_err(unreachable)
    }

    /// Every campaign of this server passes here, whatever set it off.
    async fn poll(
        &self,
        kind: fn(VoteRequest<Types>) -> Message,
        request: VoteRequest<Types>,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let Network { rollback, keys, .. } = &self.network;
        if !rollback.supports(&request) || !keys.may_stand() {
            rollback.explain_abstention(request.last_log_id);
            return Err(unreachable(io::Error::other("this server must not lead")));
        }
        match self.ask(kind(request)).await? {
            Response::Vote(response) => Ok(response),
            _ => Err(unreachable(unexpected())),
        }
    }

    async fn send_snapshot(&self, vote: Vote, file: File) -> io::Result<SnapshotResponse<Types>> {
        let (address, bytes) = (self.address(), file.metadata()?.len());
        // The file is large, and would be sent again and again to a server that is not there.
        self.network.peers.ping(self.id, &address).await?;
        tracing::info!(address, bytes, "sending a snapshot to a server that lags");
        let request = wire::encode(&Request::To(self.id, Message::Snapshot { vote, bytes }))?;
        let mut file = BufReader::with_capacity(COPY_BUFFER_BYTES, tokio::fs::File::from(file));
        let transfer = async {
            let mut connection = self.network.peers.dial(&address).await?;
            connection.write_all(&request).await?;
            tokio::io::copy_buf(&mut file, &mut connection).await?;
            connection.flush().await?;
            wire::receive(&mut connection).await
        };
        match accepted(timeout(5 * ANSWER_TIMEOUT + time_for(bytes), transfer).await??)? {
            Response::Snapshot(response) => Ok(response),
            _ => Err(unexpected()),
        }
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = File;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let previous = request.prev_log_id;
        let last = request.entries.last().map(|entry| entry.log_id);
        let Response::Append(response) = self.ask(Message::Append(request)).await? else {
            return Err(unreachable(unexpected()));
        };
        match (response, previous) {
            (AppendResponse::Success, _) => Ok(Ok(last.or(previous))),
            (AppendResponse::HigherVote(vote), _) => Ok(Err(AppendError::HigherVote(vote))),
            (AppendResponse::Conflict, Some(log_id)) => {
                Ok(Err(AppendError::Conflict { log_id, hint: None }))
            }
            _ => Err(unreachable(unexpected())),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.poll(Message::Vote, request).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.poll(Message::PreVote, request).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        match self.ask(Message::TakeOver(request)).await? {
            Response::TakeOver(response) => Ok(response),
            _ => Err(unreachable(unexpected())),
        }
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancelled => Err(closed.into()),
            sent = self.send_snapshot(vote, snapshot.snapshot) => Ok(sent.map_err(unreachable)?),
        }
    }
}
