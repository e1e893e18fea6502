//! The names of the commands, as they are stored. Servers of different releases compare them.

use serde::de::value::Error;
use serde::de::{Error as _, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use crate::Command;

impl Command {
    /// Taken from the derived code, so that a new variant cannot be forgotten.
    pub fn kinds() -> &'static [&'static str] {
        let mut kinds = &[][..];
        let _nothing = Self::deserialize(Eavesdropper(&mut kinds));
        kinds
    }
}

/// Has no data, and only notes which variants it is asked for.
struct Eavesdropper<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for Eavesdropper<'_> {
    type Error = Error;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("there is nothing to read"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
