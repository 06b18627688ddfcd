//! One module for each command.

pub mod doctor;
pub mod plan;
pub mod quantize;
pub mod run;
pub mod serve;
