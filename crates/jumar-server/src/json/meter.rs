//! A layer between a parser and a type, which stops a small body from becoming a large value.
//!
//! `[{},{},...]` grows some thirty times when parsed, so every value that is built is counted
//! against a limit. Token ids and biases come in bulk and hardly grow, so `u32` and `f32` are free,
//! as is whatever is skipped.
//!
//! Since it learns what each field expects, it also lets numbers and booleans be [`Lax`].

use std::cell::Cell;
use std::fmt::{self, Display};

use serde::de::{
    self, DeserializeSeed, Deserializer, Error, Expected, IntoDeserializer, MapAccess, SeqAccess,
    Unexpected, Visitor,
};

use super::lax::{Kind, Lax};
use crate::error::shorten;

pub const MAX_DEPTH: usize = 64;
/// Keys are copied more often than values, to keep the path for an error.
const MAX_KEY_BYTES: usize = 4096;
/// A longer string is not quoted when it stands in the wrong place.
const LONGEST_QUOTED: usize = 100;

/// How many values have been built from a body, and how many may be.
pub struct ValueCount {
    built: Cell<usize>,
    limit: usize,
}

impl ValueCount {
    pub fn up_to(limit: usize) -> Self {
        Self { built: Cell::new(0), limit }
    }

    pub fn get(&self) -> usize {
        self.built.get()
    }

    pub fn is_spent(&self) -> bool {
        self.get() == self.limit
    }
}

/// Wraps each of serde's roles in turn, so that the meter follows the parser into nested values.
pub struct Metered<'a, T> {
    inner: T,
    meter: Meter<'a>,
}

impl<'a, T> Metered<'a, T> {
    pub fn new(inner: T, values: &'a ValueCount) -> Self {
        Meter { values, depth: 0 }.around(inner)
    }
}

#[derive(Clone, Copy)]
struct Meter<'a> {
    values: &'a ValueCount,
    depth: usize,
}

impl<'a> Meter<'a> {
    fn around<T>(self, inner: T) -> Metered<'a, T> {
        Metered { inner, meter: self }
    }

    fn count<E: Error>(self) -> Result<Self, E> {
        let ValueCount { built, limit } = self.values;
        if built.get() == *limit {
            let problem = format!("a body may hold {limit} values, not counting token ids");
            return Err(E::custom(problem));
        }
        built.set(built.get() + 1);
        Ok(self)
    }

    fn descend<E: Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("JSON may be nested to a depth of {MAX_DEPTH}")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

macro_rules! lax {
    ($kind:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.deserialize_any(Lax(Kind::$kind, visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Metered<'_, D> {
    type Error = D::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(self.meter.count()?.around(visitor))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_option(self.meter.around(visitor))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        visitor.visit_newtype_struct(self)
    }

    /// Requests have only enums that are spelled as a string.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        let variant: String = de::Deserialize::deserialize(self)?;
        visitor.visit_enum(shorten(&variant).into_deserializer())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(self.meter.around(visitor))
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(self.meter.around(Lax(Kind::Integer, visitor)))
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.inner.deserialize_any(self.meter.around(Lax(Kind::Float, visitor)))
    }

    lax! { Boolean: deserialize_bool }
    lax! { Float: deserialize_f64 }
    lax! { Integer: deserialize_u8 deserialize_u16 deserialize_u64 deserialize_u128 }
    lax! { Integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128 }

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier
    }
}

macro_rules! passed_on {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        fn $method<E: Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Metered<'_, V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.inner.expecting(formatter)
    }

    passed_on! {
        visit_unit() visit_none() visit_bool(value: bool)
        visit_i64(value: i64) visit_u64(value: u64) visit_f64(value: f64)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        if text.len() <= LONGEST_QUOTED {
            return self.inner.visit_str(text);
        }
        self.inner.visit_str::<Unquoted>(text).map_err(E::custom)
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.meter.around(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.meter.descend()?.around(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.meter.descend()?.around(members))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Metered<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.meter.around(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Metered<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let Some(key) = self.inner.next_key::<String>()? else { return Ok(None) };
        if key.len() > MAX_KEY_BYTES {
            return Err(A::Error::custom(format!("a key may have {MAX_KEY_BYTES} bytes")));
        }
        seed.deserialize(key.into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.meter.around(seed))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Metered<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.meter.around(value))
    }
}

/// The usual error quotes a misplaced string whole, with escapes of up to six times its size.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unquoted(String);

impl Error for Unquoted {
    fn custom<T: Display>(problem: T) -> Self {
        Self(problem.to_string())
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self(format!("invalid type: string, expected {expected}"))
    }
}
