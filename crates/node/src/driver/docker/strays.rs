//! Finding the containers that this node's directories served under an earlier identity.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use bollard::models::ContainerSummary;
use bollard::query_parameters::{
    KillContainerOptions, ListContainersOptions, WaitContainerOptions,
};
use futures::{FutureExt, StreamExt};
use muster_model::id::AllocId;
use tokio::time::timeout;

use super::container::{inspect, stop_signal};
use super::{ALLOCATION_LABEL, Engine, HEALTH_TIMEOUT, NODE_LABEL};
use crate::alloc_dir::AllocDir;
use crate::process::Stray;

const TASK_LABEL: &str = "muster.task_name";

impl Engine {
    /// Those with another node's id whose `/alloc` was mounted from `alloc_dir`, and the holders of
    /// their networks. `None` if the engine does not answer.
    pub(crate) async fn strays(&self, alloc_dir: &Path) -> Option<Vec<Stray>> {
        let options = ListContainersOptions {
            all: true,
            filters: Some(HashMap::from([("label".into(), vec![NODE_LABEL.into()])])),
            ..Default::default()
        };
        let client = self.client().ok()?;
        let listed = timeout(HEALTH_TIMEOUT, client.list_containers(Some(options))).await;
        let own = self.node.to_string();
        let others = listed.ok()?.ok()?.into_iter();
        let others = others.filter(|container| label(container, NODE_LABEL) != Some(&own));
        let others: Vec<(AllocId, _)> = others
            .filter_map(|each| Some((label(&each, ALLOCATION_LABEL)?.parse().ok()?, each)))
            .collect();
        let is_from_here = |(id, container): &&(AllocId, ContainerSummary)| {
            let shared = AllocDir::new(alloc_dir, *id).shared();
            let mut mounts = container.mounts.iter().flatten();
            mounts.any(|mount| mount.source.as_deref().map(Path::new) == Some(&shared))
        };
        let from_here = others.iter().filter(is_from_here);
        let from_here: BTreeSet<_> = from_here.map(|(id, _)| *id).collect();
        let mut strays = Vec::new();
        for (allocation, container) in others {
            if let Some(id) = container
                .id
                .clone()
                .filter(|_| from_here.contains(&allocation))
            {
                let engine = self.clone();
                strays.push(Stray {
                    allocation,
                    task: label(&container, TASK_LABEL).cloned().unwrap_or_default(),
                    is_wiped: self.has_lost_its_files(&id).await,
                    stop: Box::new(move |signal, patience| {
                        async move { engine.stop(&id, signal, patience).await }.boxed()
                    }),
                });
            }
        }
        Some(strays)
    }

    /// Only root can tell, and only while the container runs.
    async fn has_lost_its_files(&self, container: &str) -> bool {
        let found = inspect(self, container).await.ok();
        let pid = found.and_then(|found| found.state?.pid);
        let shared = pid.and_then(|pid| std::fs::metadata(format!("/proc/{pid}/root/alloc")).ok());
        shared.is_some_and(|directory| directory.nlink() == 0)
    }

    async fn stop(&self, container: &str, signal: Option<i32>, patience: Duration) {
        let ask = async {
            let (client, found) = (self.client().ok()?, inspect(self, container).await.ok()?);
            let signal = signal.unwrap_or(stop_signal(&found)).to_string();
            let options = Some(KillContainerOptions { signal });
            client.kill_container(container, options).await.ok()?;
            let mut end = client.wait_container(container, None::<WaitContainerOptions>);
            end.next().await
        };
        let _ = timeout(patience, ask).await;
        self.remove(container).await;
    }
}

fn label<'a>(container: &'a ContainerSummary, name: &str) -> Option<&'a String> {
    container.labels.as_ref()?.get(name)
}
