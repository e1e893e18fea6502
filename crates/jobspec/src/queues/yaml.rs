//! A YAML document as a tree that remembers where each value was written.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use muster_model::suggest::did_you_mean;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::{Marker, TScalarStyle};

use crate::{Error, Source};

const MAX_DEPTH: usize = 64;
/// Counts each alias as all that it stands for.
const MAX_VALUES: usize = 2_000_000;
/// A text counts as one more value for each so many bytes.
const BYTES_PER_VALUE: usize = 32;

pub(super) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub(super) struct Node<'a> {
    source: &'a Source,
    at: Marker,
    value: Rc<Value<'a>>,
    /// How many levels of lists and mappings it holds.
    height: usize,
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
    let mut reader = Reader {
        source,
        parser: Parser::new_from_str(source.text()),
        anchors: BTreeMap::new(),
        values: 0,
    };
    reader.next()?;
    let empty = || Error::new(format!("{} is empty", source.name()));
    (reader.next()?.0 == Event::DocumentStart)
        .then_some(())
        .ok_or_else(empty)?;
    let document = reader.node(0)?.ok_or_else(empty)?;
    reader.next()?;
    while reader.next()?.0 == Event::DocumentStart {
        if let Some(second) = reader.node(0)?.filter(|node| !node.is_null()) {
            return Err(second.error("the file holds more than one YAML document"));
        }
        reader.next()?;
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

struct Reader<'a> {
    source: &'a Source,
    parser: Parser<std::str::Chars<'a>>,
    /// With the number of values in each.
    anchors: BTreeMap<usize, (Node<'a>, usize)>,
    values: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event, Marker)> {
        self.parser.next_token().map_err(|error| {
            let message = format!("invalid YAML: {}", error.info());
            error_at(self.source, *error.marker(), message)
        })
    }

    /// `None` at the end of a list or a mapping.
    fn node(&mut self, depth: usize) -> Result<Option<Node<'a>>> {
        let ((event, at), source, before) = (self.next()?, self.source, self.values);
        let beyond = |limit: String| Err(error_at(source, at, format!("the file {limit}")));
        let too_deep = || beyond(format!("nests more than {MAX_DEPTH} levels deep"));
        if depth > MAX_DEPTH {
            return too_deep();
        }
        if self.values > MAX_VALUES {
            return beyond(format!("holds more than {MAX_VALUES} values"));
        }
        self.values += 1;
        let mut height = 0;
        let mut items = |reader: &mut Self| -> Result<Vec<Node<'a>>> {
            let items = std::iter::from_fn(|| reader.node(depth + 1).transpose());
            let items: Vec<_> = items.collect::<Result<_>>()?;
            height = 1 + items.iter().map(|item| item.height).max().unwrap_or(0);
            Ok(items)
        };
        let (value, anchor) = match event {
            Event::Alias(anchor) => {
                let Some((node, values)) = self.anchors.get(&anchor) else {
                    return beyond("has an alias inside what it stands for".into());
                };
                if depth + node.height > MAX_DEPTH {
                    return too_deep();
                }
                self.values += values;
                return Ok(Some(node.clone()));
            }
            Event::Scalar(text, TScalarStyle::Plain, anchor, _)
                if matches!(&*text, "" | "~" | "null") =>
            {
                (Value::Null, anchor)
            }
            Event::Scalar(text, _, anchor, _) => {
                // Each alias of a long text becomes a copy of it.
                self.values += text.len() / BYTES_PER_VALUE;
                (Value::Text(text), anchor)
            }
            Event::SequenceStart(anchor, _) => (Value::List(items(self)?), anchor),
            Event::MappingStart(anchor, _) => (Value::Map(pairs(&items(self)?)?), anchor),
            _ => return Ok(None),
        };
        // A block mapping is marked at its first colon, which is less telling than its first key.
        let at = match &value {
            Value::Map(entries) => entries.first().map_or(at, |(key, _)| key.at),
            _ => at,
        };
        let node = Node {
            source,
            at,
            value: Rc::new(value),
            height,
        };
        if anchor != 0 {
            (self.anchors).insert(anchor, (node.clone(), self.values - before));
        }
        Ok(Some(node))
    }
}

/// Keys and values, with those that `<<` merges in.
fn pairs<'a>(items: &[Node<'a>]) -> Result<Vec<(Node<'a>, Node<'a>)>> {
    let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    for [key, value] in items.as_chunks().0 {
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
    pub(super) fn read<T>(
        &self,
        read: impl FnOnce(&str) -> std::result::Result<T, String>,
    ) -> Result<T> {
        read(self.text()?).map_err(|problem| self.error(problem))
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
