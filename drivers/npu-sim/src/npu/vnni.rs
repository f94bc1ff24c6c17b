//! The int8 product with AVX-512 VNNI, straight from the NPU's tiles.
//!
//! A vector of B is two columns by 32 steps of K, so each column's sum builds up in eight lanes.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::multiply::DEPTH;

/// Three rows by eight vectors are 24 accumulators, which leaves registers for the operands.
const ROWS: usize = 3;
const VECTORS: usize = 8;
const COLUMNS: usize = 2 * VECTORS;

/// The two halves of a kernel group's columns, over 32 steps of K.
type Tile = [[[u8; 64]; VECTORS]; 2];

/// Returns the product, unless the CPU lacks the instructions.
pub(super) fn multiply(a: &[u8], b: &[u8], k: usize, n: usize) -> Option<Vec<i32>> {
    let supported = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni");
    // SAFETY: The CPU has the function's features.
    supported.then(|| unsafe { product(a, b, k, n) })
}

#[target_feature(enable = "avx512f,avx512vnni")]
fn product(a: &[u8], b: &[u8], k: usize, n: usize) -> Vec<i32> {
    // The instruction takes A unsigned, so 128 is added to it. A first row of zeros measures how
    // much that adds to each column.
    let rows = a.len() / k;
    let mut biased = vec![0x80; (rows + 1).next_multiple_of(ROWS) * k];
    biased[k..].iter_mut().zip(a).for_each(|(to, from)| *to ^= from);

    let mut c = vec![0; rows * n];
    for (index, group) in bytemuck::cast_slice::<u8, Tile>(b).chunks(k / DEPTH).enumerate() {
        for half in 0..2 {
            let mut excess = _mm512_setzero_si512();
            for (block, lines) in biased.chunks_exact(ROWS * k).enumerate() {
                for (row, sums) in (block * ROWS..=rows).zip(dots(lines, group, half)) {
                    if row == 0 {
                        excess = sums;
                        continue;
                    }
                    let sums: [i32; COLUMNS] = cast(_mm512_sub_epi32(sums, excess));
                    let start = (row - 1) * n + (2 * index + half) * COLUMNS;
                    c[start..][..COLUMNS].copy_from_slice(&sums);
                }
            }
        }
    }
    c
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dots(lines: &[u8], group: &[Tile], half: usize) -> [__m512i; ROWS] {
    let pieces = lines.as_chunks::<DEPTH>().0;
    let zero = _mm512_setzero_si512();
    let mut lanes = [[zero; VECTORS]; ROWS];
    for (step, tile) in group.iter().enumerate() {
        for (row, lanes) in lanes.iter_mut().enumerate() {
            let x = _mm512_broadcast_i64x4(cast(pieces[row * group.len() + step]));
            for (sum, &columns) in lanes.iter_mut().zip(&tile[half]) {
                *sum = _mm512_dpbusd_epi32(*sum, x, cast(columns));
            }
        }
    }
    let mut sums = [zero; ROWS];
    for (sum, [a, b, c, d, e, f, g, h]) in sums.iter_mut().zip(lanes) {
        let left = add_pairs(add_pairs(a, b), add_pairs(c, d));
        *sum = add_pairs(left, add_pairs(add_pairs(e, f), add_pairs(g, h)));
    }
    sums
}

/// The sums of neighbouring lanes, those of `low` first.
#[inline]
#[target_feature(enable = "avx512f")]
fn add_pairs(low: __m512i, high: __m512i) -> __m512i {
    let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    _mm512_add_epi32(
        _mm512_permutex2var_epi32(low, even, high),
        _mm512_permutex2var_epi32(low, odd, high),
    )
}
