//! Random commands. Each comes from one number, so that a failing history shrinks by dropping some.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::cluster::Cluster;

const JOBS: [(&str, &str); 6] = [
    ("web", "priority=50"),
    ("api", "priority=70"),
    ("db", "priority=20"),
    ("crunch", "type=batch priority=10"),
    ("report", "type=batch priority=40"),
    ("daemon", "type=system priority=60"),
];

pub(super) struct Random(StdRng);

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub(super) fn below(&mut self, limit: u32) -> u32 {
        self.0.random_range(0..limit)
    }

    pub(super) fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.0).unwrap()
    }

    /// A node's capacity follows from its name, so that registering it again never shrinks it.
    pub(super) fn node(&mut self, number: u32) -> String {
        let size = [
            "cpu=1000 memory=1000",
            "cpu=2000 memory=1200",
            "cpu=1600 memory=4000 gpu:T4=2",
            "cpu=3000 memory=3000 gpu:A100=1",
        ][number as usize % 4];
        let rack = self.pick(&["a", "a", "b", "c", "-"]);
        format!(
            "node n{number} {size} ports=9000-9003 dc={} meta.rack={rack} meta.tier={}",
            self.pick(&["dc1", "dc2", "dc3"]),
            self.below(12)
        )
    }

    /// Changes a few settings of one of a few jobs.
    pub(super) fn job(&mut self) -> String {
        let (name, fixed) = *JOBS.choose(&mut self.0).unwrap();
        let mut line = format!("job {name} {fixed}");
        for _ in 0..=self.below(4) {
            let setting = match self.below(17) {
                0..=2 if name != "daemon" => format!("count={}", self.below(9)),
                3 => format!("cores=- cpu={}", 50 + self.below(700)),
                4 => format!("memory={}", 50 + self.below(700)),
                5 => format!("env.V={}", self.below(3)),
                6 => format!(
                    "constraint#1={}",
                    self.pick(&[
                        "-",
                        "'${meta.tier} >= 3'",
                        "'${meta.rack} != b'",
                        "'${meta.rack} regexp [ab]'"
                    ])
                ),
                7 if name != "daemon" => self
                    .pick(&[
                        "constraint#2=-",
                        "constraint#2='${meta.rack} distinct_property 2'",
                        "job.constraint.distinct_hosts=true",
                        "job.constraint=-",
                    ])
                    .to_owned(),
                8 if name != "daemon" => format!(
                    "affinity#{}='${{meta.tier}} < {} {}'",
                    self.below(2),
                    self.below(12),
                    self.pick(&["100", "30", "-60"])
                ),
                9 if name != "daemon" => self
                    .pick(&["spread#1=-", "spread#1.attribute=${meta.rack}"])
                    .to_owned(),
                10 if name != "daemon" => format!(
                    "spread#2.attribute=${{node.datacenter}} spread#2.target:dc1.percent={} spread#2.target:dc2.percent={}",
                    self.pick(&["50", "70"]),
                    self.pick(&["0", "20", "30"])
                ),
                11 => self
                    .pick(&[
                        "network=-",
                        "network.port:fixed.static=80",
                        "network.port:any",
                    ])
                    .to_owned(),
                12 => self
                    .pick(&[
                        "device=-",
                        "device=-",
                        "device:gpu.affinity='${device.model} = A100 40'",
                    ])
                    .to_owned(),
                13 => self
                    .pick(&["cpu=- cores=1", "all_at_once=true", "all_at_once=false"])
                    .to_owned(),
                14 if !fixed.contains("type") => format!(
                    "update.canary={} update.max_parallel={}",
                    self.below(3),
                    1 + self.below(3)
                ),
                15 if !fixed.contains("type") => self
                    .pick(&[
                        "disconnect.lost_after=2m",
                        "disconnect=-",
                        "update.auto_revert=true",
                    ])
                    .to_owned(),
                _ => format!("kill_timeout={}s", 1 + self.below(9)),
            };
            line = format!("{line} {setting}");
        }
        line
    }

    /// Anything that users, nodes or time might do.
    pub(super) fn event(&mut self, nodes: u32) -> String {
        let (number, job) = (self.below(nodes), JOBS.choose(&mut self.0).unwrap().0);
        match self.below(30) {
            0..=8 => self.job(),
            9..=11 => self.node(number),
            12 => format!(
                "{} n{number}",
                self.pick(&["silent", "silent", "purge-node", "ineligible", "eligible"])
            ),
            13 => format!("drain n{number} deadline={}", self.pick(&["1m", "1h"])),
            14 => format!("undrain n{number}"),
            15 => format!(
                "{} {job}",
                self.pick(&[
                    "stop",
                    "purge",
                    "pause",
                    "resume",
                    "fail-deployment",
                    "replace"
                ])
            ),
            16 | 17 => format!("promote {job}"),
            18..=20 => format!("healthy {}", self.pick(&[job, ""])),
            21 | 22 => format!("fail {job},[{}]", self.below(3)),
            23 => format!("finish {},@n{number}", self.pick(&["crunch", "report"])),
            24 | 25 => format!("exit {}", self.pick(&[job, ""])),
            26 => format!(
                "config {}",
                self.pick(&["preempt", "preempt", "preempt", "spread"])
            ),
            27 => "restart".to_owned(),
            _ => format!("wait {}", self.pick(&["2s", "40s", "3m"])),
        }
    }
}

impl Cluster {
    pub(super) fn random(seed: u64, nodes: u32) -> Self {
        let (mut cluster, mut random) = (Self::new(), Random::new(seed));
        (0..nodes).for_each(|number| cluster.say(&random.node(number)).unwrap());
        cluster
    }

    /// Refusals are part of life here: most random commands do not apply at a given moment.
    pub(super) fn try_saying(&mut self, line: &str) {
        let refusal = self.say(line).err();
        println!(
            "{line}{}",
            refusal.map_or(String::new(), |refusal| format!(
                "   # {}",
                refusal.replace('\n', " ")
            ))
        );
    }
}
