//! A kernel with its tile and weight format: all that tells one pipeline from another.

use std::fmt;

use crate::gpu::{Caps, Matrix, Program, word};
use crate::stage::Form;
use crate::weights::{Format, GROUP, PANEL_ROWS, Panels};

/// A shader, and how it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Method {
    /// Cooperative matrices. Workers are subgroups, and take whole matrices.
    Coopmat,
    /// Tiles in shared memory. Workers are invocations.
    Tiled,
    /// A few rows of X against streamed weights. Workers are invocations.
    Gemv,
    /// `Gemv` for ternary weights, on coefficients staged in the place of X.
    TernaryGemv,
    /// Decodes rows.
    Rows,
}

impl Method {
    /// The name that clients see.
    pub fn tactic(self) -> &'static str {
        match self {
            Self::Coopmat => "coopmat",
            Self::Tiled => "tiled",
            Self::Gemv | Self::TernaryGemv => "gemv",
            Self::Rows => "rows",
        }
    }
}

/// How a workgroup shares out its block of Y.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// The shader.
    pub method: Method,
    /// Workers along M, N and K.
    pub workers: [usize; 3],
    /// What each worker takes along M and N.
    pub each: [usize; 2],
    /// Groups of 32 along K that are loaded at once.
    pub depth: usize,
    /// The most rows of X in one cooperative matrix.
    pub matrix_rows: usize,
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { workers: [m, n, k], each: [each_m, each_n], depth, .. } = self;
        write!(f, "{m}x{n}x{k} workers of {each_m}x{each_n}, depth {depth}")
    }
}

/// A tile for one format on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub tile: Tile,
    pub format: Format,
    /// What a worker takes at a time: 1x1x1 without cooperative matrices.
    matrix: Matrix,
    /// Invocations in a worker.
    worker: usize,
}

impl Kernel {
    /// The kernel, if the device can run it on `m` rows.
    pub fn new(caps: &Caps, tile: Tile, format: Format, m: usize) -> Option<Self> {
        let (matrix, worker) = match tile.method {
            Method::Coopmat => (
                *matrices(caps, format)
                    .iter()
                    .find(|matrix| matrix.m <= m.min(tile.matrix_rows))?,
                caps.subgroup,
            ),
            _ => (Matrix { m: 1, n: 1, k: 1 }, 1),
        };
        let kernel = Self { tile, format, matrix, worker };
        let divides = match tile.method {
            Method::Coopmat => {
                (GROUP * tile.depth).is_multiple_of(matrix.k * tile.workers[2])
                    && kernel.invocations().is_multiple_of(kernel.block()[1] / 4)
            }
            _ => true,
        };
        (divides
            && Form::PADDING_CHUNKS.is_multiple_of(kernel.step_chunks())
            && kernel.invocations() <= caps.invocations
            && 16 * kernel.shared_chunks() + kernel.magnitude_bytes() <= caps.shared_bytes)
            .then_some(kernel)
    }

    /// The rows and columns of Y that a workgroup computes.
    pub fn block(&self) -> [usize; 2] {
        let Tile { workers, each, .. } = self.tile;
        [workers[0] * each[0] * self.matrix.m, workers[1] * each[1] * self.matrix.n]
    }

    /// The workgroups for `m` by `n` of Y. Neighbours in the first axis share their weights.
    pub fn workgroups(&self, m: usize, n: usize) -> [usize; 2] {
        let [block_m, block_n] = self.block();
        [m.div_ceil(block_m), n.div_ceil(block_n)]
    }

    /// How it wants X.
    pub fn form(&self) -> Form {
        match self.tile.method {
            _ if self.format.is_integer() => Form::I8,
            Method::Coopmat => Form::ScaledF16,
            Method::TernaryGemv => Form::TritCoefficients,
            _ => Form::F32,
        }
    }

    pub fn invocations(&self) -> usize {
        self.tile.workers.iter().product::<usize>() * self.worker
    }

