//! Where the rows of A and C lie in memory.

use crate::memory::Span;

/// The unit in which the NPU moves data.
pub(super) const ATOM: usize = 16;

/// An image of `height` lines of `width` pixels. A pixel is one row of the matrix, `atoms` long.
/// Steps are in bytes.
pub(super) struct Cube {
    pub address: usize,
    pub width: usize,
    pub height: usize,
    pub line_step: usize,
    pub atoms: usize,
    /// The atoms in a group.
    pub group: usize,
    /// How many atoms of each group are transferred.
    pub enabled: usize,
    pub atom_step: usize,
    pub group_step: usize,
}

impl Cube {
    pub fn rows(&self) -> usize {
        self.width * self.height
    }

    pub fn row_bytes(&self) -> usize {
        self.atoms * ATOM
    }

    /// Calls `piece` with the offset in memory, the offset in a dense row-major matrix and the
    /// length of each contiguous piece of the first `rows` rows.
    fn each_piece(&self, rows: usize, mut piece: impl FnMut(usize, usize, usize)) {
        let starts: Vec<usize> = (0..rows)
            .map(|row| row / self.width * self.line_step + row % self.width * ATOM)
            .collect();
        let whole_rows = self.enabled >= self.group
            && self.atom_step == ATOM
            && self.group_step == self.group * ATOM;
        let (pieces, len) = if whole_rows { (1, self.row_bytes()) } else { (self.atoms, ATOM) };
        for atom in (0..pieces).filter(|atom| atom % self.group < self.enabled) {
            let surface = atom / self.group * self.group_step + atom % self.group * self.atom_step;
            for (row, start) in starts.iter().enumerate() {
                piece(surface + start, row * self.row_bytes() + atom * ATOM, len);
            }
        }
    }

    /// The addresses of the first `rows` rows, with neighbouring pieces joined.
    pub fn runs(&self, rows: usize) -> Vec<Span> {
        let mut runs: Vec<Span> = Vec::new();
        self.each_piece(rows, |offset, _, len| {
            let start = self.address + offset;
            match runs.last_mut() {
                Some(run) if run.end == start => run.end += len,
                _ => runs.push(start..start + len),
            }
        });
        runs
    }

    /// Makes a dense matrix from `memory`, which starts at the cube's address.
    pub fn gather(&self, memory: &[u8]) -> Vec<u8> {
        let mut dense = vec![0; self.rows() * self.row_bytes()];
        self.each_piece(self.rows(), |from, to, len| {
            copy(&memory[from..][..len], &mut dense[to..])
        });
        dense
    }

    /// Stores the first `rows` rows of a dense matrix.
    pub fn scatter(&self, dense: &[u8], rows: usize, memory: &mut [u8]) {
        self.each_piece(rows, |to, from, len| copy(&dense[from..][..len], &mut memory[to..]));
    }
}

/// Copies a single atom without a call to `memcpy`.
fn copy(from: &[u8], to: &mut [u8]) {
    match from.len() {
        ATOM => to[..ATOM].copy_from_slice(from),
        len => to[..len].copy_from_slice(from),
    }
}
