//! The arithmetic, written once over [`Simd`](crate::simd::Simd).

pub mod attention;
mod compressed;
mod division;
pub mod entries;
mod epilogue;
pub mod experts;
pub mod heads;
pub mod indexer;
pub mod input;
pub mod kv;
pub mod kv_format;
pub mod lora;
pub mod matmul;
pub mod nibbles;
pub mod panels;
pub mod recurrent;
pub mod routing;
pub mod rows;
pub mod sample;
pub mod segments;
pub mod staging;
mod stripes;
mod tile;
