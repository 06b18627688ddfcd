//! The JSON files of a model folder, and edits that leave them mostly well formed.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use arbitrary::Arbitrary;
use jumar_fuzz::{pick, sorted_entries};
use serde_json::Value;

/// A config, an index, or the header of a safetensors file.
#[derive(Clone)]
pub struct Document {
    name: String,
    json: Value,
    /// For a header, the tensors that follow it. A plan reads the scales among them.
    data: Option<Arc<[u8]>>,
    /// Bytes to overwrite once the JSON has been written out.
    damage: Vec<(u16, u8)>,
}

/// A way down from the root, by the index of each child. It ends early at a leaf.
#[derive(Arbitrary, Debug)]
pub struct Place(u8, Option<u8>, Option<u8>, Option<u8>);

#[derive(Arbitrary, Debug)]
pub enum Edit {
    Set(Place, Scalar),
    Remove {
        member: u8,
    },
    /// Takes in a member of another fixture's file of the same name, such as its `rope_scaling`.
    Borrow {
        fixture: u8,
        member: u8,
    },
    Damage {
        offset: u16,
        byte: u8,
    },
}

#[derive(Arbitrary, Debug)]
pub enum Scalar {
    Null,
    Bool(bool),
    Small(i8),
    PowerOfTwo { exponent: u8, less_one: bool },
    Float(f64),
    Text(String),
}

impl Document {
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let read = |path: &Path| {
            let (name, bytes) = (path.file_name()?.to_str()?.to_owned(), fs::read(path).unwrap());
            let (json, data) = if name.ends_with(".safetensors") {
                let (length, rest) = bytes.split_first_chunk().unwrap();
                let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
                (header, Some(data.into()))
            } else if name.contains("quant") || name.contains("index") || is_config(&name) {
                (&*bytes, None)
            } else {
                return None;
            };
            let json = serde_json::from_slice(json).unwrap();
            Some(Self { name, json, data, damage: Vec::new() })
        };
        sorted_entries(folder).iter().filter_map(|path| read(path)).collect()
    }

    pub fn is_weights(&self) -> bool {
        self.name.contains(".safetensors")
    }

    /// `None` if the edit finds nothing to change.
    pub fn apply(&mut self, edit: &Edit, fixtures: &[Vec<Self>]) -> Option<()> {
        match *edit {
            Edit::Set(ref place, ref scalar) => *place.find(&mut self.json) = scalar.to_json(),
            Edit::Remove { member } => {
                let (key, _) = nth_member(&self.json, member)?;
                self.json.as_object_mut()?.remove(&key);
            }
            Edit::Borrow { fixture, member } => {
                let lender = pick(fixtures, fixture).iter().find(|it| it.name == self.name)?;
                self.json.as_object_mut()?.extend(nth_member(&lender.json, member));
            }
            Edit::Damage { offset, byte } => self.damage.push((offset, byte)),
        }
        Some(())
    }

    pub fn write(&self, folder: &Path) {
        let mut bytes = serde_json::to_vec(&self.json).unwrap();
        if self.data.is_some() {
            bytes.splice(..0, (bytes.len() as u64).to_le_bytes());
        }
        let length = bytes.len();
        for &(offset, byte) in &self.damage {
            bytes[usize::from(offset) % length] = byte;
        }
        bytes.extend_from_slice(self.data.as_deref().unwrap_or_default());
        fs::write(folder.join(&self.name), bytes).unwrap();
    }
}

fn is_config(name: &str) -> bool {
    name.ends_with("config.json") && !name.starts_with("tokenizer")
}

fn nth_member(object: &Value, choice: u8) -> Option<(String, Value)> {
    let (key, value) = object.as_object()?.iter().cycle().nth(choice.into())?;
    Some((key.clone(), value.clone()))
}

impl Place {
    fn find<'a>(&self, root: &'a mut Value) -> &'a mut Value {
        [Some(self.0), self.1, self.2, self.3].into_iter().flatten().fold(root, |value, choice| {
            let count = value.as_object().map(|it| it.len()).or(value.as_array().map(Vec::len));
            match (usize::from(choice).checked_rem(count.unwrap_or(0)), value) {
                (Some(index), Value::Object(members)) => members.values_mut().nth(index).unwrap(),
                (Some(index), Value::Array(items)) => &mut items[index],
                (_, leaf) => leaf,
            }
        })
    }
}

impl Scalar {
    fn to_json(&self) -> Value {
        match *self {
            Self::Null => Value::Null,
            Self::Bool(value) => value.into(),
            Self::Small(value) => value.into(),
            Self::PowerOfTwo { exponent, less_one } => {
                ((1u64 << (exponent % 64)) - u64::from(less_one)).into()
            }
            Self::Float(value) => value.into(),
            Self::Text(ref text) => text.as_str().into(),
        }
    }
}
