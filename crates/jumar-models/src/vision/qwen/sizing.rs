//! The size that Qwen's processors give a picture.

use jumar_media::Size;

const MOST_ASPECT: f64 = 200.0;

/// The nearest size in whole cells whose area, times `frames`, is within `least..=most`.
pub fn fit(
    size: Size,
    cell: usize,
    frames: usize,
    (least, most): (u64, u64),
) -> Result<Size, String> {
    let (width, height, cell) = (f64::from(size.width), f64::from(size.height), cell as f64);
    if width.max(height) > MOST_ASPECT * width.min(height) {
        return Err(format!(
            "it is {size}; the limit on the ratio of its sides is {MOST_ASPECT}:1"
        ));
    }
    let (least, most, frames) = (least as f64, most as f64, frames as f64);
    let area = frames * height * width;
    let mut sides = [width, height].map(|side| (side / cell).round_ties_even() * cell);
    if frames * sides[0] * sides[1] > most {
        let shrink = (area / most).sqrt();
        sides = [width, height].map(|side| (side / shrink / cell).floor().max(1.0) * cell);
    } else if frames * sides[0] * sides[1] < least {
        let grow = (least / area).sqrt();
        sides = [width, height].map(|side| (side * grow / cell).ceil() * cell);
    }
    Ok(Size { width: sides[0] as u32, height: sides[1] as u32 })
}

/// The most cells that [`fit`] can give. Rounding a thin picture up can pass either limit.
pub fn most_cells(cell: usize, (least, most): (u64, u64)) -> usize {
    let [least, most] = [least, most].map(|pixels| pixels as f64 / (cell * cell) as f64);
    let rounded_up = least + (MOST_ASPECT.sqrt() + 1.0) * least.sqrt() + 1.0;
    most.max(rounded_up).max((MOST_ASPECT * most).sqrt()) as usize
}

/// Scales a size up, if it must, until each side is at least a cell.
pub fn at_least_a_cell(size: Size, cell: usize) -> Size {
    let grow = (cell as f64 / f64::from(size.width.min(size.height))).max(1.0);
    let side = |side: u32| (f64::from(side) * grow) as u32;
    Size { width: side(size.width), height: side(size.height) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_size_has_more_cells_than_the_tower_was_planned_for() {
        for limits in [(3136, 12_845_056), (3136, 3136), (200_704, 200_704), (1, 784), (784, 9000)]
        {
            for width in (1..6000).step_by(37) {
                for height in [1, 2, 9, 28, 30, 41, 42, 500, 4000] {
                    if let Ok(size) = fit(Size { width, height }, 28, 1, limits) {
                        let cells = (size.pixels() / 784) as usize;
                        assert!(
                            (1..=most_cells(28, limits)).contains(&cells),
                            "{width} x {height}"
                        );
                    }
                }
            }
        }
    }
}
