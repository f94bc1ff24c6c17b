//! Which launches run at once, and where their temporaries lie.

use std::collections::BTreeMap;
use std::ops::Range;

use ork_graph::Memory;
use ork_planner::{Lifetime, pack};

use super::launch::{Launch, Operand};
use crate::gpu::BINDING_ALIGNMENT;

/// Each launch that joins a wave is compared with all the others.
const LONGEST_WAVE: usize = 32;

/// Cuts launches into *waves*, within which none depends on another. A barrier follows each.
pub fn waves(launches: &[(usize, Launch)]) -> Vec<Range<usize>> {
    let (mut waves, mut touched) = (Vec::<Range<usize>>::new(), Vec::<Operand>::new());
    for (index, (_, launch)) in launches.iter().enumerate() {
        let operands = launch.operands.iter().map(|&(_, operand)| operand);
        let depends =
            operands.clone().any(|new| touched.iter().any(|old| old.conflicts_with(&new)));
        match waves.last_mut() {
            Some(wave) if !depends && wave.len() < LONGEST_WAVE => wave.end += 1,
            _ => {
                waves.push(index..index + 1);
                touched.clear();
            }
        }
        touched.extend(operands);
    }
    waves
}

/// The offset in the arena of each memory that has a `size`, and the size of the arena.
///
/// Those in `lasting` are needed before the first wave and after the last.
pub fn places(
    launches: &[(usize, Launch)],
    waves: &[Range<usize>],
    size: impl Fn(Memory) -> Option<usize>,
    lasting: [Memory; 2],
) -> (BTreeMap<Memory, usize>, usize) {
    let by_wave = waves.iter().enumerate().flat_map(|(number, wave)| {
        let operands = launches[wave.clone()].iter().flat_map(|(_, launch)| &launch.operands);
        operands.map(move |(_, operand)| (operand.view.memory, number))
    });
    let [at_start, at_end] = [0, waves.len()].map(|wave| lasting.map(|memory| (memory, wave)));
    let mut lifetimes = BTreeMap::<Memory, Lifetime>::new();
    for (memory, wave) in at_start.into_iter().chain(by_wave).chain(at_end) {
        if let Some(bytes) = size(memory).map(|bytes| bytes.next_multiple_of(BINDING_ALIGNMENT)) {
            lifetimes.entry(memory).or_insert(Lifetime { bytes, first: wave, last: wave }).last =
                wave;
        }
    }
    let (offsets, bytes) = pack(&Vec::from_iter(lifetimes.values().copied()));
    (lifetimes.into_keys().zip(offsets).collect(), bytes)
}
