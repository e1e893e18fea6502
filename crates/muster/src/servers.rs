//! `server` and `operator raft`: who the servers are, and changing that.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use miette::{IntoDiagnostic, Result, bail, ensure};
use muster_api::client::{Call, Client};
use muster_api::view::{Member, RaftConfiguration};
use muster_server::Recovery;

use crate::listing::Format;
use crate::output::units::{Detail, counted};
use crate::output::{self, Table, row, say};

#[derive(Subcommand)]
pub(crate) enum Server {
    /// List the servers, and show which leads and which answer
    Members {
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        detail: Detail,
    },
    /// Introduce other servers to the one at -address; any that is in no cluster then joins
    Join {
        #[arg(required = true, value_name = "HOST[:PORT]")]
        servers: Vec<String>,
    },
    /// Remove a server from the cluster, by its name
    ForceLeave { name: String },
}

impl Server {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Members { format, detail } => list_members(client, format, detail).await?,
            Self::Join { servers } => {
                let call =
                    (servers.iter()).fold(client.join(), |call, it| call.with("address", it));
                let answer = call.await?;
                ensure!(answer.joined > 0, "cannot join: {}", answer.error);
                if !answer.error.is_empty() {
                    output::warn(&answer.error);
                }
                say!("Joined {} successfully", counted(answer.joined, "server"));
            }
            Self::ForceLeave { name } => drop(client.force_leave().with("node", name).await?),
        }
        Ok(())
    }
}

async fn list_members(client: &Client, format: Format, detail: Detail) -> Result<()> {
    let members = client.members().await?.members;
    if format.is_data() {
        return format.print(&members);
    }
    // The list matters most when there is no leader to name.
    let leader = client.leader().await.unwrap_or_default();
    let rows = members.iter().map(|member| member_row(member, &leader));
    Table::new(
        "Name|Address|Port|Status|Leader|Raft Version|Build|Datacenter|Region|Tags",
        rows,
    )
    .only_if(detail.verbose, "Tags")
    .print();
    Ok(())
}

fn member_row(member: &Member, leader: &str) -> Vec<String> {
    let tag = |name| member.tags.get(name).map_or("", String::as_str);
    let leads = leader.replace(['[', ']'], "") == format!("{}:{}", tag("rpc_addr"), tag("port"));
    let tags: Vec<_> = member
        .tags
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    row![
        member.name,
        member.addr,
        member.port,
        member.status,
        leads,
        tag("raft_vsn"),
        tag("build"),
        tag("dc"),
        tag("region"),
        tags.join(",")
    ]
}

#[derive(Subcommand)]
pub(crate) enum Raft {
    /// List the servers that share the log, and which of them vote
    ListPeers {
        /// Ask the server at -address rather than the leader, which works without one
        #[arg(long)]
        stale: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a server, so that it no longer counts towards the majority
    RemovePeer(Peer),
    /// Make another server the leader
    TransferLeadership(Peer),
    /// After losing the majority for good: make one stopped server a cluster of its own
    #[command(after_help = "Without -yes this only shows how far the server's log goes.")]
    Recover {
        /// The stopped server's data_dir
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
        /// Go ahead. Writes that only the lost servers held are gone
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Peer {
    /// Its id, as list-peers shows it
    #[arg(long, value_name = "ID")]
    peer_id: Option<String>,
    /// Its RPC address
    #[arg(long, value_name = "HOST:PORT")]
    peer_address: Option<String>,
}

impl Peer {
    fn name_in<T>(&self, call: Call<T>) -> Call<T> {
        call.optional("id", self.peer_id.as_ref())
            .optional("address", self.peer_address.as_ref())
    }
}

impl Raft {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::ListPeers { stale, format } => {
                let call = client
                    .raft_configuration()
                    .optional("stale", stale.then_some(true));
                format.show(call, print_peers).await
            }
            Self::RemovePeer(peer) => {
                peer.name_in(client.remove_peer()).await?;
                say!(
                    "Removed peer {:?}",
                    peer.peer_id.or(peer.peer_address).unwrap_or_default()
                );
                Ok(())
            }
            Self::TransferLeadership(peer) => {
                say!(
                    "The leader is {}",
                    peer.name_in(client.transfer_leadership()).await?.to.address
                );
                Ok(())
            }
            Self::Recover { data_dir, yes } => recover(data_dir, yes).await,
        }
    }
}

fn print_peers(configuration: RaftConfiguration) {
    let rows = configuration.servers.into_iter().map(|it| {
        let state = if it.leader { "leader" } else { "follower" };
        row![
            it.node,
            it.id,
            it.address,
            state,
            it.voter,
            it.raft_protocol
        ]
    });
    Table::new("Node|ID|Address|State|Voter|RaftProtocol", rows).print();
}

async fn recover(data_dir: PathBuf, confirmed: bool) -> Result<()> {
    let recovery = Recovery::open(&data_dir.join("server")).await;
    let recovery = recovery.into_diagnostic()?;
    let (term, index) = recovery.position();
    say!("The log ends in term {term}, at index {index}.");
    if !confirmed {
        bail!(
            help = "of the survivors, choose the one with the highest term and then index, and add -yes",
            "nothing was changed"
        );
    }
    recovery.go_alone().await.into_diagnostic()?;
    say!(
        "This server is now a cluster of its own. Start it, and then the others with empty data directories."
    );
    Ok(())
}
