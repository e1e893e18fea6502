//! A one-node cluster inside this process, which leaves nothing behind.

use std::time::Duration;

use miette::{Result, miette};
use tracing::level_filters::LevelFilter;

use super::config::Settings;
use super::roles::Agent;

const READY_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct DevCluster(Agent);

impl DevCluster {
    /// Listens on free ports, and returns once the node is ready.
    pub(crate) async fn start() -> Result<Self> {
        Self::start_with(Settings::dev()).await
    }

    /// For its caller's own command alone, whose container mounts the caller's directory.
    pub(crate) async fn start_for_caller() -> Result<Self> {
        let mut settings = Settings::dev();
        settings.node.plugins.docker.allow_host_paths = true;
        Self::start_with(settings).await
    }

    async fn start_with(mut settings: Settings) -> Result<Self> {
        super::start_logging(LevelFilter::WARN, false);
        (settings.http.port, settings.rpc.port, settings.serf.port) = (0, 0, 0);
        // Following the output of many tasks takes two connections for each.
        settings.http_connections_per_client = 0;
        // No task's output may go before it has been shown.
        settings.node.gc_max_allocs = Some(usize::MAX);
        let agent = Agent::start(settings.check()?).await?;
        tokio::time::timeout(READY_TIMEOUT, agent.registered())
            .await
            .map_err(|_| miette!("the embedded node did not register"))?;
        Ok(Self(agent))
    }

    pub(crate) fn address(&self) -> String {
        self.0.url()
    }

    /// Stops the tasks and waits for them. Merely dropping the cluster kills them instead.
    pub(crate) async fn shutdown(self) {
        self.0.shutdown(None).await;
    }
}
