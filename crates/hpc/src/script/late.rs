//! What is known only once the batch system has picked nodes: their names and addresses.
//!
//! A task's environment is worked out as on muster's own nodes, from made-up ones that are random
//! enough to be in no job's text. Quoting then swaps them for the arguments of the task's script.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use muster_model::allocation::Allocation;
use muster_model::gang::Peer;
use muster_model::node::Fingerprint;

use crate::shell::quote;

const NODE: &str = r#"'"$2"'"#;
const ADDRESS: &str = r#"'"$3"'"#;
const PEERS: &str = r#"'"$4"'"#;
const FIRST_PEER: &str = r#"'"${4%%,*}"'"#;

pub(super) struct Late {
    pub(super) node: Fingerprint,
    address: IpAddr,
    peers: Arc<[Peer]>,
    /// Each made-up text with what takes its place, in the order to try them.
    swaps: Vec<(String, &'static str)>,
}

impl Late {
    pub(super) fn new(partition: &Fingerprint, member: &Allocation) -> Self {
        // In a reserved range, and all of one length so that none is part of another.
        let [own, first, other] = [241, 242, 243].map(|network| {
            let [a, b, c] = [(); 3].map(|()| rand::random_range(100..=255));
            IpAddr::from(Ipv4Addr::new(network, a, b, c))
        });
        let mut node = partition.clone();
        node.name = format!("node{:016x}", rand::random::<u64>());
        node.attributes.extend([
            ("unique.hostname".into(), node.name.clone()),
            ("unique.network.ip-address".into(), own.to_string()),
        ]);
        let peers = member.template.roster.iter().flat_map(|it| it.peers.iter());
        let peers: Arc<[Peer]> = (peers.enumerate())
            .map(|(rank, peer)| Peer {
                address: if rank == 0 { first } else { other },
                port: peer.port,
            })
            .collect();
        let mut swaps = vec![(node.name.clone(), NODE), (own.to_string(), ADDRESS)];
        if !peers.is_empty() {
            let list: Vec<_> = peers.iter().map(|it| it.address.to_string()).collect();
            swaps.extend([(list.join(","), PEERS), (first.to_string(), FIRST_PEER)]);
        }
        Self {
            node,
            address: own,
            peers,
            swaps,
        }
    }

    /// A copy that has the made-up addresses.
    pub(super) fn allocation(&self, real: &Allocation) -> Allocation {
        let mut allocation = real.clone();
        if let Some(roster) = &mut Arc::make_mut(&mut allocation.template).roster {
            roster.peers = self.peers.clone();
        }
        if let Some(grant) = &mut allocation.placement.grant {
            for port in &mut Arc::make_mut(grant).ports {
                port.address = self.address;
            }
        }
        allocation
    }

    /// One word of a task's script.
    pub(super) fn word(&self, text: &str) -> String {
        let swaps = self.swaps.iter();
        swaps.fold(quote(text), |word, (made_up, real)| {
            word.replace(made_up, real)
        })
    }

    pub(super) fn words<T: AsRef<str>>(&self, texts: impl IntoIterator<Item = T>) -> String {
        let words: Vec<_> = texts.into_iter().map(|it| self.word(it.as_ref())).collect();
        words.join(" ")
    }

    /// Finding a node's address takes commands, which most jobs are spared.
    pub(super) fn needs_address(script: &str) -> bool {
        [ADDRESS, PEERS].iter().any(|word| script.contains(word))
    }
}
