//! Builds the `tokenizers` pipeline from a folder's files.
//!
//! This follows transformers 5 but for two things. For the byte-level classes transformers swaps the
//! file's pre-tokenizer for the class's own, which loses SmolLM2's rule for digits. The file is
//! what the model was trained with, so here it stands. And transformers 5 ignores `add_bos_token`,
//! on which R1-Distill's published files rely, so that is read as transformers 4 reads it.

use std::panic::{UnwindSafe, catch_unwind};
use std::path::Path;

use tokenizers::decoders::{self, byte_fallback::ByteFallback};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{
    AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Tokenizer as Pipeline, TokenizerImpl,
};

use super::config::Config;
use crate::Error;
use crate::files::read_text;

const LLAMA_CLASS: &str = "LlamaTokenizer";

type BpePipeline = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

pub const FILE: &str = "tokenizer.json";

/// The pipeline in the folder's `tokenizer.json`, if it has one.
pub fn from_json(folder: &Path) -> Result<Option<Pipeline>, Error> {
    let path = folder.join(FILE);
    let pipeline = read_text(&path)?.map(|json| build(|| Ok(parse(&json)?)));
    pipeline.transpose().map_err(|error| Error::in_file(&path, error))
}

/// Runs a builder of the library's. It panics, rather than fails, on a merge longer than every token.
pub fn build<T>(
    builder: impl FnOnce() -> tokenizers::Result<T> + UnwindSafe,
) -> tokenizers::Result<T> {
    catch_unwind(builder).map_err(|_| "the merges do not match the vocabulary")?
}

/// Applies what `tokenizer_config.json` says.
pub fn configure(pipeline: &mut Pipeline, config: &Config) -> tokenizers::Result<()> {
    // Left over from training. Here they would silently cut or pad a prompt.
    pipeline.with_truncation(None)?.with_padding(None);
    follow_llama_class(pipeline, config)?;
    add_configured_tokens(pipeline, config)?;
    if let (Some(LLAMA_CLASS), Some(bos)) = (config.class(), config.add_bos_token) {
        surround_prompts(pipeline, config, [bos, config.add_eos_token == Some(true)])?;
    }
    Ok(())
}

/// Has raw prompts begin with a BOS and end with an EOS, or not, whatever the files said before.
pub fn surround_prompts(
    pipeline: &mut Pipeline,
    config: &Config,
    [bos, eos]: [bool; 2],
) -> tokenizers::Result<()> {
    let token = |name: &str| {
        let spelling = config.named_token(name).unwrap_or_default();
        let id = pipeline.token_to_id(spelling).ok_or_else(|| {
            format!("add_{name} is true, but {name} names no token of the vocabulary")
        })?;
        SpecialToken::new(name.into(), vec![id], vec![spelling.into()])
    };
    let (before, after) = (bos.then_some("bos_token"), eos.then_some("eos_token"));
    let tokens: Vec<_> = before.into_iter().chain(after).map(token).collect::<Result<_, _>>()?;
    let layout: Vec<_> = before.into_iter().chain(["$A"]).chain(after).collect();
    let processor =
        TemplateProcessing::builder().try_single(layout)?.special_tokens(tokens).build()?;
    pipeline.with_post_processor(Some(processor));
    Ok(())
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
    if config.class() != Some(LLAMA_CLASS)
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
    pipeline.add_tokens(config.added_tokens().map(|(_, token)| token))?;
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
