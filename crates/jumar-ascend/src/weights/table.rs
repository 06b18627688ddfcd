//! An embedding table, which stays on the host as the checkpoint has it.

use jumar_graph::{Affine, Checkpoint, Encoding, Matrix, Result};

pub struct Table {
    matrix: Matrix,
    encoding: Encoding,
    affine: Affine,
    stored: Vec<u8>,
}

impl Table {
    pub fn read(checkpoint: &dyn Checkpoint, matrix: &Matrix) -> Result<Self> {
        let (encoding, affine) = (checkpoint.encoding(matrix)?, checkpoint.read_affine(matrix)?);
        let mut stored = vec![0; matrix.outputs() * matrix.inputs() * encoding.bytes()];
        checkpoint.read_rows(matrix, 0..matrix.outputs(), &mut stored)?;
        Ok(Self { matrix: matrix.clone(), encoding, affine, stored })
    }

    /// Fills `out` with the row of `id`, or with zeros if another rank has it.
    pub fn look_up(&self, id: usize, out: &mut [f32]) {
        if !self.matrix.rows.contains(&id) {
            return out.fill(0.0);
        }
        let (row, bytes) = (id - self.matrix.rows.start, out.len() * self.encoding.bytes());
        self.affine.decode_row(self.encoding, row, &self.stored[row * bytes..][..bytes], out);
    }
}
