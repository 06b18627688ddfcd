//! An inference server for language and vision-language models.

mod accuracy;
mod commands;
mod device;
mod flags;
mod launch;
mod process;
mod ranks;
mod remedies;
mod settings;

#[doc(hidden)]
pub use crate::commands::command_line;
