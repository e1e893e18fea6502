//! What PBS prints for `-F json`, which is often not JSON: older releases leave quotes and backslashes
//! in anyone's variables unescaped, and print `005` as a number.

use serde_json::{Map, Value};

use crate::shell::CommandError;

/// The objects that were printed, one after another.
pub(super) struct Printed(Vec<Value>);

const MAX_DEPTH: usize = 8;

pub(super) fn read(text: &str) -> Result<Printed, CommandError> {
    let strict = serde_json::Deserializer::from_str(text).into_iter();
    let strict: Result<Vec<Value>, _> = strict.collect();
    let objects = strict.unwrap_or_else(|_| by_lines(text));
    let is_whole = text.trim_end().ends_with("\n}") || text.trim_start().starts_with("{\"");
    if is_whole && objects.iter().any(|it| it.get("pbs_version").is_some()) {
        return Ok(Printed(objects));
    }
    Err(CommandError::unreadable("PBS", text))
}

impl Printed {
    /// Each job, queue or node, with its name. The section is absent if there are none.
    pub(super) fn entries(&self, section: &str) -> impl Iterator<Item = (&String, &Value)> {
        let sections = self.0.iter().filter_map(move |it| it.get(section));
        sections.filter_map(Value::as_object).flatten()
    }
}

/// PBS guesses types from the text, so a name may come as a number.
pub(super) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub(super) fn number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    text(value).parse().ok()
}

/// Goes by the layout alone: each key has a line, indented by its depth. Other lines are passed over,
/// so that a broken value spoils nothing but itself.
fn by_lines(text: &str) -> Vec<Value> {
    let mut root = Map::new();
    let mut open: Vec<(usize, &str)> = Vec::new();
    let mut least = None;
    for line in text.lines() {
        let rest = line.trim_start();
        let indent = line.len() - rest.len();
        let pair = rest.strip_prefix('"').and_then(|it| it.split_once("\":"));
        let Some((key, value)) = pair.filter(|_| indent >= *least.get_or_insert(indent)) else {
            continue;
        };
        open.retain(|(outer, _)| *outer < indent);
        let value = value.trim().trim_end_matches(',');
        if value == "{" && open.len() < MAX_DEPTH {
            open.push((indent, key));
            continue;
        }
        let parent = open.iter().try_fold(&mut root, |parent, (_, key)| {
            let empty = || Value::Object(Map::new());
            parent.entry(*key).or_insert_with(empty).as_object_mut()
        });
        let as_written = |_| value.trim_matches('"').into();
        if let Some(parent) = parent {
            let value = serde_json::from_str(value).unwrap_or_else(as_written);
            parent.entry(key).or_insert(value);
        }
    }
    vec![Value::Object(root)]
}
