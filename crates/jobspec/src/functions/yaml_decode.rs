//! Reading YAML as Nomad does, with YAML 1.1's many words for true and false.

use yaml_rust2::ScanError;

use crate::value::{BASE_WEIGHT, Entries, MAX_DEPTH, MAX_WEIGHT, Number, Value, ValueError};
use crate::yaml::{Builder, Marker, Problem, Reader, Scalar};

#[derive(Debug, thiserror::Error)]
pub(super) enum YamlError {
    #[error(transparent)]
    Syntax(ScanError),
    #[error("the text holds no YAML document")]
    NoDocument,
    #[error("the text holds more than one YAML document")]
    SeveralDocuments,
    #[error("the document is nested more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the document's aliases expand too far")]
    TooLarge,
    #[error("an alias refers to the value that holds it")]
    AliasInsideItself,
    #[error("invalid key: {0}")]
    Key(ValueError),
    #[error("cannot merge: {0}")]
    Merge(ValueError),
}

pub(super) fn decode(text: &str) -> Result<Value, YamlError> {
    let mut reader = Reader::new(text, Values);
    let value = reader.document()?.ok_or(YamlError::NoDocument)?;
    match reader.document()? {
        None => Ok(value),
        Some(_) => Err(YamlError::SeveralDocuments),
    }
}

struct Values;

impl Builder for Values {
    type Node = Value;
    type Error = YamlError;

    const MAX_DEPTH: usize = MAX_DEPTH;
    const MAX_VALUES: usize = MAX_WEIGHT / BASE_WEIGHT;

    fn scalar(&self, _: Marker, scalar: Scalar) -> Value {
        let is_text =
            (scalar.tag).map_or(!scalar.is_plain, |tag| matches!(&*tag, "str" | "binary"));
        match is_text {
            true => Value::text(&scalar.text),
            false => plain(&scalar.text),
        }
    }

    fn list(&self, _: Marker, items: Vec<Value>) -> Value {
        Value::tuple(items)
    }

    /// Of a key that is repeated or merged in, the last value counts.
    fn mapping(&self, _: Marker, written: &[[Value; 2]]) -> Result<Value, YamlError> {
        let mut entries = Entries::new();
        for [key, value] in written {
            let key = key.to_text().map_err(YamlError::Key)?;
            if &*key == "<<" {
                entries.extend(value.entries().map_err(YamlError::Merge)?.clone());
            } else {
                entries.insert(key, value.clone());
            }
        }
        Ok(Value::object(entries))
    }

    fn error(&self, problem: Problem) -> YamlError {
        match problem {
            Problem::Syntax(error) => YamlError::Syntax(error),
            Problem::TooDeep(_) => YamlError::TooDeep,
            Problem::TooLarge(_) => YamlError::TooLarge,
            Problem::AliasInsideItself(_) => YamlError::AliasInsideItself,
        }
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
