//! What one call allocates on the heap is small, whatever its shape.
//!
//! The count is the whole process's, the simulator's included, so this test has a process of its own.

use std::alloc::{self, GlobalAlloc, System};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ork_driver_api::{
    Cancelled, Driver, Fault, Host, Input, Layout, MAX_CALL_ROWS, Op, Output, Residency, Routes,
    Shape, Task, WeightSource, Workers,
};
use ork_npu::{Npu, NpuConfig};
use ork_npu_sim::{Board, Profile};
use ork_tensor::WeightType::{self, F16, F32, I8};
use ork_tensor::{ElementType, MAX_K, MAX_ROWS, OpKind, Precision, WeightSpec};

const BOUND: usize = 32 << 20;
/// A driver that is far over the bound aborts, and does not take the machine's memory.
const HARD_LIMIT: usize = 1 << 30;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every request on to the system's allocator, or refuses it.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        let held = HELD.fetch_add(layout.size(), Relaxed) + layout.size();
        PEAK.fetch_max(held, Relaxed);
        // SAFETY: passed on from the caller.
        if held > HARD_LIMIT { ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: alloc::Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[track_caller]
fn bounded<T>(what: &str, shape: &Shape, call: impl FnOnce() -> T) -> T {
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    let result = call();
    let peak = PEAK.load(Relaxed) - before;
    assert!(peak < BOUND, "{what} took {} MiB for {shape:?}", peak >> 20);
    result
}

/// As many threads as a board has cores, each with working space of its own at the same time.
struct EightThreads;

impl Workers for EightThreads {
    fn threads(&self) -> usize {
        8
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        std::thread::scope(|scope| {
            for first in 1..jobs.min(8) {
                scope.spawn(move || (first..jobs).step_by(8).for_each(job));
            }
            (0..jobs).step_by(8).for_each(job);
        });
    }
}

/// A weight of any size that takes no memory.
struct Zeros(WeightSpec);

impl WeightSource for Zeros {
    fn spec(&self) -> WeightSpec {
        self.0
    }

    fn read_rows(&self, _first: usize, out: &mut [u8]) {
        out.fill(0);
    }
}

/// A matrix of zeros that takes memory only where it is written.
struct Sparse(NonNull<u8>, Layout);

impl Sparse {
    fn new(element: ElementType, rows: usize, columns: usize) -> Self {
        let layout = Layout { element, rows, columns, stride: columns * element.bytes() };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { libc::mmap(ptr::null_mut(), layout.span(), access, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(NonNull::new(start.cast()).unwrap(), layout)
    }
}

impl Drop for Sparse {
    fn drop(&mut self) {
        // SAFETY: no view outlives the matrix.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.1.span()) };
    }
}

fn shape(
    ty: WeightType,
    experts: usize,
    [m, k, n]: [usize; 3],
    precision: Precision,
) -> Option<Shape> {
    let op = if experts > 1 { OpKind::MatmulId } else { OpKind::Matmul };
    let input = if ty == I8 { ElementType::I8 } else { ElementType::F32 };
    Some(Shape::new(op, WeightSpec::stacked(ty, experts, n, k).ok()?, m, input, precision))
}

fn plan_every_extreme(npu: &Npu) {
    let (mut planned, mut declined) = (0, 0);
    for (ty, precision) in [(I8, Precision::High), (F16, Precision::Auto), (F32, Precision::High)] {
        for experts in [1, 4096, MAX_ROWS] {
            for k in [1, 256, 992, (1 << 17) - 1, MAX_K] {
                let widest = (MAX_ROWS / experts).min((1 << 32) / k);
                for size in [[1, k, widest], [MAX_ROWS, k, 1], [MAX_ROWS, k, widest]] {
                    let Some(shape) = shape(ty, experts, size, precision) else { continue };
                    for residency in [Residency::Resident, Residency::PerCall] {
                        match bounded("plan", &shape, || npu.plan(&shape, residency)) {
                            Ok(plan) => {
                                planned += 1;
                                bounded("explain", &shape, || npu.explain(&shape, &plan));
                            }
                            Err(_) => declined += 1,
                        }
                    }
                }
            }
        }
    }
    assert!(planned > 100 && declined > 0);
}

/// Runs `count` tasks that share an X, and cancels them at the first checkpoint.
fn run(npu: &Npu, shape: Shape, residency: Residency, count: usize) {
    let (weight, plan) = (Zeros(shape.weight), npu.plan(&shape, residency).unwrap());
    let host = Host::uninterrupted(&EightThreads);
    let prepare = |layout| bounded("prepare", &shape, || npu.prepare(&weight, layout, &host));
    let copy = plan.copy.map(|need| prepare(need.layout).unwrap());
    let WeightSpec { experts, k, n, .. } = shape.weight;
    let input = Sparse::new(shape.input, shape.m, k);
    let outputs: Vec<_> =
        (0..count).map(|_| Sparse::new(shape.input.product(), shape.m, n)).collect();
    let routed = if experts > 1 { shape.m } else { 0 };
    let ids: Vec<i32> = (0..routed).map(|row| (row % experts).try_into().unwrap()).collect();
    // SAFETY: each matrix is mapped whole, and outlives the tasks.
    let x = unsafe { Input::from_raw(input.0, input.1, None) };
    let routes = Routes { ids: &ids, outputs_per_input: 1 };
    let op = if experts > 1 { Op::MatmulId { x, routes } } else { Op::Matmul { x } };
    let task = |output: &Sparse| {
        // SAFETY: as above, and it has one view.
        let y = unsafe { Output::from_raw(output.0, output.1, None) };
        Task::new((shape, plan), op, &weight, copy.as_ref(), y)
    };
    let mut tasks: Vec<Task> = outputs.iter().map(task).collect();

    let host = Host::new(&EightThreads, &|| Err(Cancelled));
    let result = bounded("run", &shape, || npu.run(&mut tasks, &host));
    assert!(matches!(result, Ok(()) | Err(Fault::Cancelled)), "{result:?} for {shape:?}");
}

#[test]
fn no_shape_makes_a_call_allocate_much() {
    use Precision::{Auto, High};
    use Residency::{PerCall, Resident};
    let cases = [
        (I8, 1, [8192, 32, 32], High, Resident, 1024),
        (I8, 1, [4, 4096, 192], High, Resident, 1024),
        (I8, 1, [8192, 1, 1 << 18], High, Resident, 1),
        (I8, 1, [1, 1, 1 << 18], High, Resident, 1024),
        (I8, 1, [MAX_ROWS, 1, 1], High, Resident, 1),
        (I8, 1, [8192, 1, MAX_ROWS], High, PerCall, 1),
        (I8, 16, [16, 32, 32], High, Resident, 1024),
        (I8, 2048, [16384, 32, 32], High, Resident, 1),
        (F16, MAX_ROWS, [4096, 1, 1], Auto, PerCall, 4),
        (F32, 1, [MAX_CALL_ROWS, 1 << 17, 1 << 15], High, PerCall, 1),
        (F16, 1, [1024, 1 << 17, 128], Auto, Resident, 1),
        (F32, 1, [1024, 1 << 16, 128], High, Resident, 1),
    ];
    for profile in [Profile::Rk3588, Profile::Rk3588Rocket] {
        let (board, host) = (Board::new(profile), Host::uninterrupted(&EightThreads));
        let npu = Npu::open(board.clone(), &NpuConfig::default(), None).unwrap();
        assert_eq!(npu.self_test(false, &host).failure, None);
        for (ty, experts, size, precision, residency, count) in cases {
            run(&npu, shape(ty, experts, size, precision).unwrap(), residency, count);
        }
        plan_every_extreme(&npu);

        // A copy is mostly heap when its matrices are tiny, so it is neither planned nor built.
        let small = shape(I8, 1, [1, 1, 1], High).unwrap();
        let layout = npu.plan(&small, Resident).unwrap().copy.unwrap().layout;
        let many = shape(I8, 1 << 20, [1, 1, 1], High).unwrap();
        assert_eq!(npu.plan(&many, Resident).unwrap_err().clause, "copy-too-fragmented");
        let built = bounded("prepare", &many, || npu.prepare(&Zeros(many.weight), layout, &host));
        assert!(matches!(built, Err(Fault::Memory(_))));
        board.assert_clean();
    }
}
