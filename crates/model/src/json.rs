//! Reads the JSON that users write as Nomad does. Every request's body and every JSON file for the
//! API goes through [`from_str`].
//!
//! - The keys of a struct match in any letter case, at every depth. The keys of a map, such as
//!   `Meta` or `Env`, are the user's own and stay as written.
//! - Of a key that is given twice the last value counts, but two objects are merged.
//! - `null` for a field leaves it at its default, and in place of text it is the empty text.
//!
//! Serde tells a struct from a map only by what a type asks for, so this is a [`Deserializer`] that
//! splits objects and lists, and leaves everything else to `serde_json`. A struct with
//! `#[serde(flatten)]` asks for a map, so the types of requests must not use it.

use std::iter;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IgnoredAny, IntoDeserializer, Visitor};
use serde_json::{Error, Result};

use crate::text;

/// As in `serde_json`.
const MAX_DEPTH: usize = 128;
const NULL: &str = "null";

/// `None` for a body that is blank or `null`.
pub fn from_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>> {
    let text = text::decode(bytes).map_err(de::Error::custom)?;
    match text.trim_ascii() {
        "" => Ok(None),
        _ => from_str(&text),
    }
}

/// Errors have their line and column.
pub fn from_str<T: DeserializeOwned>(document: &str) -> Result<T> {
    // What follows relies on the syntax being right.
    serde_json::from_str::<IgnoredAny>(document)?;
    T::deserialize(Value {
        document,
        text: document.trim_ascii(),
        merged: Vec::new(),
        field: None,
        depth: 0,
    })
}

/// One value or key of a document.
struct Value<'de> {
    document: &'de str,
    /// A slice of `document`.
    text: &'de str,
    /// Objects that were given earlier under the same key.
    merged: Vec<&'de str>,
    /// For a key that names a field: the field's own spelling.
    field: Option<&'static str>,
    depth: usize,
}

/// The items of a list, or the keys and values of an object in turn.
fn parts(container: &str) -> impl Iterator<Item = &str> {
    let mut rest = &container[1..container.len() - 1];
    iter::from_fn(move || {
        rest = rest.trim_start_matches([',', ':', ' ', '\t', '\r', '\n']);
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let (part, after) = rest.split_at(values.byte_offset());
        rest = after;
        Some(part)
    })
}

