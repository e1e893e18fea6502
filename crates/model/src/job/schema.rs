//! How the job's blocks are declared, and their description as data.
//!
//! Each field is written once, in [`blocks!`]. That yields the struct, its serde form, its defaults
//! and a [`Schema`], which the HCL decoder, the check for unknown keys and the diff all walk.

use serde::de::MapAccess;

use crate::time::Span;

/// One kind of block.
#[derive(Debug)]
pub struct Schema {
    pub name: &'static str,
    pub fields: &'static [Field],
    /// JSON keys of older releases, which are accepted and mean nothing.
    pub retired: &'static [&'static str],
}

impl Schema {
    pub fn label(&self) -> Option<&'static Field> {
        self.fields.iter().find(|field| field.role == Role::Label)
    }
}

#[derive(Debug)]
pub struct Field {
    pub json: &'static str,
    pub hcl: &'static str,
    pub role: Role,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// An attribute or a nested block.
    Setting,
    /// The block's label.
    Label,
    /// A setting that Nomad lacks. JSON leaves it out unless it is set.
    Extension,
    /// Part of what the job means, but not written in HCL.
    JsonOnly,
    /// The server's record of the job, which is no part of its specification.
    Status,
}

#[derive(Debug)]
pub enum Shape {
    Text,
    Bool,
    Integer { min: i128, max: i128 },
    Float,
    Span,
    Bytes,
    Any,
    List(&'static Shape),
    Map(&'static Shape),
    Block(&'static Schema),
}

/// A struct declared through [`blocks!`].
pub(super) trait Block: Default {
    const SCHEMA: &'static Schema;
    /// The JSON names of its fields.
    const KEYS: &'static [&'static str];

    fn read_field<'de, A: MapAccess<'de>>(
        &mut self,
        json: &str,
        map: &mut A,
    ) -> Result<(), A::Error>;

    /// Sets the unset fields that have a fixed default, in this block only.
    fn fill_defaults(&mut self);

    /// Takes from `outer` whatever is unset here.
    fn inherit(&mut self, outer: &Self);

    fn equal_but_for_status(&self, other: &Self) -> bool;
}

/// Goes between an optional field and the plain value that its accessor gives.
pub(super) trait Plain<'a, T> {
    fn plain(&'a self) -> Option<T>;
    fn of(value: T) -> Self;
}

macro_rules! plain_copies {
    ($($type:ty),+) => {$(
        impl Plain<'_, $type> for Option<$type> {
            fn plain(&self) -> Option<$type> {
                *self
            }

            fn of(value: $type) -> Self {
                Some(value)
            }
        }
    )+};
}
plain_copies!(bool, i8, i32, i64, u64, Span, crate::time::Timestamp);

/// Counts are signed as written, so that validation can explain a negative one.
impl Plain<'_, u32> for Option<i64> {
    fn plain(&self) -> Option<u32> {
        self.map(|count| count.max(0).try_into().unwrap_or(u32::MAX))
    }

    fn of(value: u32) -> Self {
        Some(value.into())
    }
}

impl<'a> Plain<'a, &'a str> for Option<String> {
    fn plain(&'a self) -> Option<&'a str> {
        self.as_deref()
    }

    fn of(value: &str) -> Self {
        Some(value.to_owned())
    }
}

/// Declares words that a job holds as text, so that validation can explain a wrong one.
macro_rules! choices {
    ($($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal,)+
    })+) => {$(
        $crate::word::words! {
            #[derive(strum::VariantNames)]
            $(#[$meta])* pub enum $name { $($(#[$variant_meta])* $variant = $word,)+ }
        }

        impl $crate::job::schema::Plain<'_, $name> for Option<String> {
            fn plain(&self) -> Option<$name> {
                $name::from_word(self.as_deref()?)
            }

            fn of(value: $name) -> Self {
                Some(value.as_str().to_owned())
            }
        }
    )+};
}
pub(super) use choices;

