//! A cluster as the server sees it. Requests are answered from what the leader last learnt.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use muster_api::view::FileInfo;
use muster_backend::{Backend, Chunk, Dispatcher, DispatcherHandle, Findings, Start, TaskPath};
use muster_model::inventory::Inventory;
use muster_model::job::Job;
use muster_model::queue::Submitter;
use muster_model::time::Span;

use crate::cluster::Cluster;
use crate::support::Placed;
use crate::{admission, dispatcher, files, now};

impl Backend for Cluster {
    fn name(&self) -> &str {
        &self.config.name
    }

    fn trouble(&self) -> Option<String> {
        let known = self.known();
        let mut troubles: Vec<_> = (known.troubles.iter())
            .map(|(doing, why)| format!("{doing}: {why}"))
            .collect();
        match &known.inventory {
            None => troubles.push(format!("{} has not been sampled yet", self.kind())),
            Some(inventory) if !troubles.is_empty() => {
                let age = Span::seconds((now() - inventory.sampled).0 / 1_000_000_000);
                troubles.push(format!("the last sample is {age} old"));
            }
            Some(_) => return None,
        }
        Some(troubles.join("; "))
    }
}

impl Dispatcher for Cluster {
    fn lead(self: Arc<Self>, leader: Arc<dyn DispatcherHandle>) -> BoxFuture<'static, ()> {
        dispatcher::lead(self, leader).boxed()
    }

    fn kind(&self) -> &str {
        self.system().title()
    }

    fn inventory(&self) -> Option<Arc<Inventory>> {
        self.known().inventory.clone()
    }

    fn check(&self, job: &Job, pool: &str, submitter: &Submitter) -> Findings {
        admission::check(job, || check_batch(self, job, pool, submitter))
    }

    fn cannot_exclude(&self) -> Option<String> {
        let why = || {
            format!(
                "{} has no way to keep a job off a node; take the node offline there",
                self.kind()
            )
        };
        (!self.system().can_exclude()).then(why)
    }

    fn read<'a>(
        &'a self,
        file: &'a TaskPath,
        start: Start,
        most: usize,
    ) -> BoxFuture<'a, io::Result<Chunk>> {
        async move {
            let command = files::read_command(file, start, most)?;
            files::chunk(&self.look(file, command).await?)
        }
        .boxed()
    }

    fn list<'a>(&'a self, directory: &'a TaskPath) -> BoxFuture<'a, io::Result<Vec<FileInfo>>> {
        async move {
            let command = files::list_command(directory)?;
            files::entries(&self.look(directory, command).await?)
        }
        .boxed()
    }
}

fn check_batch(cluster: &Cluster, job: &Job, pool: &str, submitter: &Submitter) -> Findings {
    let refusal = |why: &dyn Display| Findings {
        errors: vec![why.to_string()],
        warnings: Vec::new(),
    };
    let user = match cluster.unix_user(submitter) {
        Ok(user) => user,
        Err(why) => return refusal(&why),
    };
    // A new leader knows the pools before it has a sample, and the cluster may be down.
    let inventory = cluster
        .inventory()
        .unwrap_or_else(|| Arc::new(crate::pools::assumed(&cluster.config, pool)));
    let mhz_per_core = cluster.known().mhz_per_core;
    let placed = Placed::new(&cluster.config, &inventory, pool, job, mhz_per_core);
    placed.map_or_else(|why| refusal(&why), |placed| placed.check(&user))
}