/// The field that a quoted key names.
fn field_named(fields: &[&'static str], quoted: &str) -> Option<&'static str> {
    let key: String = serde_json::from_str(quoted).ok()?;
    let exact = fields.iter().find(|field| **field == key);
    let in_any_case = || fields.iter().find(|field| field.eq_ignore_ascii_case(&key));
    exact.or_else(in_any_case).copied()
}

impl<'de> Value<'de> {
    fn child(&self, text: &'de str) -> Self {
        Self {
            document: self.document,
            text,
            merged: Vec::new(),
            field: None,
            depth: self.depth + 1,
        }
    }

    fn is_object(&self) -> bool {
        self.text.starts_with('{')
    }

    fn members(&self) -> impl Iterator<Item = (Self, Self)> {
        let objects = self.merged.iter().copied().chain([self.text]);
        let mut parts = objects.flat_map(parts).map(|part| self.child(part));
        iter::from_fn(move || parts.next().zip(parts.next()))
    }

    /// Takes in another value for the same field.
    fn supersede(&mut self, later: Self) {
        if self.is_object() && later.is_object() {
            self.merged.push(self.text);
            self.text = later.text;
        } else if later.text != NULL || self.text.starts_with(['{', '[']) {
            *self = later;
        }
    }

    /// Has `serde_json` read this value.
    fn delegate<T>(
        &self,
        read: impl FnOnce(&mut serde_json::Deserializer<serde_json::de::StrRead<'de>>) -> Result<T>,
    ) -> Result<T> {
        read(&mut serde_json::Deserializer::from_str(self.text)).map_err(|error| self.place(&error))
    }

    /// Has a visitor go through this object or list. An error from further in has its place already.
    fn descend<T>(&self, visit: impl FnOnce() -> Result<T>) -> Result<T> {
        let visited = match self.depth < MAX_DEPTH {
            true => visit(),
            false => Err(de::Error::custom("recursion limit exceeded")),
        };
        visited.map_err(|error| match error.line() {
            0 => self.place(&error),
            _ => error,
        })
    }

    /// Points an error at this value. `serde_json` takes a place from the end of a message.
    #[cold]
    fn place(&self, error: &Error) -> Error {
        let message = error.to_string();
        let old_place = format!(" at line {} column {}", error.line(), error.column());
        let message = message.strip_suffix(&old_place).unwrap_or(&message);
        let before = &self.document[..self.text.as_ptr().addr() - self.document.as_ptr().addr()];
        let line = before.matches('\n').count() + 1;
        let column = before.len() - before.rfind('\n').map_or(0, |end| end + 1) + 1;
        de::Error::custom(format_args!("{message} at line {line} column {column}"))
    }
}

impl<'de> IntoDeserializer<'de, Error> for Value<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! delegated {
    ($($method:ident($($argument:ident: $type:ty),*))+) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value> {
            self.delegate(|json| json.$method($($argument,)* visitor))
        }
    )+};
}

impl<'de> Deserializer<'de> for Value<'de> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        if !self.is_object() {
            return self.delegate(|json| json.deserialize_map(visitor));
        }
        let (mut known, mut has_unknown) = (Vec::<(Self, Self)>::new(), false);
        for (mut key, value) in self.members() {
            key.field = field_named(fields, key.text);
            match known.iter_mut().find(|(seen, _)| seen.field == key.field) {
                Some((_, earlier)) => earlier.supersede(value),
                None if key.field.is_some() => known.push((key, value)),
                None => has_unknown = true,
            }
        }
        known.retain(|(_, value)| value.text != NULL);
        // Whether an unknown key is an error is the struct's to say.
        let unknown = has_unknown.then(|| self.members()).into_iter().flatten();
        let unknown = unknown.filter(|(key, _)| field_named(fields, key.text).is_none());
        self.descend(|| visitor.visit_map(MapDeserializer::new(unknown.chain(known))))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.is_object() {
            return self.delegate(|json| json.deserialize_map(visitor));
        }
        self.descend(|| visitor.visit_map(MapDeserializer::new(self.members())))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.text.starts_with('[') {
            return self.delegate(|json| json.deserialize_seq(visitor));
        }
        let items = parts(self.text).map(|item| self.child(item));
        self.descend(|| SeqDeserializer::new(items).deserialize_any(visitor))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.text {
            NULL => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.field.or((self.text == NULL).then_some("")) {
            Some(text) => visitor
                .visit_str::<Error>(text)
                .map_err(|error| self.place(&error)),
            None => self.delegate(|json| json.deserialize_str(visitor)),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    delegated! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_unit()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_bytes() deserialize_byte_buf()
        deserialize_unit_struct(name: &'static str)
        deserialize_tuple(length: usize)
        deserialize_tuple_struct(name: &'static str, length: usize)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Serialize};
    use serde_json::json;

    use super::*;
    use crate::job::Job;

    #[derive(Debug, Default, Serialize, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Sample {
        #[serde(skip_serializing_if = "String::is_empty")]
        name: String,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        meta: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        list: Vec<Sample>,
        #[serde(skip_serializing_if = "BTreeMap::is_empty")]
        named: BTreeMap<String, Sample>,
    }

    #[test]
    fn fields_match_in_any_case_and_the_keys_of_maps_stay() {
        for (text, expected) in [
            (
                r#" {"n\u0061ME" : "a", "x": [1, {}]} "#,
                json!({"Name": "a"}),
            ),
            (
                r#"{"list":[{"NAMED":{"name":{"meta":{"name":"1","NAME":"2"}}}}]}"#,
                json!({"List": [{"Named": {"name": {"Meta": {"name": "1", "NAME": "2"}}}}]}),
            ),
            (r#"{"Name":"a","name":"b"}"#, json!({"Name": "b"})),
            (r#"{"name":"a","Name":null}"#, json!({"Name": "a"})),
            (r#"{"Meta":{"a":"1"},"meta":null,"List":null}"#, json!({})),
            (
                r#"{"Meta":{"a":"1","b":"1"},"meta":{"b":"2","c":null}}"#,
                json!({"Meta": {"a": "1", "b": "2", "c": ""}}),
            ),
        ] {
            assert_eq!(json!(from_str::<Sample>(text).unwrap()), expected, "{text}");
        }
    }

    #[test]
    fn a_job_is_read_by_the_same_rules() {
        let text = r#"{"Meta":{"a":"1"},"meta":{"A":"2"},"taskgroups":[{"count":3}]}"#;
        let job: Job = from_str(text).unwrap();
        assert_eq!(json!(job.meta), json!({"a": "1", "A": "2"}));
        assert_eq!(job.groups[0].count(), 3);
    }

    #[test]
    fn an_error_has_its_place_in_the_whole_document() {
        for (text, message, place) in [
            (
                "{\"taskgroups\": [\n {\"count\": true}]}",
                "at TaskGroups[0].Count: ",
                (2, 12),
            ),
            (
                "{\n\n  \"Prority\": null}",
                "unknown field \"Prority\"",
                (3, 3),
            ),
            ("{\n\"ID\": }", "expected value", (2, 7)),
        ] {
            let error = from_str::<Job>(text).unwrap_err();
            assert!(error.to_string().starts_with(message), "{error}");
            assert_eq!((error.line(), error.column()), place, "{error}");
        }
        let deep = "{\"list\":[".repeat(1000) + &"]}".repeat(1000);
        let error = from_str::<Sample>(&deep).unwrap_err();
        assert!(error.to_string().starts_with("recursion limit"), "{error}");
    }
}
