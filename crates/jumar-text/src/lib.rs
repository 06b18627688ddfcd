//! Tokenizer, chat template, incremental decoding and stop strings.
