//! Dense f32, and loops over their vectors.

use std::marker::PhantomData;
use std::ops::Range;

use ork_simd::Simd;

/// The vectors in one round of a loop. An A76 has two pipes and takes four cycles for a
/// multiply-add, so fewer independent chains than this leave it waiting.
const UNROLL: usize = 4;

/// Floats that lie end to end. Like a slice of cells, they may overlap others, and be written.
#[derive(Clone, Copy)]
pub struct Floats<'a> {
    pub(super) start: *mut f32,
    pub(super) len: usize,
    memory: PhantomData<&'a [f32]>,
}

/// The elements that one vector holds. The last of a row may have fewer than all lanes.
#[derive(Clone, Copy)]
pub struct Lanes {
    first: usize,
    count: usize,
}

impl Lanes {
    /// A whole vector, from this element on.
    #[inline(always)]
    pub fn whole<S: Simd>(first: usize) -> Self {
        Self { first, count: S::LANES }
    }

    /// So many elements, from this one on. They must fit a vector.
    #[inline(always)]
    pub fn some<S: Simd>(first: usize, count: usize) -> Self {
        assert!(count <= S::LANES);
        Self { first, count }
    }

    /// All ones in the lanes that hold elements.
    #[inline(always)]
    fn mask<S: Simd>(self, s: S) -> S::Vector {
        // SAFETY: no vector has more than 16 lanes.
        unsafe { s.load_first([-1i32; 16].as_ptr().cast(), self.count) }
    }
}

impl<'a> Floats<'a> {
    /// # Safety
    /// The floats that are used are valid and aligned for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(start: *mut f32, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn of(slice: &'a mut [f32]) -> Self {
        // SAFETY: they borrow the slice.
        unsafe { Self::new(slice.as_mut_ptr(), slice.len()) }
    }

    /// # Safety
    /// As many floats are valid so many bytes further on.
    #[inline(always)]
    pub(super) unsafe fn moved(self, bytes: usize) -> Self {
        Self { start: self.start.wrapping_byte_add(bytes), ..self }
    }

    /// Asks for them to be brought into the cache.
    #[inline(always)]
    pub fn prefetch(self) {
        for line in 0..self.len.div_ceil(16) {
            ork_simd::prefetch::<0>(self.start.wrapping_add(16 * line).cast());
        }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn part(self, Range { start, end }: Range<usize>) -> Self {
        assert!(start <= end && end <= self.len);
        Self { start: self.start.wrapping_add(start), len: end - start, ..self }
    }

    /// Part `index`, if they are cut into parts of `len`.
    #[inline(always)]
    pub fn nth_part(self, index: usize, len: usize) -> Self {
        let part = self.part(index * len..index * len + len);
        Self { len, ..part }
    }

    #[inline(always)]
    pub fn get(self, at: usize) -> f32 {
        assert!(at < self.len);
        // SAFETY: it was just checked.
        unsafe { self.start.add(at).read() }
    }

    #[inline(always)]
    pub fn set(self, at: usize, value: f32) {
        assert!(at < self.len);
        // SAFETY: it was just checked.
        unsafe { self.start.add(at).write(value) }
    }

    /// Sets each element to a function of the next `N` of `a` and of `b`.
    #[inline(always)]
    pub fn set_from_groups<const N: usize>(
        self,
        a: Floats,
        b: Floats,
        function: impl Fn([f32; N], [f32; N]) -> f32,
    ) {
        assert!(a.len == N * self.len && b.len == N * self.len);
        let (a, b) = (a.start.cast::<[f32; N]>(), b.start.cast::<[f32; N]>());
        for at in 0..self.len {
            // SAFETY: the lengths were just checked.
            unsafe { self.start.add(at).write(function(a.add(at).read(), b.add(at).read())) }
        }
    }

    /// Lanes without an element are zero.
    #[inline(always)]
    pub fn load<S: Simd>(self, s: S, at: Lanes) -> S::Vector {
        assert!(at.first + at.count <= self.len);
        // SAFETY: it was just checked.
        unsafe { self.load_unchecked(s, at) }
    }

    #[inline(always)]
    pub fn store<S: Simd>(self, s: S, at: Lanes, vector: S::Vector) {
        assert!(at.first + at.count <= self.len);
        // SAFETY: it was just checked.
        unsafe { self.store_unchecked(s, at, vector) }
    }

    #[inline(always)]
    unsafe fn load_unchecked<S: Simd>(self, s: S, Lanes { first, count }: Lanes) -> S::Vector {
        // SAFETY: the caller vouches that these elements exist.
        unsafe {
            let from = self.start.add(first).cast();
            if count == S::LANES { s.load(from) } else { s.load_first(from, count) }
        }
    }

    #[inline(always)]
    unsafe fn store_unchecked<S: Simd>(self, s: S, Lanes { first, count }: Lanes, a: S::Vector) {
        // SAFETY: the caller vouches that these elements exist.
        unsafe {
            let to = self.start.add(first).cast();
            if count == S::LANES { s.store(to, a) } else { s.store_first(to, a, count) }
        }
    }
}

