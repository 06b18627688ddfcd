//! Streams the weights to the device in their final layout, so that it never holds a second copy.
//!
//! A few threads read, convert and pack pieces, and the caller's thread sends them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};

use bytemuck::cast_slice;
use jumar_graph::{Checkpoint, Error, Matrix, Parameter, Result};

use super::convert::{Converter, RowTerms};
use super::{Catalogue, Coefficients, Linear, Part, Table};
use crate::device::Type;
use crate::half::Half;

/// The most in a piece of a matrix, unless its rows are very wide.
pub const PIECE_BYTES: usize = 8 << 20;
/// NZ cuts a matrix into strips of this many bytes, and holds each strip's rows together.
const STRIP_BYTES: usize = 32;

/// Bytes for the allocation, as runs of `run` that begin `pitch` apart.
pub struct Piece {
    pub bytes: Vec<u8>,
    pub start: usize,
    pub run: usize,
    pub pitch: usize,
}

enum Message {
    Piece(Piece),
    /// The linear layer of this number has a bias.
    Bias(usize),
    Failed(Error),
}

/// More readers than this would only wait for the bus.
fn readers(threads: usize) -> usize {
    threads.clamp(1, 4)
}

/// Each reader has a piece as it is stored, which may be twice the size, as it is converted and as
/// it is packed, and one more is being sent. It also has `scales`, the most that a layer's take.
pub fn loading_bytes(threads: usize, scales: usize) -> usize {
    (4 * readers(threads) + 1) * PIECE_BYTES + readers(threads) * scales
}

impl Linear {
    /// The memory that one member's scales and offsets take on the host while it is read.
    pub fn scale_bytes(&self) -> usize {
        // They are an f32 and an f64, and then the bytes that are sent.
        20 * self.shape(Part::Scale).1.iter().product::<usize>()
    }
}

impl Catalogue {
    /// Gives `send` all that goes in the allocation.
    pub fn load(
        &mut self,
        checkpoint: &dyn Checkpoint,
        (half, threads): (Half, usize),
        send: &mut dyn FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        for (vector, bytes) in &self.constants {
            send(Piece::whole(bytes.clone(), vector.bytes.start))?;
        }
        for Coefficients { parameter, columns, convert, vector } in &self.coefficients {
            let mut numbers = vec![0.0; parameter.width * columns.padded()];
            for (at, value) in checkpoint.read_parameter(parameter)?.into_iter().enumerate() {
                let (column, row) = (at / parameter.width, at % parameter.width);
                numbers[row * columns.padded() + columns.place(column)] = convert(value).into();
            }
            send(Piece::whole(encode(vector.ty, numbers.into_iter()), vector.bytes.start))?;
        }
        for gains in &mut self.norms {
            let read = checkpoint.read_norm(&gains.norm)?;
            gains.has_bias = read.bias.iter().any(|&x| x != 0.0);
            let factors =
                [(&gains.gain, read.gain, gains.density().sqrt()), (&gains.bias, read.bias, 1.0)];
            for (vector, values, factor) in factors {
                let bits: Vec<_> = values.iter().map(|x| half.bits(x * factor)).collect();
                let mut padded = vec![0; gains.columns.padded()];
                gains.columns.spread(1, &bits, &mut padded);
                send(Piece::whole(cast_slice(&padded).to_vec(), vector.bytes.start))?;
            }
        }
        for number in self.load_linears(checkpoint, threads, send)? {
            self.linears[number].has_bias = true;
        }
        Ok(())
    }

    pub fn read_tables(&self, checkpoint: &dyn Checkpoint) -> Result<HashMap<Matrix, Table>> {
        let read = |matrix: &Matrix| Ok((matrix.clone(), Table::read(checkpoint, matrix)?));
        self.tables.keys().map(read).collect()
    }

    pub fn read_host_parameters(
        &self,
        checkpoint: &dyn Checkpoint,
    ) -> Result<HashMap<Parameter, Vec<f32>>> {
        let read = |it: &Parameter| Ok((it.clone(), checkpoint.read_parameter(it)?));
        self.host_parameters.iter().map(read).collect()
    }

