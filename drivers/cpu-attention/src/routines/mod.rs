//! The inner loops, and the table through which an instruction set's copies of them are called.
//!
//! Each is safe to call, and checks the lengths of its slices. It is `#[inline(always)]`, like all
//! that it calls, to get the set's instructions. A closure would not get them.

mod convert;
mod mask;
mod panel;
mod softmax;
mod stream;

pub use mask::{MASKED, Visible};
use ork_graph::DataType;
use ork_simd::Simd;
pub use panel::PanelOperands;
pub use softmax::Running;
pub use stream::SCORES;

use crate::ahead::Ahead;
use crate::rows::{Results, RowList, Rows};
use crate::tiling::{padded, tile_stride};

/// The most vectors across a panel.
const MAX_VECTORS: usize = 4;

/// The tiles that suit an instruction set. They fill its registers.
pub trait Tiles: Simd {
    /// The vectors across a panel. AVX2 has 16 registers, and the others 32.
    const VECTORS: usize = if Self::LANES == 8 { 2 } else { MAX_VECTORS };
    /// The lanes across a panel.
    const PANEL: usize = Self::VECTORS * Self::LANES;
    /// The rows that meet a panel at once. x86 broadcasts each element from memory, and so has room
    /// for six. NEON multiplies by lanes of a register, which come in fours.
    const PANEL_ROWS: usize = if Self::LANES >= 8 { 6 } else { 4 };
    /// The queries that share a streamed row. Each has four sums.
    const STREAM_ROWS: usize = if Self::LANES == 8 { 2 } else { 4 };
}

impl<S: Simd> Tiles for S {}

/// Declares [`Routines`], and implements it for each set by the generic function of the same name.
macro_rules! routines {
    ($($list:tt)*) => {
        declare!($($list)*);
        #[cfg(target_arch = "x86_64")]
        compile!(ork_simd::Avx512<false>, target_feature(enable = "avx512f,avx512bw,avx512vl"), $($list)*);
        #[cfg(target_arch = "x86_64")]
        compile!(ork_simd::Avx2<false>, target_feature(enable = "avx2,fma,f16c"), $($list)*);
        #[cfg(target_arch = "aarch64")]
        compile!(ork_simd::Neon<false>, target_feature(enable = "neon"), $($list)*);
        compile!(ork_simd::Portable, inline, $($list)*);
    };
}

macro_rules! declare {
    ($(fn $module:ident::$name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {
        /// One instruction set's inner loops. Each is described in its module.
        pub trait Routines: Sync {
            $(fn $name(&self, $($argument: $ty),*) $(-> $result)?;)*
        }
    };
}

macro_rules! compile {
    ($set:ty, $features:meta,
        $(fn $module:ident::$name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)?;)*
    ) => {
        impl Routines for $set {$(
            fn $name(&self, $($argument: $ty),*) $(-> $result)? {
                #[$features]
                unsafe fn compiled(s: $set, $($argument: $ty),*) $(-> $result)? {
                    $module::$name(s, $($argument),*)
                }
                // SAFETY: `self` exists only where its instructions do.
                unsafe { compiled(*self, $($argument),*) }
            }
        )*}
    };
}

routines! {
    fn convert::to_floats(rows: Rows, factor: f32, to: &mut [f32], stride: usize, ahead: Ahead);
    fn ork_simd::transpose(from: &[f32], from_stride: usize, to: &mut [f32], to_stride: usize);
    fn convert::are_finite(floats: &[f32], len: usize, stride: usize) -> bool;
    fn convert::deliver(from: &[f32], stride: usize, results: Results, adds: bool);
    fn mask::survey(mask: Rows) -> Visible;
    fn mask::add_mask(logits: &mut [f32], mask: &[f32], slopes: &[f32]);
    fn panel::rows_times_panel(product: PanelOperands, out: &mut [f32]);
    fn panel::add_columns_times_panel(product: PanelOperands, kept: &[f32], sums: &mut [f32]);
    fn panel::add_columns_times_nonzero(product: PanelOperands, kept: &[f32], sums: &mut [f32]);
    fn softmax::cap(logits: &mut [f32], cap: f32);
    fn softmax::softmax_of_panel(logits: &mut [f32], running: Running, kept: &mut [f32]);
    fn softmax::softmax_of_rows(logits: &mut [f32], cells: usize, running: Running, sums: &mut [f32]);
    fn stream::dots(rows: Rows, queries: &[f32], scores: &mut [f32], ahead: Ahead);
    fn stream::add_weighted(rows: Rows, weights: &[f32], sums: &mut [f32], ahead: Ahead);
}

impl dyn Routines {
    /// Gives `reader` the rows in a form that can be streamed: as they are, or else in `spare`.
    pub fn stream(
        &self,
        rows: Rows,
        spare: &mut [f32],
        ahead: Ahead,
        reader: impl FnOnce(Rows, Ahead),
    ) {
        if rows.can_stream() {
            return reader(rows, ahead);
        }
        let len = padded(rows.len());
        let floats = &mut spare[..rows.count() * len];
        self.to_floats(rows, 1.0, floats, len, ahead);
        reader(RowList::new().of(DataType::F32, len, floats), Ahead::NOTHING);
    }

    /// Makes a panel of `factor` times the rows, with one in each lane. `spare` has room for a
    /// converted tile. Lanes past the last row hold anything.
    pub fn pack(&self, rows: Rows, factor: f32, spare: &mut [f32], panel: &mut [f32]) {
        let stride = tile_stride(rows.len());
        self.to_floats(rows, factor, spare, stride, Ahead::NOTHING);
        self.transpose(spare, stride, panel, panel.len() / padded(rows.len()));
    }
}
