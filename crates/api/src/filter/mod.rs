//! The expressions of the API's `filter` parameter, such as `Status == "running" and "a" in Meta`.

mod parse;

use std::cell::Cell;

use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use muster_model::job::operator::InvalidOperand;
use muster_model::suggest::did_you_mean;
use muster_model::text::parse_bool;

/// The most tests made on one object. Only nested `any` and `all` come near it.
const MAX_STEPS: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    /// The text is no filter. The message says where and why.
    #[error("{0}")]
    Syntax(String),
    #[error(transparent)]
    Pattern(#[from] InvalidOperand),
    #[error(transparent)]
    Encode(#[from] serde_json::Error),
    #[error("the filter takes more than {MAX_STEPS} steps on one object")]
    TooManySteps,
    #[error("there is no field {field:?}{}", hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default())]
    UnknownField { field: String, hint: Option<String> },
    #[error("cannot test {}: {cause}", selector.join("."))]
    Mismatch {
        selector: Vec<String>,
        cause: Mismatch,
    },
}

/// How a field's type rules out what the filter does with it.
#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("it is not {0}")]
    Type(&'static str),
    #[error("{operand:?} is not {wanted}")]
    Operand {
        operand: String,
        wanted: &'static str,
    },
    #[error("a list or a map cannot be compared; use `contains`")]
    ComparedCollection,
    #[error("use `any` or `all` to look into a list")]
    FieldOfList,
    #[error("what comes before {0:?} has no fields")]
    FieldOfScalar(String),
}

#[derive(Debug)]
pub struct Filter(Condition);

#[derive(Debug)]
enum Condition {
    Or(Vec<Condition>),
    And(Vec<Condition>),
    Not(Box<Condition>),
    Test(Selector, Test),
    Each(Box<Quantified>),
}

type Selector = Vec<String>;

/// An operand is text, and is read as whatever type it meets.
#[derive(Debug)]
enum Test {
    Equals(String),
    Contains(String),
    Matches(Regex),
    IsEmpty,
    IsNil,
}

/// `any Tags as tag { ... }`, or `all Meta as key, value { ... }`.
#[derive(Debug)]
struct Quantified {
    all: bool,
    collection: Selector,
    /// A single name stands for a list's element, but for a map's key.
    names: (String, Option<String>),
    condition: Condition,
}

impl Filter {
    pub fn parse(text: &str) -> Result<Self, FilterError> {
        parse::condition(text).map(Self)
    }

    /// Fails if the filter names a top-level field that the object lacks, or tests a field in a way
    /// that its type rules out. Anything missing further down counts as null, which is empty and
    /// equals nothing.
    pub fn matches(&self, object: &impl Serialize) -> Result<bool, FilterError> {
        let root = serde_json::to_value(object)?;
        Scope {
            root: &root,
            steps: &Cell::new(0),
            binding: None,
        }
        .holds(&self.0)
    }
}

struct Scope<'a> {
    root: &'a Value,
    steps: &'a Cell<usize>,
    binding: Option<(&'a Scope<'a>, &'a str, &'a Value)>,
}

impl<'a> Scope<'a> {
    fn with(&'a self, name: &'a str, value: &'a Value) -> Self {
        Self {
            binding: Some((self, name, value)),
            ..*self
        }
    }

    fn holds(&self, condition: &Condition) -> Result<bool, FilterError> {
        self.steps.update(|steps| steps + 1);
        if self.steps.get() > MAX_STEPS {
            return Err(FilterError::TooManySteps);
        }
        match condition {
            Condition::Or(parts) => quantify(false, parts.iter().map(|part| self.holds(part))),
            Condition::And(parts) => quantify(true, parts.iter().map(|part| self.holds(part))),
            Condition::Not(inner) => self.holds(inner).map(|holds| !holds),
            Condition::Test(selector, test) => test
                .passes(self.select(selector)?)
                .map_err(|reason| failure(selector, reason)),
            Condition::Each(each) => self.each(each),
        }
    }

    fn each(&self, each: &Quantified) -> Result<bool, FilterError> {
        let visit = |key: Value, value, alone_is_key| match &each.names {
            (first, Some(second)) => self
                .with(first, &key)
                .with(second, value)
                .holds(&each.condition),
            (only, None) => self
                .with(only, if alone_is_key { &key } else { value })
                .holds(&each.condition),
        };
        match self.select(&each.collection)? {
            Value::Null => Ok(each.all),
            Value::Array(items) => quantify(
                each.all,
                items
                    .iter()
                    .enumerate()
                    .map(|(index, item)| visit(index.into(), item, false)),
            ),
            Value::Object(entries) => quantify(
                each.all,
                entries
                    .iter()
                    .map(|(key, value)| visit(key.as_str().into(), value, true)),
            ),
            _ => Err(failure(&each.collection, Mismatch::Type("a list or a map"))),
        }
    }

    fn select(&self, selector: &Selector) -> Result<&'a Value, FilterError> {
        let mut value = self.lookup(&selector[0])?;
        for part in &selector[1..] {
            let inner = match value {
                Value::Null => None,
                Value::Object(entries) => entries.get(part),
                Value::Array(items) => {
                    let index: usize = part
                        .parse()
                        .map_err(|_| failure(selector, Mismatch::FieldOfList))?;
                    items.get(index)
                }
                _ => {
                    return Err(failure(selector, Mismatch::FieldOfScalar(part.clone())));
                }
            };
            value = inner.unwrap_or(&Value::Null);
        }
        Ok(value)
    }

    fn lookup(&self, wanted: &str) -> Result<&'a Value, FilterError> {
        match self.binding {
            Some((_, name, value)) if name == wanted => Ok(value),
            Some((outer, ..)) => outer.lookup(wanted),
            None => self.root.get(wanted).ok_or_else(|| {
                let fields = self
                    .root
                    .as_object()
                    .into_iter()
                    .flat_map(|fields| fields.keys());
                FilterError::UnknownField {
                    field: wanted.into(),
                    hint: did_you_mean(wanted, fields.map(String::as_str)),
                }
            }),
        }
    }
}

