//! Finds a model's chat template among the files that have held one over the years.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Error;
use crate::files::{model_type, read_json, read_text};
use crate::tokenizer::config;

pub struct Source {
    pub text: String,
    pub path: Option<PathBuf>,
}

pub struct Sources {
    pub default: Source,
    /// A few models have a second template for chats with tools.
    pub tool_use: Option<Source>,
}

impl From<Source> for Sources {
    fn from(default: Source) -> Self {
        Self { default, tool_use: None }
    }
}

/// The operator's template. No template is without a tag, so what has none is meant as a path.
pub fn given(text_or_path: &str) -> Result<Source, Error> {
    let path = Path::new(text_or_path);
    if ["{{", "{%"].iter().any(|tag| text_or_path.contains(tag)) && !path.is_file() {
        return Ok(Source { text: text_or_path.into(), path: None });
    }
    let missing = || Error::in_file(path, "no such file, and no chat template either");
    if path.extension().is_some_and(|extension| extension == "json") {
        return in_json(path)?.map(|sources| sources.default).ok_or_else(missing);
    }
    in_own_file(path.into())?.ok_or_else(missing)
}

/// The order is transformers': a processor's files, then the tokenizer's.
pub fn find(folder: &Path) -> Result<Option<Sources>, Error> {
    for name in ["processor_config.json", "chat_template.json"] {
        if let Some(sources) = in_json(&folder.join(name))? {
            return Ok(Some(sources));
        }
    }
    if let Some(default) = in_own_file(folder.join("chat_template.jinja"))? {
        let tool_use = in_own_file(folder.join("additional_chat_templates/tool_use.jinja"))?;
        return Ok(Some(Sources { default, tool_use }));
    }
    if let Some(sources) = in_json(&folder.join(config::FILE))? {
        return Ok(Some(sources));
    }
    // DeepSeek V3.2 is published with a Python encoder in place of a template.
    let built_in = || Source { text: include_str!("deepseek_v32.jinja").into(), path: None }.into();
    Ok((model_type(folder)?.as_deref() == Some("deepseek_v32")).then(built_in))
}

fn in_own_file(path: PathBuf) -> Result<Option<Source>, Error> {
    Ok(read_text(&path)?.map(|text| Source { text, path: Some(path) }))
}

#[derive(Deserialize)]
struct File {
    chat_template: Option<Field>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named templates")]
enum Field {
    One(String),
    Several(Vec<Named>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

fn in_json(path: &Path) -> Result<Option<Sources>, Error> {
    let source = |text| Source { text, path: Some(path.to_owned()) };
    match read_json::<File>(path)?.and_then(|file| file.chat_template) {
        None => Ok(None),
        Some(Field::One(text)) => Ok(Some(source(text).into())),
        Some(Field::Several(all)) => {
            let named =
                |name| all.iter().find(|it| it.name == name).map(|it| source(it.template.clone()));
            let default = named("default")
                .ok_or_else(|| Error::in_file(path, "chat_template: none is named `default`"))?;
            Ok(Some(Sources { default, tool_use: named("tool_use") }))
        }
    }
}
