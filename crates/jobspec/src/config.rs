//! Agent configuration files, in the older HCL1 or in JSON, read into one tree.
//!
//! `a { ... }` and `a = { ... }` are the same, and `plugin "x" { ... }` is `plugin = { x = { ... } }`.
//! A key may repeat. Nothing is evaluated, so `${...}` is plain text.

use std::ops::Range;

use crate::error::Outcome;
use crate::syntax::Cursor;
use crate::{Error, Source};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// For [`Source::error`].
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Number(serde_json::Number),
    Text(String),
    List(Vec<Node>),
    /// In the order of the file.
    Object(Vec<Entry>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub key: String,
    pub key_span: Range<usize>,
    pub node: Node,
}

/// The result is always an object.
pub fn parse(source: &Source) -> Result<Node, Error> {
    source.parse(|text| {
        Cursor::new(text).enclosed(true, |cursor| {
            let root = if source.is_json() {
                node(cursor)?
            } else {
                Node {
                    span: 0..text.len(),
                    value: Value::Object(entries(cursor)?),
                }
            };
            match cursor.skip() {
                "" => Ok(root),
                _ => Err(cursor.expected("the end of the file")),
            }
        })
    })
}

fn entries(cursor: &mut Cursor<'_>) -> Outcome<Vec<Entry>> {
    let mut entries = Vec::new();
    while !matches!(cursor.skip().chars().next(), None | Some('}')) {
        entries.push(entry(cursor)?);
        cursor.eat(",");
    }
    Ok(entries)
}

fn entry(cursor: &mut Cursor<'_>) -> Outcome<Entry> {
    let start = cursor.at;
    let key = match cursor.rest().chars().next() {
        Some('"') => quoted(cursor)?,
        Some(first) if first.is_alphabetic() || first == '_' => cursor
            .take_while(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '.'))
            .to_owned(),
        _ => return Err(cursor.expected("a setting or a block")),
    };
    let key_span = start..cursor.at;
    let node = if cursor.eat("=") || cursor.eat(":") || cursor.skip().starts_with('{') {
        node(cursor)?
    } else {
        labelled(cursor)
            .map_err(|fault| fault.help(format!("write {key} = VALUE, or {key} {{ ... }}")))?
    };
    Ok(Entry {
        key,
        key_span,
        node,
    })
}

/// A block's next label, as an object of one key.
fn labelled(cursor: &mut Cursor<'_>) -> Outcome<Node> {
    let start = cursor.at;
    if !cursor
        .rest()
        .starts_with(|c: char| c == '"' || c.is_alphabetic())
    {
        return Err(cursor.expected("`=` or `{`"));
    }
    let inner = cursor.nested(entry)?;
    if cursor
        .slice(cursor.since(inner.key_span.end))
        .trim_start()
        .starts_with(['=', ':'])
    {
        cursor.at = start;
        return Err(cursor.expected("`=` or `{`"));
    }
    Ok(Node {
        span: start..cursor.at,
        value: Value::Object(vec![inner]),
    })
}

fn node(cursor: &mut Cursor<'_>) -> Outcome<Node> {
    let rest = cursor.skip();
    let start = cursor.at;
    let value = if cursor.take("{") {
        let opening = cursor.since(start);
        let entries = cursor.nested(entries)?;
        if !cursor.eat("}") {
            return Err(opening.fault("this brace is never closed"));
        }
        Value::Object(entries)
    } else if cursor.take("[") {
        Value::List(cursor.nested(items)?)
    } else if cursor.take("<<") {
        Value::Text(heredoc(cursor)?)
    } else if rest.starts_with('"') {
        Value::Text(quoted(cursor)?)
    } else {
        word(cursor)?
    };
    Ok(Node {
        span: start..cursor.at,
        value,
    })
}

fn items(cursor: &mut Cursor<'_>) -> Outcome<Vec<Node>> {
    let mut items = Vec::new();
    while !cursor.eat("]") {
        items.push(node(cursor)?);
        if !cursor.eat(",") && !cursor.skip().starts_with(']') {
            return Err(cursor.expected("`,` or `]`"));
        }
    }
    Ok(items)
}

