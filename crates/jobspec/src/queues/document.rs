//! A YAML document as a tree that remembers where each value was written.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;

use muster_model::suggest::did_you_mean;

use crate::yaml::{Builder, Marker, Problem, Reader, Scalar};
use crate::{Error, Source};

pub(super) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub(super) struct Node<'a> {
    source: &'a Source,
    at: Marker,
    value: Rc<Value<'a>>,
}

enum Value<'a> {
    Null,
    Text(String),
    List(Vec<Node<'a>>),
    Map(Vec<(Node<'a>, Node<'a>)>),
}

pub(super) fn parse(source: &Source) -> Result<Node<'_>> {
    // The scanner would take this for the end of the file.
    if let Some(at) = source.text().find('\0') {
        return Err(source.error(at..at + 1, "this is not text: it holds a zero byte"));
    }
    let mut reader = Reader::new(source.text(), Nodes(source));
    let empty = || Error::new(format!("{} is empty", source.name()));
    let document = reader.document()?.ok_or_else(empty)?;
    while let Some(second) = reader.document()? {
        if !second.is_null() {
            return Err(second.error("the file holds more than one YAML document"));
        }
    }
    Ok(document)
}

fn error_at(source: &Source, at: Marker, message: String) -> Error {
    let text = source.text();
    let lines = text.split_inclusive('\n').take(at.line().saturating_sub(1));
    let line_start: usize = lines.map(str::len).sum();
    let before = text[line_start..].chars().take(at.col());
    let start = line_start + before.map(char::len_utf8).sum::<usize>();
    let length = text[start..].find([':', ',', '\n', '\r', ']', '}']);
    source.error(start..start + length.unwrap_or(text.len() - start), message)
}

struct Nodes<'a>(&'a Source);

impl<'a> Nodes<'a> {
    fn node(&self, at: Marker, value: Value<'a>) -> Node<'a> {
        Node {
            source: self.0,
            at,
            value: Rc::new(value),
        }
    }
}

impl<'a> Builder for Nodes<'a> {
    type Node = Node<'a>;
    type Error = Error;

    const MAX_DEPTH: usize = 64;
    const MAX_VALUES: usize = 2_000_000;

    fn scalar(&self, at: Marker, scalar: Scalar) -> Node<'a> {
        match &*scalar.text {
            "" | "~" | "null" if scalar.is_plain => self.node(at, Value::Null),
            _ => self.node(at, Value::Text(scalar.text)),
        }
    }

    fn list(&self, at: Marker, items: Vec<Node<'a>>) -> Node<'a> {
        self.node(at, Value::List(items))
    }

    fn mapping(&self, at: Marker, written: &[[Node<'a>; 2]]) -> Result<Node<'a>> {
        let entries = pairs(written)?;
        // A block mapping is marked at its first colon, which is less telling than its first key.
        let at = entries.first().map_or(at, |(key, _)| key.at);
        Ok(self.node(at, Value::Map(entries)))
    }

    fn error(&self, problem: Problem) -> Error {
        let (at, message) = match problem {
            Problem::Syntax(error) => (*error.marker(), format!("invalid YAML: {}", error.info())),
            Problem::TooDeep(at) => (
                at,
                format!("the file nests more than {} levels deep", Self::MAX_DEPTH),
            ),
            Problem::TooLarge(at) => (
                at,
                format!("the file holds more than {} values", Self::MAX_VALUES),
            ),
            Problem::AliasInsideItself(at) => {
                (at, "the file has an alias inside what it stands for".into())
            }
        };
        error_at(self.0, at, message)
    }
}

/// Keys and values, with those that `<<` merges in.
fn pairs<'a>(written: &[[Node<'a>; 2]]) -> Result<Vec<(Node<'a>, Node<'a>)>> {
    let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    for [key, value] in written {
        if key.text()? == "<<" {
            merged.extend(value.items());
        } else if seen.insert(key.text()?) {
            entries.push((key.clone(), value.clone()));
        } else {
            return Err(key.error(format!("{:?} is given twice", key.text()?)));
        }
    }
    for mapping in merged {
        for (key, value) in mapping.entries()? {
            if seen.insert(key.text()?) {
                entries.push((key.clone(), value.clone()));
            }
        }
    }
    Ok(entries)
}

impl<'a> Node<'a> {
    pub(super) fn error(&self, message: impl Into<String>) -> Error {
        error_at(self.source, self.at, message.into())
    }

    /// A remark with the file and line.
    pub(super) fn warning(&self, message: &str) -> String {
        format!("{}:{}: {message}", self.source.name(), self.at.line())
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(*self.value, Value::Null)
    }

    /// How YuniKorn writes out a word that was left unset.
    pub(super) fn is_empty_text(&self) -> bool {
        self.text().is_ok_and(str::is_empty)
    }

    pub(super) fn is_text(&self) -> bool {
        matches!(*self.value, Value::Text(_))
    }

    pub(super) fn text(&self) -> Result<&str> {
        match &*self.value {
            Value::Text(text) => Ok(text),
            Value::Null => Ok(""),
            _ => Err(self.error("expected a single value here")),
        }
    }

    /// Reads the text with a function whose error is about this value.
    pub(super) fn read<T, E: Display>(
        &self,
        read: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<T> {
        read(self.text()?).map_err(|problem| self.error(problem.to_string()))
    }

    /// A lone value counts as a list of one.
    pub(super) fn items(&self) -> &[Self] {
        match &*self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub(super) fn texts(&self) -> Result<Vec<String>> {
        let items = self.items().iter();
        items.map(|item| item.text().map(str::to_owned)).collect()
    }

    pub(super) fn entries(&self) -> Result<&[(Self, Self)]> {
        match &*self.value {
            Value::Map(entries) => Ok(entries),
            Value::Null => Ok(&[]),
            _ => Err(self.error("expected keys and values here, such as \"name: a\"")),
        }
    }

    /// The values of a mapping's keys, in the order of `known`. Any other key is an error.
    pub(super) fn fields<const N: usize>(
        &self,
        what: &str,
        known: [&str; N],
    ) -> Result<[Option<&Self>; N]> {
        let mut values = [None; N];
        for (key, value) in self.entries()? {
            let name = key.text()?;
            let Some(position) = known.iter().position(|known| *known == name) else {
                let help = did_you_mean(name, known)
                    .unwrap_or_else(|| format!("the keys are {}", known.join(", ")));
                return Err(key
                    .error(format!("{what} has no key {name:?}"))
                    .with_help(help));
            };
            values[position] = Some(value).filter(|value| !value.is_null());
        }
        Ok(values)
    }
}
