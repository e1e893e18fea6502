//! The machines of a cluster, as the command line names them, and their configuration files.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use muster_api::transport::{MAX_NAME_LENGTH, Role, is_agent_name, node_certificate_name};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::files::{CA, CA_KEY, CERTIFICATE, KEY, VARIABLES_KEY};

const HTTP_PORT: u16 = 4646;

/// `NAME`, `NAME=IP` or `NAME=IP:PORT`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) name: String,
    /// Of its HTTP port; RPC and serf take the next two. Without it, a node listens on loopback.
    pub(super) address: Option<SocketAddr>,
}

impl Member {
    pub(super) fn shares_a_port_with(&self, other: &Self) -> bool {
        let both = self.address.zip(other.address);
        both.is_some_and(|(a, b)| a.ip() == b.ip() && a.port().abs_diff(b.port()) <= 2)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidMember {
    #[error(
        "{0:?} must be a host name: up to {MAX_NAME_LENGTH} lower-case letters, digits, `-` and `.`"
    )]
    Name(String),
    #[error("{0:?} is not one machine's IP or IP:PORT")]
    Address(String),
}

impl FromStr for Member {
    type Err = InvalidMember;

    fn from_str(text: &str) -> Result<Self, InvalidMember> {
        let (name, address) = match text.split_once('=') {
            Some((name, address)) => (name, Some(address)),
            None => (text, None),
        };
        let parse = |text: &str| {
            let bare = || Some(SocketAddr::new(text.parse::<IpAddr>().ok()?, HTTP_PORT));
            let usable = |it: &SocketAddr| {
                !it.ip().is_unspecified() && (1..=u16::MAX - 2).contains(&it.port())
            };
            let address = text.parse().ok().or_else(bare).filter(usable);
            address.ok_or_else(|| InvalidMember::Address(text.into()))
        };
        Ok(Self {
            name: host_name(name)?,
            address: address.map(parse).transpose()?,
        })
    }
}

pub(super) fn host_name(text: &str) -> Result<String, InvalidMember> {
    if !is_agent_name(text) {
        return Err(InvalidMember::Name(text.into()));
    }
    Ok(text.into())
}

/// What is kept beside the authority, so that machines can be added later.
#[derive(Serialize, Deserialize)]
pub(super) struct Roster {
    pub(super) region: String,
    pub(super) datacenter: String,
    /// Further names of the servers.
    pub(super) dns_names: Vec<String>,
    pub(super) placement: Placement,
    /// The SHA-256 of the first management token, in hex.
    pub(super) initial_token_hash: String,
    pub(super) bootstrap_expect: usize,
    pub(super) servers: Vec<Member>,
    pub(super) nodes: Vec<Member>,
}

/// Where an agent finds its files and keeps its data.
#[derive(Serialize, Deserialize)]
pub(super) enum Placement {
    /// The same two directories on every machine.
    Installed { config: PathBuf, data: PathBuf },
    /// Under this directory of agents, where the files are written.
    InPlace(PathBuf),
}

impl Roster {
    pub(super) fn certificate_names(&self, member: &Member, role: Role) -> Vec<String> {
        let mut names = vec![role.certificate_name(&self.region)];
        match role {
            Role::Server => names.extend(self.dns_names.iter().cloned()),
            Role::Client => names.push(node_certificate_name(&member.name, &self.region)),
        }
        names.extend(member.address.map(|address| address.ip().to_string()));
        names
    }

    pub(super) fn configuration(&self, member: &Member, role: Role) -> String {
        let (files, data) = match &self.placement {
            Placement::Installed { config, data } => (config.clone(), data.clone()),
            Placement::InPlace(agents) => {
                let own = agents.join(&member.name);
                (own.clone(), own.join("data"))
            }
        };
        let file = |name| quoted(&files.join(name));
        let text = common_configuration(member, (&self.region, &self.datacenter), (&files, &data));
        text + &match role {
            Role::Server => format!(
                "  initial_token_sha256 = {:?}\n}}\n\nserver {{\n  enabled            = true\n  \
                bootstrap_expect   = {}\n  variables_key_file = {}\n  authority_key_file = {}\n\n  \
                server_join {{\n    retry_join = {:?}\n  }}\n}}\n",
                self.initial_token_hash,
                self.bootstrap_expect,
                file(VARIABLES_KEY),
                file(CA_KEY),
                self.server_ports(2),
            ),
            Role::Client => format!(
                "}}\n\nclient {{\n  enabled = true\n  servers = {:?}\n}}\n",
                self.server_ports(1)
            ),
        }
    }

    /// Each server's address, `offset` ports above its HTTP port.
    pub(super) fn server_ports(&self, offset: u16) -> Vec<String> {
        let addresses = self.servers.iter().filter_map(|server| server.address);
        let shifted =
            addresses.map(|it| SocketAddr::new(it.ip(), it.port().saturating_add(offset)));
        shifted.map(|address| address.to_string()).collect()
    }
}

/// What servers and nodes both have. It ends inside the `acl` block.
pub(super) fn common_configuration(
    member: &Member,
    (region, datacenter): (&str, &str),
    (files, data): (&Path, &Path),
) -> String {
    let file = |name| quoted(&files.join(name));
    let mut text = format!(
        "name       = {:?}\nregion     = {:?}\ndatacenter = {}\ndata_dir   = {}\n",
        member.name,
        region,
        json!(datacenter),
        quoted(data),
    );
    if let Some(address) = member.address {
        let (ip, port) = (address.ip(), address.port());
        text += &format!("bind_addr  = \"{ip}\"\n\nports {{\n  http = {port}\n");
        text += &format!("  rpc  = {}\n  serf = {}\n}}\n", port + 1, port + 2);
    }
    text += &format!(
        "\ntls {{\n  http      = true\n  rpc       = true\n  \
            ca_file   = {}\n  cert_file = {}\n  key_file  = {}\n}}\n\nacl {{\n  enabled = true\n",
        file(CA),
        file(CERTIFICATE),
        file(KEY),
    );
    text
}

fn quoted(path: &Path) -> String {
    json!(path.to_string_lossy()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_a_host_name_and_perhaps_an_address() {
        let address = |text: &str| {
            text.parse()
                .map(|it: Member| it.address.map(|at| at.to_string()))
        };
        assert_eq!(address("n1.rack-2"), Ok(None));
        assert_eq!(address("s1=::1"), Ok(Some("[::1]:4646".into())));
        assert_eq!(address("s1=10.0.0.1:80"), Ok(Some("10.0.0.1:80".into())));
        for text in [
            "",
            "..",
            "a/b",
            "*",
            "server.global.nomad",
            "a=",
            "a=0.0.0.0",
            "a=[::1]:65535",
        ] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
