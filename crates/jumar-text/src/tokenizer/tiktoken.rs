//! Kimi's tokenizer, from its `tiktoken.model`.
//!
//! That file lists tokens in base64, each with its rank, and has no merges. tiktoken joins the two
//! neighbours that make the token of the lowest rank, so each way to cut a token in two is a merge.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer as Pipeline};

use super::config::Config;
use super::spelling::byte_level_byte;
use crate::Error;
use crate::files::read_text;

const FILE: &str = "tiktoken.model";
/// The ids that follow the file's. The config names some, and the rest are reserved.
const ADDED_TOKENS: u32 = 256;

/// The words into which Kimi was trained to see text split. Chinese stays apart from other letters.
fn words() -> String {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let suffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let others = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!(r"\p{{Han}}+|{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}|{others}")
}

pub fn pipeline(folder: &Path, config: &Config) -> Result<Pipeline, Error> {
    let path = folder.join(FILE);
    let text = read_text(&path)?.ok_or_else(|| Error::in_file(&path, "no such file"))?;
    let pipeline = vocabulary(&text).and_then(|vocab| assemble(vocab, config));
    pipeline.map_err(|error| Error::in_file(&path, error))
}

/// The file's tokens, spelled as in any byte-level vocabulary.
fn vocabulary(text: &str) -> tokenizers::Result<Vocab> {
    let alphabet = ByteLevel::alphabet().into_iter();
    let letters: HashMap<u8, char> =
        alphabet.filter_map(|c| Some((byte_level_byte(c)?, c))).collect();
    let entry = |line: &str| {
        let (token, rank) = line.split_once(' ')?;
        let bytes = BASE64_STANDARD.decode(token).ok()?;
        Some((bytes.iter().map(|byte| letters[byte]).collect(), rank.parse().ok()?))
    };
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.is_empty());
    let malformed = |number: u32| format!("line {number} is not a token in base64 and its rank");
    let entries = lines.map(|(line, number)| entry(line).ok_or_else(|| malformed(number)));
    let vocab: Vocab = entries.collect::<Result<_, _>>()?;
    // A byte without a token would be dropped from prompts in silence.
    match letters.values().all(|letter| vocab.contains_key(&letter.to_string())) {
        true => Ok(vocab),
        false => Err("it lacks the token of a single byte".into()),
    }
}

fn merges(vocab: &Vocab) -> Merges {
    let mut merges = Vec::new();
    for (token, rank) in vocab {
        let cuts = token.char_indices().skip(1).map(|(place, _)| token.split_at(place));
        let cuts =
            cuts.filter(|&(left, right)| vocab.contains_key(left) && vocab.contains_key(right));
        merges.extend(cuts.map(|(left, right)| (rank, vocab[left], left, right)));
    }
    merges.sort_unstable();
    merges.into_iter().map(|(.., left, right)| (left.into(), right.into())).collect()
}

fn assemble(mut vocab: Vocab, config: &Config) -> tokenizers::Result<Pipeline> {
    let (merges, first) = (merges(&vocab), u32::try_from(vocab.len())?);
    let reserved = |id| (id, AddedToken::from(format!("<|reserved_token_{id}|>"), true));
    let added: BTreeMap<_, _> =
        (first..first + ADDED_TOKENS).map(reserved).chain(config.added_tokens()).collect();
    // An added token keeps its id only if the vocabulary has it.
    vocab.extend(added.iter().map(|(&id, token)| (token.content.clone(), id)));

    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()?;
    let words = Split::new(SplitPattern::Regex(words()), SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::new(false, false, false);
    let mut pipeline = Pipeline::new(model);
    pipeline.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    pipeline.with_decoder(Some(bytes));
    pipeline.add_tokens(added.into_values())?;
    Ok(pipeline)
}
