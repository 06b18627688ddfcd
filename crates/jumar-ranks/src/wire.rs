//! Messages between ranks. Each is in postcard's format, padded to whole 32-bit words.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{
    AdapterRows, BlockCopy, BlockTables, Data, Error, LowRank, Result, SequenceRows, Step,
};
use postcard::experimental::serialized_size;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::blocks::Errand;

/// Who needs what is gathered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    All,
    /// No node reads it, so the others would only throw it away. For the logits of a batch on eight
    /// ranks, that would be most of a step's traffic.
    Leader,
}

/// What rank 0 asks of a loaded program.
#[derive(Clone, Copy)]
pub enum Command<'a> {
    Run(Step<'a>, Audience),
    CopyBlocks(&'a [BlockCopy]),
    WriteAdapter(usize, &'a LowRank),
    Blocks(Errand),
}

/// A command that can own its data, as it must once it has arrived.
#[derive(Serialize, Deserialize)]
enum Message<'a> {
    Run {
        graph: usize,
        stage: usize,
        spans: Cow<'a, [Range<usize>]>,
        inputs: Vec<Input<'a>>,
        sequences: Vec<(Range<usize>, Cow<'a, BlockTables>)>,
        adapters: Cow<'a, [AdapterRows]>,
        audit: bool,
        audience: Audience,
    },
    CopyBlocks(Cow<'a, [BlockCopy]>),
    WriteAdapter(usize, Cow<'a, LowRank>),
    Blocks(Errand),
}

#[derive(Serialize, Deserialize)]
enum Input<'a> {
    Floats(Cow<'a, [f32]>),
    Indices(Cow<'a, [u32]>),
}

impl<'a> Command<'a> {
    /// Only rank 0 samples, so the rows for that are not sent.
    pub fn encode(self, words: &mut Vec<u32>) {
        let message = match self {
            Self::Run(step, audience) => {
                let Step {
                    graph,
                    stage,
                    spans,
                    inputs,
                    sequences,
                    adapters,
                    audit,
                    sampling: _,
                    peers: _,
                    exchange: _,
                } = step;
                let input = |data: &Data<'a>| match *data {
                    Data::Floats(data) => Input::Floats(data.into()),
                    Data::Indices(data) => Input::Indices(data.into()),
                };
                let sequence =
                    |it: &SequenceRows<'a>| (it.positions.clone(), Cow::Borrowed(it.tables));
                let (inputs, sequences) =
                    (inputs.iter().map(input).collect(), sequences.iter().map(sequence).collect());
                Message::Run {
                    graph,
                    stage,
                    spans: spans.into(),
                    inputs,
                    sequences,
                    adapters: adapters.into(),
                    audit,
                    audience,
                }
            }
            Self::CopyBlocks(copies) => Message::CopyBlocks(copies.into()),
            Self::WriteAdapter(slot, layer) => Message::WriteAdapter(slot, Cow::Borrowed(layer)),
            Self::Blocks(errand) => Message::Blocks(errand),
        };
        pack_into(&message, words);
    }

    /// Decodes `words`, and calls `obey` with the command.
    pub fn decode<T>(words: &[u32], obey: impl FnOnce(Command) -> T) -> Result<T> {
        Ok(match unpack(words)? {
            Message::Run { graph, stage, spans, inputs, sequences, adapters, audit, audience } => {
                let inputs = inputs.iter().map(|input| match input {
                    Input::Floats(data) => Data::Floats(data),
                    Input::Indices(data) => Data::Indices(data),
                });
                let sequences = (sequences.iter()).map(|(positions, tables)| SequenceRows {
                    positions: positions.clone(),
                    tables,
                });
                let (inputs, sequences) =
                    (&inputs.collect::<Vec<_>>(), &sequences.collect::<Vec<_>>());
                let step = Step {
                    graph,
                    stage,
                    spans: &spans,
                    inputs,
                    sequences,
                    adapters: &adapters,
                    audit,
                    ..Step::default()
                };
                obey(Command::Run(step, audience))
            }
            Message::CopyBlocks(copies) => obey(Command::CopyBlocks(&copies)),
            Message::WriteAdapter(slot, layer) => obey(Command::WriteAdapter(slot, &layer)),
            Message::Blocks(errand) => obey(Command::Blocks(errand)),
        })
    }
}

pub fn pack(message: &impl Serialize) -> Vec<u32> {
    let mut words = Vec::new();
    pack_into(message, &mut words);
    words
}

fn pack_into(message: &impl Serialize, words: &mut Vec<u32>) {
    let bytes = serialized_size(message).expect("messages are plain data");
    words.resize(bytes.div_ceil(4), 0);
    postcard::to_slice(message, cast_slice_mut(words)).expect("its size was just measured");
}

pub fn unpack<T: DeserializeOwned>(words: &[u32]) -> Result<T> {
    postcard::from_bytes(cast_slice(words)).map_err(|_| garbled())
}

pub fn garbled() -> Error {
    Error::at("ranks", "a message makes no sense; all ranks must run the same build of jumar")
}

#[cfg(test)]
mod tests {
    use jumar_graph::{BlockId, CachePool, StateWrite};

    use super::*;

    #[test]
    fn a_step_arrives_whole_or_not_at_all() {
        let (state, state_writes) =
            (Some(BlockId(4)), vec![StateWrite { tokens: 17, slot: BlockId(300) }]);
        let tables = &BlockTables { state, state_writes, ..BlockTables::of([1, 0]) };
        let step = Step {
            graph: 2,
            stage: 3,
            spans: &[4..9, 0..0],
            inputs: &[Data::Floats(&[-0.0, 1.5]), Data::Indices(&[]), Data::Indices(&[7])],
            sequences: &[SequenceRows { positions: 15..17, tables }],
            adapters: &[AdapterRows { slot: 1, dim: 0, rows: 2..4 }],
            audit: true,
            ..Step::default()
        };
        let mut words = Vec::new();
        Command::Run(step, Audience::Leader).encode(&mut words);
        let shown = |command: Command| match command {
            Command::Run(step, audience) => format!("{step:?} {audience:?}"),
            Command::CopyBlocks(copies) => format!("{copies:?}"),
            Command::WriteAdapter(slot, layer) => format!("{slot} {layer:?}"),
            Command::Blocks(errand) => format!("{errand:?}"),
        };
        assert_eq!(Command::decode(&words, shown), Ok(format!("{step:?} Leader")));
        assert!((0..words.len()).all(|len| Command::decode(&words[..len], shown).is_err()));
        let copies = &[BlockCopy { pool: CachePool::Window, from: BlockId(1), to: BlockId(2) }];
        Command::CopyBlocks(copies).encode(&mut words);
        assert_eq!(Command::decode(&words, shown), Ok(format!("{copies:?}")));
    }
}
