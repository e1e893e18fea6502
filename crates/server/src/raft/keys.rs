//! Keeps a server whose `variables_key_file` is the odd one from leading and from sealing.
//!
//! Servers compare the fingerprints of their keys. A server yields to another that answers if that
//! one can open more of the stored variables or, where they are equal in that, agrees with more of
//! the voters. So some server is always free to lead, and keys can be changed one server at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::{Cluster, ClusterServer, ServerId};
use crate::locking::Lock;

const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// After so many leases without a leader, an odd server stands all the same: it may have entries
/// without which no other can win. It then only passes those and the lead on.
const LEASES_BEFORE_STANDING: u32 = 6;

#[derive(Default)]
pub(super) struct KeyCheck {
    /// What each of the others last said of itself.
    heard: Mutex<BTreeMap<ServerId, KeyHolder>>,
    /// The servers that must not lead, as of the last review.
    odd: Mutex<BTreeSet<ServerId>>,
    /// What was last logged.
    complaint: Mutex<Option<String>>,
    may_stand: AtomicBool,
    may_seal: AtomicBool,
    pub(super) review_due: Notify,
}

impl KeyCheck {
    pub(super) fn may_stand(&self) -> bool {
        self.may_stand.load(Ordering::Relaxed)
    }

    /// Until the next review.
    pub(super) fn stand_aside(&self) {
        self.may_stand.store(false, Ordering::Relaxed);
    }

    pub(super) fn is_odd(&self, id: ServerId) -> bool {
        self.odd.locked().contains(&id)
    }
}

#[derive(Clone)]
struct KeyHolder {
    name: String,
    /// Fingerprints. The first key seals; with none, the cluster's own does, which all servers have.
    keys: Vec<String>,
    answers: bool,
}

impl KeyHolder {
    fn lacks<'a>(&self, in_use: &'a BTreeSet<String>) -> BTreeSet<&'a String> {
        (in_use.iter().filter(|key| !self.keys.contains(key))).collect()
    }

    fn agrees_with(&self, other: &Self) -> bool {
        let opens = |reader: &Self, writer: &Self| {
            (writer.keys.first()).is_none_or(|key| reader.keys.contains(key))
        };
        opens(self, other) && opens(other, self)
    }

    fn describe(&self) -> String {
        match self.keys.is_empty() {
            true => format!("{} has no such file", self.name),
            false => format!("{} has {}", self.name, self.keys.join(" and ")),
        }
    }
}

/// Each server that must not lead, with one to which it yields.
fn odd_servers(
    holders: &BTreeMap<ServerId, KeyHolder>,
    in_use: &BTreeSet<String>,
) -> BTreeMap<ServerId, ServerId> {
    let mut odd = BTreeMap::new();
    let answering = || holders.iter().filter(|(_, holder)| holder.answers);
    for (id, holder) in holders {
        let lacking = holder.lacks(in_use);
        let better = answering().find(|(_, rival)| {
            let theirs = rival.lacks(in_use);
            theirs.len() < lacking.len() && theirs.is_subset(&lacking)
        });
        odd.extend(better.map(|(better, _)| (*id, *better)));
    }
    let remaining: Vec<_> = (holders.iter().filter(|(id, _)| !odd.contains_key(*id))).collect();
    let support = |holder: &KeyHolder| {
        let others = remaining.iter();
        others
            .filter(|(_, other)| holder.agrees_with(other))
            .count()
    };
    for (id, holder) in &remaining {
        let better = remaining.iter().find(|(_, rival)| {
            rival.answers && !rival.agrees_with(holder) && support(rival) > support(holder)
        });
        odd.extend(better.map(|(better, _)| (**id, **better)));
    }
    odd
}

impl Cluster {
    pub(super) async fn watch_keys(self: Arc<Self>) {
        let started = Instant::now();
        loop {
            let voters = self.other_voters();
            join_all(voters.iter().map(|voter| self.ask_for_keys(voter))).await;
            let is_fit = self.review_keys();
            let last_led = self.contact.locked().unwrap_or(started);
            let may_stand = is_fit || last_led.elapsed() > LEASES_BEFORE_STANDING * self.lease();
            self.keys.may_stand.store(may_stand, Ordering::Relaxed);
            match self.is_alone() {
                true => self.keys.review_due.notified().await,
                false => drop(timeout(REVIEW_INTERVAL, self.keys.review_due.notified()).await),
            }
        }
    }

    async fn ask_for_keys(&self, voter: &ClusterServer) {
        let answer = self.peers.ping(voter.id, &voter.member.address).await;
        let (answers, mut heard) = (answer.is_ok(), self.keys.heard.locked());
        let keys = match answer {
            Ok(member) => member.variables_keys,
            Err(_) => (heard.get(&voter.id).map(|last| last.keys.clone()))
                .or_else(|| voter.member.variables_keys.clone()),
        };
        if let Some(keys) = keys {
            let name = voter.member.name.clone();
            heard.insert(
                voter.id,
                KeyHolder {
                    name,
                    keys,
                    answers,
                },
            );
        }
    }

