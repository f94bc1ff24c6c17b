//! Lists of cases of attention. Each has few tokens and many, since those are run differently.

use fastrand::Rng;
use ork_graph::DataType::{self, F16, F32};
use ork_graph::{Attention, Operator, Softmax};

use super::{CACHE_TYPES, Case, Subject};

/// Enough tokens to fill the widest panel, at two heads to a group.
const MANY: usize = 37;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    /// The tokens are the last of the first three quarters of the cells.
    Causal,
    /// As causal, but each sees only 20 cells.
    Window,
    /// Each token is a sequence, and they take turns at this many cells.
    Sequences(usize),
    /// Any cell may be masked or biased, and every third token sees nothing.
    Scattered,
    /// Nothing is visible.
    Full,
}

const MASKS: [Mask; 7] = {
    use Mask::*;
    [None, Causal, Window, Sequences(1), Sequences(23), Scattered, Full]
};

#[derive(Clone, Copy, Debug)]
struct Spec {
    types: [DataType; 2],
    /// The lengths of a key and of a value.
    sizes: [usize; 2],
    cells: usize,
    tokens: usize,
    /// The queries', the cache's and the mask's.
    heads: [usize; 3],
    streams: [usize; 3],
    mask: Mask,
    alibi: f32,
    cap: f32,
    has_sinks: bool,
    /// What the queries, keys and values are multiplied by.
    gains: [f64; 3],
    /// What is added to every element of the keys.
    key_bias: f64,
    /// What the first token's masked cells hold in the keys and in the values, instead of numbers.
    junk: [Option<f64>; 2],
}

const PLAIN: Spec = Spec {
    types: [F16; 2],
    sizes: [64; 2],
    cells: 150,
    tokens: 1,
    heads: [4, 2, 1],
    streams: [1; 3],
    mask: Mask::Causal,
    alibi: 0.0,
    cap: 0.0,
    has_sinks: false,
    gains: [3.0, 2.0, 1.0],
    key_bias: 0.0,
    junk: [None; 2],
};

impl Spec {
    fn entry(&self, cell: usize, token: usize, random: f64) -> f64 {
        let position = (self.cells * 3 / 4 + token + 1).saturating_sub(self.tokens);
        let is_visible = match self.mask {
            Mask::None => true,
            Mask::Causal => cell <= position,
            Mask::Window => cell <= position && position < cell + 20,
            Mask::Sequences(run) => cell / run % self.tokens == token,
            Mask::Scattered => token % 3 != 2 && random > -0.4,
            Mask::Full => false,
        };
        match self.mask {
            _ if !is_visible => f64::NEG_INFINITY,
            Mask::Scattered => random,
            _ if self.alibi != 0.0 => -(cell.abs_diff(position) as f64),
            _ => 0.0,
        }
    }

    fn check(self, subjects: &[impl Subject], seed: u64) {
        let Self { sizes, cells, tokens, heads, streams, gains, alibi, has_sinks, .. } = self;
        let mut case = Case::new(seed);
        case.input(F32, [sizes[0], tokens, heads[0], streams[0]], |_, x| x * gains[0]);
        for (side, bias) in [self.key_bias, 0.0].into_iter().enumerate() {
            case.input(self.types[side], [sizes[side], cells, heads[1], streams[1]], |at, x| {
                let junk = self.junk[side].filter(|_| self.entry(at[1], 0, 0.0).is_infinite());
                junk.unwrap_or(x * gains[1 + side] + bias)
            });
        }
        let has_mask = self.mask != Mask::None;
        if has_mask {
            case.input(F16, [cells, tokens, heads[2], streams[2]], |at, x| {
                self.entry(at[0], at[1], x)
            });
        }
        if has_sinks {
            case.input(F32, [heads[0], 1, 1, 1], |_, x| 8.0 * x);
        }
        let softmax =
            Softmax { scale: (sizes[0] as f32).sqrt().recip(), alibi, has_mask, has_sinks };
        let operator = Operator::Attention(Attention { softmax, cap: self.cap, backend: None });
        case.check(
            subjects,
            &format!("{self:?}"),
            operator,
            [sizes[1], heads[0], tokens, streams[0]],
        );
    }
}

