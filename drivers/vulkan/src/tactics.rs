//! Which kernel serves a shape. Nothing here touches the device.

use crate::gpu::Caps;
use crate::kernel::{Kernel, Method, Tile, matrices};
use crate::weights::{Coding, Format};

/// Without cooperative matrices, decoding into shared memory pays from this many rows on.
const TILED_ROWS: usize = 16;

/// A tile, with the relative time that one more workgroup adds to a busy core and that one takes
/// on an idle core. Both were measured on an H100, whose cores hold 48 KiB of shared memory: small
/// steps that let several workgroups share a core beat large or double-buffered ones.
struct Candidate {
    tile: Tile,
    busy: usize,
    idle: usize,
}

const COOPMAT: &[Candidate] = &[
    coopmat([2, 2, 1], [4, 4], 1, 16, [533, 780]),
    coopmat([1, 4, 1], [17, 2], 1, 8, [590, 900]),
    coopmat([2, 2, 1], [5, 4], 1, 16, [595, 950]),
    coopmat([1, 4, 1], [7, 2], 1, 16, [500, 720]),
    coopmat([2, 2, 1], [3, 4], 1, 16, [450, 720]),
    coopmat([1, 4, 1], [4, 2], 1, 16, [335, 650]),
    coopmat([1, 2, 2], [3, 2], 2, 16, [160, 420]),
    coopmat([2, 2, 1], [2, 2], 2, 16, [214, 470]),
    coopmat([1, 2, 2], [2, 2], 2, 16, [120, 300]),
    coopmat([1, 1, 4], [1, 2], 4, 16, [55, 180]),
];

/// For a discrete GPU, which has registers to spare.
const LARGE_TILED: &[Candidate] = &[
    tiled([16, 16], [8, 4], [233, 330]),
    tiled([8, 16], [8, 4], [120, 220]),
    tiled([8, 8], [8, 8], [139, 380]),
    tiled([8, 8], [4, 4], [40, 130]),
];

/// A Mali has 64 registers for an invocation. These times are estimates.
const SMALL_TILED: &[Candidate] =
    &[tiled([16, 16], [4, 4], [130, 150]), tiled([8, 8], [4, 4], [40, 100])];

/// A software device compiles for longer than it computes, so it gets the shortest kernels.
const SOFTWARE: &[Candidate] =
    &[coopmat([2, 2, 1], [1, 1], 1, 16, [1, 1]), tiled([8, 8], [2, 2], [1, 1])];

const fn coopmat(
    workers: [usize; 3],
    each: [usize; 2],
    depth: usize,
    matrix_rows: usize,
    [busy, idle]: [usize; 2],
) -> Candidate {
    Candidate {
        tile: Tile { method: Method::Coopmat, workers, each, depth, matrix_rows },
        busy,
        idle,
    }
}

const fn tiled([m, n]: [usize; 2], each: [usize; 2], [busy, idle]: [usize; 2]) -> Candidate {
    Candidate { tile: plain(Method::Tiled, [m, n, 1], each), busy, idle }
}

const fn plain(method: Method, workers: [usize; 3], each: [usize; 2]) -> Tile {
    Tile { method, workers, each, depth: 1, matrix_rows: 1 }
}

/// Why `m` rows do not run on cooperative matrices, if they do not.
pub fn passed_over(caps: &Caps, format: Format, m: usize) -> Option<&'static str> {
    match matrices(caps, format).iter().map(|matrix| matrix.m).min() {
        Some(tile) if m < tile => Some("m-below-one-tile"),
        None if m >= TILED_ROWS => Some("no-cooperative-matrix"),
        _ => None,
    }
}

/// The kernel for a product of `m` rows and `n` columns, one of `together` that run at once.
pub fn product(caps: &Caps, format: Format, [m, n]: [usize; 2], together: usize) -> Kernel {
    let fastest = |method: Method, candidates: &[Candidate]| {
        let candidates = if caps.is_software() { SOFTWARE } else { candidates };
        let timed = candidates
            .iter()
            .filter(|candidate| candidate.tile.method == method)
            .filter_map(|candidate| {
                let kernel = fit(caps, candidate.tile, format, m)?;
                let workgroups = together * kernel.workgroups(m, n).iter().product::<usize>();
                let on_busiest_core = workgroups.div_ceil(caps.usable_cores());
                Some((candidate.idle + (on_busiest_core - 1) * candidate.busy, kernel))
            });
        timed.min_by_key(|&(time, _)| time).map(|(_, kernel)| kernel)
    };
    let tiled = if caps.is_discrete() { LARGE_TILED } else { SMALL_TILED };
    fastest(Method::Coopmat, COOPMAT)
        .or_else(|| fastest(Method::Tiled, tiled).filter(|_| m >= TILED_ROWS))
        .or_else(|| Kernel::new(caps, gemv_tile(caps.is_discrete(), format, m), format, m))
        .or_else(|| Kernel::new(caps, gemv_tile(false, format, m), format, m))
        .expect("the small gemv keeps to what every device has")
}

