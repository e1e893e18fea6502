//! Judging the servers' health, and removing those that are dead and have been replaced.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use muster_model::autopilot::AutopilotConfig;
use muster_state::{Command, State};
use tokio::time::sleep;

use crate::Config;
use crate::locking::Lock;
use crate::raft::{Cluster, Progress, ServerId};
use crate::store::Store;

const INTERVAL: Duration = Duration::from_secs(1);
/// Servers that have been added count as replacements for this long. Then the cluster has simply grown.
const TIME_TO_SETTLE: Duration = Duration::from_hours(1);
/// Fewer survive no failure.
const FEWEST_VOTERS: usize = 3;

pub(crate) struct Health {
    pub(crate) progress: Progress,
    pub(crate) is_healthy: bool,
    /// For how long this leader has found it so.
    pub(crate) stable_for: Duration,
}

pub(crate) struct Autopilot {
    cluster: Arc<Cluster>,
    config: Arc<Config>,
    /// Whether each server was healthy at the last look, and since when.
    seen: Mutex<HashMap<ServerId, (bool, Instant)>>,
}

/// How many more voters may fail before there is no majority.
pub(crate) fn failure_tolerance(servers: &[Health]) -> usize {
    let voters = || servers.iter().filter(|health| health.progress.server.votes);
    (voters().filter(|health| health.is_healthy).count()).saturating_sub(voters().count() / 2 + 1)
}

impl Autopilot {
    pub(crate) fn new(cluster: Arc<Cluster>, config: Arc<Config>) -> Self {
        Self {
            cluster,
            config,
            seen: Mutex::default(),
        }
    }

    pub(crate) fn settings(&self, state: &State) -> AutopilotConfig {
        state.autopilot().config.unwrap_or(self.config.autopilot)
    }

    /// On the leader.
    pub(crate) fn survey(&self, state: &State) -> Vec<Health> {
        let (settings, all) = (self.settings(state), self.cluster.progress());
        let patience =
            self.cluster.heartbeat_interval() + settings.last_contact_threshold.to_duration();
        let (last, mut seen) = (self.cluster.extent().last, self.seen.locked());
        seen.retain(|id, _| all.iter().any(|progress| progress.server.id == *id));
        let judge = |progress: Progress| {
            let is_healthy = progress.silence.is_some_and(|silence| silence <= patience)
                && last.saturating_sub(progress.index) <= settings.max_trailing_logs;
            let known = seen
                .entry(progress.server.id)
                .or_insert((is_healthy, Instant::now()));
            if known.0 != is_healthy {
                *known = (is_healthy, Instant::now());
            }
            Health {
                progress,
                is_healthy,
                stable_for: known.1.elapsed(),
            }
        };
        all.into_iter().map(judge).collect()
    }

    /// A leader's duty.
    pub(crate) async fn steer(self: Arc<Self>, store: Store) {
        self.seen.locked().clear();
        let mut last_size = None;
        loop {
            sleep(INTERVAL).await;
            if self.cluster.is_alone() && store.state().autopilot().settled_size <= 1 {
                continue;
            }
            let (state, expected) = (store.state(), self.config.servers.expect);
            let (servers, settled) = (self.survey(&state), state.autopilot().settled_size);
            let size = new_size(&servers, settled);
            // Once is not enough: a server that has lost its disk is removed just before it is added again.
            if let Some(size) =
                std::mem::replace(&mut last_size, size).filter(|last| Some(*last) == size)
            {
                // It is refused while a server of an earlier release is a member.
                store.write(Command::SettleServers(size)).await.ok();
            } else if settled > 0
                && let Some(dead) =
                    replaced(&servers, settled.max(expected), &self.settings(&state))
            {
                let server = &dead.progress.server;
                tracing::warn!(
                    "server {} is dead and has been replaced",
                    server.member.name
                );
                if let Err(why) = self.cluster.remove(server.id).await {
                    tracing::warn!("cannot remove server {}: {why}", server.member.name);
                }
            }
        }
    }
}

fn new_size(servers: &[Health], settled: usize) -> Option<usize> {
    let voters = servers
        .iter()
        .filter(|health| health.progress.server.votes)
        .count();
    let has_grown = servers
        .iter()
        .all(|health| health.is_healthy && health.stable_for >= TIME_TO_SETTLE);
    // The first servers of a cluster replace nobody.
    (servers.len() < settled || (voters > settled && (has_grown || settled < FEWEST_VOTERS)))
        .then_some(voters)
}

/// A server that is dead, if the cluster has `size` healthy voters without it. One that answers but lags is not dead.
fn replaced<'a>(
    servers: &'a [Health],
    size: usize,
    settings: &AutopilotConfig,
) -> Option<&'a Health> {
    let time = settings.server_stabilization_time.to_duration();
    let stable = || servers.iter().filter(|health| health.stable_for >= time);
    let healthy = stable()
        .filter(|health| health.is_healthy && health.progress.server.votes)
        .count();
    if !settings.cleanup_dead_servers || healthy < size.max(settings.min_quorum).max(FEWEST_VOTERS)
    {
        return None;
    }
    stable().find(|health| {
        !health.is_healthy
            && health
                .progress
                .silence
                .is_none_or(|silence| silence >= time)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raft::{ClusterServer, Member};

    /// `H` has been healthy for a minute and `h` for a second, `D` and `d` dead; `L` answers, but lags.
    fn servers(letters: &str) -> Vec<Health> {
        let server = |(id, letter): (u64, char)| {
            let stable_for = Duration::from_secs(if letter.is_uppercase() { 60 } else { 1 });
            let silence = Some(if "Dd".contains(letter) {
                stable_for
            } else {
                Duration::ZERO
            });
            let server = ClusterServer {
                id,
                member: Member::default(),
                votes: true,
            };
            Health {
                progress: Progress {
                    server,
                    silence,
                    term: 1,
                    index: 1,
                },
                is_healthy: "Hh".contains(letter),
                stable_for,
            }
        };
        (0..).zip(letters.chars()).map(server).collect()
    }

    #[test]
    fn a_dead_server_is_removed_only_once_the_cluster_is_whole_without_it() {
        for (letters, size, removed, tolerance) in [
            ("HHD", 3, None, 0),
            ("HHDh", 3, None, 0),
            ("HHdH", 3, None, 0),
            ("HHLH", 3, None, 0),
            ("HHDH", 3, Some(2), 0),
            ("HHHHD", 5, None, 1),
            ("HHHHDH", 5, Some(4), 1),
            ("DHH", 1, None, 0),
            ("HHHHH", 5, None, 2),
        ] {
            let all = servers(letters);
            let found = replaced(&all, size, &AutopilotConfig::default());
            assert_eq!(
                (
                    found.map(|dead| dead.progress.server.id),
                    failure_tolerance(&all)
                ),
                (removed, tolerance),
                "{letters}"
            );
        }
        let cautious = AutopilotConfig {
            min_quorum: 4,
            ..AutopilotConfig::default()
        };
        assert!(replaced(&servers("HHDH"), 3, &cautious).is_none());
    }

    #[test]
    fn added_servers_count_as_replacements_at_first_and_removed_ones_shrink_the_cluster_at_once() {
        assert_eq!(new_size(&servers("hhh"), 0), Some(3));
        assert_eq!(new_size(&servers("HHHH"), 3), None);
        assert_eq!(new_size(&servers("HHH"), 5), Some(3));
    }
}
