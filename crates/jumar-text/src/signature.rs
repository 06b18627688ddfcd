//! The types of a tool's parameters, for calls in which values are written without quotes.
//!
//! Between a parameter's tags, only the schema tells the number `7` from the string `"7"`. The reader
//! of calls and the grammar that enforces them both ask this module, so they cannot disagree.

use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::Value;

/// These bound the work for one parameter, since many may refer to one large definition.
const MAX_SUBSCHEMAS: usize = 64;
const MAX_ENUM_VALUES: usize = 256;
const MAX_REFERENCE_BYTES: usize = 256;

const COMBINATORS: [&str; 4] = ["$ref", "anyOf", "oneOf", "allOf"];
const LENGTHS: [&str; 2] = ["minLength", "maxLength"];
/// Conditions on a string that only the grammar of JSON can enforce or refuse.
const JSON_ONLY: [&str; 4] = ["pattern", "format", "not", "if"];

/// In bare text a grammar counts a `minLength` on the first line, which suits only a short one.
const MAX_BARE_MIN_LENGTH: u64 = 16;

static ANYTHING: Value = Value::Bool(true);

/// A tool on offer, as the reader of its calls sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub(crate) name: String,
    /// A grammar holds this tool's arguments to its schema.
    pub(crate) is_enforced: bool,
    parameters: HashMap<String, Kind>,
    undeclared: Kind,
}

/// What a parameter's schema says of its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Kind {
    types: Types,
    decoding: Decoding,
}

impl Signature {
    /// `parameters` is the tool's schema. `is_enforced` says that a grammar holds calls to it.
    pub fn new(name: &str, parameters: Option<&Value>, is_enforced: bool) -> Self {
        let object = Self::object(parameters.unwrap_or(&ANYTHING));
        let kind = |key| {
            let parameter = Parameter::of(parameters, key);
            Kind { types: parameter.types(), decoding: parameter.decoding(is_enforced) }
        };
        let text = Kind { types: ANY, decoding: Decoding::Text };
        let declared = object["properties"].as_object().into_iter().flatten();
        let types_others = is_enforced || object["additionalProperties"].is_object();
        Self {
            name: name.into(),
            is_enforced,
            parameters: declared.map(|(key, _)| (key.clone(), kind(Some(key)))).collect(),
            undeclared: if types_others { kind(None) } else { text },
        }
    }

    /// The part of a tool's schema that lists its parameters, which may be behind a `$ref`.
    pub fn object(root: &Value) -> &Value {
        let reference = root.get("$ref").filter(|_| root.get("properties").is_none());
        reference.map_or(root, |reference| resolve(reference, root))
    }

    pub(crate) fn declares(&self, key: &str) -> bool {
        self.parameters.contains_key(key)
    }

    /// `is_string` is what the model says of the value. It counts where the schema leaves a choice.
    pub(crate) fn decoding(&self, key: &str, is_string: Option<bool>) -> Decoding {
        let Kind { types, decoding } = *self.parameters.get(key).unwrap_or(&self.undeclared);
        match is_string {
            _ if decoding == Decoding::Enforced => decoding,
            Some(true) if types & STRING != 0 => Decoding::Text,
            Some(false) if types == ANY => Decoding::Json(ANY),
            _ => decoding,
        }
    }
}

/// The schema of one parameter, as a list of alternatives.
pub struct Parameter<'a> {
    cases: Vec<&'a Value>,
    /// The cases say all that the schema does, and only by types, listed values and lengths.
    is_simple: bool,
    has_schema: bool,
}

impl<'a> Parameter<'a> {
    /// The parameter `key` in a tool's schema of `parameters`, or else any that is not declared.
    pub fn of(parameters: Option<&'a Value>, key: Option<&str>) -> Self {
        let root = parameters.unwrap_or(&ANYTHING);
        let object = Signature::object(root);
        let declared = key.and_then(|key| object["properties"].get(key));
        Self::new(declared.unwrap_or(&object["additionalProperties"]), root)
    }

