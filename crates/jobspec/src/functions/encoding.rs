//! Base64, URLs, CSV, JSON and YAML.

use std::fmt::Display;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_model::text::without_bom;

use super::{Arguments, Function, yaml_decode, yaml_encode};
use crate::error::Outcome;
use crate::value::{BASE_WEIGHT, Value, ValueError};

pub(super) const FUNCTIONS: &[Function] = &[
    ("base64decode", 1..=1, base64decode),
    ("base64encode", 1..=1, |args| {
        args.map_text(|text| BASE64_STANDARD.encode(text))
    }),
    ("csvdecode", 1..=1, |args| decode(args, csvdecode)),
    ("jsondecode", 1..=1, |args| decode(args, jsondecode)),
    ("jsonencode", 1..=1, |args| {
        Ok(Value::text(&args.value(0).to_json_text()))
    }),
    ("urlencode", 1..=1, |args| args.map_text(urlencode)),
    ("yamldecode", 1..=1, |args| {
        decode(args, yaml_decode::decode)
    }),
    ("yamlencode", 1..=1, |args| {
        Ok(Value::text(&yaml_encode::encode(args.value(0))))
    }),
];

#[derive(Debug, thiserror::Error)]
enum DecodeError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Csv(#[from] csv::Error),
    #[error("the first line must name each column, all differently")]
    CsvHeader,
    #[error(transparent)]
    Value(#[from] ValueError),
}

fn decode<E: Display>(
    args: &Arguments<'_>,
    decode: fn(&str) -> Result<Value, E>,
) -> Outcome<Value> {
    let text = args.text(0)?;
    // Two bytes of text can make a whole value, before the result can be weighed.
    args.charge(text.len() * BASE_WEIGHT)?;
    decode(&without_bom(&text)).map_err(|reason| args.reject(0, reason))
}

fn base64decode(args: &Arguments<'_>) -> Outcome<Value> {
    let encoded = args.text(0)?.replace(['\r', '\n'], "");
    let bytes = BASE64_STANDARD
        .decode(encoded)
        .map_err(|_| args.reject(0, "this is not base64"))?;
    str::from_utf8(&bytes)
        .map(Value::text)
        .map_err(|_| args.reject(0, "what this encodes is not UTF-8 text"))
}

fn urlencode(text: &str) -> String {
    let encode = |byte: u8| match byte {
        b' ' => "+".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

fn jsondecode(text: &str) -> Result<Value, DecodeError> {
    Ok(Value::from_json(&serde_json::from_str(text)?)?)
}

fn csvdecode(text: &str) -> Result<Value, DecodeError> {
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let header = reader.headers()?;
    let names: Vec<std::rc::Rc<str>> = header.iter().map(Into::into).collect();
    if names.is_empty() || std::collections::BTreeSet::from_iter(&names).len() < names.len() {
        return Err(DecodeError::CsvHeader);
    }
    let rows = reader.records().map(|record| {
        let record = record?;
        Ok(Value::object(
            names
                .iter()
                .cloned()
                .zip(record.iter().map(Value::text))
                .collect(),
        ))
    });
    rows.collect::<Result<_, _>>().map(Value::list)
}
