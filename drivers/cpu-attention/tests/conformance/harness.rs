//! Building one node, running it, and judging the result by the reference.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use ork_cpu_attention::Kernels;
use ork_driver_api::{Cancelled, Host, Inline, Pacer, Tensor, Workers};
use ork_graph::{DataType, Graph, Layout, Memory, Node, Operator, RegionId, View};

/// What fills the gaps between rows. It is NaN in every type of float.
const GAP: u8 = 0xff;

/// The limit on a row's squared error over its squared size. fp16 has 11 bits and f32 has 24, of
/// which the exponential of a large logit loses some.
pub fn tolerance(kernels: Kernels) -> f64 {
    if kernels.name() == "neon-dotprod" { 5e-5 } else { 1e-9 }
}

/// Operands, each in a region of its own.
pub struct Case {
    pub rng: Rng,
    inputs: Vec<View>,
    regions: Vec<Vec<u8>>,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), inputs: Vec::new(), regions: Vec::new() }
    }

    /// Rows with a gap after each, whose axes 1 and 2 come in either order, as a cache's do.
    pub fn layout(&mut self, ty: DataType, sizes: [usize; 4]) -> Layout {
        let mut layout = Layout::dense(ty, &sizes);
        let mut stride = layout.strides[1] + self.rng.usize(..3) * ty.alignment();
        for axis in if self.rng.bool() { [1, 2, 3] } else { [2, 1, 3] } {
            layout.strides[axis] = stride;
            stride *= sizes[axis];
        }
        layout
    }

    /// Adds an input. `value` gets each position, and a number from -1 to 1.
    pub fn input(
        &mut self,
        ty: DataType,
        sizes: [usize; 4],
        value: impl Fn([usize; 4], f64) -> f64,
    ) {
        let layout = self.layout(ty, sizes);
        let values = Vec::from_iter((0..layout.elements()).map(|index| {
            let [i, j, k] = layout.row_position(index / sizes[0]);
            value([index % sizes[0], i, j, k], 2.0 * self.rng.f64() - 1.0)
        }));
        let view = self.region(layout);
        ork_reference::write(&view, &mut self.regions[self.inputs.len()], &values);
        self.inputs.push(view);
    }

    fn region(&mut self, layout: Layout) -> View {
        let memory = Memory::Region(RegionId(self.regions.len() as u64));
        self.regions.push(vec![GAP; layout.span()]);
        View { memory, offset: 0, layout }
    }

    /// Runs the operator on every set, and compares each row of the result with the reference's.
    pub fn check(mut self, name: &str, operator: Operator, sizes: [usize; 4]) {
        let layout = self.layout(DataType::F32, sizes);
        let output = self.region(layout);
        let node = Node { operator, inputs: self.inputs.clone(), output };
        let graph = Graph { temporaries: Vec::new(), nodes: vec![node.clone()] };
        let mut regions = HashMap::from_iter((0..).map(RegionId).zip(self.regions.clone()));
        ork_reference::run(&graph, &mut regions, &HashMap::new()).unwrap();
        let all = ork_reference::read(&output, &regions[&RegionId(self.inputs.len() as u64)]);

        for kernels in Kernels::all() {
            let name = format!("{name} on {kernels:?}");
            let mut bytes = self.run(kernels, &node, &Inline);
            let results = ork_reference::read(&output, &bytes);
            let rows = results.chunks(sizes[0]).zip(all.chunks(sizes[0]));
            for (index, (row, expected)) in rows.enumerate() {
                compare(row, expected, &all, tolerance(kernels), &format!("row {index} of {name}"));
            }
            let threads = Threads(self.rng.usize(2..=16));
            assert!(bytes == self.run(kernels, &node, &threads), "{name} depends on the threads");
            for row in 0..layout.rows() {
                bytes[layout.row_offset(layout.row_position(row))..][..4 * sizes[0]].fill(GAP);
            }
            assert!(bytes.iter().all(|&byte| byte == GAP), "{name} wrote between rows");
        }
    }

    /// Returns the output's region.
    fn run(&self, kernels: Kernels, node: &Node, workers: &dyn Workers) -> Vec<u8> {
        let copies = Vec::from_iter(self.regions.iter().map(|bytes| Guarded::new(bytes)));
        let starts = Vec::from_iter(copies.iter().map(|copy| copy.start));
        let tensors =
            Vec::from_iter(node.views().zip(starts).map(|(view, at)| Tensor::new(at, view.layout)));
        // SAFETY: the reference has checked the node, and the copies outlive the call.
        unsafe { run(kernels, &node.operator, &tensors, &Host::uninterrupted(workers)) }.unwrap();
        let mut after = Vec::from_iter(copies.iter().map(Guarded::to_vec));
        let output = after.pop().unwrap();
        assert!(after == self.regions[..after.len()], "an input was written");
        output
    }
}

