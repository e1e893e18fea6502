//! Everything that configuration files and flags can say, merged.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use miette::{Result, bail, ensure, miette};
use nix::net::if_::InterfaceFlags;
use tracing::level_filters::LevelFilter;

use super::addresses::Resolved;
use super::security::Security;
use super::upkeep::Shutdown;
use super::value::with_port;

pub(super) const RPC_PORT: u16 = 4647;
pub(super) const SERF_PORT: u16 = 4648;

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

/// The `dns` block.
pub(crate) struct Dns {
    pub(crate) enabled: bool,
    pub(crate) ip: IpAddr,
    pub(crate) port: u16,
    /// The first that has a service of some name answers for it.
    pub(crate) namespaces: Vec<String>,
    /// What it reads the registry with.
    pub(crate) token: String,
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
    pub(crate) serf: Endpoint,
    pub(crate) dns: Dns,
    /// Zero for no limit.
    pub(crate) http_connections_per_client: usize,
    pub(crate) serves_console: bool,
    /// Nomad's command line asks, and then prints links to the console.
    pub(crate) hints_at_console: bool,
    pub(crate) security: Security,
    pub(super) authority_key_file: Option<PathBuf>,
    pub(crate) shutdown: Shutdown,
    pub(crate) resolved: Resolved,
    pub(crate) log_level: LevelFilter,
    pub(crate) logs_json: bool,
    pub(super) kubernetes: BTreeMap<String, muster_kubernetes::Settings>,
    pub(super) streams_events: bool,
    pub(super) bootstrap_expect: Option<usize>,
    pub(super) also_denied_variables: Vec<String>,
    /// Until they are checked, and become the server's.
    pub(super) batch_systems: BTreeMap<String, muster_hpc::Config>,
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
            serf: Endpoint::at(SERF_PORT),
            dns: Dns {
                enabled: false,
                ip: Ipv4Addr::LOCALHOST.into(),
                port: 8600,
                namespaces: vec![muster_model::namespace::DEFAULT_NAMESPACE.into()],
                token: String::new(),
            },
            http_connections_per_client: 100,
            serves_console: true,
            hints_at_console: true,
            security: Security::default(),
            authority_key_file: None,
            shutdown: Shutdown::default(),
            resolved: Resolved::default(),
            log_level: LevelFilter::INFO,
            logs_json: false,
            kubernetes: BTreeMap::new(),
            streams_events: true,
            bootstrap_expect: None,
            also_denied_variables: Vec::new(),
            batch_systems: BTreeMap::new(),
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
        let own = || bound.ip().is_unspecified().then(own_address).flatten();
        given.unwrap_or_else(|| {
            SocketAddr::new(own().unwrap_or(bound.ip()), bound.port()).to_string()
        })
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
        self.settle_servers()?;
        self.settle_kubernetes()?;
        self.settle_upkeep();
        if !self.streams_events {
            self.server.event_buffer_size = 0;
        }
        self.node.name = self.server.name.clone();
        self.node.region = self.server.region.clone();
        self.node.datacenter = self.server.datacenter.clone();
        let denied = &mut self.also_denied_variables;
        self.node.denied_variables.append(denied);
        self.settle_batch_systems()?;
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
        Ok(())
    }

    fn settle_servers(&mut self) -> Result<()> {
        let rpc = self.advertised("rpc", &self.rpc)?;
        let serf = self.advertised("serf", &self.serf)?;
        let servers = &mut self.server.servers;
        (servers.rpc_address, servers.serf_address) = (rpc, serf);
        // One that is told to join others must not start a second cluster instead.
        let unless_given = usize::from(servers.join.is_empty());
        servers.expect = self.bootstrap_expect.unwrap_or(unless_given);
        if self.runs_server && servers.expect > 0 && servers.expect.is_multiple_of(2) {
            let count = servers.expect;
            self.warnings.push(format!(
                "server.bootstrap_expect: {count} servers survive no more failures than {}",
                count - 1
            ));
        }
        Ok(())
    }

    /// Where others reach a port, unless that is where it is bound.
    fn advertised(&self, key: &str, endpoint: &Endpoint) -> Result<Option<String>> {
        let bound = self.address_of(endpoint);
        let Some(given) = &endpoint.advertised else {
            let own = bound.ip().is_unspecified().then(own_address).flatten();
            let own = own.filter(|_| bound.port() != 0);
            return Ok(own.map(|ip| SocketAddr::new(ip, bound.port()).to_string()));
        };
        let address = with_port(given, bound.port());
        let address = address.map_err(|why| miette!("advertise.{key}: {why}"))?;
        ensure!(
            !address
                .parse()
                .is_ok_and(|it: SocketAddr| it.ip().is_unspecified()),
            "advertise.{key}: no other agent can reach {address}"
        );
        Ok(Some(address))
    }
}

/// The first IPv4 address of this machine that is not its loopback, a private one if there is any.
fn own_address() -> Option<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().ok()?;
    let up = interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_RUNNING));
    let addresses = up.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip()));
    let usable = addresses.filter(|ip| !ip.is_loopback() && !ip.is_link_local());
    usable.min_by_key(|ip| !ip.is_private()).map(IpAddr::from)
}
