use muster_model::job::Job;
use serde_json::{Value, json};

use super::*;

fn job(count: u32, settings: Value) -> Job {
    let mut task = json!({"Name": "t", "Driver": "exec"});
    task.as_object_mut()
        .unwrap()
        .extend(settings.as_object().unwrap().clone());
    let job = json!({"ID": "j", "TaskGroups": [{"Name": "g", "Count": count, "Tasks": [task]}]});
    let mut job: Job = serde_json::from_value(job).unwrap();
    job.canonicalize();
    job
}

/// One line for each block and field, indented by depth.
fn outline(diff: &JobDiff, depth: usize) -> String {
    let notes = |notes: &[String]| {
        notes
            .iter()
            .map(|note| format!(" ({note})"))
            .collect::<String>()
    };
    let indent = "  ".repeat(depth);
    let mut text = format!(
        "{indent}{:?} {}{}{}\n",
        diff.kind,
        diff.id,
        diff.name,
        notes(&diff.annotations)
    );
    for FieldDiff {
        kind,
        name,
        old,
        new,
        annotations,
    } in &diff.fields
    {
        text += &format!(
            "{indent}  {kind:?} {name}: {old}>{new}{}\n",
            notes(annotations)
        );
    }
    let inner = diff
        .objects
        .iter()
        .chain(&diff.task_groups)
        .chain(&diff.tasks);
    inner.fold(text, |text, inner| text + &outline(inner, depth + 1))
}

fn plan(old: Option<&Job>, new: Option<&Job>, contextual: bool) -> JobDiff {
    let mut diff = JobDiff::between(old, new, contextual);
    diff.annotate(|_| [("create".to_owned(), 1), ("destroy".to_owned(), 0)].into());
    diff
}

#[test]
fn a_change_is_shown_field_by_field() {
    let version = |n: u32| {
        job(
            n,
            json!({
                "Config": {"command": "sh", "args": ["-c", n]},
                "Env": {"SAME": "x", format!("V{n}"): ""},
                "Constraints": [{"LTarget": "a", "Operand": "=", "RTarget": n.to_string()}],
                "Services": [{"Name": "s", "Tags": ["same", format!("v{n}")]}],
            }),
        )
    };
    let diff = plan(Some(&version(1)), Some(&version(2)), false);
    assert_eq!(
        diff.task_groups[0].updates,
        [("create".to_owned(), 1)].into()
    );
    assert_eq!(
        outline(&diff, 0),
        "\
Edited j
  Edited g
    Edited Count: 1>2 (forces create)
    Edited t (forces create/destroy update)
      Deleted Env[V1]: >
      Added Env[V2]: >
      Edited Config
        Edited args[1]: 1>2
      Added Constraint
        Added LTarget: >a
        Added Operand: >=
        Added RTarget: >2
      Deleted Constraint
        Deleted LTarget: a>
        Deleted Operand: =>
        Deleted RTarget: 1>
      Edited Service
        Edited Tags
          Added Tags: >v2
          Deleted Tags: v1>
"
    );
}

#[test]
fn context_is_kept_inside_changed_blocks_only() {
    let (old, new) = (
        job(2, json!({})),
        job(1, json!({"LogConfig": {"MaxFiles": 3}, "KillTimeout": 1})),
    );
    assert_eq!(
        outline(&plan(Some(&old), Some(&new), true), 0),
        "\
Edited j
  Edited g
    Edited Count: 2>1 (forces destroy)
    Edited t (forces in-place update)
      Edited KillTimeout: 5000000000>1
      Edited LogConfig
        None Disabled: false>false
        None MaxFileSizeMB: 10>10
        Edited MaxFiles: 10>3
"
    );
}

#[test]
fn a_job_can_be_new_gone_or_unchanged() {
    let stored = Job {
        version: Some(3),
        ..job(1, json!({}))
    };
    let submitted = job(1, json!({}));
    assert_eq!(
        outline(&plan(Some(&stored), Some(&submitted), true), 0),
        "None j\n  None g\n    None t\n"
    );
    let added = outline(&plan(None, Some(&submitted), true), 0);
    assert!(
        added.starts_with("Added j\n") && added.contains("Added t (forces create)"),
        "{added}"
    );
    let deleted = outline(&plan(Some(&stored), None, true), 0);
    assert!(
        deleted.contains("Deleted Count: 1> (forces destroy)"),
        "{deleted}"
    );
}
