//! Where HCL says things differently from the job's JSON: shorthands, settings that are handed
//! down, and the few defaults that Nomad fills in while it reads a file.

use muster_model::job::schema::{Field, Role, Schema, Shape};
use muster_model::job::{Secret, Task, Vault};
use muster_model::time::Span;
use serde_json::{Value as Json, json};

use super::decode::Object;
use crate::error::Outcome;
use crate::eval::Evaluator;
use crate::syntax::Name;

/// These are decoded under their HCL names, and taken out again by [`resolve`].
const fn extra(name: &'static str, shape: Shape) -> Field {
    Field {
        json: name,
        hcl: name,
        role: Role::Setting,
        shape,
    }
}

const OF_JOB: &[Field] = &[
    extra("task", Shape::List(&Shape::Block(Task::SCHEMA))),
    extra("vault", Shape::Block(Vault::SCHEMA)),
    extra("secret", Shape::List(&Shape::Block(Secret::SCHEMA))),
];

/// `regexp = "x"` stands for that operator and value. Of several, the last one here wins.
const OF_CONSTRAINT: &[Field] = &[
    extra("distinct_hosts", Shape::Bool),
    extra("distinct_property", Shape::Text),
    extra("is_set", Shape::Bool),
    extra("is_not_set", Shape::Bool),
    extra("version", Shape::Text),
    extra("semver", Shape::Text),
    extra("regexp", Shape::Text),
    extra("set_contains_any", Shape::Text),
    extra("set_contains_all", Shape::Text),
    extra("set_contains", Shape::Text),
];

const OF_AFFINITY: &[Field] = OF_CONSTRAINT.split_at(4).1;

pub(super) fn extra_fields(schema: &Schema) -> &'static [Field] {
    match schema.name {
        "Job" => OF_JOB,
        "TaskGroup" => &OF_JOB[1..],
        "Constraint" => OF_CONSTRAINT,
        "Affinity" => OF_AFFINITY,
        _ => &[],
    }
}

/// Whether a block takes a label that is no field of its own.
pub(super) fn has_label(schema: &Schema, outer: &str) -> bool {
    matches!((schema.name, outer), ("Job", _) | ("Scaling", "Task"))
}

/// Whether a map is written `name = { ... }` and never as a block.
pub(super) fn is_map_attribute(schema: &Schema, field: &Field) -> bool {
    (schema.name, field.hcl) == ("Cni", "args")
}

/// Whether a map may be written either way.
pub(super) fn may_be_attribute(schema: &Schema, field: &Field) -> bool {
    matches!(schema.name, "Job" | "TaskGroup" | "Task") && matches!(field.hcl, "meta" | "env")
}

/// Finishes a block whose settings and inner blocks have been decoded.
pub(super) fn resolve(
    evaluator: &Evaluator<'_>,
    schema: &Schema,
    block: &mut Object,
    kind: &Name,
    label: Option<&Name>,
) -> Outcome<()> {
    let five_seconds = Span::seconds(5).0;
    match (schema.name, label) {
        ("Job", Some(label)) => {
            defaults(block, json!({ "ID": label.text, "Name": label.text }));
            give_tasks_groups(block);
            hand_down(evaluator, block, kind)?;
        }
        ("TaskGroup", _) => hand_down(evaluator, block, kind)?,
        ("Constraint", _) => constraint(block),
        ("Affinity", _) => operator(block),
        ("Network", _) => separate_static_ports(block),
        ("Scaling", Some(label)) => task_scaling(block, label)?,
        ("Scaling", None) => {
            require(block, kind, "Max", "max")?;
            scaling_type(block, kind, "horizontal")?;
        }
        ("Lifecycle", _) => require(block, kind, "Hook", "hook")?,
        ("Action", _) => require(block, kind, "Command", "command")?,
        ("Periodic", _) if block.contains_key("Spec") || block.contains_key("Specs") => {
            defaults(block, json!({ "SpecType": "cron" }));
        }
        ("Vault", _) => defaults(
            block,
            json!({ "Env": true, "DisableFile": false, "ChangeMode": "restart" }),
        ),
        ("Template", _) => defaults(
            block,
            json!({ "ChangeMode": "restart", "Perms": "0644", "Splay": five_seconds, "ErrMissingKey": false }),
        ),
        ("ChangeScript", _) => defaults(
            block,
            json!({ "Timeout": five_seconds, "FailOnError": false }),
        ),
        _ => {}
    }
    Ok(())
}

fn defaults(block: &mut Object, defaults: Json) {
    if let Json::Object(defaults) = defaults {
        for (key, value) in defaults {
            block.entry(key).or_insert(value);
        }
    }
}

