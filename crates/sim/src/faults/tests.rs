use super::{Flaw, Tally, run, run_flawed};

#[test]
fn a_few_seeds_pass_and_meet_every_kind_of_fault() {
    let mut all = Tally::default();
    for seed in 0..25 {
        all += run(seed, None).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
    let counts = [
        all.evictions,
        all.refused_plans,
        all.leader_changes,
        all.nodes_lost,
        all.lost_proposals,
        all.broken_connections,
        all.reboots,
        all.full_disks,
        all.clock_jumps,
        all.restores,
        all.older_disks,
        all.orphans,
    ];
    assert!(!counts.contains(&0), "{all:?}");
}

/// Each once broke a rule after a restore: a gang released in part, a superseded disk deleted, a success or a live
/// run marked as replaced, a late success dropped, a lost run charged for ever, and a result from two histories ago.
#[test]
fn seeds_with_rare_stories_pass() {
    for seed in [142, 218, 285, 482, 712, 901, 1754] {
        run(seed, None).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
    }
}

#[test]
fn a_seed_tells_the_same_story_every_time() {
    let story = |seed| {
        let mut lines = Vec::new();
        run(seed, Some(&mut |line| lines.push(line.to_owned()))).unwrap();
        lines
    };
    for seed in 0..4 {
        assert_eq!(story(seed), story(seed));
    }
    assert_ne!(story(0), story(1));
}

#[test]
fn planted_flaws_are_caught() {
    for (flaw, complaint) in [
        (Flaw::NodesDoNotWaitForRoom, "really"),
        (Flaw::NodesDoNotRepeatReports, "is stuck"),
        (Flaw::LeadersBlameNodesForTheirAbsence, "silent too early"),
        (Flaw::ThePlannerMissesEntries, ""),
        (Flaw::NodesTrustAnyServers, "nobody has ended it"),
        (Flaw::NodesForgetResults, "runs again"),
        (Flaw::NodesTakeRebootsForSuccess, "was cut short"),
        (Flaw::NodesCollectEveryDisk, "last copy of wanted data"),
        (Flaw::LeadersDoNotWaitForNodes, "runs again"),
        (Flaw::TimersFollowTheWallClock, "too early"),
        (Flaw::TimersFollowTheWallClock, "not launched any more"),
    ] {
        let mut failures = (0..400).filter_map(|seed| run_flawed(seed, Some(flaw), None).err());
        assert!(
            failures.any(|failure| failure.to_string().contains(complaint)),
            "{flaw:?}"
        );
    }
}
