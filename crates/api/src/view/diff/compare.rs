//! Comparing two versions of a job, by walking its schema through the JSON of both.

use std::collections::{BTreeMap, BTreeSet};

use muster_model::job::Job;
use muster_model::job::schema::{Field, Role, Schema, Shape};
use serde_json::Value;

use super::{DiffKind, FieldDiff, JobDiff};

/// Something in the old version and in the new. It is null in one that lacks it.
type Pair<'a> = [&'a Value; 2];

impl JobDiff {
    /// What changes from one canonical job to another; `None` is a job that does not exist. If
    /// `contextual`, a changed block also lists those of its fields that stay the same.
    pub fn between(old: Option<&Job>, new: Option<&Job>, contextual: bool) -> Self {
        let json =
            [old, new].map(|job| serde_json::to_value(job).expect("a job's keys are all strings"));
        Self {
            id: new.or(old).map_or("", Job::id).to_owned(),
            ..Comparison { contextual }.block(String::new(), Job::SCHEMA, json.each_ref())
        }
    }

    fn of(name: String, pair: Pair<'_>) -> Self {
        let kind = match pair.map(Value::is_null) {
            [true, false] => DiffKind::Added,
            [false, true] => DiffKind::Deleted,
            _ => DiffKind::None,
        };
        Self {
            kind,
            name,
            ..Self::default()
        }
    }

    /// Decides whether anything inside has changed, and drops what is not to be shown.
    fn settled(mut self, keeps_context: bool) -> Self {
        self.objects.retain(|object| object.kind != DiffKind::None);
        let inner = self
            .objects
            .iter()
            .chain(&self.task_groups)
            .chain(&self.tasks)
            .map(|inner| inner.kind);
        let mut kinds = inner.chain(self.fields.iter().map(|field| field.kind));
        if self.kind == DiffKind::None && kinds.any(|kind| kind != DiffKind::None) {
            self.kind = DiffKind::Edited;
        }
        if !keeps_context || self.kind != DiffKind::Edited {
            self.fields.retain(|field| field.kind != DiffKind::None);
        }
        self.fields
            .sort_by(|a, b| (&a.name, &a.old, &a.new).cmp(&(&b.name, &b.old, &b.new)));
        self
    }
}

struct Comparison {
    contextual: bool,
}

impl Comparison {
    fn block(&self, name: String, schema: &Schema, pair: Pair<'_>) -> JobDiff {
        let mut diff = JobDiff::of(name, pair);
        for field in schema
            .fields
            .iter()
            .filter(|field| is_compared(schema, field))
        {
            self.field(&mut diff, field, pair.map(|block| &block[field.json]));
        }
        diff.settled(self.contextual && !matches!(schema.name, "Job" | "TaskGroup" | "Task"))
    }

    fn field(&self, diff: &mut JobDiff, field: &Field, pair: Pair<'_>) {
        let name = field.json;
        match field.shape {
            _ if pair == [&Value::Null; 2] => {}
            Shape::Block(schema) => diff.objects.push(self.block(name.to_owned(), schema, pair)),
            Shape::List(Shape::Block(schema)) | Shape::Map(Shape::Block(schema)) => {
                for pair in counterparts(schema, pair) {
                    let own_name = || text(&pair[usize::from(pair[0].is_null())]["Name"]);
                    let (list, name) = match name {
                        "TaskGroups" => (&mut diff.task_groups, own_name()),
                        "Tasks" => (&mut diff.tasks, own_name()),
                        _ => (&mut diff.objects, member_name(field, schema).to_owned()),
                    };
                    list.push(self.block(name, schema, pair));
                }
            }
            Shape::Map(Shape::Text) => diff.fields.extend(flattened(name, pair)),
            // The order of arguments matters, unlike that of tags or datacenters.
            Shape::Map(_) | Shape::List(_) => {
                let fields = match field.shape {
                    Shape::Map(_) => flattened("", pair),
                    _ if name == "Args" => flattened(name, pair),
                    _ => as_sets(name, pair),
                };
                diff.objects.push(
                    JobDiff {
                        fields,
                        ..JobDiff::of(name.to_owned(), pair)
                    }
                    .settled(self.contextual),
                );
            }
            _ => diff.fields.push(field_diff(name, pair.map(text))),
        }
    }
}