/// Whether all the verdicts, or any, are true. Stops at the first that decides it.
fn quantify(
    all: bool,
    mut verdicts: impl Iterator<Item = Result<bool, FilterError>>,
) -> Result<bool, FilterError> {
    verdicts
        .find(|verdict| verdict.as_ref().ok() != Some(&all))
        .unwrap_or(Ok(all))
}

fn failure(selector: &Selector, cause: Mismatch) -> FilterError {
    let selector = selector.clone();
    FilterError::Mismatch { selector, cause }
}

impl Test {
    fn passes(&self, value: &Value) -> Result<bool, Mismatch> {
        Ok(match (self, value) {
            (Self::IsNil, _) => value.is_null(),
            (_, Value::Null) => matches!(self, Self::IsEmpty),
            (Self::Equals(operand), _) => equals(value, operand)?,
            (Self::Contains(operand), Value::String(text)) => text.contains(operand),
            (Self::Contains(operand), Value::Object(entries)) => entries.contains_key(operand),
            (Self::Contains(operand), Value::Array(items)) => items
                .iter()
                .any(|item| equals(item, operand).unwrap_or(false)),
            (Self::Matches(pattern), Value::String(text)) => pattern.is_match(text),
            (Self::Matches(_), _) => return Err(Mismatch::Type("a string")),
            (Self::IsEmpty, Value::String(text)) => text.is_empty(),
            (Self::IsEmpty, Value::Object(entries)) => entries.is_empty(),
            (Self::IsEmpty, Value::Array(items)) => items.is_empty(),
            (Self::Contains(_) | Self::IsEmpty, _) => {
                return Err(Mismatch::Type("a string, a list or a map"));
            }
        })
    }
}

fn equals(value: &Value, operand: &str) -> Result<bool, Mismatch> {
    let is_not = |wanted| Mismatch::Operand {
        operand: operand.into(),
        wanted,
    };
    match value {
        Value::String(text) => Ok(text == operand),
        Value::Bool(value) => parse_bool(&operand.to_ascii_lowercase())
            .map(|operand| operand == *value)
            .ok_or_else(|| is_not("true or false")),
        // Times in nanoseconds are too large to compare as floats.
        Value::Number(number) => match (
            number.as_i128(),
            operand.parse::<i128>(),
            operand.parse::<f64>(),
        ) {
            (Some(integer), Ok(operand), _) => Ok(integer == operand),
            (.., Ok(operand)) => Ok(number.as_f64() == Some(operand)),
            _ => Err(is_not("a number")),
        },
        _ => Err(Mismatch::ComparedCollection),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn apply(text: &str) -> Result<bool, FilterError> {
        Filter::parse(text)?.matches(&json!({
            "ID": "web-é", "Priority": 50, "Stop": false, "Periodic": null, "notes": "",
            "Datacenters": ["a", "b"], "Meta": {"a.b/c": "1", "team": "x"},
            "TaskGroups": [{"Name": "g", "Count": 2}],
        }))
    }

    #[test]
    fn each_kind_of_test_gives_its_verdict() {
        for (text, verdict) in [
            (r#"ID=="web-\u00e9""#, true),
            ("ID != `web-é`", false),
            (r#"Priority == "50" and Stop == false"#, true),
            ("Priority == -1.5", false),
            (r#"Meta["a.b/c"] == 1 and "/Meta/a.b~1c" == 1"#, true),
            ("Meta.absent == x or Periodic.Enabled == true", false),
            (
                "Meta.absent != x and x not in Meta.absent and Meta.absent is empty",
                true,
            ),
            (
                r#"web in ID and "team" in Meta and Datacenters contains b"#,
                true,
            ),
            ("Datacenters not contains b", false),
            ("Datacenters.1 == b", true),
            (r#"ID matches `^w\w+-` and ID not matches "^e""#, true),
            (
                "Periodic is nil and Meta is not empty and notes is empty",
                true,
            ),
            ("Stop == false or Stop == true and Priority == 1", true),
            (
                "not (Stop == false or Stop == true) and Priority == 50",
                false,
            ),
            ("any TaskGroups as g { g.Name == g and g.Count == 2 }", true),
            ("all Datacenters as i, name { name == a or i == 1 }", true),
            ("all Meta as key { key == team }", false),
            ("any Meta as _, value { value == x }", true),
        ] {
            assert_eq!(apply(text).unwrap(), verdict, "{text}");
        }
    }

    #[test]
    fn mistakes_are_explained() {
        let nested = format!(
            "{}Stop == false{}",
            "all Datacenters as d {".repeat(20),
            "}".repeat(20)
        );
        for (text, expected) in [
            ("", "at character 1: expected a field"),
            ("Priority > 1", "at character 10: expected ==, !=,"),
            (
                "ID == a AND Stop == true",
                "at character 9: expected `and`, `or` or the end",
            ),
            ("(ID == \"a", "never closed"),
            ("ID matches `(`", "does not compile"),
            ("Priorty == 1", "did you mean \"Priority\"?"),
            ("Priority == high", "\"high\" is not a number"),
            ("TaskGroups.Name == g", "use `any` or `all`"),
            (&"(".repeat(1000), "nested more than"),
            (&"not ".repeat(1000), "nested more than"),
            (&" ".repeat(100_000), "longer than"),
            (&nested, "steps on one object"),
        ] {
            let error = apply(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
