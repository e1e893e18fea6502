//! Reading YAML as Nomad does, with YAML 1.1's many words for true and false.

use std::collections::BTreeMap;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::value::{Entries, MAX_DEPTH, MAX_WEIGHT, Number, Value};

pub(super) fn decode(text: &str) -> Result<Value, String> {
    let mut reader = Reader {
        parser: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
        copied: 0,
    };
    reader.next()?;
    if reader.next()? != Event::DocumentStart {
        return Err("the text holds no YAML document".to_owned());
    }
    let value = reader.value(0)?.unwrap_or(Value::Null);
    reader.next()?;
    match reader.next()? {
        Event::StreamEnd => Ok(value),
        _ => Err("the text holds more than one YAML document".to_owned()),
    }
}

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    anchors: BTreeMap<usize, Value>,
    /// The weight of all that aliases have stood for.
    copied: usize,
}

impl Reader<'_> {
    fn next(&mut self) -> Result<Event, String> {
        self.parser
            .next_token()
            .map(|(event, _)| event)
            .map_err(|error| error.to_string())
    }

    /// `None` at the end of a sequence or a mapping.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "the document is nested more than {MAX_DEPTH} levels deep"
            ));
        }
        let (value, anchor) = match self.next()? {
            Event::Alias(anchor) => return self.alias(anchor).map(Some),
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = tag.map_or(style != TScalarStyle::Plain, |tag| {
                    matches!(&*tag.suffix, "str" | "binary")
                });
                (
                    if is_text {
                        Value::text(&text)
                    } else {
                        plain(&text)
                    },
                    anchor,
                )
            }
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.value(depth + 1).transpose());
                (Value::tuple(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => (Value::object(self.mapping(depth + 1)?), anchor),
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, value.clone());
        }
        Ok(Some(value))
    }

    fn alias(&mut self, anchor: usize) -> Result<Value, String> {
        let value = self
            .anchors
            .get(&anchor)
            .ok_or("an alias refers to the value that holds it")?;
        self.copied += value.weight();
        if self.copied > MAX_WEIGHT || value.depth() > MAX_DEPTH {
            return Err("the document's aliases expand too far".to_owned());
        }
        Ok(value.clone())
    }

    fn mapping(&mut self, depth: usize) -> Result<Entries, String> {
        let mut entries = Entries::new();
        while let Some(key) = self.value(depth)? {
            let key = key
                .to_text()
                .map_err(|reason| format!("invalid key: {reason}"))?;
            let value = self.value(depth)?.unwrap_or(Value::Null);
            if &*key == "<<" {
                entries.extend(
                    value
                        .entries()
                        .map_err(|reason| format!("cannot merge: {reason}"))?
                        .clone(),
                );
            } else {
                entries.insert(key, value);
            }
        }
        Ok(entries)
    }
}

fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            Value::Bool(true)
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            Value::Bool(false)
        }
        _ => match number(text) {
            Some(number) => Value::Number(number),
            None if text.len() == 10 && text.parse::<jiff::civil::Date>().is_ok() => {
                Value::text(&format!("{text}T00:00:00Z"))
            }
            None => Value::text(text),
        },
    }
}

fn number(text: &str) -> Option<Number> {
    match text.split_at_checked(2) {
        Some(("0x", digits)) => i64::from_str_radix(digits, 16).ok().map(Number::from),
        Some(("0o", digits)) => i64::from_str_radix(digits, 8).ok().map(Number::from),
        _ => Number::parse(text),
    }
}