fn word(cursor: &mut Cursor<'_>) -> Outcome<Value> {
    let start = cursor.at;
    let word = cursor.take_while(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '+' | '.'));
    let integer = match word.strip_prefix("0x") {
        Some(hex) => i64::from_str_radix(hex, 16).ok(),
        None if word.starts_with('0') => i64::from_str_radix(word, 8).ok(),
        None => None,
    };
    match (word, integer.map(Into::into).or_else(|| word.parse().ok())) {
        (_, Some(number)) => Ok(Value::Number(number)),
        ("true", _) => Ok(Value::Bool(true)),
        ("false", _) => Ok(Value::Bool(false)),
        ("null", _) => Ok(Value::Null),
        ("", _) => Err(cursor.expected("a value")),
        _ => Err(cursor
            .since(start)
            .fault(format!("{word} is not a value"))
            .help("text goes in double quotes")),
    }
}

fn quoted(cursor: &mut Cursor<'_>) -> Outcome<String> {
    let start = cursor.at;
    // JSON has escapes that HCL lacks, and none that it reads differently.
    let mut json = serde_json::Deserializer::from_str(cursor.rest()).into_iter();
    if let Some(Ok(text)) = json.next() {
        cursor.at += json.byte_offset();
        return Ok(text);
    }
    cursor.take("\"");
    let mut text = String::new();
    loop {
        match cursor.next_char() {
            Some('"') => return Ok(text),
            Some('\\') => text.push(cursor.escape()?),
            None | Some('\n') => {
                return Err(cursor
                    .since(start)
                    .fault("this string is not closed on its line"));
            }
            Some(plain) => text.push(plain),
        }
    }
}

/// An indented heredoc loses the indentation of its closing marker.
fn heredoc(cursor: &mut Cursor<'_>) -> Outcome<String> {
    let (marker, indented) = cursor.heredoc_opening()?;
    let mut lines = Vec::new();
    let closing = loop {
        let line = cursor.rest().lines().next().unwrap_or("");
        if cursor.heredoc_closes(&marker)? {
            break line;
        }
        lines.push(line);
        cursor.at += line.len();
        cursor.take_line_end();
    };
    let indent = if indented {
        &closing[..closing.len() - closing.trim_start().len()]
    } else {
        ""
    };
    Ok(lines
        .iter()
        .flat_map(|line| [line.strip_prefix(indent).unwrap_or(line), "\n"])
        .collect())
}

impl Node {
    /// Of a repeated key, the last value stays.
    pub(crate) fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Bool(value) => (*value).into(),
            Value::Number(number) => number.clone().into(),
            Value::Text(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Object(entries) => entries
                .iter()
                .map(|entry| (&entry.key, entry.node.to_json()))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> Result<serde_json::Value, String> {
        let parsed = parse(&Source::new("agent.hcl", text));
        parsed
            .map(|node| node.to_json())
            .map_err(|error| error.to_plain_text())
    }

    #[test]
    fn hcl_and_json_give_the_same_tree() {
        let expected = json!({
            "client": {"servers": ["a", "b"], "options": {"a.b": "${c}"}, "x.y": -1.5},
            "plugin": {"raw_exec": {"config": {"enabled": true, "mode": 493}}},
            "note": "one\n  two\n",
        });
        let hcl = r#"
            client { servers = ["a", "b",], options = { "a.b" = "${c}" } // comment
              x.y = -1.5 }
            plugin "raw_exec" { config { enabled = true mode = 0755 } }
            note = <<-END
              one
                two
              END
        "#;
        assert_eq!(read(hcl), Ok(expected.clone()));
        assert_eq!(
            read(&format!("\u{feff}{}", hcl.replace('\n', "\r\n"))),
            Ok(expected.clone())
        );
        assert_eq!(read(&format!("{expected:#}")), Ok(expected));
    }

    #[test]
    fn mistakes_are_named_with_their_place() {
        for (text, expected) in [
            ("a = 1\nb = dc1", "agent.hcl:2:5: dc1 is not a value"),
            ("a {\n b = 1", "agent.hcl:1:3: this brace is never closed"),
            (
                "enabled\nname = \"a\"",
                "agent.hcl:2:1: expected `=` or `{`",
            ),
            ("a = \"b\nc = 1", "agent.hcl:1:5: this string is not closed"),
            ("a = 1 }", "agent.hcl:1:7: expected the end of the file"),
            (&"a {".repeat(100_000), "nested more than 50 levels"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
