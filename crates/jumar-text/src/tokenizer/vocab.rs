//! A byte-level tokenizer from `vocab.json` and `merges.txt`, which is all that some trainers save.
//!
//! Those files do not say how text is split into words. The tokenizer's class does.

use std::collections::BTreeMap;
use std::path::Path;

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer as Pipeline};

use super::config::{self, Config};
use super::load;
use crate::Error;
use crate::files::{model_type, read_json, read_text};

/// The words into which Qwen's models were trained to see text split.
const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Both classes take this as a special token without being told.
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Gpt2,
    Qwen2,
}

pub fn pipeline(folder: &Path, config: &Config) -> Result<Pipeline, Error> {
    let merges_path = folder.join("merges.txt");
    let vocab: Option<Vocab> = read_json(&folder.join("vocab.json"))?;
    let (Some(mut vocab), Some(merges)) = (vocab, read_text(&merges_path)?) else {
        let problem = "no such file, nor both vocab.json and merges.txt; a tokenizer's \
                       `save_pretrained` writes them";
        return Err(Error::in_file(&folder.join(load::FILE), problem));
    };
    let class = class(folder, config)?;
    let added = added_tokens(folder, config, &vocab)?;
    // An added token keeps its id only if the vocabulary has it. No merge can make one.
    vocab.extend(added.iter().map(|(&id, token)| (token.content.clone(), id)));

    let model = pairs(&merges)
        .and_then(|merges| load::build(|| BPE::builder().vocab_and_merges(vocab, merges).build()))
        .map_err(|error| Error::in_file(&merges_path, error))?;
    assemble(model, class, added, config)
        .map_err(|error| Error::in_file(&folder.join(config::FILE), error))
}

/// The class that the tokenizer's config names, or else the one that goes with the model.
fn class(folder: &Path, config: &Config) -> Result<Class, Error> {
    let model_type = model_type(folder)?;
    match config.class() {
        Some("GPT2Tokenizer") => Ok(Class::Gpt2),
        Some("Qwen2Tokenizer") => Ok(Class::Qwen2),
        None if model_type.is_some_and(|name| name.starts_with("qwen")) => Ok(Class::Qwen2),
        _ => Err(Error::in_file(
            &folder.join(config::FILE),
            "tokenizer_class: without a tokenizer.json, it must be Qwen2Tokenizer or GPT2Tokenizer",
        )),
    }
}

/// The added tokens by id. Older folders list them in a file of their own, without flags.
fn added_tokens(
    folder: &Path,
    config: &Config,
    vocab: &Vocab,
) -> Result<BTreeMap<u32, AddedToken>, Error> {
    let listed: Option<BTreeMap<String, u32>> = read_json(&folder.join("added_tokens.json"))?;
    let end_of_text = vocab.get(END_OF_TEXT).map(|&id| (END_OF_TEXT.to_owned(), id));
    let with_flags = |(spelling, id): (String, u32)| {
        let is_special =
            spelling == END_OF_TEXT || config.special_spellings().any(|it| it == spelling);
        (id, AddedToken::from(spelling, is_special))
    };
    let listed = listed.into_iter().flatten().chain(end_of_text).map(with_flags);
    Ok(listed.chain(config.added_tokens()).collect())
}

fn pairs(merges: &str) -> tokenizers::Result<Merges> {
    let lines = merges.lines().zip(1..);
    let lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    let pair = |(line, number): (&str, usize)| match line.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(format!("line {number} is not two tokens with a space between them").into()),
    };
    lines.map(pair).collect()
}

fn assemble(
    model: BPE,
    class: Class,
    added: BTreeMap<u32, AddedToken>,
    config: &Config,
) -> tokenizers::Result<Pipeline> {
    let mut pipeline = Pipeline::new(model);
    let bytes = ByteLevel::new(config.add_prefix_space == Some(true), false, class == Class::Gpt2);
    pipeline.with_decoder(Some(bytes));
    match class {
        Class::Gpt2 => pipeline.with_pre_tokenizer(Some(bytes)),
        Class::Qwen2 => {
            let pattern = SplitPattern::Regex(QWEN_WORDS.into());
            let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?;
            pipeline.with_normalizer(Some(NFC))?;
            pipeline.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])))
        }
    };
    pipeline.add_tokens(added.into_values())?;
    if class == Class::Gpt2 && config.add_bos_token == Some(true) {
        load::surround_prompts(&mut pipeline, config, [true, false])?;
    }
    Ok(pipeline)
}
