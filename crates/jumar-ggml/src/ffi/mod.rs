//! Every call into ggml, behind safe functions.
//!
//! All of ggml's objects are opaque handles here, and ops are made by calling their constructors.
//! So nothing depends on the layout of a struct or the number of an op, which change between
//! versions. ggml checks shapes and bounds as a graph is made, and aborts if one is wrong. It does
//! not check row numbers, which are data: those come only from steps that have been checked.

#![expect(unsafe_code, reason = "foreign calls")]

mod api;
mod device;
mod emit;
mod fatal;
mod library;
mod session;

pub use device::{Device, Kind};
pub use emit::{Refusal, Runnable};
pub use library::Library;
pub use session::{Session, Weight};
