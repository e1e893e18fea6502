//! Keeps the node's account of its drivers, networks and devices up to date.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_model::node::{self, NETWORK_ATTRIBUTE};

use crate::allocations::{Allocations, strays};
use crate::context::NodeContext;
use crate::driver::Health;
use crate::record_dir::RecordDir;
use crate::sandbox;

const PERIOD: Duration = Duration::from_secs(15);
/// Leftovers are looked for once in this many periods.
const SWEEP_EVERY: usize = 20;

/// Runs beside `connection`, which starts once the node knows what it has to offer.
pub(crate) async fn run(
    node: Arc<NodeContext>,
    allocations: Arc<Allocations>,
    connection: impl Future<Output = ()>,
) {
    refresh(&node).await;
    strays::search_drivers(&allocations).await;
    tokio::join!(
        connection,
        strays::keep_reviewing(&allocations),
        keep_up(node)
    );
}

async fn keep_up(node: Arc<NodeContext>) {
    for round in (0..SWEEP_EVERY).cycle() {
        if round == 0 {
            let live = |id| RecordDir::new(&node.config.state_dir, id).path().exists();
            for (_, driver) in node.drivers.enabled() {
                driver.sweep(&live).await;
            }
        }
        tokio::time::sleep(PERIOD).await;
        refresh(&node).await;
    }
}

/// The node registers again only if something has changed.
async fn refresh(node: &Arc<NodeContext>) {
    let (mut drivers, mut attributes) = (BTreeMap::new(), BTreeMap::new());
    for (name, driver) in node.drivers.enabled() {
        let (detected, healthy, description) = match driver.examine(&node.config).await {
            Health::Healthy(facts) => {
                attributes.insert(format!("driver.{name}"), "1".into());
                let facts = facts.into_iter();
                attributes
                    .extend(facts.map(|(key, value)| (format!("driver.{name}.{key}"), value)));
                (true, true, "Healthy".into())
            }
            Health::Unhealthy(why) => (true, false, why),
            Health::Absent(why) => (false, false, why),
        };
        let driver = node::Driver {
            detected,
            healthy,
            description,
        };
        drivers.insert(name.to_owned(), driver);
    }
    let modes = sandbox::modes(&node.config).into_iter();
    attributes.extend(modes.map(|mode| (format!("{NETWORK_ATTRIBUTE}{mode}"), "true".into())));
    let devices = node.devices.survey().await;
    node.fingerprint.send_if_modified(|fingerprint| {
        let mut new = (**fingerprint).clone();
        let is_ours = |key: &str| key.starts_with("driver.") || key.starts_with(NETWORK_ATTRIBUTE);
        new.attributes.retain(|key, _| !is_ours(key));
        new.attributes.extend(attributes);
        for (name, driver) in &drivers {
            if new.drivers.get(name) != Some(driver) && !driver.healthy {
                tracing::info!("the {name} driver is unavailable: {}", driver.description);
            }
        }
        (new.drivers, new.devices) = (drivers.into(), devices);
        let changed = new != **fingerprint;
        if changed {
            *fingerprint = Arc::new(new);
        }
        changed
    });
}