/// Calls `step` for each vector of so many elements.
#[inline(always)]
pub fn for_each_vector<S: Simd>(len: usize, mut step: impl FnMut(Lanes)) {
    let mut first = 0;
    // This is the comparison that a load makes, so the compiler drops that one.
    while first + S::LANES <= len {
        step(Lanes::whole::<S>(first));
        first += S::LANES;
    }
    if first < len {
        step(Lanes { first, count: (len - first) % S::LANES });
    }
}

/// The first element of each unrolled round over so many, and then the vectors that are left.
#[inline(always)]
fn rounds<S: Simd>(len: usize) -> (impl Iterator<Item = usize>, impl Iterator<Item = Lanes>) {
    let (round, count) = (UNROLL * S::LANES, len / (UNROLL * S::LANES));
    let rest = (count * UNROLL..len.div_ceil(S::LANES)).map(move |vector| {
        let first = vector * S::LANES;
        Lanes { first, count: S::LANES.min(len - first) }
    });
    ((0..count).map(move |index| index * round), rest)
}

/// Sets the outputs to a function of the inputs, element by element. All have one length, and an
/// output may be one of the inputs.
#[inline(always)]
pub fn transform<S: Simd, const I: usize, const O: usize>(
    s: S,
    inputs: [Floats; I],
    outputs: [Floats; O],
    function: impl Fn([S::Vector; I]) -> [S::Vector; O],
) {
    #[inline(always)]
    unsafe fn load<S: Simd, const I: usize>(s: S, from: [Floats; I], at: Lanes) -> [S::Vector; I] {
        let mut vectors = [s.splat(0); I];
        for i in 0..I {
            // SAFETY: the caller vouches that these elements exist.
            vectors[i] = unsafe { from[i].load_unchecked(s, at) };
        }
        vectors
    }

    let len = outputs[0].len;
    assert!(inputs.iter().all(|x| x.len == len) && outputs.iter().all(|y| y.len == len));
    let (rounds, rest) = rounds::<S>(len);
    // SAFETY: `rounds` stays below `len`, which all of them have.
    unsafe {
        for first in rounds {
            // The compiler cannot move a load above a store that might alias it, so all come first.
            let at = |vector: usize| Lanes::whole::<S>(first + vector * S::LANES);
            let results: [_; UNROLL] = [
                function(load(s, inputs, at(0))),
                function(load(s, inputs, at(1))),
                function(load(s, inputs, at(2))),
                function(load(s, inputs, at(3))),
            ];
            for (vector, results) in results.into_iter().enumerate() {
                for i in 0..O {
                    outputs[i].store_unchecked(s, at(vector), results[i]);
                }
            }
        }
        for at in rest {
            let results = function(load(s, inputs, at));
            for i in 0..O {
                outputs[i].store_unchecked(s, at, results[i]);
            }
        }
    }
}

/// Sets each pair of neighbours in `y` to a function of that pair in `x`, and of one element of each
/// of `others`. Those are whole vectors. The function gets and gives first elements, then second.
#[inline(always)]
pub fn transform_pairs<S: Simd>(
    s: S,
    x: Floats,
    others: [Floats; 2],
    y: Floats,
    function: impl Fn([S::Vector; 2], [S::Vector; 2]) -> [S::Vector; 2],
) {
    let pairs = others[0].len;
    assert!(others[1].len == pairs && x.len == 2 * pairs && y.len == 2 * pairs);
    for pair in (0..pairs / S::LANES).map(|vector| vector * S::LANES) {
        let [at, low, high] = [pair, 2 * pair, 2 * pair + S::LANES].map(Lanes::whole::<S>);
        // SAFETY: the lengths were just checked.
        unsafe {
            let apart = s.deinterleave(x.load_unchecked(s, low), x.load_unchecked(s, high));
            let others = [others[0].load_unchecked(s, at), others[1].load_unchecked(s, at)];
            let [firsts, seconds] = function(apart, others);
            let together = s.interleave(firsts, seconds);
            y.store_unchecked(s, low, together[0]);
            y.store_unchecked(s, high, together[1]);
        }
    }
}

/// Reduces floats to one vector. `step` takes a vector of them into a running result, and `merge`
/// joins two results. `initial` must make no difference to either.
#[inline(always)]
pub fn fold<S: Simd>(
    s: S,
    x: Floats,
    initial: f32,
    step: impl Fn(S::Vector, S::Vector) -> S::Vector,
    merge: impl Fn(S::Vector, S::Vector) -> S::Vector,
) -> S::Vector {
    let (rounds, rest) = rounds::<S>(x.len);
    let mut results = [s.splat_float(initial); UNROLL];
    for first in rounds {
        for (vector, result) in results.iter_mut().enumerate() {
            let at = Lanes::whole::<S>(first + vector * S::LANES);
            // SAFETY: `rounds` stays below the length.
            *result = step(*result, unsafe { x.load_unchecked(s, at) });
        }
    }
    let mut result = merge(merge(results[0], results[1]), merge(results[2], results[3]));
    for at in rest {
        let next = step(result, x.load(s, at));
        result = if at.count == S::LANES { next } else { s.select(at.mask(s), next, result) };
    }
    result
}