    /// The 16-byte chunks of a row of X in one step.
    fn step_chunks(&self) -> usize {
        self.tile.depth * GROUP * self.form().element_bytes() / 16
    }

    /// Shared memory for the magnitudes of the rows of X.
    fn magnitude_bytes(&self) -> usize {
        if self.tile.method == Method::Coopmat { 4 * self.block()[0] } else { 0 }
    }

    pub fn shared_chunks(&self) -> usize {
        let Tile { method, workers, .. } = self.tile;
        let [block_m, block_n] = self.block();
        match method {
            Method::Coopmat => {
                let spread = if self.matrix.k * self.form().element_bytes() == 8 { 2 } else { 1 };
                let operands = (block_m + block_n) * (self.step_chunks() * spread + 1);
                operands.max(workers[0] * workers[2] * self.matrix.m * (block_n / 4 + 1))
            }
            Method::Tiled => (block_m + block_n) * self.step_chunks(),
            Method::Gemv | Method::TernaryGemv => (workers[2] * block_m * block_n).div_ceil(4),
            Method::Rows => 0,
        }
    }

    pub fn program(&self, caps: &Caps) -> Program {
        let Self { tile, format, matrix, .. } = *self;
        let dot = format.is_integer() && caps.integer_dot;
        let spirv = match tile.method {
            Method::Coopmat if format.is_integer() => ork_shaders::COOPMAT_I8,
            Method::Coopmat => ork_shaders::COOPMAT_F16,
            Method::Tiled if dot => ork_shaders::TILED_DOT,
            Method::Tiled => ork_shaders::TILED,
            Method::Gemv if dot => ork_shaders::GEMV_DOT,
            Method::Gemv | Method::TernaryGemv => ork_shaders::GEMV,
            Method::Rows => ork_shaders::ROWS,
        };
        let constants = [
            // job.glsl
            &[self.invocations()][..],
            &tile.workers,
            &tile.each,
            &[tile.depth],
            // weights.glsl
            &[format.coding as usize, format.scaling as usize, format.low_bits, format.high_bits],
            &[format.zero, format.fine_groups, format.coarse_groups],
            &[format.high_groups, format.top_bits],
            // gemv.comp
            &[usize::from(tile.method == Method::TernaryGemv)],
            // coopmat.comp
            &[matrix.m, matrix.n, matrix.k, self.worker, self.shared_chunks()],
        ];
        let constants = constants.into_iter().flatten().copied().map(word).collect();
        Program { spirv, constants, fixed_subgroups: tile.method == Method::Coopmat }
    }
}

/// The part of a product that one dispatch computes.
#[derive(Clone, Copy)]
pub struct DispatchSizes {
    pub rows: usize,
    /// Those of one matrix.
    pub panels: usize,
    /// In bytes.
    pub x_pitch: usize,
    /// In words from the start of Y's binding.
    pub y_start: usize,
    /// In words.
    pub y_pitch: usize,
    pub columns: usize,
}

impl DispatchSizes {
    /// The `Job` block of `shaders/glsl/job.glsl`.
    pub fn push_constants(self, weight: &Panels) -> Vec<usize> {
        let Self { rows, panels, x_pitch, y_start, y_pitch, columns } = self;
        let Panels { groups, words, high_at, fine_at, coarse_at, magnitude_at, .. } = *weight;
        let sizes = [rows, panels * PANEL_ROWS, groups, x_pitch / 16];
        let planes = [words, high_at, fine_at, coarse_at, magnitude_at];
        sizes.into_iter().chain(planes).chain([y_start, y_pitch, columns]).collect()
    }
}

/// The device's cooperative matrices for this format, largest first.
pub fn matrices(caps: &Caps, format: Format) -> &[Matrix] {
    if format.is_integer() { &caps.i8_matrices } else { &caps.f16_matrices }
}
