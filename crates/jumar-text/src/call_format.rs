//! The formats in which models write tool calls, each as a row of data.
//!
//! A row gives the text exactly as the model's template writes it. The grammar of a forced call
//! and the calls in a prompt follow it to the byte. The reader of replies forgives white space.

use serde_json::Value;

/// How a model writes a tool call. [`syntax`](Self::syntax) spells it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen2.5's, Qwen3's and Qwen3-Next's.
    Hermes,
    /// Llama 3.1's to 3.3's.
    Llama3,
    /// Qwen3-Coder's, and Qwen's from 3.5 on.
    Qwen3Coder,
    /// GLM-4.5's and 4.6's.
    Glm45,
    /// GLM's from 4.7 on.
    Glm47,
    /// DeepSeek V3's and R1's.
    DeepSeekV3,
    /// DeepSeek V3.1's.
    DeepSeekV31,
    /// DeepSeek V3.2's, which it calls DSML.
    DeepSeekV32,
    /// MiniMax M2's.
    MiniMaxM2,
    /// Kimi K2's.
    KimiK2,
}

/// The text of a reply's calls.
#[derive(Debug)]
pub struct Syntax {
    /// The marker before a call. Llama often leaves it out, and has none after.
    pub open: &'static str,
    /// The marker after it.
    pub close: &'static str,
    /// All the calls of a reply share one pair of markers.
    pub is_section: bool,
    /// The white space just inside each marker.
    pub padding: &'static str,
    /// What separates two calls.
    pub between: &'static str,
    /// One call, without its markers.
    pub call: Call,
}

/// The two kinds of call.
#[derive(Debug)]
pub enum Call {
    /// A JSON object, with the tool in `name` and the arguments in this member.
    Object(&'static str),
    /// The tool's name between tags, and then the arguments.
    Tagged(Tags),
}

/// The tags of a call that is not one JSON object.
#[derive(Debug)]
pub struct Tags {
    /// What stands before the tool's name.
    pub before_name: &'static str,
    /// What stands after it.
    pub after_name: &'static str,
    /// The name is written as an id that counts the chat's calls: `functions.NAME:N`.
    pub is_numbered: bool,
    /// The tags of each argument. Without them, the arguments are one JSON object.
    pub parameters: Option<ParameterTags>,
    /// What follows the arguments.
    pub end: &'static str,
}

/// The tags of one argument. A string is written as it is, and any other value as JSON.
#[derive(Debug)]
pub struct ParameterTags {
    /// What stands before the key.
    pub before_key: &'static str,
    /// What stands between the key and the value.
    pub before_value: &'static str,
    /// What stands there instead for a value in JSON, if the format says which values are strings.
    pub before_json: Option<&'static str>,
    /// What ends the value.
    pub after_value: &'static str,
    /// The white space that follows.
    pub gap: &'static str,
}

const HERMES: Syntax = Syntax {
    open: "<tool_call>",
    close: "</tool_call>",
    is_section: false,
    padding: "\n",
    between: "\n",
    call: Call::Object("arguments"),
};

const LLAMA3: Syntax = Syntax {
    open: "<|python_tag|>",
    close: "",
    is_section: false,
    padding: "",
    between: "; ",
    call: Call::Object("parameters"),
};

pub(crate) const QWEN_TAGS: Tags = Tags {
    before_name: "<function=",
    after_name: ">\n",
    is_numbered: false,
    parameters: Some(ParameterTags {
        before_key: "<parameter=",
        before_value: ">\n",
        before_json: None,
        after_value: "\n</parameter>",
        gap: "\n",
    }),
    end: "</function>",
};

const QWEN3_CODER: Syntax = Syntax { call: Call::Tagged(QWEN_TAGS), ..HERMES };

const GLM45: Syntax = glm("\n", "</arg_key>\n<arg_value>");
const GLM47: Syntax = glm("", "</arg_key><arg_value>");

const fn glm(gap: &'static str, before_value: &'static str) -> Syntax {
    let parameters = Some(ParameterTags {
        before_key: "<arg_key>",
        before_value,
        before_json: None,
        after_value: "</arg_value>",
        gap,
    });
    let tags = Tags { before_name: "", after_name: gap, is_numbered: false, parameters, end: "" };
    Syntax { padding: "", between: gap, call: Call::Tagged(tags), ..HERMES }
}

const DEEPSEEK_V3: Syntax = Syntax {
    between: "\n",
    call: Call::Tagged(Tags {
        before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name: "\n```json\n",
        is_numbered: false,
        parameters: None,
        end: "\n```<｜tool▁call▁end｜>",
    }),
    ..DEEPSEEK_V31
};

const DEEPSEEK_V31: Syntax = Syntax {
    open: "<｜tool▁calls▁begin｜>",
    close: "<｜tool▁calls▁end｜>",
    is_section: true,
    padding: "",
    between: "",
    call: Call::Tagged(Tags {
        before_name: "<｜tool▁call▁begin｜>",
        after_name: "<｜tool▁sep｜>",
        is_numbered: false,
        parameters: None,
        end: "<｜tool▁call▁end｜>",
    }),
};

const DEEPSEEK_V32: Syntax = Syntax {
    open: "<｜DSML｜function_calls>",
    close: "</｜DSML｜function_calls>",
    is_section: true,
    padding: "\n",
    between: "\n",
    call: Call::Tagged(Tags {
        before_name: "<｜DSML｜invoke name=\"",
        after_name: "\">\n",
        is_numbered: false,
        parameters: Some(ParameterTags {
            before_key: "<｜DSML｜parameter name=\"",
            before_value: "\" string=\"true\">",
            before_json: Some("\" string=\"false\">"),
            after_value: "</｜DSML｜parameter>",
            gap: "\n",
        }),
        end: "</｜DSML｜invoke>",
    }),
};

const MINIMAX_M2: Syntax = Syntax {
    open: "<minimax:tool_call>",
    close: "</minimax:tool_call>",
    is_section: true,
    padding: "\n",
    between: "\n",
    call: Call::Tagged(Tags {
        before_name: "<invoke name=\"",
        after_name: "\">\n",
        is_numbered: false,
        parameters: Some(ParameterTags {
            before_key: "<parameter name=\"",
            before_value: "\">",
            before_json: None,
            after_value: "</parameter>",
            gap: "\n",
        }),
        end: "</invoke>",
    }),
};

const KIMI_K2: Syntax = Syntax {
    open: "<|tool_calls_section_begin|>",
    close: "<|tool_calls_section_end|>",
    is_section: true,
    padding: "",
    between: "",
    call: Call::Tagged(Tags {
        before_name: "<|tool_call_begin|>",
        after_name: "<|tool_call_argument_begin|>",
        is_numbered: true,
        parameters: None,
        end: "<|tool_call_end|>",
    }),
};

impl CallFormat {
    /// Every format.
    pub const ALL: [Self; 10] = [
        Self::Hermes,
        Self::Llama3,
        Self::Qwen3Coder,
        Self::Glm45,
        Self::Glm47,
        Self::DeepSeekV3,
        Self::DeepSeekV31,
        Self::DeepSeekV32,
        Self::MiniMaxM2,
        Self::KimiK2,
    ];

