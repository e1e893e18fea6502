//! Functions that turn values into text of some format, and back.

use base64::Engine;
use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use gotmpl::Value;
use md5::{Digest, Md5};
use muster_model::text::parse_bool;
use serde_json::Value as Json;
use yaml_rust2::{Yaml, YamlEmitter};

use super::render::{Function, Run};
use super::value::{Args, Map, Outcome, list, map, text};

pub(super) const ALL: &[(&str, Function)] = &[
    ("base64Encode", base64_encode),
    ("base64Decode", base64_decode),
    ("base64URLEncode", |_, args| {
        Ok(text(URL_SAFE.encode(args.text()?)))
    }),
    ("base64URLDecode", |_, args| decode(&URL_SAFE, args.text()?)),
    ("md5sum", |_, args| {
        Ok(text(crate::hex(&Md5::digest(args.text()?))))
    }),
    ("sha256Hex", sha256),
    ("parseBool", |_, args| match args.text()? {
        "" => Ok(Value::Bool(false)),
        text => Ok(Value::Bool(
            parse_bool(text).ok_or("the text is neither true nor false")?,
        )),
    }),
    ("parseInt", |_, args| number(args).map(Value::Int)),
    ("parseUint", |_, args| number(args).map(Value::Uint)),
    ("parseFloat", |_, args| number(args).map(Value::Float)),
    ("parseJSON", parse_json),
    ("toJSON", to_json),
    ("toJSONPretty", to_pretty_json),
    ("toUnescapedJSON", |_, args| {
        Ok(text(json(args.one()?).to_string()))
    }),
    ("toUnescapedJSONPretty", |_, args| {
        Ok(text(format!("{:#}", json(args.one()?))))
    }),
    ("toYAML", |_, args| {
        let mut document = String::new();
        YamlEmitter::new(&mut document)
            .dump(&yaml(args.one()?))
            .map_err(|error| error.to_string())?;
        Ok(text(document.trim_start_matches("---").trim()))
    }),
    ("toTOML", |_, args| {
        let mut document = String::new();
        toml_table(&mut document, true, args.one()?);
        Ok(text(document.trim()))
    }),
];

pub(super) fn base64_encode(_: &Run, args: Args<'_>) -> Outcome {
    Ok(text(STANDARD.encode(args.text()?)))
}

pub(super) fn base64_decode(_: &Run, args: Args<'_>) -> Outcome {
    decode(&STANDARD, args.text()?)
}

fn decode(alphabet: &GeneralPurpose, encoded: &str) -> Outcome {
    let bytes = alphabet.decode(encoded.replace(['\r', '\n'], ""));
    let decoded = String::from_utf8(bytes.map_err(|_| "the text is not base64")?);
    Ok(text(decoded.map_err(
        |_| "the decoded bytes are not UTF-8, and a template holds only text",
    )?))
}

pub(super) fn sha256(_: &Run, args: Args<'_>) -> Outcome {
    let digest = ring::digest::digest(&ring::digest::SHA256, args.text()?.as_bytes());
    Ok(text(crate::hex(digest.as_ref())))
}

/// Empty text counts as 0.
fn number<T: std::str::FromStr + Default>(args: Args<'_>) -> Outcome<T> {
    match args.text()? {
        "" => Ok(T::default()),
        digits => digits
            .parse()
            .map_err(|_| "the text is not such a number".into()),
    }
}

pub(super) fn parse_json(_: &Run, args: Args<'_>) -> Outcome {
    match args.text()? {
        "" => Ok(Value::Map(Default::default())),
        source => serde_json::from_str(source)
            .map(from_json)
            .map_err(|error| error.to_string()),
    }
}

fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => Value::Int(whole),
            None => number.as_f64().map_or(Value::Nil, Value::Float),
        },
        Json::String(string) => text(string),
        Json::Array(items) => list(items.into_iter().map(from_json)),
        Json::Object(entries) => map(entries
            .into_iter()
            .map(|(key, value)| (key, from_json(value)))),
    }
}

fn json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) => (*number).into(),
        Value::Uint(number) => (*number).into(),
        // Go writes no fraction that is zero.
        Value::Float(number) => number.to_string().parse().unwrap_or_default(),
        Value::String(string) => (**string).into(),
        Value::List(items) => items.iter().map(json).collect(),
        Value::Map(entries) => entries
            .iter()
            .map(|(key, value)| (key.to_string(), json(value)))
            .collect(),
        Value::Nil | Value::Function(_) => Json::Null,
    }
}

pub(super) fn to_json(_: &Run, args: Args<'_>) -> Outcome {
    Ok(safe_in_html(&json(args.one()?).to_string()))
}

pub(super) fn to_pretty_json(_: &Run, args: Args<'_>) -> Outcome {
    Ok(safe_in_html(&format!("{:#}", json(args.one()?))))
}

/// As Go writes JSON.
fn safe_in_html(json: &str) -> Value {
    text(
        json.replace('<', "\\u003c")
            .replace('>', "\\u003e")
            .replace('&', "\\u0026"),
    )
}

fn yaml(value: &Value) -> Yaml {
    match value {
        Value::Bool(flag) => Yaml::Boolean(*flag),
        Value::Int(_) | Value::Uint(_) | Value::Float(_) => Yaml::Real(value.to_string()),
        Value::String(string) => Yaml::String(string.to_string()),
        Value::List(items) => Yaml::Array(items.iter().map(yaml).collect()),
        Value::Map(entries) => Yaml::Hash(
            entries
                .iter()
                .map(|(key, value)| (Yaml::String(key.to_string()), yaml(value)))
                .collect(),
        ),
        Value::Nil | Value::Function(_) => Yaml::Null,
    }
}

/// Maps at the top become tables, and those further down are written inline.
fn toml_table(document: &mut String, is_top: bool, entries: &Map) {
    let indentation = if is_top { "" } else { "  " };
    let mut tables = Vec::new();
    for (key, value) in entries {
        match value {
            Value::Nil => {}
            Value::Map(table) if is_top => tables.push((key, table)),
            _ => *document += &format!("{indentation}{} = {}\n", toml_key(key), toml_value(value)),
        }
    }
    for (key, table) in tables {
        *document += &format!("\n[{}]\n", toml_key(key));
        toml_table(document, false, table);
    }
}

fn toml_key(key: &str) -> String {
    let is_bare = !key.is_empty()
        && key
            .chars()
            .all(|each| each.is_ascii_alphanumeric() || "-_".contains(each));
    if is_bare {
        key.into()
    } else {
        Json::from(key).to_string()
    }
}

fn toml_value(value: &Value) -> String {
    match value {
        Value::List(items) => format!(
            "[{}]",
            items.iter().map(toml_value).collect::<Vec<_>>().join(", ")
        ),
        Value::Map(entries) => {
            let pairs = entries
                .iter()
                .map(|(key, value)| format!("{} = {}", toml_key(key), toml_value(value)));
            format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
        }
        _ => json(value).to_string(),
    }
}
