//! `muster node drain`.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args};
use miette::Result;
use muster_api::client::Client;
use muster_api::view::{AllocationStub, DrainRequest, DrainSpec};
use muster_model::time::Span;

use super::Target;
use crate::flags::assignment;
use crate::input;
use crate::monitor::{milestone, step};
use crate::output::say;

const DEFAULT_DEADLINE: Span = Span::hours(1);
/// Any negative deadline has already passed.
const AT_ONCE: Span = Span::seconds(-1);

#[derive(Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    group = ArgGroup::new("limit").conflicts_with_all(["disable", "monitor"]),
    after_help = "Example:\n  muster node drain -enable -deadline 30m -m 'kernel upgrade' 4d2b"
)]
pub(crate) struct Drain {
    #[command(flatten)]
    target: Target,
    /// Start draining, and wait for the end
    #[arg(long, group = "action")]
    enable: bool,
    /// Stop draining, and allow new allocations again
    #[arg(long, group = "action")]
    disable: bool,
    /// Only wait for a drain that has been started
    #[arg(long, group = "action")]
    monitor: bool,
    /// Stop whatever is left after this long [default: 1h]
    #[arg(long, group = "limit", value_name = "DURATION", value_parser = positive)]
    deadline: Option<Span>,
    /// Wait for as long as the allocations take
    #[arg(long, group = "limit")]
    no_deadline: bool,
    /// Stop everything at once
    #[arg(long, group = "limit")]
    force: bool,
    /// Leave system jobs running
    #[arg(long, conflicts_with_all = ["disable", "monitor"])]
    ignore_system: bool,
    /// With -disable, go on forbidding new allocations
    #[arg(long)]
    keep_ineligible: bool,
    /// A note to keep with the drain
    #[arg(short = 'm', value_name = "MESSAGE")]
    message: Option<String>,
    /// A key and value to keep with the drain; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    meta: Vec<(String, String)>,
    /// Return once the drain has started
    #[arg(long, conflicts_with = "monitor")]
    detach: bool,
    /// Do not ask before acting on a node that was named by a prefix
    #[arg(long)]
    yes: bool,
}

fn positive(text: &str) -> Result<Span, &'static str> {
    let span = text.parse().ok().filter(|span| *span > Span::ZERO);
    span.ok_or("write a positive duration, such as 90s or 1h30m")
}

impl Drain {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let id = self.target.id(client).await?;
        if self.monitor {
            let Some(drain) = client.node(&id).await?.drain_strategy else {
                say!("No drain strategy set");
                return Ok(());
            };
            return follow(client, &id, drain.spec.ignore_system_jobs).await;
        }
        if !self.yes
            && self
                .target
                .node
                .as_ref()
                .is_some_and(|prefix| *prefix != id)
        {
            let verb = if self.enable {
                "Drain"
            } else {
                "Stop draining"
            };
            input::confirm(&format!("{verb} node {id:?}?"))?;
        }
        client.drain(&id, &self.request(&id)).await?;
        say!(
            "Node {id:?} drain strategy {}",
            if self.enable { "set" } else { "unset" }
        );
        if self.enable && !self.detach {
            follow(client, &id, self.ignore_system).await?;
        }
        Ok(())
    }

    fn request(&self, id: &str) -> DrainRequest {
        let deadline = match (self.force, self.no_deadline) {
            (true, _) => AT_ONCE,
            (_, true) => Span::ZERO,
            _ => self.deadline.unwrap_or(DEFAULT_DEADLINE),
        };
        let key = if self.enable {
            "message"
        } else {
            "cancel_message"
        };
        let message = self
            .message
            .clone()
            .map(|message| (key.to_owned(), message));
        DrainRequest {
            node_id: id.into(),
            drain_spec: self.enable.then_some(DrainSpec {
                deadline,
                ignore_system_jobs: self.ignore_system,
            }),
            mark_eligible: self.disable && !self.keep_ineligible,
            meta: self.meta.iter().cloned().chain(message).collect(),
        }
    }
}

/// Reports each allocation as it leaves, until the drain is over and they have all ended.
async fn follow(client: &Client, id: &str, ignore_system: bool) -> Result<()> {
    milestone("Monitoring the drain; Ctrl-C stops the monitoring, not the drain");
    let (mut node, mut allocations) =
        (client.node(id).watch(), client.node_allocations(id).watch());
    let (mut draining, mut remaining) = (true, true);
    let mut stages = BTreeMap::new();
    while draining || remaining {
        tokio::select! {
            node = node.next(), if draining => {
                let node = node?.stub;
                draining = node.drain;
                if node.last_drain.is_some_and(|last| last.status == "canceled") {
                    miette::bail!("the drain of node {id} was canceled");
                }
            }
            found = allocations.next() => {
                let mut found = found?;
                found.retain(|found| !(ignore_system && found.job.as_ref().is_some_and(|job| job.job_type().is_system())));
                found.iter().for_each(|found| report(&found.stub, &mut stages));
                remaining = found.iter().any(|found| !found.stub.has_ended());
            }
        }
    }
    milestone(format!("Drain complete for node {id}"));
    milestone(format!("All allocations on node {id:?} have stopped"));
    Ok(())
}

fn report(allocation: &AllocationStub, stages: &mut BTreeMap<String, String>) {
    let stage = match allocation.desired_status.as_str() {
        _ if allocation.has_ended() => format!("is {}", allocation.client_status),
        "run" if allocation.desired_transition.migrate == Some(true) => {
            "marked for migration".into()
        }
        "run" => "waits for its turn".into(),
        _ => "draining".into(),
    };
    match stages.insert(allocation.id.clone(), stage.clone()) {
        None if allocation.has_ended() => {}
        Some(before) if before == stage => {}
        _ => step(format!("Alloc {:?} {stage}", allocation.id)),
    }
}
