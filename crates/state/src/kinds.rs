//! The names of the commands, as they are stored. Servers of different releases compare them.

use serde::de::value::Error;
use serde::de::{
    DeserializeSeed, EnumAccess, Error as _, IntoDeserializer, VariantAccess, Visitor,
};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use crate::Command;

type Variants = &'static [&'static str];

impl Command {
    /// Each variant, and as `Outer.Inner` each variant of an enum that one wraps. They are taken
    /// from the derived code, so that a new one cannot be forgotten.
    pub fn kinds() -> Vec<String> {
        let variants_in = |outer| {
            let mut heard = &[][..];
            let _nothing = Self::deserialize(Eavesdropper {
                outer,
                heard: &mut heard,
            });
            heard
        };
        let with_inner = |outer: &&'static str| {
            let inner = variants_in(Some(outer)).iter();
            let mut kinds: Vec<_> = inner.map(|inner| format!("{outer}.{inner}")).collect();
            kinds.push(outer.to_string());
            kinds
        };
        variants_in(None).iter().flat_map(with_inner).collect()
    }
}

/// Has no data, and only notes which variants it is asked for, after entering `outer` if given.
struct Eavesdropper<'a> {
    outer: Option<&'static str>,
    heard: &'a mut Variants,
}

fn nothing<T>() -> Result<T, Error> {
    Err(Error::custom("there is nothing to read"))
}

impl<'de> Deserializer<'de> for Eavesdropper<'_> {
    type Error = Error;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: Variants,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.outer.is_some() {
            return visitor.visit_enum(self);
        }
        *self.heard = variants;
        nothing()
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        nothing()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> EnumAccess<'de> for Eavesdropper<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(mut self, seed: S) -> Result<(S::Value, Self), Error> {
        let name = self.outer.take().unwrap_or_default();
        Ok((seed.deserialize(name.into_deserializer())?, self))
    }
}

impl<'de> VariantAccess<'de> for Eavesdropper<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        nothing()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, _: V) -> Result<V::Value, Error> {
        nothing()
    }

    fn struct_variant<V: Visitor<'de>>(self, _: Variants, _: V) -> Result<V::Value, Error> {
        nothing()
    }
}
