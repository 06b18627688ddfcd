//! Moves norms and RoPE into the instructions that read them, so that a dense layer is six jobs.

use super::instruction::{Instruction, Slot, Turned};
use crate::weights::Catalogue;

/// `outputs` are read after the instructions have run.
pub fn fuse(stages: &mut [Vec<Instruction>], outputs: &[Slot], catalogue: &Catalogue) {
    let mut readers = Vec::new();
    let read = stages.iter().flatten().flat_map(|instruction| instruction.slots().0);
    for slot in read.chain(outputs.iter().copied()) {
        readers.resize(readers.len().max(slot.buffer + 1), 0);
        readers[slot.buffer] += 1;
    }
    for stage in stages {
        for at in 0..stage.len() {
            let (code, rest) = stage.split_at_mut(at);
            let mut earlier = Earlier { code, readers: &readers, catalogue };
            match &mut rest[0] {
                // Adapters read the input before it is staged, so it must be there.
                Instruction::MatMul(products) if !products.is_adapted() => {
                    products.norm = earlier.norm(&mut products.x, |_| true);
                }
                Instruction::PagedAttention { q, k, attention, .. } => {
                    earlier.turn(q, attention.heads.size);
                    earlier.turn(k, attention.heads.size);
                }
                _ => {}
            }
        }
    }
}

/// The instructions of a stage before the one that takes over their work.
struct Earlier<'a> {
    code: &'a mut [Instruction],
    /// How often each buffer is read.
    readers: &'a [usize],
    catalogue: &'a Catalogue,
}

impl Earlier<'_> {
    /// Takes the norm that makes `slot`, if it `fits` its width, and makes `slot` its input.
    fn norm(&mut self, slot: &mut Slot, fits: impl Fn(usize) -> bool) -> Option<usize> {
        let catalogue = self.catalogue;
        self.take(slot, |instruction| match *instruction {
            Instruction::Norm { x, norm, out } if fits(catalogue.norm_width(norm)) => {
                Some((x, norm, out))
            }
            _ => None,
        })
    }

    /// Takes the RoPE of heads of this `size`, and their norm.
    fn turn(&mut self, heads: &mut Turned, size: usize) {
        heads.angles = self.take(&mut heads.x, |instruction| match *instruction {
            Instruction::Rope { x, angles, head, out } if head == size => Some((x, angles, out)),
            _ => None,
        });
        heads.norm = self.norm(&mut heads.x, |width| width == size);
    }

    /// `parts` gives the input, the operand and the result of an instruction of the wanted kind.
    fn take<T>(
        &mut self,
        slot: &mut Slot,
        parts: impl Fn(&Instruction) -> Option<(Slot, T, Slot)>,
    ) -> Option<T> {
        if self.readers[slot.buffer] != 1 {
            return None;
        }
        let (author, (x, operand, _)) = self.code.iter_mut().rev().find_map(|instruction| {
            parts(instruction).filter(|parts| parts.2 == *slot).map(|parts| (instruction, parts))
        })?;
        *author = Instruction::AuditOnly(Box::new(author.clone()));
        *slot = x;
        Some(operand)
    }
}
