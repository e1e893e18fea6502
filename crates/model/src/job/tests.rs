//! A job's way from JSON through defaults and validation to its children and later versions.

use serde_json::{Value, json};

use super::*;
use crate::time::{Span, Timestamp};

/// A job of one group and one task, with these settings at each of the three levels.
fn written(job: Value, group: Value, task: Value) -> Job {
    let with = |mut base: Value, settings: Value| {
        base.as_object_mut()
            .unwrap()
            .extend(settings.as_object().unwrap().clone());
        base
    };
    let task = with(json!({"Name": "t", "Driver": "exec"}), task);
    let group = with(json!({"Name": "g", "Tasks": [task]}), group);
    serde_json::from_value(with(json!({"ID": "j", "TaskGroups": [group]}), job)).unwrap()
}

fn canonical(job: Value, group: Value, task: Value) -> Job {
    let mut job = written(job, group, task);
    job.canonicalize();
    job
}

/// Each line of a case file is `LEVEL SETTINGS  =>  EXPECTED`. The level is `job`, `group` or `task`,
/// perhaps after a job type.
fn cases(text: &str) -> impl Iterator<Item = (Job, &str, &str)> {
    text.lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(|line| {
            let (case, expected) = line.split_once("  =>  ").unwrap();
            let (words, settings) = case.split_at(case.find('{').unwrap());
            let at = |level| {
                if words.contains(level) {
                    settings.parse().unwrap()
                } else {
                    json!({})
                }
            };
            let mut job = written(at("job"), at("group"), at("task"));
            if let Some((job_type, _)) = words.trim().split_once(' ') {
                job.job_type = Some(job_type.to_owned());
            }
            job.canonicalize();
            (job, case, expected)
        })
}

#[test]
fn validation_gives_each_verdict() {
    for (job, case, expected) in cases(include_str!("validate/cases.txt")) {
        let report = job.validate(&Limits::default());
        match (report.error_text(), expected.strip_prefix("warning: ")) {
            (Some(errors), None) => assert!(
                expected != "ok" && errors.contains(expected),
                "{case}: {errors}"
            ),
            (None, Some(warning)) => assert!(
                report.warning_text().contains(warning),
                "{case}: {report:?}"
            ),
            _ => assert_eq!((expected, report), ("ok", Report::default()), "{case}"),
        }
    }
}

#[test]
fn defaults_are_stable_and_survive_json_and_storage() {
    for (job, case, _) in cases(include_str!("validate/cases.txt")) {
        let mut again: Job = serde_json::from_str(&serde_json::to_string(&job).unwrap()).unwrap();
        again.canonicalize();
        assert_eq!(again, job, "{case}");
        let stored = rmp_serde::to_vec_named(&job).unwrap();
        assert_eq!(
            rmp_serde::from_slice::<Job>(&stored).unwrap(),
            job,
            "{case}"
        );
    }
}

#[test]
fn all_problems_are_reported_with_their_places() {
    let job = canonical(
        json!({"Priority": 101}),
        json!({}),
        json!({"Resources": {"MemoryMB": 1}}),
    );
    assert_eq!(
        job.validate(&Limits::default()).error_text().unwrap(),
        "2 errors occurred:\n\t* priority must be between 1 and 100, not 101\n\t* group \"g\", task \"t\", resources: memory must be between 10 and 1000000000, not 1"
    );
}

#[test]
fn settings_are_handed_down_and_the_nearest_wins() {
    let job = canonical(
        json!({"Update": {"MaxParallel": 3, "Canary": 1}, "Reschedule": {"Delay": 7_000_000_000u64}}),
        json!({"Update": {"Canary": 2}, "RestartPolicy": {"Attempts": 5}, "Scaling": {"Min": 4, "Max": 9}}),
        json!({"RestartPolicy": {"Mode": "delay"}, "Resources": {"Cores": 2}, "Services": [{"Name": "${BASE}-x"}]}),
    );
    let (group, task) = (&job.groups[0], &job.groups[0].tasks[0]);
    let update = group.update().unwrap();
    assert_eq!(
        (update.max_parallel(), update.canary(), group.count()),
        (3, 2, 4)
    );
    assert_eq!(
        (group.reschedule().delay(), group.reschedule().unlimited()),
        (Span::seconds(7), true)
    );
    assert_eq!(
        (task.restart().attempts(), task.restart().mode()),
        (5, RestartMode::Delay)
    );
    assert_eq!(
        (task.resources().cpu(), task.resources().memory_mb()),
        (0, 300)
    );
    assert_eq!(task.services[0].name, "j-g-t-x");
}

#[test]
fn each_job_type_has_its_own_defaults() {
    for (job_type, expected) in [
        ("service", (true, 2, true)),
        ("batch", (false, 3, true)),
        ("system", (true, 2, false)),
        ("sysbatch", (false, 3, false)),
    ] {
        let group = &canonical(json!({"Type": job_type}), json!({}), json!({})).groups[0];
        let found = (
            group.update().is_some(),
            group.restart().attempts(),
            group.reschedule().is_enabled(),
        );
        assert_eq!(found, expected, "{job_type}");
    }
}