/// Declares blocks. A field reads
///
/// ```text
/// name: Type = "JsonName" as "hcl_name" [Role] -> PlainType = default,
/// ```
///
/// where all after the JSON name is optional. The HCL name defaults to the field's own, the role to
/// `Setting`. With `->`, the field gets an accessor and the default.
macro_rules! blocks {
    (@first $first:tt $($rest:tt)*) => { $first };
    (@role) => { $crate::job::schema::Role::Setting };
    (@role $role:ident) => { $crate::job::schema::Role::$role };
    ($($(#[$meta:meta])* pub struct $name:ident $(retired [$($retired:literal),+])? {
        $($(#[$field_meta:meta])* $field:ident: $type:ty = $json:literal
            $(as $hcl:literal)? $([$role:ident])? $(-> $plain:ty = $default:expr)?,)*
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        #[allow(unused, reason = "a block may have no fields, or none with a default")]
        const _: () = {
            use serde::ser::SerializeMap;
            use $crate::job::schema::{Block, Field, Plain, Role, Schema, Shape, blocks};
            use $crate::job::wire::{self, Unset, Wire};

            impl $name {
                pub const SCHEMA: &Schema = <Self as Block>::SCHEMA;

                $($(pub fn $field(&self) -> $plain {
                    self.$field.plain().unwrap_or($default)
                })?)*
            }

            impl Block for $name {
                const SCHEMA: &Schema = &Schema {
                    name: stringify!($name),
                    fields: &[$(Field {
                        json: $json,
                        hcl: blocks!(@first $($hcl)? { stringify!($field) }),
                        role: blocks!(@role $($role)?),
                        shape: <$type>::SHAPE,
                    }),*],
                    retired: &[$($($retired),+)?],
                };
                const KEYS: &[&str] = &[$($json),*];

                fn read_field<'de, A: serde::de::MapAccess<'de>>(
                    &mut self,
                    json: &str,
                    map: &mut A,
                ) -> Result<(), A::Error> {
                    match json {
                        $($json => self.$field = wire::next_value(map)?,)*
                        _ => drop(map.next_value::<serde::de::IgnoredAny>()?),
                    }
                    Ok(())
                }

                #[inline]
                fn fill_defaults(&mut self) {
                    $($(if self.$field.is_none() {
                        self.$field = Plain::<$plain>::of($default);
                    })?)*
                }

                #[inline]
                fn inherit(&mut self, outer: &Self) {
                    $(if self.$field.is_unset() {
                        self.$field.clone_from(&outer.$field);
                    })*
                }

                #[inline]
                fn equal_but_for_status(&self, other: &Self) -> bool {
                    true $(&& (blocks!(@role $($role)?) == Role::Status
                        || self.$field == other.$field))*
                }
            }

            impl Unset for $name {
                const UNSET: Self = Self { $($field: <$type>::UNSET,)* };

                fn is_unset(&self) -> bool {
                    true $(&& self.$field.is_unset())*
                }
            }

            impl Wire for $name {
                const SHAPE: Shape = Shape::Block(Self::SCHEMA);

                fn listed_blocks(&self) -> usize {
                    0 $(+ self.$field.listed_blocks())*
                }

                fn read<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                    wire::read_block(from)
                }

                fn write<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                    let json = to.is_human_readable();
                    let shown = |role: Role, unset: bool| !unset || json && role != Role::Extension;
                    let count = 0 $(+ usize::from(
                        shown(blocks!(@role $($role)?), self.$field.is_unset())))*;
                    let mut map = to.serialize_map(Some(count))?;
                    $(if shown(blocks!(@role $($role)?), self.$field.is_unset()) {
                        map.serialize_entry($json, &wire::Written(&self.$field))?;
                    })*
                    map.end()
                }
            }

            impl serde::Serialize for $name {
                fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                    self.write(to)
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                    Self::read(from)
                }
            }
        };
    )+};
}
pub(super) use blocks;

/// The block in `$field`, or one with nothing set.
macro_rules! or_unset {
    ($field:expr, $block:ty) => {
        match &$field {
            Some(block) => block,
            None => const { &<$block as $crate::job::wire::Unset>::UNSET },
        }
    };
}
pub(super) use or_unset;
