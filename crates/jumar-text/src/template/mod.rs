//! A chat to a prompt, by the model's own Jinja template.

mod jinja;
mod python;
mod shield;
mod source;
mod variables;

use std::path::Path;

use minijinja::{Value, context};

use self::jinja::{Jinja, describe};
use self::shield::{CUT, Shield};
use self::source::Source;
use self::variables::{Dialect, Variables};
use crate::tokenizer::config::Config;
use crate::{Chat, Ending, Error, Piece, Tokenizer};

/// A model's chat template.
pub struct ChatTemplate {
    default: Template,
    tool_use: Option<Template>,
}

impl ChatTemplate {
    /// Loads the template that transformers would, or `None` if the model has none.
    pub fn open(folder: &Path) -> Result<Option<Self>, Error> {
        let Some(sources) = source::find(folder)? else { return Ok(None) };
        let config = Config::open(folder)?;
        let compile = |Source { text, path }| {
            Template::compile(&text, &config).map_err(|error| Error::in_file(&path, error))
        };
        Ok(Some(Self {
            default: compile(sources.default)?,
            tool_use: sources.tool_use.map(compile).transpose()?,
        }))
    }

    /// Compiles a template to use in place of the model's. `folder` gives `bos_token` and its like.
    pub fn from_source(source: &str, folder: &Path) -> Result<Self, Error> {
        Ok(Self { default: Template::compile(source, &Config::open(folder)?)?, tool_use: None })
    }

    /// Renders a prompt for [`Tokenizer::encode_pieces`].
    ///
    /// Each [`Piece::Token`] is the template's own. Whatever the client sent stays in a
    /// [`Piece::Text`], even if it spells a special token.
    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<Piece>, Error> {
        let for_tools = self.tool_use.as_ref().filter(|_| !chat.tools.is_empty());
        let template = for_tools.unwrap_or(&self.default);
        let specials = tokenizer.specials();

        // The first rendering is faithful, but the template may have built a spelling from harmless
        // fragments, by joining two parts or deleting a word. That cannot happen in the second, so
        // if their tokens differ it is the one to trust.
        let faithful = template.render(chat, Shield::Spellings(specials))?;
        let strict = template.render(chat, Shield::Delimiters(specials))?;
        let tokens = |text| specials.find(text).map(|(_, id)| id);
        let rendered = if tokens(&faithful).eq(tokens(&strict)) { &faithful } else { &strict };
        Ok(shield::pieces(rendered, specials))
    }
}

struct Template {
    jinja: Jinja,
    dialect: Dialect,
    named_tokens: Vec<(String, Value)>,
}

impl Template {
    fn compile(source: &str, config: &Config) -> Result<Self, Error> {
        let jinja = Jinja::compile(source).map_err(|error| Error::new(describe(&error)))?;
        let named_tokens: Vec<_> =
            config.named_tokens().map(|(name, token)| (name.to_owned(), token.into())).collect();

        // Given a string, a template that wants parts loops over its characters and silently
        // prints nothing. Only trying it tells.
        const PROBE: &str = "c0ffee";
        let shows = |content: Value| {
            let messages = vec![context! { role => "user", content }];
            let tokens = Value::from_iter(named_tokens.clone());
            let variables = context! { messages, tools => (), ..tokens };
            jinja.render(variables).is_ok_and(|text| text.contains(PROBE))
        };
        let dialect = Dialect {
            needs_parts: !shows(PROBE.into())
                && shows(vec![context! { type => "text", text => PROBE }].into()),
            // Trying does not tell here: many templates print any role that they are given.
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
        };
        Ok(Self { jinja, dialect, named_tokens })
    }

    fn render(&self, chat: &Chat, shield: Shield) -> Result<String, Error> {
        let variables = Variables { dialect: self.dialect, shield }.of(chat);
        let rendered = self
            .jinja
            .render(self.named_tokens.iter().cloned().chain(variables).collect())
            .map_err(|error| Error::new(shield::restore(&describe(&error))))?;
        if chat.ending != Ending::ContinueFinalMessage {
            return Ok(rendered);
        }
        match rendered.rsplit_once(CUT) {
            Some((open, rest)) if rest.starts_with(' ') => Ok(open.to_owned()),
            // The template trims its messages, and would have trimmed this one but for the mark.
            Some((open, _)) => Ok(open.trim_end().to_owned()),
            None => Err(Error::new(
                "continue_final_message: the last message has no text that the chat template shows",
            )),
        }
    }
}
