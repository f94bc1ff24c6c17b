//! What one core can do at best, and the clock.

use std::hint::black_box;

use ork_simd::{Kernel, Simd, prefetch, vectorised};

/// The seconds that this thread spends running `work`, which leave out other threads' turns.
pub fn seconds(work: impl FnOnce()) -> f64 {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it writes only `time`.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let start = now();
    work();
    now() - start
}

/// Twelve chains of multiply-adds, which are enough to fill any core's pipes.
struct Chains;

impl Kernel for Chains {
    type Args = usize;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, steps: &usize) {
        let (mut sums, factor) = black_box(([s.splat(0); 12], s.splat_float(0.5)));
        for _ in 0..*steps {
            for sum in &mut sums {
                *sum = s.fma(*sum, factor, factor);
            }
        }
        black_box(sums);
    }
}

/// The f32 operations a second of the set with this name, over about this many operations.
pub fn peak_flops(name: &str, operations: usize) -> f64 {
    fn measure<S: Simd>(name: &str, operations: usize) -> Option<f64> {
        S::detect().filter(|_| S::NAME == name)?;
        let steps = operations / (24 * S::LANES);
        // SAFETY: the instructions were just detected.
        Some(operations as f64 / seconds(|| unsafe { S::enter::<Chains>(&steps) }))
    }
    let sets = [
        #[cfg(target_arch = "x86_64")]
        measure::<ork_simd::Avx512<false>>,
        #[cfg(target_arch = "x86_64")]
        measure::<ork_simd::Avx2<false>>,
        #[cfg(target_arch = "aarch64")]
        measure::<ork_simd::Neon<true>>,
        #[cfg(target_arch = "aarch64")]
        measure::<ork_simd::Neon<false>>,
        measure::<ork_simd::Portable>,
    ];
    sets.iter().find_map(|measure| measure(name, operations)).expect("the CPU has the set")
}

vectorised! {
    fn read<S>(s, floats: &[f32]) -> i32 {
        let mut any = s.splat(0);
        for line in floats.chunks_exact(16) {
            prefetch::<2048>(line.as_ptr().cast());
            for vector in bytemuck::cast_slice(line) {
                any = s.or(any, s.load_floats(vector));
            }
        }
        s.largest_lane(any)
    }
}

/// The bytes a second of a plain read, in order and with prefetches.
pub fn read_bandwidth(floats: &[f32]) -> f64 {
    size_of_val(floats) as f64 / seconds(|| _ = black_box(read(floats)))
}
