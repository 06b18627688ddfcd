//! The four forms of a completion's `prompt`: a text, token ids, or a list of either.

use std::fmt;

use jumar_frontend::Prompt;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

pub enum Prompts {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

impl Prompts {
    pub fn into_engine(self, add_special_tokens: bool) -> Vec<Prompt> {
        match self {
            Self::Texts(texts) => {
                texts.into_iter().map(|text| Prompt::Text { text, add_special_tokens }).collect()
            }
            Self::Tokens(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        }
    }
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(AnyPrompts)
    }
}

impl PartialSchema for Prompts {
    fn schema() -> RefOr<Schema> {
        let texts = AnyOfBuilder::new().item(String::schema()).item(<Vec<String>>::schema());
        texts.item(<Vec<u32>>::schema()).item(<Vec<Vec<u32>>>::schema()).into()
    }
}

impl ToSchema for Prompts {}

struct AnyPrompts;

impl<'de> Visitor<'de> for AnyPrompts {
    type Value = Prompts;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string, a list of token ids, or a list of either")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Prompts, E> {
        Ok(Prompts::Texts(vec![text.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Prompts, A::Error> {
        Ok(match items.next_element()?.ok_or_else(|| A::Error::custom("is an empty list"))? {
            First::Id(id) => Prompts::Tokens(vec![more_like(id, items)?]),
            First::Text(text) => Prompts::Texts(more_like(text, items)?),
            First::Ids(ids) => Prompts::Tokens(more_like(ids, items)?),
        })
    }
}

fn more_like<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(
    first: T,
    mut rest: A,
) -> Result<Vec<T>, A::Error> {
    let mut all = vec![first];
    while let Some(next) = rest.next_element()? {
        all.push(next);
    }
    Ok(all)
}

/// The first item of a list, which settles the type of the others.
enum First {
    Id(u32),
    Text(String),
    Ids(Vec<u32>),
}

impl<'de> Deserialize<'de> for First {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(AnyFirst)
    }
}

struct AnyFirst;

impl<'de> Visitor<'de> for AnyFirst {
    type Value = First;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a token id, a string or a list of token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<First, E> {
        id.try_into().map(First::Id).map_err(|_| E::custom(format!("{id} is not a token id")))
    }

    fn visit_f64<E: Error>(self, id: f64) -> Result<First, E> {
        let whole = Some(id as u32).filter(|&whole| f64::from(whole) == id);
        whole.map(First::Id).ok_or_else(|| E::custom(format!("{id:?} is not a token id")))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<First, E> {
        Ok(First::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<First, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(ids)).map(First::Ids)
    }
}
