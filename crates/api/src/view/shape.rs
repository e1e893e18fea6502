//! The rules that every view follows on the wire.

use muster_model::time::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Declares structs with public fields whose keys are in `PascalCase` unless given with `as`.
///
/// When read, any key may be missing or `null`, as Go clients and servers write them.
/// `struct A extends b: B` puts `B`'s keys beside `A`'s own.
macro_rules! shapes {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident $(extends $base:ident: $base_type:ty)? {
        $($(#[$field_meta:meta])* $field:ident $(as $key:literal)?: $type:ty,)*
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        $visibility struct $name {
            $(#[serde(flatten)] pub $base: $base_type,)?
            $(
                $(#[$field_meta])*
                $(#[serde(rename = $key)])?
                #[serde(deserialize_with = "crate::view::shape::null_as_default")]
                pub $field: $type,
            )*
        }
    )+};
}
pub(crate) use shapes;

pub(crate) fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// For `serialize_with`: Nomad writes an empty list or map as `null`.
pub(crate) fn or_null<S, T>(value: &T, serializer: S) -> Result<S::Ok, S::Error>
where
    S: Serializer,
    T: Serialize + Default + PartialEq,
{
    if muster_model::is_default(value) {
        serializer.serialize_none()
    } else {
        value.serialize(serializer)
    }
}

/// Nomad writes a missing id as the empty string.
pub(crate) fn text_of(id: Option<impl ToString>) -> String {
    id.map(|id| id.to_string()).unwrap_or_default()
}

/// An instant written as RFC 3339 text, or `null` for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Date(pub Option<Timestamp>);

impl From<Timestamp> for Date {
    fn from(time: Timestamp) -> Self {
        Self(Some(time))
    }
}

impl Serialize for Date {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let instant = |time: Timestamp| jiff::Timestamp::from_nanosecond(time.0.into()).ok();
        match self.0.and_then(instant) {
            Some(instant) => serializer.collect_str(&instant),
            None => serializer.serialize_none(),
        }
    }
}

impl<'de> Deserialize<'de> for Date {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(text) = Option::<String>::deserialize(deserializer)? else {
            return Ok(Self(None));
        };
        let instant: jiff::Timestamp = text.parse().map_err(de::Error::custom)?;
        // Go's "no time" is in the year 1, which nanoseconds since 1970 cannot reach.
        Ok(Self(instant.as_nanosecond().try_into().ok().map(Timestamp)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    shapes! {
        struct Sample {
            id as "ID": String,
            #[serde(serialize_with = "or_null")]
            tags: Vec<String>,
            started_at: Date,
        }
    }

    #[test]
    fn null_missing_and_unknown_keys_read_as_defaults() {
        for text in [
            "{}",
            r#"{"ID":null,"Tags":null,"StartedAt":null,"Other":1}"#,
            r#"{"StartedAt":"0001-01-01T00:00:00Z"}"#,
        ] {
            let sample: Sample = serde_json::from_str(text).unwrap();
            assert_eq!(sample, Sample::default(), "{text}");
        }
    }

    #[test]
    fn dates_keep_their_nanoseconds() {
        let text = r#"{"ID":"a","Tags":null,"StartedAt":"2024-02-29T04:14:02.176156268Z"}"#;
        let sample: Sample = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&sample).unwrap(), text);
    }
}