/// Checks each with each count of tokens, and returns the number of cases.
fn check_all(
    subjects: &[impl Subject],
    tokens: &[usize],
    specs: impl IntoIterator<Item = Spec>,
) -> usize {
    let cases = specs
        .into_iter()
        .flat_map(|spec| tokens.iter().map(move |&tokens| Spec { tokens, ..spec }));
    cases.zip(0..).map(|(spec, seed)| spec.check(subjects, seed)).count()
}

/// Keys of each type, with values of each.
pub fn every_pair_of_cache_types(subjects: &[impl Subject]) {
    let pairs = CACHE_TYPES.into_iter().flat_map(|keys| CACHE_TYPES.map(|values| [keys, values]));
    let specs = pairs.map(|types| Spec { types, cells: 100, heads: [2, 1, 1], ..PLAIN });
    assert_eq!(check_all(subjects, &[1, MANY], specs), 50);
}

/// Heads from 1 to 1024 long.
pub fn head_sizes(subjects: &[impl Subject]) {
    let sizes = [
        [1, 1],
        [3, 5],
        [40, 40],
        [72, 24],
        [80, 80],
        [128, 128],
        [192, 128],
        [256, 256],
        [576, 512],
        [1024, 1023],
    ];
    let specs = sizes.map(|sizes| Spec { sizes, cells: 90, heads: [2, 1, 1], ..PLAIN });
    assert_eq!(check_all(subjects, &[1, MANY], specs), 20);
}

/// Heads that share the cache's, and the mask's, in various ways.
pub fn groups_of_heads(subjects: &[impl Subject]) {
    let heads =
        [[3, 3, 1], [9, 3, 1], [8, 2, 1], [7, 1, 1], [17, 1, 1], [32, 1, 1], [8, 2, 8], [8, 2, 2]];
    let specs = heads.map(|heads| Spec {
        heads,
        sizes: [32; 2],
        cells: 70,
        mask: Mask::Scattered,
        ..PLAIN
    });
    assert_eq!(check_all(subjects, &[1, 3, 50], specs), 24);
}

/// Each kind of mask alone, and with ALiBi, a cap or sinks.
pub fn masks_with_each_option(subjects: &[impl Subject]) {
    let specs = MASKS.into_iter().flat_map(|mask| {
        let spec = Spec { mask, sizes: [32; 2], heads: [6, 3, 1], ..PLAIN };
        [
            spec,
            Spec { alibi: 8.0, ..spec },
            Spec { cap: 2.0, ..spec },
            Spec { has_sinks: true, ..spec },
        ]
    });
    assert_eq!(check_all(subjects, &[1, 8, MANY], specs), 84);
}

/// Streams that share the cache's, and the mask's, in various ways.
pub fn streams(subjects: &[impl Subject]) {
    let specs = [[3, 3, 3], [4, 2, 1], [4, 1, 2]].map(|streams| Spec {
        streams,
        cells: 70,
        mask: Mask::Scattered,
        ..PLAIN
    });
    assert_eq!(check_all(subjects, &[1, MANY], specs), 6);
}

/// Other tokens see some of those cells, which must not spoil the first one's result.
pub fn masked_cells_may_hold_anything(subjects: &[impl Subject]) {
    let junk = [[Some(f64::NAN); 2], [None, Some(f64::NAN)], [None, Some(f64::INFINITY)]];
    let masks = [Mask::Causal, Mask::Window, Mask::Sequences(1), Mask::Full];
    let specs = masks.into_iter().flat_map(|mask| junk.map(|junk| Spec { mask, junk, ..PLAIN }));
    assert_eq!(check_all(subjects, &[1, 8, MANY], specs), 36);
}