#[test]
fn a_newer_release_s_keys_are_skipped_only_on_request() {
    let read = || serde_json::from_str::<Job>(r#"{"ID": "j", "TaskGroups": [{"Novelty": 1}]}"#);
    assert_eq!(super::skipping_unknown_keys(read).unwrap().id(), "j");
    assert!(read().is_err());
}

#[test]
fn json_is_read_as_go_would_but_for_unknown_keys() {
    let read = |text: &str| serde_json::from_str::<Job>(text).map_err(|error| error.to_string());
    let job = read(
        r#"{"Id": "j", "Meta": null, "Dispatched": null, "VaultToken": "x", "Payload": "aGk="}"#,
    )
    .unwrap();
    assert_eq!((job.id(), &job.payload.0[..]), ("j", &b"hi"[..]));
    for (text, expected) in [
        (
            r#"{"TaskGroups": [{}, {"Cuont": 1}]}"#,
            r#"at TaskGroups[1]: unknown field "Cuont" (did you mean "Count"?)"#,
        ),
        (r#"{"node_pool": "a"}"#, r#"did you mean "NodePool"?"#),
        (r#"{"Meta": {"a": 1}}"#, "at Meta.a: invalid type"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn stored_jobs_may_have_fields_from_later_releases() {
    let stored = rmp_serde::to_vec_named(&json!({"Later": {"a": [1]}, "ID": "j"})).unwrap();
    assert_eq!(rmp_serde::from_slice::<Job>(&stored).unwrap().id(), "j");
}

#[test]
fn our_own_settings_appear_in_json_only_when_set() {
    assert_eq!(json!(Job::default()).get("Queue"), None);
    assert_eq!(
        json!(written(json!({"Queue": "default"}), json!({}), json!({})))["Queue"],
        "default"
    );
}

#[test]
fn a_small_request_cannot_become_a_huge_job() {
    let groups = vec![json!({"Tasks": vec![json!({}); 300]}); 300];
    let error = serde_json::from_value::<Job>(json!({"TaskGroups": groups})).unwrap_err();
    assert!(
        error.to_string().contains("more than 50000 blocks"),
        "{error}"
    );

    let long = "x".repeat(100_000);
    let service = json!({"Name": "${JOB}".repeat(10_000), "Checks": [{}]});
    let job = canonical(
        json!({"Name": long}),
        json!({"RestartPolicy": {"Mode": long}}),
        json!({"Services": [service]}),
    );
    assert!(json!(job.groups).to_string().len() < 10_000);
    assert!(!job.validate(&Limits::default()).errors.is_empty());
}

#[test]
fn only_some_changes_replace_allocations() {
    let old = canonical(json!({}), json!({}), json!({}));
    let changes = r#"
job {"Version": 7, "Status": "running", "Stable": true}  =>  same
job {"Stop": true}  =>  in place
job {"Priority": 70}  =>  in place
group {"Count": 2, "Update": {"Canary": 1}, "RestartPolicy": {"Attempts": 1}}  =>  in place
task {"KillTimeout": 1, "LogConfig": {"MaxFiles": 2}, "Services": [{}]}  =>  in place
job {"Meta": {"a": "b"}}  =>  replaced
group {"EphemeralDisk": {"SizeMB": 400}}  =>  replaced
group {"Networks": [{"DynamicPorts": [{"Label": "a"}]}]}  =>  replaced
task {"Name": "other"}  =>  replaced
task {"Config": {"command": "b"}}  =>  replaced
task {"Resources": {"MemoryMaxMB": 900}}  =>  replaced
task {"LogConfig": {"Enabled": false}}  =>  replaced"#;
    for (new, case, expected) in cases(changes) {
        let found = match (
            new.same_spec(&old),
            new.groups[0].needs_replacement(&old, &old.groups[0], &new),
        ) {
            (_, true) => "replaced",
            (true, _) => "same",
            _ => "in place",
        };
        assert_eq!(found, expected, "{case}");
    }
}

const NOW: Timestamp = Timestamp(1_700_000_000_500_000_000);

#[test]
fn a_periodic_child_starts_afresh() {
    let parent = canonical(
        json!({"Periodic": {"Specs": ["@daily"]}, "Version": 4}),
        json!({}),
        json!({}),
    );
    let child = parent.launch(NOW);
    assert_eq!(
        (
            child.id(),
            child.parent_id(),
            child.version(),
            child.is_periodic()
        ),
        ("j/periodic-1700000000", "j", 0, false)
    );
}

#[test]
fn a_dispatch_must_bring_what_the_job_asks_for() {
    let rules = json!({"Payload": "required", "MetaRequired": ["who"], "MetaOptional": ["mood"]});
    let parent = canonical(
        json!({"ParameterizedJob": rules, "Meta": {"mood": "calm"}}),
        json!({}),
        json!({}),
    );
    let dispatch = |job: &Job, size: usize, keys: &[&str]| {
        let meta = keys
            .iter()
            .map(|key| ((*key).to_owned(), "x".to_owned()))
            .collect();
        job.dispatch(
            Dispatch {
                payload: vec![0; size],
                meta,
                ..Dispatch::default()
            },
            NOW,
            0xabc,
        )
    };
    let child = dispatch(&parent, 1, &["who"]).unwrap();
    assert_eq!(child.id(), "j/dispatch-1700000000-00000abc");
    assert_eq!(json!(child.meta), json!({"mood": "calm", "who": "x"}));
    for (result, expected) in [
        (
            dispatch(&child, 1, &["who"]),
            DispatchError::NotParameterized(child.id().into()),
        ),
        (
            dispatch(&parent, 0, &["who"]),
            DispatchError::PayloadMissing,
        ),
        (
            dispatch(&parent, 20_000, &["who"]),
            DispatchError::PayloadTooLarge(20_000),
        ),
        (
            dispatch(&parent, 1, &[]),
            DispatchError::MetaMissing(vec!["who".into()]),
        ),
        (
            dispatch(&parent, 1, &["who", "why"]),
            DispatchError::MetaUnknown(vec!["why".into()]),
        ),
    ] {
        assert_eq!(result, Err(expected));
    }
}
