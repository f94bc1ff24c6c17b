//! Building one node of a graph, running it, and judging the result by the reference.

pub mod attention;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use ork_driver_api::{Host, Inline, Tensor, Workers};
use ork_graph::{DataType, Graph, Layout, Memory, Node, Operator, RegionId, View};

/// The types that a cache of keys or values can have.
pub const CACHE_TYPES: [DataType; 5] =
    [DataType::F16, DataType::F32, DataType::BF16, DataType::Q8_0, DataType::Q4_0];
/// The limit on a row's squared error over its squared size, where fp16's 11 bits are used.
pub const FP16_TOLERANCE: f64 = 5e-5;
/// What fills the gaps between rows. It is NaN in every type of float.
const GAP: u8 = 0xff;

/// Something that runs nodes.
pub trait Subject {
    /// What a failure calls it.
    fn name(&self) -> String;

    /// The limit on a row's squared error over its squared size.
    fn tolerance(&self) -> f64;

    /// Runs a node, unless it declines. It is for the subject to keep count of those.
    ///
    /// # Safety
    /// The node has been checked, and its tensors are valid.
    unsafe fn run(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        host: &Host,
    ) -> bool;
}

/// Operands, each in a region of its own.
pub struct Case {
    rng: Rng,
    inputs: Vec<View>,
    regions: Vec<Vec<u8>>,
}

impl Case {
    /// A case with no inputs yet.
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), inputs: Vec::new(), regions: Vec::new() }
    }

    /// Rows with a gap after each, whose axes 1 and 2 come in either order, as a cache's do.
    fn layout(&mut self, ty: DataType, sizes: [usize; 4]) -> Layout {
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

    /// Runs the operator on each subject, and compares each row of the result with the reference's.
    pub fn check(
        mut self,
        subjects: &[impl Subject],
        name: &str,
        operator: Operator,
        sizes: [usize; 4],
    ) {
        let layout = self.layout(DataType::F32, sizes);
        let output = self.region(layout);
        let node = Node { operator, inputs: self.inputs.clone(), output };
        let graph = Graph { temporaries: Vec::new(), nodes: vec![node.clone()] };
        let mut regions = HashMap::from_iter((0..).map(RegionId).zip(self.regions.clone()));
        ork_reference::run(&graph, &mut regions, &HashMap::new()).unwrap();
        let all = ork_reference::read(&output, &regions[&RegionId(self.inputs.len() as u64)]);

        for subject in subjects {
            let name = format!("{name} on {}", subject.name());
            let Some(mut bytes) = self.run(subject, &node, &Inline) else { continue };
            let results = ork_reference::read(&output, &bytes);
            let rows = results.chunks(sizes[0]).zip(all.chunks(sizes[0]));
            for (index, (row, expected)) in rows.enumerate() {
                compare(
                    row,
                    expected,
                    &all,
                    subject.tolerance(),
                    &format!("row {index} of {name}"),
                );
            }
            let threads = Threads(self.rng.usize(2..=16));
            let again = self.run(subject, &node, &threads);
            assert!(again.as_ref() == Some(&bytes), "{name} depends on the threads");
            for row in 0..layout.rows() {
                bytes[layout.row_offset(layout.row_position(row))..][..4 * sizes[0]].fill(GAP);
            }
            assert!(bytes.iter().all(|&byte| byte == GAP), "{name} wrote between rows");
        }
    }

    /// Returns the output's region, unless the subject declines.
    fn run(&self, subject: &impl Subject, node: &Node, workers: &dyn Workers) -> Option<Vec<u8>> {
        let copies = Vec::from_iter(self.regions.iter().map(|bytes| Guarded::new(bytes)));
        let starts = Vec::from_iter(copies.iter().map(|copy| copy.start));
        let tensors =
            Vec::from_iter(node.views().zip(starts).map(|(view, at)| Tensor::new(at, view.layout)));
        let (output, inputs) = tensors.split_last().unwrap();
        // SAFETY: the reference has checked the node, and the copies outlive the call.
        let ran =
            unsafe { subject.run(&node.operator, inputs, output, &Host::uninterrupted(workers)) };
        let mut after = Vec::from_iter(copies.iter().map(Guarded::to_vec));
        let output = after.pop().unwrap();
        assert!(after == self.regions[..after.len()], "an input was written");
        ran.then_some(output)
    }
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
struct Threads(usize);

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