    /// Reads `schema`, whose references are paths from `root`.
    pub fn new(schema: &'a Value, root: &'a Value) -> Self {
        let (mut cases, mut is_simple, mut pending) = (Vec::new(), true, vec![schema]);
        for _ in 0..MAX_SUBSCHEMAS {
            let Some(schema) = pending.pop() else { break };
            let count = |keys: &[&str]| keys.iter().filter_map(|&key| schema.get(key)).count();
            let (combinators, lengths) = (count(&COMBINATORS), count(&LENGTHS).min(1));
            let (listed, typed) = (count(&["enum", "const"]), count(&["type"]));
            let conditions = combinators + listed + lengths;
            is_simple &= count(&JSON_ONLY) == 0 && conditions <= 1 && combinators + typed <= 1;
            is_simple &= schema["minLength"].as_u64().unwrap_or(0) <= MAX_BARE_MIN_LENGTH;
            if combinators == 0 || listed + typed > 0 {
                cases.push(schema);
                continue;
            }
            is_simple &= schema.get("allOf").is_none_or(|all| all.get(1).is_none());
            pending.extend(schema.get("$ref").map(|reference| resolve(reference, root)));
            let lists = ["anyOf", "oneOf", "allOf"].map(|key| schema[key].as_array());
            pending.extend(lists.into_iter().flatten().flatten().take(MAX_SUBSCHEMAS));
        }
        if !pending.is_empty() {
            cases.push(&ANYTHING);
        }
        Self { cases, is_simple, has_schema: schema.is_object() }
    }

    /// The alternatives, if a grammar can have the value written as bare text. Each is a string or
    /// null. Any other value is written as JSON under a grammar, with its strings in quotes.
    pub fn text_cases(&self) -> Option<&[&'a Value]> {
        let is_text = [STRING, STRING | NULL].contains(&self.types());
        (is_text && self.is_simple).then_some(&self.cases)
    }

    fn types(&self) -> Types {
        self.cases.iter().fold(0, |types, case| types | types_of(case))
    }

    fn decoding(&self, is_enforced: bool) -> Decoding {
        match self.types() {
            _ if is_enforced && !self.has_schema => Decoding::Json(ANY),
            _ if is_enforced && self.text_cases().is_none() => Decoding::Enforced,
            STRING => Decoding::Text,
            types if types & STRING == 0 => Decoding::Json(ANY),
            types => Decoding::Json(types & !STRING),
        }
    }
}

/// How the text of a value becomes JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decoding {
    /// It is a string, whatever it looks like.
    Text,
    /// It is JSON if it is valid and of one of these types, and otherwise a string.
    Json(Types),
    /// A grammar makes it JSON, so a tag inside one of its strings is only text.
    Enforced,
}

impl Decoding {
    pub fn apply(self, text: &str) -> String {
        // Templates print earlier calls with Python's `str`, and models imitate them.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let is_valid = || serde_json::from_str::<IgnoredAny>(json).is_ok();
        match self {
            Self::Json(types) if is_valid() && types & type_of_json(json) != 0 => json.into(),
            Self::Enforced if is_valid() => json.into(),
            _ => Value::from(text).to_string(),
        }
    }
}

/// A set of JSON's types, with a bit for each.
type Types = u8;
const STRING: Types = 1;
const NULL: Types = 2;
const BOOLEAN: Types = 4;
const INTEGER: Types = 8;
const FRACTION: Types = 16;
const ARRAY: Types = 32;
const OBJECT: Types = 64;
const ANY: Types = 127;

fn types_of(schema: &Value) -> Types {
    let of_value = |value: &Value| match value {
        Value::String(_) => STRING,
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(_) => INTEGER | FRACTION,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    };
    let of_name = |name: &Value| match name.as_str() {
        Some("string" | "str") => STRING,
        Some("null") => NULL,
        Some("boolean" | "bool") => BOOLEAN,
        Some("integer" | "int") => INTEGER,
        Some("number" | "float") => INTEGER | FRACTION,
        Some("array" | "list") => ARRAY,
        Some("object" | "dict") => OBJECT,
        _ => ANY,
    };
    let union = |list: &[Value], of: fn(&Value) -> Types| {
        list.iter().take(MAX_ENUM_VALUES).fold(0, |types, item| types | of(item))
    };
    let named = match &schema["type"] {
        Value::Array(names) => union(names, of_name),
        name => of_name(name),
    };
    let listed = schema["enum"].as_array().map_or(ANY, |values| union(values, of_value));
    named & listed & schema.get("const").map_or(ANY, of_value)
}

/// The type of valid JSON that has no white space before it.
fn type_of_json(json: &str) -> Types {
    match json.as_bytes()[0] {
        b'"' => STRING,
        b'n' => NULL,
        b't' | b'f' => BOOLEAN,
        b'[' => ARRAY,
        b'{' => OBJECT,
        _ if json.contains(['.', 'e', 'E']) => FRACTION,
        _ => INTEGER,
    }
}

fn resolve<'a>(reference: &Value, root: &'a Value) -> &'a Value {
    let reference = reference.as_str().filter(|text| text.len() <= MAX_REFERENCE_BYTES);
    reference.and_then(|text| root.pointer(text.strip_prefix('#')?)).unwrap_or(&ANYTHING)
}
