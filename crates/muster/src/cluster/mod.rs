//! `muster cluster`: setting up a secure cluster, letting nodes in, and looking after certificates.

mod certificates;
mod files;
mod init;
mod join;
mod member;
mod tokens;
mod user;

use std::process::{ExitCode, Termination};

use clap::Subcommand;
use miette::Result;

use crate::connection::Remote;

const INIT_HELP: &str = "Example:
  muster cluster init -server s1=10.0.0.1 -server s2=10.0.0.2 -server s3=10.0.0.3 -node n1 -node n2 prod";

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Write an authority, a management token, and each agent's certificate and configuration
    #[command(after_help = INIT_HELP)]
    Init(init::Init),
    /// Write the files of further agents, or new certificates for those that exist
    Add(init::Members),
    /// Write a certificate for a user, for agents that have verify_https_client
    AddUser(user::AddUser),
    /// Manage the tokens with which nodes join
    Token(Remote<tokens::Command>),
    /// On a new node: get a certificate with a join token, and write the agent's configuration
    Join(join::Join),
    /// Show the authority, and each agent's certificate
    Status(certificates::Status),
    /// Hand the authority to the servers, which then renew certificates and admit nodes by token
    Adopt(certificates::Adopt),
    /// Replace the authority, in two steps, while the cluster runs
    Rotate(certificates::Rotate),
    /// Shut an agent out: void every certificate that it has been given so far
    Revoke(certificates::Revoke),
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Init(init) => init.run().map(Termination::report),
            Self::Add(members) => members.run().map(Termination::report),
            Self::AddUser(user) => user.run().map(Termination::report),
            Self::Token(remote) => remote.run(tokens::Command::run),
            Self::Join(join) => join.run(),
            Self::Status(status) => status
                .connection
                .session(async |client| status.run(client).await),
            Self::Adopt(adopt) => adopt
                .connection
                .session(async |client| adopt.run(client).await),
            Self::Rotate(rotate) => rotate
                .connection
                .session(async |client| rotate.run(client).await),
            Self::Revoke(revoke) => revoke
                .connection
                .session(async |client| revoke.run(client).await),
        }
    }
}
