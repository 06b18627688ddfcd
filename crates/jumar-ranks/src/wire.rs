//! Messages as 32-bit words. What is sent at every step has a plain form; the rest is JSON.

use std::ops::Range;

use bytemuck::cast_slice;
use jumar_graph::{Data, Error, Result, Sequence, Step};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::peers::Audience;

const RUN: u32 = 1;
const COPY: u32 = 2;
const FLOATS: u32 = 0;
const INDICES: u32 = 1;

/// Sent in place of any message, it tells a rank that the job is over.
pub const QUIT: &[u32] = &[];

/// What rank 0 asks of a loaded program.
#[derive(Clone, Copy)]
pub enum Command<'a> {
    Run(Step<'a>, Audience),
    CopyBlocks(&'a [(u32, u32)]),
}

impl Command<'_> {
    /// Only rank 0 samples, so the rows for that are not sent.
    ///
    /// A number beyond 32 bits is cut short here, but rank 0 then refuses the step itself.
    pub fn encode(&self, words: &mut Vec<u32>) {
        let bounds = |range: &Range<usize>| [range.start as u32, range.end as u32];
        words.clear();
        match self {
            Self::Run(step, audience) => {
                words.extend([RUN, step.graph as u32, step.stage as u32, step.audit.into()]);
                words.push((*audience == Audience::All).into());
                put_list(words, step.spans, |words, span| words.extend(bounds(span)));
                put_list(words, step.inputs, |words, input| {
                    let (kind, data) = match *input {
                        Data::Floats(data) => (FLOATS, cast_slice(data)),
                        Data::Indices(data) => (INDICES, data),
                    };
                    words.push(kind);
                    put_run(words, data);
                });
                put_list(words, step.sequences, |words, sequence| {
                    words.extend(bounds(&sequence.positions));
                    put_run(words, sequence.blocks);
                });
            }
            Self::CopyBlocks(copies) => {
                words.push(COPY);
                put_list(words, copies, |words, &(from, to)| words.extend([from, to]));
            }
        }
    }

    /// Decodes `words`, and calls `obey` with the command. `None` if they are not a command.
    pub fn decode<T>(words: &[u32], obey: impl FnOnce(Command) -> T) -> Option<T> {
        let mut reader = Reader(words);
        match reader.word()? {
            RUN => {
                let (graph, stage, audit) = (reader.size()?, reader.size()?, reader.word()? != 0);
                let audience = if reader.word()? != 0 { Audience::All } else { Audience::Leader };
                let spans = &reader.list(Reader::range)?;
                let inputs = &reader.list(|reader| match reader.word()? {
                    FLOATS => Some(Data::Floats(cast_slice(reader.run()?))),
                    _ => Some(Data::Indices(reader.run()?)),
                })?;
                let sequences = &reader.list(|reader| {
                    Some(Sequence { positions: reader.range()?, blocks: reader.run()? })
                })?;
                let step =
                    Step { graph, stage, spans, inputs, sequences, audit, ..Step::default() };
                Some(obey(Command::Run(step, audience)))
            }
            COPY => {
                let copies = reader.list(|reader| Some((reader.word()?, reader.word()?)))?;
                Some(obey(Command::CopyBlocks(&copies)))
            }
            _ => None,
        }
    }
}

fn put_list<T>(words: &mut Vec<u32>, items: &[T], put: impl Fn(&mut Vec<u32>, &T)) {
    words.push(items.len() as u32);
    items.iter().for_each(|item| put(words, item));
}

fn put_run(words: &mut Vec<u32>, run: &[u32]) {
    words.push(run.len() as u32);
    words.extend(run);
}

struct Reader<'a>(&'a [u32]);

impl<'a> Reader<'a> {
    fn word(&mut self) -> Option<u32> {
        self.0.split_off_first().copied()
    }

    fn size(&mut self) -> Option<usize> {
        Some(self.word()? as usize)
    }

    fn range(&mut self) -> Option<Range<usize>> {
        Some(self.size()?..self.size()?)
    }

    fn run(&mut self) -> Option<&'a [u32]> {
        let len = self.size()?;
        self.0.split_off(..len)
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.size()?).map(|_| item(self)).collect()
    }
}

/// JSON, with spaces to fill its last word.
pub fn pack(message: &impl Serialize) -> Vec<u32> {
    let mut bytes = serde_json::to_vec(message).expect("messages are plain data");
    bytes.resize(bytes.len().next_multiple_of(4), b' ');
    bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect()
}

pub fn unpack<T: DeserializeOwned>(words: &[u32]) -> Result<T> {
    serde_json::from_slice(cast_slice(words)).map_err(|_| garbled())
}

pub fn garbled() -> Error {
    Error::at("ranks", "a message makes no sense; all ranks must run the same build of jumar")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_arrives_whole_or_not_at_all() {
        let step = Step {
            graph: 2,
            stage: 3,
            spans: &[4..9, 0..0],
            inputs: &[Data::Floats(&[-0.0, 1.5]), Data::Indices(&[]), Data::Indices(&[7])],
            sequences: &[Sequence { positions: 15..17, blocks: &[1, 0] }],
            audit: true,
            ..Step::default()
        };
        let mut words = Vec::new();
        Command::Run(step, Audience::Leader).encode(&mut words);
        let shown = |command: Command| match command {
            Command::Run(step, audience) => format!("{step:?} {audience:?}"),
            Command::CopyBlocks(copies) => format!("{copies:?}"),
        };
        assert_eq!(Command::decode(&words, shown), Some(format!("{step:?} Leader")));
        assert!((0..words.len()).all(|len| Command::decode(&words[..len], shown).is_none()));
        Command::CopyBlocks(&[(1, 2), (3, 4)]).encode(&mut words);
        assert_eq!(Command::decode(&words, shown).unwrap(), "[(1, 2), (3, 4)]");
    }
}
