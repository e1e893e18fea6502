//! Everything that configuration files and flags can say, merged.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use miette::{Result, bail, ensure};
use tracing::level_filters::LevelFilter;

use super::security::Security;
use super::value::with_port;

pub(super) const RPC_PORT: u16 = 4647;

/// One of the agent's ports.
pub(crate) struct Endpoint {
    /// Unless set, the agent's `bind_addr`.
    pub(super) ip: Option<IpAddr>,
    pub(crate) port: u16,
    pub(super) advertised: Option<String>,
}

impl Endpoint {
    fn at(port: u16) -> Self {
        Self {
            ip: None,
            port,
            advertised: None,
        }
    }
}

pub(crate) struct Settings {
    pub(crate) dev: bool,
    pub(crate) runs_server: bool,
    pub(crate) runs_node: bool,
    /// The name, region and datacenter here are the agent's, and so the node's too.
    pub(crate) server: muster_server::Config,
    pub(crate) node: muster_node::Config,
    /// `None` only in dev mode, which then uses a temporary one.
    pub(crate) data_dir: Option<PathBuf>,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) alloc_dir: Option<PathBuf>,
    pub(super) bind: IpAddr,
    pub(crate) http: Endpoint,
    pub(crate) rpc: Endpoint,
    pub(super) serf: Endpoint,
    /// Zero for no limit.
    pub(crate) http_connections_per_client: usize,
    pub(crate) security: Security,
    pub(crate) log_level: LevelFilter,
    pub(super) streams_events: bool,
    pub(super) bootstraps: bool,
    pub(super) joins_servers: bool,
    pub(super) also_denied_variables: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// By key. Each is an error unless something later sets that key again.
    pub(super) refusals: BTreeMap<String, miette::Report>,
}

impl Default for Settings {
    fn default() -> Self {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let name = host.to_string_lossy();
        Self {
            dev: false,
            runs_server: false,
            runs_node: false,
            server: muster_server::Config::new(name.clone(), ""),
            node: muster_node::Config::new(name, Path::new("")),
            data_dir: None,
            state_dir: None,
            alloc_dir: None,
            bind: Ipv4Addr::LOCALHOST.into(),
            http: Endpoint::at(4646),
            rpc: Endpoint::at(RPC_PORT),
            serf: Endpoint::at(4648),
            http_connections_per_client: 100,
            security: Security::default(),
            log_level: LevelFilter::INFO,
            streams_events: true,
            bootstraps: false,
            joins_servers: false,
            also_denied_variables: Vec::new(),
            warnings: Vec::new(),
            refusals: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub(crate) fn dev() -> Self {
        let mut settings = Self {
            dev: true,
            runs_server: true,
            runs_node: true,
            ..Self::default()
        };
        settings.node.raw_exec = true;
        settings.node.ephemeral = true;
        settings.node.network_interface = Some("lo".into());
        settings
    }

    pub(crate) fn http_address(&self) -> SocketAddr {
        self.address_of(&self.http)
    }

    /// Where others reach the API, given where it turned out to be bound.
    pub(crate) fn advertised_http(&self, bound: SocketAddr) -> String {
        let given = self.http.advertised.as_ref();
        let given = given.and_then(|address| with_port(address, bound.port()).ok());
        given.unwrap_or_else(|| bound.to_string())
    }

    pub(super) fn address_of(&self, endpoint: &Endpoint) -> SocketAddr {
        SocketAddr::new(endpoint.ip.unwrap_or(self.bind), endpoint.port)
    }

    /// Judges what no single key shows, and works out what follows from several.
    pub(crate) fn check(mut self) -> Result<Self> {
        if let Some((_, refusal)) = self.refusals.pop_first() {
            return Err(refusal);
        }
        self.check_roles()?;
        self.check_security()?;
        ensure!(
            !self.node.dynamic_ports.is_empty(),
            "client.min_dynamic_port is above client.max_dynamic_port"
        );
        let jobs = self.server.jobs;
        ensure!(
            jobs.default_priority <= jobs.max_priority,
            "server.job_default_priority is above server.job_max_priority"
        );
        for (name, volume) in self.node.host_volumes.iter().filter(|_| self.runs_node) {
            let path = &volume.path;
            ensure!(
                Path::new(path).exists(),
                "host volume {name:?}: path {path:?} does not exist"
            );
        }
        self.server.rpc_address = self.address_of(&self.rpc);
        self.server.serf_address = self.address_of(&self.serf);
        self.warn_of_advertisements();
        if !self.streams_events {
            self.server.event_buffer_size = 0;
        }
        self.node.name = self.server.name.clone();
        self.node.region = self.server.region.clone();
        self.node.datacenter = self.server.datacenter.clone();
        let denied = &mut self.also_denied_variables;
        self.node.denied_variables.append(denied);
        Ok(self)
    }

    fn check_roles(&self) -> Result<()> {
        if !self.runs_server && !self.runs_node {
            bail!(
                help = "try `muster agent -dev`, or set server.enabled or client.enabled",
                "the agent must run as a server, a client or both"
            );
        }
        ensure!(
            self.dev || self.data_dir.is_some(),
            "the agent needs a data directory: set data_dir, or pass -data-dir"
        );
        ensure!(
            self.runs_server || !self.node.servers.is_empty(),
            "a client needs a server to connect to: set client.servers, or pass -servers"
        );
        // Starting a second cluster instead would split the work between the two.
        ensure!(
            !self.runs_server || !self.joins_servers || self.bootstraps,
            "this server is told to join others, but a muster cluster has one server; \
            remove the addresses to join, or set server.bootstrap_expect = 1"
        );
        Ok(())
    }

    fn warn_of_advertisements(&mut self) {
        for (key, endpoint) in [("rpc", &self.rpc), ("serf", &self.serf)] {
            let bound = self.address_of(endpoint);
            let spellings = [bound.to_string(), bound.ip().to_string()];
            if (endpoint.advertised.as_ref()).is_some_and(|given| !spellings.contains(given)) {
                let warning = format!("advertise.{key}: muster advertises {bound}, as it is bound");
                self.warnings.push(warning);
            }
        }
    }
}
