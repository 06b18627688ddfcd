//! Fields in which a plain string may stand for something longer.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// A list, or a string that stands for a list of one.
#[derive(PartialEq)]
pub struct TextOrList<T>(pub Vec<T>);

/// An object, or a string that stands for one.
pub struct TextOrObject<T>(pub T);

impl<T: From<String>> From<String> for TextOrObject<T> {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

struct Expecting<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(Expecting::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for Expecting<TextOrList<T>> {
    type Value = TextOrList<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or a list")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOrList(vec![text.to_owned().into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOrList)
    }
}

impl<'de, T: Deserialize<'de> + From<String>> Deserialize<'de> for TextOrObject<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(Expecting::<Self>(PhantomData))
    }
}

impl<'de, T: Deserialize<'de> + From<String>> Visitor<'de> for Expecting<TextOrObject<T>> {
    type Value = TextOrObject<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string or an object")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(members)).map(TextOrObject)
    }
}
