//! The rules of profiles, as a plain and slow search of all nodes and runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_model::external::{Node, Shape, TaskId};
use muster_model::resources::Resource;
use muster_model::rules::{Identity, PeerTerm, Profile, Shared, SpreadRule, Storage};
use muster_model::scheduler_config::Algorithm;

use crate::tests::reference::packing;

pub(super) const NO_ROOM: &str = " lack";

#[derive(Clone)]
pub(super) struct Run {
    pub(super) id: TaskId,
    pub(super) node: Arc<str>,
    pub(super) shape: Shared<Shape>,
    /// `None` for one that is never evicted.
    pub(super) priority: Option<i32>,
    pub(super) stopping: bool,
    /// Those that its open claims have got.
    pub(super) volumes: Vec<String>,
}

#[derive(Clone, Default)]
pub(super) struct Picture {
    pub(super) nodes: BTreeMap<Arc<str>, Node>,
    pub(super) runs: Vec<Run>,
}

/// One copy on one node.
pub(super) struct Question<'a> {
    picture: &'a Picture,
    shape: &'a Shape,
    node: &'a Node,
}

impl Picture {
    pub(super) fn ask<'a>(&'a self, shape: &'a Shape, node: &'a Node) -> Question<'a> {
        Question {
            picture: self,
            shape,
            node,
        }
    }

    pub(super) fn without(&self, is_gone: impl Fn(&Run) -> bool) -> Self {
        let mut rest = self.clone();
        rest.runs.retain(|run| !is_gone(run));
        rest
    }

    pub(super) fn best(&self, shape: &Shape) -> Option<f64> {
        let questions = self.nodes.values().map(|node| self.ask(shape, node));
        let open = questions.filter(|it| it.broken().is_none());
        open.map(|it| it.score()).reduce(f64::max)
    }

    /// How many of some runs there are for each value of a key, on the nodes that take part.
    fn counts(
        &self,
        key: &str,
        takes_part: impl Fn(&Node) -> bool,
        times: impl Fn(&Run) -> usize,
    ) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for node in self.nodes.values().filter(|it| takes_part(it)) {
            if let Some(value) = node.traits.labels.get(key) {
                let there = self.runs.iter().filter(|run| run.node == node.name);
                *counts.entry(value).or_default() += there.map(&times).sum::<usize>();
            }
        }
        counts
    }
}

fn identity(run: &Run) -> &Identity {
    &run.shape.profile.identity
}