/// A job's `update` has been handed down to its groups, names are shown as headings, and
/// `stagger` paces nothing.
fn is_compared(schema: &Schema, field: &Field) -> bool {
    field.role != Role::Status
        && !matches!(
            (schema.name, field.json),
            ("Job", "ID" | "Update") | ("TaskGroup" | "Task", "Name") | (_, "Stagger")
        )
}

fn member_name(field: &Field, schema: &Schema) -> &'static str {
    match field.json {
        "ReservedPorts" => "Static Port",
        "DynamicPorts" => "Dynamic Port",
        "Volumes" => "Volume",
        "Devices" => "Device",
        _ => schema.name,
    }
}

/// Pairs each block with its other version. Blocks that nothing identifies pair only if they are equal.
fn counterparts<'a>(schema: &Schema, lists: Pair<'a>) -> Vec<Pair<'a>> {
    let keys = match schema.name {
        "Service" => vec!["Name", "PortLabel"],
        "Check" | "Identity" => vec!["Name"],
        "Template" => vec!["DestPath"],
        "Artifact" => vec!["RelativeDest"],
        "VolumeMount" => vec!["Volume"],
        _ => schema.label().map(|label| label.json).into_iter().collect(),
    };
    let identity = |block: &Value| match keys[..] {
        [] => vec![block.to_string()],
        _ => keys.iter().map(|key| text(&block[key])).collect(),
    };
    let mut alike = BTreeMap::<_, [Vec<&Value>; 2]>::new();
    for (side, list) in lists.into_iter().enumerate() {
        let in_map = list.as_object().into_iter().flat_map(|map| map.values());
        for block in list.as_array().into_iter().flatten().chain(in_map) {
            alike.entry(identity(block)).or_default()[side].push(block);
        }
    }
    let in_order = |sides: [Vec<&'a Value>; 2]| {
        let count = sides[0].len().max(sides[1].len());
        (0..count)
            .map(move |at| [0, 1].map(|side| sides[side].get(at).copied().unwrap_or(&Value::Null)))
    };
    let mut pairs: Vec<_> = alike.into_values().flat_map(in_order).collect();
    if keys.is_empty() {
        pairs.sort_by_key(|[old, _]| !old.is_null());
    }
    pairs
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        _ => value.to_string(),
    }
}

/// For a field that both versions have, where empty means unset.
fn field_diff(name: &str, texts: [String; 2]) -> FieldDiff {
    entry_diff(
        name,
        texts.map(|text| Some(text).filter(|text| !text.is_empty())),
    )
}

fn entry_diff(name: &str, [old, new]: [Option<String>; 2]) -> FieldDiff {
    let kind = match (&old, &new) {
        _ if old == new => DiffKind::None,
        (None, _) => DiffKind::Added,
        (_, None) => DiffKind::Deleted,
        _ => DiffKind::Edited,
    };
    FieldDiff {
        kind,
        name: name.to_owned(),
        old: old.unwrap_or_default(),
        new: new.unwrap_or_default(),
        annotations: Vec::new(),
    }
}

fn as_sets(name: &str, pair: Pair<'_>) -> Vec<FieldDiff> {
    let [old, new] = pair.map(|list| {
        list.as_array()
            .into_iter()
            .flatten()
            .map(text)
            .collect::<BTreeSet<_>>()
    });
    old.union(&new)
        .map(|item| entry_diff(name, [old.get(item).cloned(), new.get(item).cloned()]))
        .collect()
}

/// One field for each value inside, named like `args[0]` or `Meta[owner]`.
fn flattened(name: &str, pair: Pair<'_>) -> Vec<FieldDiff> {
    let mut leaves = BTreeMap::<_, [Option<String>; 2]>::new();
    for (side, value) in pair.into_iter().enumerate() {
        let mut pending = vec![(name.to_owned(), value)];
        while let Some((path, value)) = pending.pop() {
            let inside = |key: &dyn std::fmt::Display| match &*path {
                "" => key.to_string(),
                _ => format!("{path}[{key}]"),
            };
            match value {
                Value::Null => {}
                Value::Array(items) => pending.extend(
                    items
                        .iter()
                        .enumerate()
                        .map(|(at, item)| (inside(&at), item)),
                ),
                Value::Object(entries) => {
                    pending.extend(entries.iter().map(|(key, item)| (inside(key), item)))
                }
                _ => leaves.entry(path).or_default()[side] = Some(text(value)),
            }
        }
    }
    leaves
        .into_iter()
        .map(|(path, texts)| entry_diff(&path, texts))
        .collect()
}