/// These need several chunks, several rounds, or both.
pub fn long_contexts(subjects: &[impl Subject]) {
    let spec = Spec { sizes: [16; 2], heads: [2, 1, 1], has_sinks: true, ..PLAIN };
    let masks = [Mask::None, Mask::Causal, Mask::Window, Mask::Sequences(300)];
    assert_eq!(
        check_all(subjects, &[1, 8, MANY], masks.map(|mask| Spec { mask, cells: 1500, ..spec })),
        12
    );
    assert_eq!(check_all(subjects, &[1], [Spec { cells: 40_000, ..spec }]), 1);
    let wide = Spec { sizes: [512; 2], heads: [16, 1, 1], cells: 700, ..spec };
    assert_eq!(check_all(subjects, &[4, 9], [wide]), 2);
}

/// Many tokens, and many heads and streams.
pub fn many_blocks(subjects: &[impl Subject]) {
    let spec = Spec { sizes: [16; 2], heads: [6, 2, 1], cells: 420, ..PLAIN };
    assert_eq!(check_all(subjects, &[300], [spec, Spec { mask: Mask::Window, ..spec }]), 2);
    assert_eq!(
        check_all(
            subjects,
            &[2],
            [Spec { streams: [70, 1, 1], heads: [600, 2, 1], cells: 9, ..spec }]
        ),
        1
    );
}

/// The NPU's large tiles, of which the last is ragged, and more of them than it packs at once.
pub fn long_prompts(subjects: &[impl Subject]) {
    let spec = Spec { sizes: [16; 2], heads: [2, 1, 1], cells: 2100, ..PLAIN };
    assert_eq!(
        check_all(subjects, &[70], [Mask::Causal, Mask::None].map(|mask| Spec { mask, ..spec })),
        2
    );
    let wide = Spec { sizes: [1024, 8], heads: [1; 3], cells: 4000, mask: Mask::None, ..PLAIN };
    assert_eq!(check_all(subjects, &[32], [wide]), 1);
}

/// fp16 arithmetic would overflow, or lose what matters. Qwen2's keys have such a bias.
pub fn extreme_sizes_of_numbers(subjects: &[impl Subject]) {
    let specs = [
        Spec { gains: [40.0, 2.0, 1.0], ..PLAIN },
        Spec { key_bias: 20.0, ..PLAIN },
        Spec { gains: [3e5, 2e-5, 1.0], types: [F32; 2], ..PLAIN },
        Spec { gains: [3e-5, 2e5, 1.0], types: [F32; 2], ..PLAIN },
        Spec { gains: [1e-4, 6e4, 1.0], ..PLAIN },
        Spec { gains: [0.1, 1.0, 6e4], ..PLAIN },
        Spec { gains: [3.0, 2.0, 1e-4], ..PLAIN },
        Spec { gains: [3.0, 2.0, 1e20], types: [F32; 2], ..PLAIN },
        Spec { gains: [3.0, 2.0, 1e-20], types: [F32; 2], ..PLAIN },
        Spec { gains: [20.0, 2.0, 1.0], cap: 50.0, ..PLAIN },
    ];
    assert_eq!(check_all(subjects, &[1, MANY], specs), 20);
}

/// Seeded mixtures of all the options.
pub fn random_mixtures(subjects: &[impl Subject]) {
    let rng = &mut Rng::with_seed(7);
    let specs = (0..60).map(|_| {
        let types = [0; 2].map(|_| rng.choice(CACHE_TYPES).unwrap());
        let cache_heads = rng.usize(1..=3);
        Spec {
            types,
            sizes: types.map(|ty| rng.usize(1..=70).next_multiple_of(ty.block_elements())),
            cells: rng.usize(1..=330),
            tokens: if rng.bool() { rng.usize(1..=9) } else { rng.usize(9..=70) },
            heads: [cache_heads * rng.usize(1..=4), cache_heads, 1],
            mask: rng.choice(MASKS).unwrap(),
            alibi: rng.choice([0.0, 8.0]).unwrap(),
            cap: rng.choice([0.0, 30.0]).unwrap(),
            has_sinks: rng.bool(),
            ..PLAIN
        }
    });
    assert_eq!(specs.zip(0..).map(|(spec, seed)| spec.check(subjects, seed)).count(), 60);
}