/// The same within a graph, where the device itself converts X: to f16 if that is allowed, and never
/// to the coefficients of ternary weights.
pub fn in_graph(
    caps: &Caps,
    format: Format,
    [m, n]: [usize; 2],
    together: usize,
    may_use_f16: bool,
) -> Kernel {
    let mut kernel = product(caps, format, [m, n], together);
    if kernel.tile.method == Method::Coopmat && !may_use_f16 {
        let plain = Caps { f16_matrices: Vec::new(), ..caps.clone() };
        kernel = product(&plain, format, [m, n], together);
    }
    let mut tile = kernel.tile;
    if tile.method == Method::TernaryGemv {
        tile.method = Method::Gemv;
    }
    // With a core to itself, a workgroup is quicker if more invocations share its rows.
    if m == 1 && together * kernel.workgroups(m, n)[1] <= caps.cores.unwrap_or(0) {
        tile.workers[2] *= 2;
    }
    Kernel::new(caps, tile, format, m).unwrap_or(kernel)
}

/// Every tile that some kind of device uses for this format, and that this one can run.
pub fn all_tiles(caps: &Caps, format: Format) -> Vec<Tile> {
    let listed =
        [COOPMAT, LARGE_TILED, SMALL_TILED].into_iter().flatten().map(|candidate| candidate.tile);
    let gemv = [1, 2, 4, 8]
        .into_iter()
        .flat_map(|m| [true, false].map(|large| gemv_tile(large, format, m)));
    let mut tiles = Vec::new();
    for kernel in listed.chain(gemv).filter_map(|tile| fit(caps, tile, format, usize::MAX)) {
        if !tiles.contains(&kernel.tile) {
            tiles.push(kernel.tile);
        }
    }
    tiles
}

/// With i8, a step takes as many bytes as with floats if there is room.
fn fit(caps: &Caps, tile: Tile, format: Format, m: usize) -> Option<Kernel> {
    let deeper = match tile.method {
        Method::Coopmat if format.is_integer() && !caps.is_software() => 2,
        Method::Tiled if format.is_integer() => 4,
        _ => 1,
    };
    [deeper * tile.depth, tile.depth]
        .into_iter()
        .find_map(|depth| Kernel::new(caps, Tile { depth, ..tile }, format, m))
}

/// Eight neighbours read a whole cache line. Several rows of the weight to an invocation share its
/// loads of X, which matters more the fewer bytes a weight has.
fn gemv_tile(large: bool, format: Format, m: usize) -> Tile {
    let method = if format.coding == Coding::Trits { Method::TernaryGemv } else { Method::Gemv };
    match (large, m) {
        (true, 1) => plain(method, [1, 8, 32], [1, if format.low_bits < 4 { 4 } else { 2 }]),
        (true, _) => plain(method, [1, 8, 16], [m.next_power_of_two().min(8), 4]),
        (false, 1) => plain(method, [1, 16, 4], [1, 1]),
        (false, _) => plain(method, [1, 16, 4], [4, 1]),
    }
}

/// The kernel of `get_rows`, whose columns are groups.
pub fn rows(caps: &Caps, format: Format) -> Kernel {
    Kernel::new(caps, plain(Method::Rows, [1, 64, 1], [1, 1]), format, 1)
        .expect("every device has 64 invocations")
}

#[cfg(test)]
mod tests {
    use ash::vk::PhysicalDeviceType as Kind;
    use ork_tensor::{ElementType, WeightType};

    use super::*;
    use crate::gpu::Matrix;

    fn baseline(kind: Kind) -> Caps {
        Caps { kind, invocations: 64, shared_bytes: 16 << 10, subgroup: 16, ..Caps::default() }
    }

    fn h100() -> Caps {
        let matrices = |k| [16, 8].map(|m| Matrix { m, n: 16, k }).to_vec();
        Caps {
            invocations: 1024,
            shared_bytes: 48 << 10,
            subgroup: 32,
            cores: Some(132),
            f16_matrices: matrices(16),
            i8_matrices: matrices(32),
            ..baseline(Kind::DISCRETE_GPU)
        }
    }

    fn formats() -> impl Iterator<Item = Format> {
        let integer = Format::of(WeightType::I8).unwrap().against(ElementType::I8);
        WeightType::ALL.iter().map(|&ty| Format::of(ty).unwrap()).chain([integer])
    }

    #[test]
    fn every_m_from_one_tile_up_reaches_the_matrix_units_whatever_n() {
        let caps = h100();
        for (format, m) in formats().flat_map(|format| (1..=600).map(move |m| (format, m))) {
            let expected =
                if m < 8 { ("gemv", Some("m-below-one-tile")) } else { ("coopmat", None) };
            for n in [1, 17, 2048, 17409] {
                let tactic = product(&caps, format, [m, n], 1).tile.method.tactic();
                assert_eq!((tactic, passed_over(&caps, format, m)), expected);
            }
        }
    }

    #[test]
    fn a_baseline_device_has_a_kernel_for_everything() {
        for caps in [Kind::INTEGRATED_GPU, Kind::DISCRETE_GPU, Kind::CPU].map(baseline) {
            for (format, m) in formats().flat_map(|format| (1..=40).map(move |m| (format, m))) {
                let expected =
                    if m < 16 { ("gemv", None) } else { ("tiled", Some("no-cooperative-matrix")) };
                let tactic = product(&caps, format, [m, 4096], 1).tile.method.tactic();
                assert_eq!((tactic, passed_over(&caps, format, m)), expected);
            }
        }
    }
}