    /// The text of calls in this format.
    pub fn syntax(self) -> &'static Syntax {
        match self {
            Self::Hermes => &HERMES,
            Self::Llama3 => &LLAMA3,
            Self::Qwen3Coder => &QWEN3_CODER,
            Self::Glm45 => &GLM45,
            Self::Glm47 => &GLM47,
            Self::DeepSeekV3 => &DEEPSEEK_V3,
            Self::DeepSeekV31 => &DEEPSEEK_V31,
            Self::DeepSeekV32 => &DEEPSEEK_V32,
            Self::MiniMaxM2 => &MINIMAX_M2,
            Self::KimiK2 => &KIMI_K2,
        }
    }
}

impl Syntax {
    /// Calls need no marker, and so count only at the start of the answer.
    pub fn is_bare(&self) -> bool {
        self.close.is_empty()
    }

    /// The tags of a call, unless it is one JSON object.
    pub fn tags(&self) -> Option<&Tags> {
        match &self.call {
            Call::Object(_) => None,
            Call::Tagged(tags) => Some(tags),
        }
    }

    /// All the fixed text that a call must have, piece by piece.
    pub(crate) fn markup(&self) -> impl Iterator<Item = &'static str> {
        let markers = (!self.is_bare()).then_some([self.open, self.close]);
        let tags = self.tags().map(|it| [it.before_name, it.after_name, it.end]);
        let parameters = self.tags().and_then(|it| it.parameters.as_ref());
        let parameters = parameters.map(|it| [it.before_key, it.before_value, it.after_value]);
        markers.into_iter().flatten().chain(tags.into_iter().chain(parameters).flatten())
    }

    /// Writes calls, given the name and the arguments of each.
    pub fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a Value)>) -> String {
        let Self { open, close, padding, between, .. } = self;
        let mark = |text: String| format!("{open}{padding}{text}{padding}{close}");
        let calls = calls.into_iter().enumerate().map(|(count, (name, arguments))| {
            let call = match &self.call {
                Call::Object(key) => {
                    format!(r#"{{"name": {}, "{key}": {arguments}}}"#, Value::from(name))
                }
                Call::Tagged(tags) => tags.write(name, count, arguments),
            };
            if self.is_section || self.is_bare() { call } else { mark(call) }
        });
        let calls = calls.collect::<Vec<_>>().join(between);
        if self.is_section { mark(calls) } else { calls }
    }
}

impl Tags {
    /// The id of a numbered call of the tool `name`, up to the number.
    pub fn id_prefix(name: &str) -> String {
        format!("functions.{name}:")
    }

    /// The tool that a numbered call's `id` names. Models sometimes leave out either end.
    pub(crate) fn name_in(id: &str) -> &str {
        let id = id.strip_prefix("functions.").unwrap_or(id);
        id.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(':').unwrap_or(id)
    }

    /// Whether a tool's name ends where `c` stands.
    pub fn ends_name(&self, c: char) -> bool {
        matches!(c, '\n' | '<') || self.after_name.starts_with(c)
    }

    fn write(&self, name: &str, count: usize, arguments: &Value) -> String {
        let id = if self.is_numbered { &format!("{}{count}", Self::id_prefix(name)) } else { name };
        let arguments = match &self.parameters {
            None => arguments.to_string(),
            Some(tags) => {
                let members = arguments.as_object().into_iter().flatten();
                members.map(|(key, value)| tags.write(key, value)).collect()
            }
        };
        [self.before_name, id, self.after_name, &arguments, self.end].concat()
    }
}

impl ParameterTags {
    /// Whether a key ends where `c` stands.
    pub fn ends_key(&self, c: char) -> bool {
        self.before_value.starts_with(c)
    }

    /// Whether a value stands on lines of its own.
    pub fn is_on_own_lines(&self) -> bool {
        self.after_value.starts_with('\n')
    }

    fn write(&self, key: &str, value: &Value) -> String {
        let (before_value, value) = match value {
            Value::String(text) => (self.before_value, text.clone()),
            json => (self.before_json.unwrap_or(self.before_value), json.to_string()),
        };
        [self.before_key, key, before_value, &value, self.after_value, self.gap].concat()
    }
}
