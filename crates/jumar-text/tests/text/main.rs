//! One test binary, so that it links once and each real tokenizer loads once.

mod calls;
mod formats;
mod history;
mod loading;
mod models;
mod reasoning;
mod reference;
mod replies;
mod special_tokens;
mod stream;
mod template;
