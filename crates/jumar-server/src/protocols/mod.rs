//! The protocols. Each parses its bodies into the engine's one request type, and writes its replies
//! as a view of the answers, by implementing [`Protocol`](crate::reply::Protocol).

mod anthropic;
mod mindie;
mod openai;
mod pooling;
mod responses;
mod tgi;
mod triton;
mod vllm;

// What several protocols share.
mod details;
mod fields;
mod parameters;
mod prompt;
mod token_lists;
mod toolbox;
mod transcript;

pub use self::fields::TransferParams;
pub use self::openai::parse_both_ways;
pub use self::pooling::tei;
use crate::dialect::Conventions;
use crate::openapi::Routes;

pub fn routes(conventions: &Conventions) -> Routes {
    let all = [
        openai::routes(),
        responses::routes(),
        anthropic::routes(),
        tgi::routes(conventions),
        triton::routes(),
        mindie::routes(),
        pooling::routes(),
    ];
    all.into_iter().fold(Routes::new(), Routes::merge)
}
