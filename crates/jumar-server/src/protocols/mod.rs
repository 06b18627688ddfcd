//! The protocols. Each parses its bodies into the engine's one request type, and writes its replies
//! as a view of the answers, by implementing [`Protocol`](crate::reply::Protocol).

mod mindie;
mod openai;
mod tgi;
mod triton;
mod vllm;

// What several protocols share.
mod details;
mod fields;
mod parameters;
mod prompt;
mod token_lists;

pub use self::openai::parse_both_ways;
use crate::dialect::Conventions;
use crate::openapi::Routes;

pub fn routes(conventions: &Conventions) -> Routes {
    openai::routes().merge(tgi::routes(conventions)).merge(triton::routes()).merge(mindie::routes())
}
