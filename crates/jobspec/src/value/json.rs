//! Values to and from JSON.

use serde_json::Value as Json;

use super::{Number, Value, ValueError};

impl Value {
    pub(crate) fn from_json(json: &Json) -> Result<Self, ValueError> {
        Ok(match json {
            Json::Null => Self::Null,
            Json::Bool(value) => Self::Bool(*value),
            Json::Number(number) => {
                Self::Number(Number::parse(&number.to_string()).ok_or(ValueError::Unrepresentable)?)
            }
            Json::String(text) => Self::text(text),
            Json::Array(items) => Self::tuple(
                items
                    .iter()
                    .map(Self::from_json)
                    .collect::<Result<_, _>>()?,
            ),
            Json::Object(entries) => Self::object(
                entries
                    .iter()
                    .map(|(key, value)| Ok((key.as_str().into(), Self::from_json(value)?)))
                    .collect::<Result<_, ValueError>>()?,
            ),
        })
    }

    /// A number becomes an integer if it is one of 64 bits, and otherwise a float.
    pub(crate) fn to_json(&self) -> Json {
        match self {
            Self::Null => Json::Null,
            Self::Bool(value) => (*value).into(),
            Self::Number(number) => number
                .to_i64()
                .map_or_else(|| number.to_f64().into(), Json::from),
            Self::Text(text) => (**text).into(),
            Self::Tuple(items) | Self::List(items) | Self::Set(items) => {
                items.iter().map(Self::to_json).collect()
            }
            Self::Object(entries) | Self::Map(entries) => entries
                .iter()
                .map(|(key, value)| (&**key, value.to_json()))
                .collect(),
        }
    }

    /// Compact JSON, with numbers in full.
    pub(crate) fn to_json_text(&self) -> String {
        match self {
            Self::Null => "null".to_owned(),
            Self::Bool(value) => value.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => quote(text),
            Self::Tuple(items) | Self::List(items) | Self::Set(items) => {
                let items: Vec<_> = items.iter().map(Self::to_json_text).collect();
                format!("[{}]", items.join(","))
            }
            Self::Object(entries) | Self::Map(entries) => {
                let entries: Vec<_> = entries
                    .iter()
                    .map(|(key, value)| format!("{}:{}", quote(key), value.to_json_text()))
                    .collect();
                format!("{{{}}}", entries.join(","))
            }
        }
    }
}

/// A JSON string as Go writes it, which is safe inside HTML.
pub(crate) fn quote(text: &str) -> String {
    ['<', '>', '&', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(Json::from(text).to_string(), |json, special| {
            json.replace(special, &format!("\\u{:04x}", u32::from(special)))
        })
}
