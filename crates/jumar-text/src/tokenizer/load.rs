//! Builds the `tokenizers` pipeline from a folder's files.
//!
//! This follows transformers 5 but for one thing. For the byte-level classes transformers swaps the
//! file's pre-tokenizer for the class's own, which loses SmolLM2's rule for digits. The file is
//! what the model was trained with, so here it stands.

use std::panic::catch_unwind;
use std::path::Path;

use tokenizers::decoders::{self, byte_fallback::ByteFallback};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer as Pipeline, TokenizerImpl,
};

use super::config::Config;
use crate::Error;
use crate::files::read_text;

type BpePipeline = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub fn pipeline(path: &Path, config: &Config) -> Result<Pipeline, Error> {
    let json = read_text(path)?.ok_or_else(|| {
        Error::in_file(path, "no such file; a tokenizer's `save_pretrained` writes it")
    })?;
    build(&json, config).map_err(|error| Error::in_file(path, error))
}

fn build(json: &str, config: &Config) -> tokenizers::Result<Pipeline> {
    // The library panics, rather than fails, on a merge longer than every token.
    let mut pipeline =
        catch_unwind(|| parse(json)).map_err(|_| "the merges do not match the vocabulary")??;
    // Left over from training. Here they would silently cut or pad a prompt.
    pipeline.with_truncation(None)?.with_padding(None);
    follow_llama_class(&mut pipeline, config)?;
    add_configured_tokens(&mut pipeline, config)?;
    Ok(pipeline)
}

/// To learn the model's type, the general parser copies the vocabulary into JSON trees first,
/// which takes most of its time and memory. Nearly every model is BPE, so try that directly.
fn parse(json: &str) -> serde_json::Result<Pipeline> {
    serde_json::from_str::<BpePipeline>(json)
        .map(Pipeline::from)
        .or_else(|_| serde_json::from_str(json))
}

/// Files of Llama 2's age put a space after every special token. transformers takes that rule
/// from the config instead, for SentencePiece vocabularies of this class.
fn follow_llama_class(pipeline: &mut Pipeline, config: &Config) -> tokenizers::Result<()> {
    let class = config.tokenizer_class.as_deref();
    if !matches!(class, Some("LlamaTokenizer" | "LlamaTokenizerFast"))
        || !matches!(pipeline.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback)
    {
        return Ok(());
    }
    let scheme = match (config.add_prefix_space, config.legacy) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    pipeline.with_normalizer(None::<NormalizerWrapper>)?;
    let spaces = Metaspace::new('▁', scheme, false);
    let decoders = vec![spaces.clone().into(), ByteFallback::new().into()];
    pipeline.with_pre_tokenizer(Some(spaces));
    pipeline.with_decoder(Some(decoders::sequence::Sequence::new(decoders)));
    Ok(())
}

/// Some checkpoints list added tokens only in the config, or call an ordinary token special there.
fn add_configured_tokens(pipeline: &mut Pipeline, config: &Config) -> tokenizers::Result<()> {
    pipeline.add_tokens(config.added_tokens())?;
    let added = pipeline.get_added_vocabulary().get_vocab();
    let promoted: Vec<_> = config
        .special_spellings()
        // A spelling outside the vocabulary would get an id that the model has never seen.
        .filter(|&it| !added.contains_key(it) && pipeline.token_to_id(it).is_some())
        .map(|spelling| AddedToken::from(spelling, true))
        .collect();
    pipeline.add_special_tokens(promoted)?;
    Ok(())
}

/// The pre-tokenizer for text that follows a token, if it differs from the one for text that
/// opens a prompt: `Metaspace` may add its space only at the very start.
pub fn mid_prompt(pre_tokenizer: &PreTokenizerWrapper) -> Option<PreTokenizerWrapper> {
    match pre_tokenizer {
        PreTokenizerWrapper::Metaspace(it) if it.get_prepend_scheme() == PrependScheme::First => {
            Some(Metaspace::new(it.get_replacement(), PrependScheme::Never, it.get_split()).into())
        }
        PreTokenizerWrapper::Sequence(sequence) => {
            let steps = sequence.as_ref();
            steps.iter().any(|step| mid_prompt(step).is_some()).then(|| {
                let changed = steps.iter().map(|it| mid_prompt(it).unwrap_or_else(|| it.clone()));
                Sequence::new(changed.collect()).into()
            })
        }
        _ => None,
    }
}
