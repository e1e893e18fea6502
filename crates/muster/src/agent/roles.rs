//! Starting and stopping the parts of an agent.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use futures::FutureExt;
use miette::{IntoDiagnostic, Result, miette};
use muster_api::transport::Transport;
use muster_model::node::DrainSpec;
use muster_node::Node;
use muster_server::Server;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::config::Settings;
use super::data_dir::DataDir;
use super::tls::Tls;
use super::{acl_memory, dns, guard, http, raise_open_files, renewal, routes};

/// What the agent's own routes may look at.
pub(super) struct Roles {
    pub(super) settings: Settings,
    pub(super) http_address: SocketAddr,
    pub(super) server: Option<Server>,
    pub(super) node: Option<Node>,
    /// Secured if either port is.
    pub(super) certificate_holder: Transport,
}

pub(super) struct Agent {
    roles: Arc<Roles>,
    pub(super) tls: Arc<Tls>,
    serving: AbortOnDropHandle<()>,
    stop_serving: CancellationToken,
    _noting_acls: AbortOnDropHandle<()>,
    dns: Option<(SocketAddr, AbortOnDropHandle<()>)>,
    _asking_leaders: Option<AbortOnDropHandle<()>>,
    data_dir: DataDir,
    _state_dir: Option<DataDir>,
}

impl Agent {
    pub(super) async fn start(mut settings: Settings) -> Result<Self> {
        let tls = Arc::new(Tls::load(&settings)?);
        (settings.server.transport, settings.node.transport) = (tls.rpc(), tls.rpc());
        let data_dir = match &settings.data_dir {
            Some(path) => DataDir::claim(path, settings.runs_node)?,
            None => DataDir::temporary()?,
        };
        let own_state = settings.state_dir.as_deref();
        let own_state =
            own_state.filter(|path| settings.runs_node && !path.starts_with(&data_dir.path));
        let state_dir = own_state
            .map(|path| DataDir::claim(path, true))
            .transpose()?;
        settings.node.task_open_files = raise_open_files();
        let address = settings.http_address();
        let unbound = |error| miette!("cannot listen for HTTP on {address}: {error}");
        let listener = muster_server::listen(address).map_err(unbound)?;
        let http_address = listener.local_addr().map_err(unbound)?;

        let address = SocketAddr::new(settings.dns.ip, settings.dns.port);
        let name_server = if settings.dns.enabled {
            Some(
                dns::Port::bind(address)
                    .await
                    .map_err(|error| miette!("cannot listen for DNS on {address}: {error}"))?,
            )
        } else {
            None
        };

        let (configured, has_acls) = (
            settings.server.acl.enabled,
            &settings.server.cluster_has_acls,
        );
        let noting_acls = acl_memory::recall(&data_dir, configured, has_acls);
        let mut server = None;
        if settings.runs_server {
            settings.server.data_dir = data_dir.path.join("server");
            settings.server.audit = settings.audit(&data_dir.path);
            let started = Server::start(settings.server.clone()).await;
            server = Some(started.into_diagnostic()?);
        }
        let mut node = None;
        let (task_api, task_connections) = mpsc::channel(1);
        if settings.runs_node {
            let config = node_config(&settings, &data_dir, http_address, server.as_ref());
            node = Some(Node::start(config, task_api).into_diagnostic()?);
        }

        let asking_leaders = node.as_ref().filter(|_| server.is_none()).map(|node| {
            let has_acls = settings.server.cluster_has_acls.clone();
            let asking = acl_memory::ask_leaders(node.watch_tunnel(), has_acls);
            AbortOnDropHandle::new(tokio::spawn(asking))
        });

        let port = http::Port {
            listener,
            transport: tls.http(),
            limit: settings.http_connections_per_client,
            names_callers: settings.may_audit(),
        };
        let certificate_holder = Some(tls.rpc())
            .filter(Transport::is_secured)
            .unwrap_or(tls.http());
        if let Some(node) = &node {
            let holder = certificate_holder.clone();
            node.report_also(Box::new(move || super::metrics::of_agent(&holder)));
        }
        let roles = Arc::new(Roles {
            certificate_holder,
            settings,
            http_address,
            server,
            node,
        });
        let (router, stop_serving) = (routes::router(roles.clone()), CancellationToken::new());
        let dns = name_server.map(|port| {
            (
                port.address,
                AbortOnDropHandle::new(tokio::spawn(port.serve(Arc::downgrade(&roles)))),
            )
        });
        let for_tasks = router
            .clone()
            .layer(from_fn_with_state(roles.clone(), guard::task));
        let serving = futures::future::join(
            http::serve(port, router, stop_serving.clone()),
            http::serve_tasks(task_connections, for_tasks, stop_serving.clone()),
        );
        let serving = tokio::spawn(serving.map(drop));
        Ok(Self {
            roles,
            tls,
            serving: AbortOnDropHandle::new(serving),
            stop_serving,
            _noting_acls: noting_acls,
            dns,
            _asking_leaders: asking_leaders,
            data_dir,
            _state_dir: state_dir,
        })
    }