impl<'a> Question<'a> {
    fn profile(&self) -> &'a Profile {
        &self.shape.profile
    }

    fn neighbours(&self) -> impl Iterator<Item = &Profile> {
        let there = (self.picture.runs.iter()).filter(|run| run.node == self.node.name);
        there.map(|run| &*run.shape.profile)
    }

    /// The count in the node's domain, and the least in any.
    fn near(&self, key: &str, times: impl Fn(&Run) -> usize) -> Option<(usize, usize)> {
        let counts = self.picture.counts(key, |_| true, times);
        let own = counts[self.node.traits.labels.get(key)?];
        Some((own, *counts.values().min()?))
    }

    fn peers_near(&self, term: &PeerTerm) -> Option<(usize, usize)> {
        self.near(&term.key, |run| term.peers.include(identity(run)).into())
    }

    /// The same for a spread, with the number of domains.
    fn spread(&self, rule: &SpreadRule) -> Option<(usize, usize, usize)> {
        let demands = &self.profile().demands;
        let takes_part = |node: &Node| {
            let (labels, selectors) = (&node.traits.labels, demands.nodes.iter());
            let mut alike = demands
                .spread
                .iter()
                .filter(|it| it.is_hard == rule.is_hard);
            alike.all(|it| labels.get(&it.term.key).is_some())
                && (!rule.honours_selector || { selectors }.all(|it| it.admits(&node.name, labels)))
                && (!rule.honours_taints || demands.tolerations.barred_by(&node.traits).is_none())
        };
        let times = |run: &Run| (!run.stopping && rule.term.peers.include(identity(run))).into();
        let counts = self.picture.counts(&rule.term.key, takes_part, times);
        takes_part(self.node).then_some(())?;
        let own = counts[self.node.traits.labels.get(&rule.term.key)?];
        Some((own, *counts.values().min()?, counts.len()))
    }

    fn room(&self) -> [[f64; 3]; 2] {
        [Resource::VCORE, Resource::MEMORY].map(|resource| {
            let there = (self.picture.runs.iter()).filter(|run| run.node == self.node.name);
            let held: i64 = there.map(|run| run.shape.request.get(&resource)).sum();
            let usable = self.node.allocatable.get(&resource);
            [self.shape.request.get(&resource), usable - held, usable].map(|it| it as f64)
        })
    }

    /// What its open claims would get; `None` if one would go without.
    pub(super) fn volumes(&self) -> Option<Vec<String>> {
        let (name, labels, mut own) = (&self.node.name, &self.node.traits.labels, Vec::new());
        for claim in self.profile().storage.iter().flat_map(|it| &it.open) {
            let taken = || self.picture.runs.iter().flat_map(|run| &run.volumes);
            let mut free = (claim.volumes.iter())
                .filter(|volume| !taken().chain(&own).any(|it| *it == volume.name));
            match free.find(|it| it.sites.admits(name, labels)) {
                Some(volume) => own.push(volume.name.clone()),
                None => (claim.provisioned_on.as_ref()?.admits(name, labels)).then_some(())?,
            }
        }
        Some(own)
    }

    fn is_over_attach_limit(&self, storage: &Storage) -> bool {
        let others = self.neighbours().flat_map(|it| &it.storage);
        let before: BTreeSet<_> = others.flat_map(|it| &it.attachments).collect();
        let after: BTreeSet<_> = before.iter().copied().chain(&storage.attachments).collect();
        self.node
            .traits
            .attach_limits
            .iter()
            .any(|(driver, limit)| {
                let [before, after] = [&before, &after]
                    .map(|all| all.iter().filter(|it| it.driver == *driver).count());
                after > before && after > *limit as usize
            })
    }

    pub(super) fn is_needed(&self, run: &Identity) -> bool {
        let terms = &self.profile().demands.affinity;
        !terms.is_empty() && terms.iter().all(|it| it.peers.include(run))
    }

    fn lacks_peer(&self) -> bool {
        let terms = &self.profile().demands.affinity;
        let times = |run: &Run| usize::from(self.is_needed(identity(run)));
        let is_nowhere = |term: &PeerTerm| {
            let counts = self.picture.counts(&term.key, |_| true, times);
            counts.values().all(|it| *it == 0)
        };
        let is_first = self.is_needed(&self.profile().identity) && terms.iter().all(is_nowhere);
        (terms.iter()).any(|it| (self.near(&it.key, times)).is_none_or(|it| it.0 == 0 && !is_first))
    }

    pub(super) fn broken(&self) -> Option<&'static str> {
        self.all_broken().first().copied()
    }

    /// In words that the scheduler's own reasons hold.
    pub(super) fn all_broken(&self) -> Vec<&'static str> {
        let (Profile { demands, .. }, none) = (self.profile(), Storage::default());
        let (own, node, runs) = (&self.profile().identity, self.node, &self.picture.runs);
        let storage = self.profile().storage.as_deref().unwrap_or(&none);
        let admits = |it: &Shared<_>| {
            muster_model::rules::NodeSelector::admits(it, &node.name, &node.traits.labels)
        };
        let mut ports = self.neighbours().flat_map(|it| &it.demands.host_ports);
        let others = runs.iter().flat_map(|run| &run.shape.profile.storage);
        let is_skewed = |rule: &SpreadRule| {
            self.spread(rule).is_none_or(|(count, least, domains)| {
                let least = least * usize::from(domains >= rule.min_domains as usize);
                count + usize::from(rule.term.peers.include(own)) - least > rule.max_skew as usize
            })
        };
        let is_banned_by = |run: &Run| {
            let home = &self.picture.nodes[&run.node].traits.labels;
            run.shape.profile.demands.anti_affinity.iter().any(|term| {
                let value = home.get(&term.key);
                term.peers.include(own)
                    && value.is_some()
                    && value == node.traits.labels.get(&term.key)
            })
        };
        let rules = [
            (
                "cordoned",
                node.traits.cordoned && !demands.tolerations.of_cordon,
            ),
            (
                "taint",
                demands.tolerations.barred_by(&node.traits).is_some(),
            ),
            ("node selector", !demands.nodes.iter().all(admits)),
            (
                "the volume of",
                !storage.sites.iter().all(|it| admits(&it.1)),
            ),
            (
                NO_ROOM,
                self.room().iter().any(|[asked, free, _]| asked > free),
            ),
            (
                "host port",
                ports.any(|held| demands.host_ports.iter().any(|it| it.collides_with(held))),
            ),
            (
                "ReadWriteOncePod",
                (others.flat_map(|it| &it.exclusive)).any(|it| storage.exclusive.contains(it)),
            ),
            ("attach limit", self.is_over_attach_limit(storage)),
            ("no volume", self.volumes().is_none()),
            (
                "topology spread",
                demands.spread.iter().any(|it| it.is_hard && is_skewed(it)),
            ),
            ("pod affinity", self.lacks_peer()),
            (
                "pod anti-affinity",
                (demands.anti_affinity.iter())
                    .any(|it| self.peers_near(it).is_some_and(|it| it.0 > 0)),
            ),
            ("another pod's anti-affinity", runs.iter().any(is_banned_by)),
        ];
        rules.into_iter().filter(|it| it.1).map(|it| it.0).collect()
    }

    /// The sum of its terms.
    pub(super) fn score(&self) -> f64 {
        let (demands, node) = (&self.profile().demands, self.node);
        let excess = |(count, least): (usize, usize), scale: u32| {
            (count - least) as f64 / ((count - least) as f64 + f64::from(scale))
        };
        let share = |weight: i32, all: i32| f64::from(weight) / f64::from(all);

        let all = demands.preferred_nodes.iter().map(|it| it.1).sum();
        let liked = (demands.preferred_nodes.iter())
            .filter(|it| it.0.admits(&node.name, &node.traits.labels));
        let liked: f64 = liked.map(|it| share(it.1, all)).sum();
        let unwelcome = f64::from(u8::from(
            demands.tolerations.is_discouraged_by(&node.traits),
        ));

        let all = demands.preferred_peers.iter().map(|it| it.1.abs()).sum();
        let mut company = 0.0;
        for (term, weight) in &demands.preferred_peers {
            company += share(*weight, all) * self.peers_near(term).map_or(0.0, |it| excess(it, 1));
        }
        let (runs, mut heard) = (self.picture.runs.iter(), Vec::new());
        for wish in runs.flat_map(|run| &run.shape.profile.demands.preferred_peers) {
            if wish.0.peers.include(&self.profile().identity) && !heard.contains(&wish) {
                heard.push(wish);
                let holders = self.near(&wish.0.key, |run| {
                    let wishes = run.shape.profile.demands.preferred_peers.iter();
                    wishes.filter(|it| *it == wish).count()
                });
                company += share(wish.1, 100) * holders.map_or(0.0, |it| excess(it, 1));
            }
        }

        let soft = demands.spread.iter().filter(|it| !it.is_hard);
        let crowding = (soft.clone())
            .map(|rule| (self.spread(rule)).map_or(1.0, |it| excess((it.0, it.1), rule.max_skew)));
        let crowding = crowding.sum::<f64>() / soft.count().max(1) as f64;
        packing(Algorithm::Binpack, self.room()) + 2.0 * liked - 3.0 * unwelcome
            + 2.0 * (company.clamp(-1.0, 1.0) - crowding)
    }
}
