//! Compresses a matrix as it is read.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use jumar_graph::Result;

use super::{GROUP, LINE, Line, PANELS, header_lines, index_lines, rounds};
use crate::kernels::panels::{self, Layout};
use crate::kernels::stripes::Stripes;
use crate::simd::{LANES, Simd, enter};

/// The magnitudes that a nibble can tell apart.
const SPAN: u16 = 8;

/// The weights of a group: two lines, and two more.
type Group = [[u16; LINE]; 2];

/// Fills `out`, which must be zeroed.
pub fn pack<S: Simd>(
    s: S,
    layout: Layout,
    rows: &mut Stripes,
    bias: &[f32],
    out: &mut [u8],
) -> Result<()> {
    let (rounds, stored) = (rounds(layout), 2 * layout.inputs);
    let mut padded = vec![0; rounds * size_of::<Group>()];
    let mut groups = vec![[[0; LINE]; 2]; PANELS * rounds];
    let (index, mut out) = out.as_chunks_mut::<LINE>().0.split_at_mut(index_lines(layout));
    let (end, row) = (index.len() + out.len(), padded.len() / LANES);
    for (block, bias) in bias.chunks(PANELS * LANES).enumerate() {
        let panels = bias.len().div_ceil(LANES);
        let groups = &mut groups[..panels * rounds];
        for (panel, groups) in (block * PANELS..).zip(groups.chunks_mut(rounds)) {
            let read = rows.get(panel * LANES..layout.outputs.min((panel + 1) * LANES))?;
            padded[read.len() / stored * row..].fill(0);
            for (read, padded) in read.chunks(stored).zip(padded.chunks_mut(row)) {
                padded[..stored].copy_from_slice(read);
            }
            enter!(s, panels::interleave::<4>(&padded, cast_slice_mut(groups).chunks_mut(LINE)));
        }
        cast_slice_mut(index)[block] = (end - out.len()) as u32;
        cast_slice_mut(out)[..bias.len()].copy_from_slice(bias);
        let (header, lines) = out[panels..].split_at_mut(header_lines(layout));
        let used = enter!(s, pack_rounds(groups, rounds, header.as_flattened_mut(), lines));
        out = &mut out[panels + header_lines(layout) + used..];
    }
    Ok(())
}

#[inline(always)]
fn magnitude(weight: u16) -> u16 {
    weight >> 8 & 0x7f
}

/// `groups` has so many `rounds` for each panel in turn. Returns the lines that they take.
#[inline(always)]
fn pack_rounds(groups: &[Group], rounds: usize, header: &mut [u8], out: &mut [Line]) -> usize {
    // Each group votes for every floor that would suit it.
    let (mut floors, mut votes) = (Vec::with_capacity(groups.len()), [0_u32; 128]);
    for group in groups {
        let (mut least, mut most) = (u16::MAX, 0);
        for &weight in group.as_flattened() {
            (least, most) = (least.min(magnitude(weight)), most.max(magnitude(weight)));
        }
        let suited = (most + 1).saturating_sub(SPAN)..least.min(128 - SPAN) + 1;
        suited.clone().for_each(|floor| votes[usize::from(floor)] += 1);
        floors.push(suited);
    }
    let floor = (0..=128 - SPAN).max_by_key(|&floor| votes[usize::from(floor)]).unwrap_or(0);
    header[0] = floor as u8;

    let mut used = 0;
    for (round, plain) in header[1..=rounds].iter_mut().enumerate() {
        for (panel, at) in (round..groups.len()).step_by(rounds).enumerate() {
            if floors[at].contains(&floor) {
                out[used..][..GROUP - 1].copy_from_slice(&compress(&groups[at], floor));
                used += GROUP - 1;
            } else {
                out[used..][..GROUP].copy_from_slice(cast_slice(&groups[at]));
                (*plain, used) = (*plain | 1 << panel, used + GROUP);
            }
        }
    }
    used
}

#[inline(always)]
fn compress(group: &Group, floor: u16) -> [Line; GROUP - 1] {
    let (mut nibbles, mut lows) = ([0; LINE], [[0; LINE]; 2]);
    for ((pair, lows), shift) in group.iter().zip(&mut lows).zip([0, 4]) {
        // In the order that `zip_bytes` undoes.
        let [a, b, c, d, e, f, g, h]: [[u16; 8]; 8] = cast(*pair);
        let weights: [u16; LINE] = cast([a, e, b, f, c, g, d, h]);
        for ((nibble, low), weight) in nibbles.iter_mut().zip(lows).zip(weights) {
            let code = weight >> 12 & 8 | (magnitude(weight) - floor);
            (*nibble, *low) = (*nibble | (code << shift) as u8, weight as u8);
        }
    }
    [nibbles, lows[0], lows[1]]
}
