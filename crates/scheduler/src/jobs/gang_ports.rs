//! A port of its own for each member of a gang whose group declares none, so that two gangs on one
//! node never meet at the same address.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};
use muster_engine::ids::Slot;
use muster_engine::ledger::Ledger;
use muster_engine::workload::RunTemplate;
use muster_model::allocation::Placement;
use muster_model::gang::DEFAULT_PORT;
use muster_model::node::{DEFAULT_HOST_NETWORK, Fingerprint};
use muster_model::resources::PortGrant;

const LABEL: &str = "muster_gang";

/// The ports that are taken on each node that has been looked at.
#[derive(Default)]
pub(super) struct GangPorts(HashMap<Slot, HashSet<u16>>);

impl GangPorts {
    /// Adds a port to a member that is placed and charged, unless it has one.
    pub(super) fn grant(
        &mut self,
        row: &mut Placement,
        template: &Arc<RunTemplate>,
        ledger: &mut Ledger,
    ) {
        let slot = ledger.fleet.slot(row.node);
        let Some(slot) = slot.filter(|_| row.grant().ports.is_empty()) else {
            return;
        };
        let taken = self.0.entry(slot).or_insert_with(|| {
            let held = ledger.ports_in_use(slot);
            held.map(|grant| grant.port).chain([DEFAULT_PORT]).collect()
        });
        let node = &ledger.fleet.node(slot).fingerprint;
        let Some(port) = free_port(node, taken, FixedState::default().hash_one(row.id)) else {
            return;
        };
        taken.insert(port);
        Arc::make_mut(row.grant.get_or_insert_default())
            .ports
            .push(PortGrant {
                label: LABEL.to_owned(),
                address: address_of(node),
                port,
                to: 0,
                task: None,
                shared: false,
            });
        ledger.release(row.node, row.id);
        ledger.charge(slot, row.id, template, row.grant.clone());
    }
}

/// From the node's dynamic range. The member is already placed, so a full range is no reason to give
/// it none: it then gets the next free port above the default.
fn free_port(node: &Fingerprint, taken: &HashSet<u16>, random: u64) -> Option<u16> {
    let range = &node.dynamic_ports;
    let offset = usize::try_from(random % range.len().max(1) as u64).unwrap_or(0);
    let of_addresses = (node.addresses.iter()).flat_map(|address| &address.reserved_ports);
    let reserved = of_addresses.chain(&node.reserved_ports);
    (range.clone().skip(offset))
        .chain(range.clone().take(offset))
        .chain(DEFAULT_PORT..=u16::MAX)
        .find(|port| !taken.contains(port) && !reserved.clone().any(|range| range.contains(port)))
}

fn address_of(node: &Fingerprint) -> IpAddr {
    let mut addresses = node.addresses.iter();
    let default = addresses.find(|address| address.host_network == DEFAULT_HOST_NETWORK);
    (default.or(node.addresses.first()))
        .map_or(IpAddr::V4(Ipv4Addr::LOCALHOST), |chosen| chosen.address)
}