    /// Returns the numbers of those that have a bias.
    fn load_linears(
        &self,
        checkpoint: &dyn Checkpoint,
        threads: usize,
        send: &mut dyn FnMut(Piece) -> Result<()>,
    ) -> Result<Vec<usize>> {
        let (next, (sender, messages)) = (&AtomicUsize::new(0), mpsc::sync_channel(0));
        let read = move |sender: SyncSender<Message>| loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(linear) = self.linears.get(number) else { break };
            for member in 0..linear.members.len() {
                match read_member(checkpoint, linear, member, &sender) {
                    Ok(false) => {}
                    Ok(true) => _ = sender.send(Message::Bias(number)),
                    Err(error) => {
                        _ = sender.send(Message::Failed(error));
                        return;
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            for sender in vec![sender; readers(threads)] {
                scope.spawn(move || read(sender));
            }
            // An early return drops the receiver, which ends the readers.
            let mut biased = Vec::new();
            for message in messages {
                match message {
                    Message::Piece(piece) => send(piece)?,
                    Message::Bias(number) => biased.push(number),
                    Message::Failed(error) => return Err(error),
                }
            }
            Ok(biased)
        })
    }
}

/// Sends every part of one member, and says whether it has a bias.
fn read_member(
    checkpoint: &dyn Checkpoint,
    linear: &Linear,
    member: usize,
    sender: &SyncSender<Message>,
) -> Result<bool> {
    let send = |piece| {
        let stopped = |_| Error::at(&linear.members[member][0].path, "loading has stopped");
        sender.send(Message::Piece(piece)).map_err(stopped)
    };
    let send_numbers = |part: Part, numbers: &mut dyn Iterator<Item = f64>| {
        let (ty, shape) = linear.shape(part);
        let bytes = encode(ty, numbers.take(shape.iter().product()));
        let start = linear.span(part, member..member + 1).start;
        if bytes.is_empty() { Ok(()) } else { send(Piece::whole(bytes, start)) }
    };
    let ((ty, [width, elements]), outputs) = (linear.shape(Part::Weight), linear.outputs);
    // Four-bit weights have a byte each until their piece is whole.
    let (is_packed, size) = (elements < linear.inputs.padded(), ty.bytes());
    let size = if is_packed { 1 } else { size };
    let row_bytes = size * linear.inputs.padded();
    let groups = linear.shape(Part::Scale).1.iter().product::<usize>() / width;
    let (mut bias, mut scale) = (vec![0f32; width], vec![0f32; width * groups]);
    let mut offset = vec![0f64; width * groups];

    for (matrix, first) in linear.members[member].iter().zip((0..).step_by(outputs.padded())) {
        let mut converter = Converter::new(checkpoint, matrix, linear)?;
        let stored_row = matrix.inputs() * converter.encoding.bytes();
        // Pieces are whole tiles of rows, because a copy must start at a multiple of 64 bytes.
        let each = (PIECE_BYTES / row_bytes / 16).max(1) * 16;
        for start in (0..outputs.padded()).step_by(each) {
            let padded = start..outputs.padded().min(start + each);
            let rows = outputs.within(padded.clone());
            let (mut stored, mut piece) =
                (vec![0; rows.len() * stored_row], vec![0; padded.len() * row_bytes]);
            checkpoint.read_rows(matrix, rows.clone(), &mut stored)?;
            for (row, stored) in rows.zip(stored.chunks(stored_row)) {
                let (place, at) = (outputs.place(row), first + outputs.place(row));
                let terms = RowTerms {
                    bias: &mut bias[at],
                    scale: &mut scale[at * groups..][..groups],
                    offset: &mut offset[at * groups..][..groups],
                };
                let out = &mut piece[(place - start) * row_bytes..][..row_bytes];
                linear.inputs.spread(size, converter.row(row, stored, terms)?, out);
            }
            if is_packed {
                piece =
                    piece.as_chunks().0.iter().map(|[low, high]| low & 15 | high << 4).collect();
            }
            send(Piece::of_rows(linear, member, first + padded.start..first + padded.end, piece))?;
        }
        if linear.kernel.is_static() && first == 0 {
            let (scale, offset) = converter.input();
            send_numbers(Part::InputScale, &mut [scale.into()].into_iter())?;
            send_numbers(Part::InputOffset, &mut [offset.into()].into_iter())?;
        }
    }
    send_numbers(Part::Bias, &mut bias.iter().map(|&x| x.into()))?;
    send_numbers(Part::Scale, &mut scale.iter().map(|&x| x.into()))?;
    send_numbers(Part::Offset, &mut offset.into_iter())?;
    Ok(bias.iter().any(|&x| x != 0.0))
}

fn encode(ty: Type, numbers: impl Iterator<Item = f64>) -> Vec<u8> {
    let bits = |number: f64| -> u64 {
        match ty {
            Type::Half(half) => half.bits(number as f32).into(),
            // The only i64 weights are scales, whose low half is an f32.
            Type::F32 | Type::I64 => (number as f32).to_bits().into(),
            Type::I8 | Type::I32 => (number.round() as i32).cast_unsigned().into(),
        }
    };
    numbers.flat_map(|number| bits(number).to_le_bytes().into_iter().take(ty.bytes())).collect()
}

impl Piece {
    fn whole(bytes: Vec<u8>, start: usize) -> Self {
        Self { run: bytes.len(), pitch: bytes.len(), bytes, start }
    }

    /// These `rows` of a member's weight, from their `bytes` in row order.
    pub(super) fn of_rows(
        linear: &Linear,
        member: usize,
        rows: Range<usize>,
        bytes: Vec<u8>,
    ) -> Self {
        let start = linear.span(Part::Weight, member..member + 1).start;
        let (row_bytes, run) = (bytes.len() / rows.len(), rows.len() * STRIP_BYTES);
        if !linear.is_nz {
            return Self::whole(bytes, start + rows.start * row_bytes);
        }
        let mut packed = vec![0; bytes.len()];
        let (from, to) = (bytes.as_chunks::<STRIP_BYTES>().0, packed.as_chunks_mut().0);
        for (row, strips) in from.chunks(row_bytes / STRIP_BYTES).enumerate() {
            to[row..].iter_mut().step_by(rows.len()).zip(strips).for_each(|(to, from)| *to = *from);
        }
        let (start, pitch) = (start + rows.start * STRIP_BYTES, linear.width() * STRIP_BYTES);
        Self { bytes: packed, start, run, pitch }
    }
}