    pub(super) fn url(&self) -> String {
        let secured = self.tls.http().is_secured();
        let scheme = if secured { "https" } else { "http" };
        format!("{scheme}://{}", self.roles.http_address)
    }

    pub(super) fn banner(&self) -> String {
        let config = &self.roles.settings.server;
        let (server, node) = (self.roles.server.as_ref(), self.roles.node.as_ref());
        let console = ("Console", format!("{}/ui/", self.url()));
        let rows = [
            Some(("API", self.url())),
            self.roles.settings.serves_console.then_some(console),
            self.dns
                .as_ref()
                .map(|(address, _)| ("DNS", address.to_string())),
            server.map(|server| ("Server", server.rpc_address().to_string())),
            node.map(|node| ("Node", node.id().to_string())),
            Some(("Place", format!("{}, {}", config.datacenter, config.region))),
            Some(("Data", self.data_dir.path.display().to_string())),
        ];
        let rows = rows.into_iter().flatten();
        let rows: String = (rows.map(|(name, value)| format!("\n{name:>10}: {value}"))).collect();
        format!("==> muster agent {:?} has started{rows}", config.name)
    }

    pub(super) async fn registered(&self) {
        if let Some(node) = &self.roles.node {
            node.tunnel().await;
        }
    }

    pub(super) async fn keep_renewing(&self, reloaded: &Notify) -> Infallible {
        renewal::run(&self.tls, &self.roles, reloaded).await
    }

    /// Ends, with the reason, only if the server cannot go on.
    pub(super) async fn failed(&self) -> String {
        match &self.roles.server {
            Some(server) => server.failed().await.to_string(),
            None => std::future::pending().await,
        }
    }

    /// The node goes first, so that the API shows its tasks' last output.
    pub(super) async fn shutdown(self, drain: Option<DrainSpec>) {
        if let Some(node) = &self.roles.node {
            if let Some(spec) = drain {
                node.drain(spec).await;
            }
            node.shutdown().await;
        }
        if let Some(server) = &self.roles.server {
            server.retire().await;
        }
        self.stop_serving.cancel();
        let _ = self.serving.await;
        if let Some(server) = Arc::into_inner(self.roles).and_then(|roles| roles.server) {
            server.shutdown().await;
        }
    }
}

fn node_config(
    settings: &Settings,
    data_dir: &DataDir,
    http_address: SocketAddr,
    server: Option<&Server>,
) -> muster_node::Config {
    let mut config = settings.node.clone();
    let place = |given: &Option<_>, default| given.clone().unwrap_or(data_dir.path.join(default));
    config.state_dir = place(&settings.state_dir, config.state_dir);
    config.alloc_dir = place(&settings.alloc_dir, config.alloc_dir);
    config.host_volumes_dir = data_dir.path.join(config.host_volumes_dir);
    config.host_volume_plugin_dir = data_dir.path.join(config.host_volume_plugin_dir);
    config.http_address = settings.advertised_http(http_address);
    if let Some(server) = server {
        // It directs the node to the leader, which names the others.
        config.servers.push(server.rpc_address().to_string());
    }
    config
}