    /// This server and the other voters, but for those whose release does not tell its keys.
    fn key_holders(&self) -> BTreeMap<ServerId, KeyHolder> {
        let heard = self.keys.heard.locked().clone();
        let holder = |ClusterServer { id, member, .. }: ClusterServer| {
            let recorded = member.variables_keys.map(|keys| KeyHolder {
                name: member.name,
                keys,
                answers: true,
            });
            Some((id, heard.get(&id).cloned().or(recorded)?))
        };
        let mut holders: BTreeMap<_, _> =
            self.other_voters().into_iter().filter_map(holder).collect();
        let me = KeyHolder {
            name: self.me.name.clone(),
            keys: self.config.keyring.fingerprints(),
            answers: true,
        };
        holders.insert(self.id(), me);
        holders
    }

    /// Whether this server may lead, by its copy of the state and what it last heard of the others.
    pub(super) fn review_keys(&self) -> bool {
        let (state, keyring) = (self.publisher.state(), &self.config.keyring);
        let (holders, in_use) = (self.key_holders(), crate::keyring::file_keys_in_use(&state));
        let (odd, me) = (odd_servers(&holders, &in_use), &holders[&self.id()]);
        let may_seal = keyring.check_sealing(&state).is_ok();
        self.keys.may_seal.store(may_seal, Ordering::Relaxed);
        *self.keys.odd.locked() = odd.keys().copied().collect();

        let complaint = if let Some(better) = odd.get(&self.id()) {
            Some(format!(
                "this server will not lead, because its variables_key_file differs from the cluster's: {}, and {}. \
                Give every server the same file",
                me.describe(),
                holders[better].describe()
            ))
        } else if let Err(problem) = keyring.check_opens(&state) {
            Some(problem.to_string())
        } else {
            let other = holders.values().find(|other| !me.agrees_with(other));
            other.map(|other| {
                let (mine, theirs) = (me.describe(), other.describe());
                format!("the servers' variables_key_file is not the same: {mine}, and {theirs}")
            })
        };
        let mut logged = self.keys.complaint.locked();
        if *logged != complaint {
            match &complaint {
                Some(complaint) => tracing::error!("{complaint}"),
                None => tracing::info!("the keys of the variables are in order again"),
            }
            *logged = complaint;
        }
        !odd.contains_key(&self.id())
    }

    /// Whether this server has every key in use, and agrees with all the other voters.
    pub(crate) fn keys_are_in_order(&self) -> bool {
        self.keys.complaint.locked().is_none()
    }

    /// Why this server must not store a variable that it has sealed.
    pub(super) fn objection_to_sealing(&self) -> Option<String> {
        if self.keys.is_odd(self.id()) {
            return self.keys.complaint.locked().clone();
        }
        if self.keys.may_seal.load(Ordering::Relaxed) {
            return None;
        }
        // The variables that stood in the way may have been purged since the last review.
        self.keys.review_due.notify_one();
        let state = self.publisher.state();
        let checked = self.config.keyring.check_sealing(&state);
        checked.err().map(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A server is written as its keys, a letter each, with `!` in front if it does not answer.
    fn odd(servers: &[&str], in_use: &str) -> Vec<ServerId> {
        let letters = |text: &str| text.chars().map(String::from).collect::<Vec<_>>();
        let holder = |text: &&str| KeyHolder {
            name: String::new(),
            keys: letters(text.trim_start_matches('!')),
            answers: !text.starts_with('!'),
        };
        let holders = (0..).zip(servers.iter().map(holder)).collect();
        let in_use = letters(in_use).into_iter().collect();
        odd_servers(&holders, &in_use).into_keys().collect()
    }

    #[test]
    fn the_stored_variables_decide_who_is_odd_and_then_the_majority() {
        for (servers, in_use, expected) in [
            (&["a", "a", "b"][..], "", &[2][..]),
            (&["a", "a", ""], "", &[2]),
            (&["", "", "a"], "", &[2]),
            (&["!a", "a", "b"], "", &[2]),
            (&["a", "b", "b"], "a", &[1, 2]),
            (&["a", "a", "b"], "ab", &[2]),
            // The steps of a change of key, and one that skips the first.
            (&["a", "a", "ab"], "a", &[]),
            (&["ab", "ab", "ba"], "ab", &[]),
            (&["a", "a", "ba"], "a", &[2]),
            // Nobody yields to a server that is not there.
            (&["!a", "b", "b"], "a", &[0]),
            (&["a", "b"], "", &[]),
        ] {
            assert_eq!(odd(servers, in_use), expected, "{servers:?}, {in_use:?}");
        }
    }
}