fn require(block: &Object, kind: &Name, json: &str, hcl: &str) -> Outcome<()> {
    if !block.contains_key(json) {
        return Err(kind
            .span
            .fault(format!("a {} block needs {hcl}", kind.text)));
    }
    Ok(())
}

fn take_list(block: &mut Object, key: &str) -> Vec<Json> {
    match block.remove(key) {
        Some(Json::Array(items)) => items,
        _ => Vec::new(),
    }
}

fn members<'a>(block: &'a mut Object, key: &str) -> impl Iterator<Item = &'a mut Object> + use<'a> {
    let items = block.get_mut(key).and_then(Json::as_array_mut);
    items.into_iter().flatten().filter_map(Json::as_object_mut)
}

/// A task directly in the job gets a group of its own name.
fn give_tasks_groups(job: &mut Object) {
    let tasks = take_list(job, "task").into_iter();
    let groups = tasks.map(|task| json!({ "Name": task["Name"], "Tasks": [task] }));
    let groups = groups.chain(take_list(job, "TaskGroups")).collect();
    job.insert("TaskGroups".into(), groups);
}

/// Gives the `vault` and `secret` blocks of a job or a group to its tasks.
fn hand_down(evaluator: &Evaluator<'_>, block: &mut Object, kind: &Name) -> Outcome<()> {
    let (vault, secrets) = (block.remove("vault"), take_list(block, "secret"));
    if vault.is_none() && secrets.is_empty() {
        return Ok(());
    }
    let weight = json!([vault, secrets]).to_string().len() * size_of::<Json>();
    let tasks: Vec<_> = if block.contains_key("TaskGroups") {
        members(block, "TaskGroups")
            .flat_map(|group| members(group, "Tasks"))
            .collect()
    } else {
        members(block, "Tasks").collect()
    };
    for task in tasks {
        evaluator.charge(kind.span, weight)?;
        if let Some(vault) = &vault {
            task.entry("Vault").or_insert_with(|| vault.clone());
        }
        let all = take_list(task, "Secrets")
            .into_iter()
            .chain(secrets.iter().cloned())
            .collect();
        task.insert("Secrets".into(), all);
    }
    Ok(())
}

fn take_text(block: &mut Object, key: &str) -> Option<Json> {
    block.remove(key).filter(|text| text != "")
}

fn operator(rule: &mut Object) {
    for field in OF_AFFINITY {
        if let Some(value) = take_text(rule, field.json) {
            rule.insert("Operand".into(), field.json.into());
            rule.insert("RTarget".into(), value);
        }
    }
    let operator = take_text(rule, "Operand").unwrap_or_else(|| "=".into());
    rule.insert("Operand".into(), operator);
}

fn constraint(rule: &mut Object) {
    // Nomad reads these and gives them no meaning. Such a constraint lacks its value, for which
    // validation then refuses it.
    for unused in [
        "is_set",
        "is_not_set",
        "set_contains_all",
        "set_contains_any",
    ] {
        rule.remove(unused);
    }
    operator(rule);
    if let Some(enabled) = rule.remove("distinct_hosts") {
        rule.insert("Operand".into(), "distinct_hosts".into());
        rule.insert("RTarget".into(), enabled.to_string().into());
    }
    if let Some(property) = take_text(rule, "distinct_property") {
        rule.insert("Operand".into(), "distinct_property".into());
        rule.insert("LTarget".into(), property);
    }
}

fn separate_static_ports(network: &mut Object) {
    let is_static = |port: &Json| port["Value"].as_i64().is_some_and(|number| number > 0);
    let (fixed, dynamic): (Vec<_>, Vec<_>) = take_list(network, "DynamicPorts")
        .into_iter()
        .partition(is_static);
    let fixed = take_list(network, "ReservedPorts")
        .into_iter()
        .chain(fixed)
        .collect();
    network.insert("ReservedPorts".into(), fixed);
    network.insert("DynamicPorts".into(), dynamic.into());
}

fn task_scaling(block: &mut Object, label: &Name) -> Outcome<()> {
    match label.text.as_str() {
        "cpu" | "mem" => scaling_type(block, label, &format!("vertical_{}", label.text)),
        _ => Err(label
            .span
            .fault("a task's scaling block must be named \"cpu\" or \"mem\"")),
    }
}

fn scaling_type(block: &mut Object, place: &Name, expected: &str) -> Outcome<()> {
    match block.insert("Type".into(), expected.into()) {
        Some(given) if given != expected && given != "" => Err(place.span.fault(format!(
            "the type of this scaling block can only be {expected:?}"
        ))),
        _ => Ok(()),
    }
}
