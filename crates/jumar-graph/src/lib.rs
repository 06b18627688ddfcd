//! The op graph that models build and backends run. Internal to jumar.
//!
//! A model describes itself once through a [`Builder`], over symbolic row counts and without
//! touching a weight. A [`Backend`] compiles the resulting [`Graph`]s, says how much memory they
//! need, and only then reads the [`Checkpoint`]. What each [`Op`] means is defined by
//! [`reference`](mod@reference), and [`conformance`] holds any backend to it.

mod adapters;
mod backend;
mod balancing;
mod builder;
mod cache;
mod checkpoint;
mod collective;
pub mod conformance;
mod error;
mod exchange;
mod graph;
mod ids;
mod int4;
mod mesh;
mod op;
mod pipeline;
pub mod planner;
mod profile;
mod quantize;
pub mod reference;
mod sampling;
mod setting;
mod shape;
mod share;
mod split;
mod spread;
mod step;

pub use adapters::{AdaptedLayer, AdapterRows, AdapterSlots, LowRank};
pub use backend::{Backend, Compiled, DeviceFootprint, Footprint, Program};
pub use balancing::{Balancing, ExpertLoad, LayerLoad, Phase, Rebalancing, SharedLoad};
pub use builder::{Builder, DeltaInputs, Mixture, Projection, Qkv, Scope};
pub use cache::{BlockCopy, BlockTables, ByPool, Cache, CachePool, StateWrite};
pub use checkpoint::{
    Affine, Checkpoint, Encoding, Float, KeySizes, KvFormat, KvScales, LatentScales, NormWeights,
    StaticInput,
};
pub use collective::{Collective, Workers};
pub use error::{Advice, Error, ErrorKind};
pub use exchange::{Buffers, Dispatch, Exchange, ExpertLayout};
pub use graph::{AttentionBounds, Graph, Node};
pub use ids::{BlockId, TokenId};
pub use int4::Int4;
pub use mesh::{Axis, Mesh, Share};
pub use op::{
    Activation, Attention, Deal, DeltaHeads, DeltaRule, Exchanged, Expert, Experts, Heads, Indexer,
    Interleave, KvLayer, LatentAttention, LatentInputs, Matrix, Neighbours, Norm, NormKind, Op,
    Parameter, Redistribution, Routing, Scatter, SigmoidRouting, View,
};
pub use pipeline::{Cut, Partition, Segment};
pub use profile::{Profile, Work};
pub use quantize::{Bits, Rounded};
pub use sampling::{Sampled, SamplingParams, SamplingRow};
pub use setting::Setting;
pub use shape::{Dim, Extent, Kind, Rows, Shape, Value};
pub use step::{Data, SequenceRows, Step};

/// What a caught panic said.
pub fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked")
}

/// The result of building, loading or running a graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;
