//! Runs language and vision-language models on the CPU, with the engine of the jumar server.
//!
//! ```no_run
//! use jumar::{Message, Model, Request};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let request = Request::chat([Message::user("What is the capital of France?")]).max_tokens(50);
//! println!("{}", model.generate(request.clone())?.text);
//!
//! for piece in model.stream(request)? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), jumar::Error>(())
//! ```

// These macros panic when the output is full or closed. Those of `output` do not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod accuracy;
mod api;
mod commands;
mod companions;
mod device;
mod http;
mod json_lines;
mod launch;
mod log;
mod model;
mod output;
mod pace;
mod process;
mod ranks;
mod remedies;
mod speculation;
mod tradeoff;

pub use crate::api::{Error, Finish, Message, Model, Options, Piece, Reply, Request, Stream};
#[doc(hidden)]
pub use crate::commands::command_line;