/// Runs a node whose output is the last tensor.
///
/// # Safety
/// As [`Kernels::run`].
pub unsafe fn run(
    kernels: Kernels,
    operator: &Operator,
    tensors: &[Tensor],
    host: &Host,
) -> Result<(), Cancelled> {
    let (output, inputs) = tensors.split_last().unwrap();
    // SAFETY: the caller vouches for the node.
    unsafe { kernels.run(operator, inputs, output, &mut Pacer::new(host)) }
}

fn mean_square(values: impl Iterator<Item = f64>) -> f64 {
    let (count, sum) =
        values.fold((0, 0.0), |(count, sum), value| (count + 1, sum + value * value));
    sum / f64::from(count)
}

/// A row of zeros must be exact, and one that has seen NaN must show it. A row of a few elements can
/// be tiny by chance, so its error is set against all the results.
fn compare(row: &[f64], expected: &[f64], all: &[f64], tolerance: f64, name: &str) {
    if expected.iter().any(|value| !value.is_finite()) {
        return assert!(row.iter().any(|value| !value.is_finite()), "{name} is finite");
    }
    let size = match mean_square(expected.iter().copied()) {
        size if size == 0.0 || row.len() >= 16 => size,
        size => {
            size.max(mean_square(all.iter().copied().filter(|value| value.is_finite()).take(256)))
        }
    };
    let error = mean_square(row.iter().zip(expected).map(|(a, b)| a - b));
    assert!(error <= tolerance * size, "{name} has an error of {:e}", error / size);
}

/// Claims some number of threads, and runs jobs from the last to the first on two.
pub struct Threads(pub usize);

impl Workers for Threads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        let claimed = AtomicUsize::new(1);
        let work = || {
            while let Some(index) = jobs.checked_sub(claimed.fetch_add(1, Ordering::Relaxed)) {
                job(index);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(work);
            work();
        });
    }
}

/// Bytes that end where a page with no access begins, so that reading past them is fatal.
struct Guarded {
    start: *mut u8,
    len: usize,
    mapping: (*mut libc::c_void, usize),
}

impl Guarded {
    /// No system has larger pages.
    const PAGE: usize = 1 << 16;

    fn new(bytes: &[u8]) -> Self {
        let (len, room) = (bytes.len(), bytes.len().next_multiple_of(Self::PAGE));
        let (size, flags) = (room + Self::PAGE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and the bytes go to the end of its accessible part.
        unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0);
            assert_eq!(libc::mprotect(mapping, room, libc::PROT_READ | libc::PROT_WRITE), 0);
            let start = mapping.cast::<u8>().add(room - len);
            start.copy_from(bytes.as_ptr(), len);
            Self { start, len, mapping: (mapping, size) }
        }
    }

    fn to_vec(&self) -> Vec<u8> {
        // SAFETY: the bytes are mapped, and no kernel is running.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        unsafe { libc::munmap(self.mapping.0, self.mapping.1) };
    }
}
