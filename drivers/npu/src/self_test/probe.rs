//! Products with known answers, run through the same code as a client's.

use std::mem;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use half::f16;
use ork_driver_api::{
    DeviceCopy, DmaBufRange, Fault, Host, Input, Layout, Op, Output, PlainWeight, Plan, Rounding,
    Shape, Task,
};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType, reference, synthetic};

use crate::kernel::dma_buf::HeapBuffer;
use crate::plan::{Arithmetic, Modes, Recipe};
use crate::program::Format;
use crate::run::{Engine, Settings, Stop, Timing};
use crate::weight::Resident;

/// M, K and N of a product that any working NPU manages.
pub const SMALL: [usize; 3] = [4, 32, 32];
/// Beyond any id that the daemon gives out.
const DMA_BUF_ID: u64 = u64::MAX;
/// Small whole numbers times this are fp16 subnormals.
const SUBNORMAL: f32 = 1.0 / (1 << 20) as f32;

/// Runs products in one set of modes.
#[derive(Clone, Copy)]
pub struct Prober<'a> {
    pub engine: &'a Engine,
    pub host: &'a Host<'a>,
    pub modes: Modes,
}

/// A product whose every sum is exact in either format.
struct Question {
    shape: Shape,
    weight: PlainWeight,
    x: Vec<u16>,
    answer: Vec<f64>,
}

impl Question {
    /// The data differs every time, so that no earlier result can pass.
    fn new(format: Format, [m, k, n]: [usize; 3], x_unit: f32) -> Self {
        let (ty, element) = match format {
            Format::Int8 => (WeightType::I8, ElementType::I8),
            Format::Fp16 => (WeightType::F16, ElementType::F16),
        };
        let draw = |count, unit: f32| {
            let integers = synthetic::integers(count, fastrand::u64(..));
            let half = |&value: &i8| f16::from_f32(f32::from(value >> 4) * unit).to_bits();
            match format {
                Format::Int8 => bytemuck::pod_collect_to_vec(&integers),
                Format::Fp16 => integers.iter().map(half).collect::<Vec<u16>>(),
            }
        };
        let spec = WeightSpec::new(ty, n, k).expect("the self-test's shapes are valid");
        let (x, bytes) = (draw(m * k, x_unit), bytemuck::pod_collect_to_vec(&draw(n * k, 1.0)));
        let answer = match format {
            Format::Int8 => reference::matmul::<i8>(bytemuck::cast_slice(&x), spec, &bytes),
            Format::Fp16 => reference::matmul::<f16>(bytemuck::cast_slice(&x), spec, &bytes),
        };
        let shape = Shape::new(OpKind::Matmul, spec, m, element, Precision::High);
        Self { shape, weight: PlainWeight { spec, bytes }, x, answer }
    }

    fn judge(&self, y: &[i32]) -> Result<(), Stop> {
        let value = |&word: &i32| match self.shape.input {
            ElementType::I8 => f64::from(word),
            _ => f32::from_bits(word.cast_unsigned()).into(),
        };
        let wrong =
            y.iter().map(value).zip(&self.answer).filter(|(value, right)| value != *right).count();
        let Shape { m, weight: WeightSpec { ty, k, n, .. }, .. } = self.shape;
        match wrong {
            0 => Ok(()),
            _ => Err(Stop::Wrong(format!("{wrong} of the results of {ty} {m}x{k}x{n} are wrong"))),
        }
    }
}

impl Prober<'_> {
    /// Checks every result of one product.
    pub fn ask(&self, format: Format, size: [usize; 3]) -> Result<Timing, Stop> {
        self.ask_repeatedly(format, size, 1)
    }

    /// The same, `times` times over. Markers keep one answer from passing for the next.
    pub fn ask_repeatedly(
        &self,
        format: Format,
        size: [usize; 3],
        times: usize,
    ) -> Result<Timing, Stop> {
        let question = Question::new(format, size, 1.0);
        let ([m, k, n], x) = (size, &question.x);
        let copy = self.copy(&question.shape, &question.weight)?;
        let ask = || {
            let mut y = vec![0i32; m * n];
            let (x, output) = match format {
                Format::Int8 => {
                    (Input::dense::<i8>(bytemuck::cast_slice(x), k), Output::dense(&mut y, n))
                }
                Format::Fp16 => (
                    Input::dense::<f16>(bytemuck::cast_slice(x), k),
                    Output::dense::<f32>(bytemuck::cast_slice_mut(&mut y), n),
                ),
            };
            let timing =
                self.run(question.shape, (&question.weight, Some(&copy)), x, output, true)?;
            question.judge(&y).map(|()| timing)
        };
        (1..times).try_fold(ask()?, |_, _| ask())
    }

    /// Checks products whose X and Y stay in a dma-buf, twice so that both syncs matter.
    ///
    /// Nothing scales such an X, so the second has subnormals, which the NPU must honour.
    pub fn ask_in_place(
        &self,
        format: Format,
        size: [usize; 3],
        heap: &mut HeapBuffer,
        len: usize,
    ) -> Result<(), Stop> {
        let [m, k, n] = size;
        let earlier = mem::take(&mut *self.engine.in_place.lock());
        let asked = [1.0, SUBNORMAL].into_iter().try_for_each(|unit| {
            let question = Question::new(format, size, unit);
            let (x_bytes, element) = (m * k * format.bytes(), question.shape.input);
            // SAFETY: only this thread has the dma-buf, and no job is running.
            let memory = unsafe { heap.memory.bytes_mut(0..len) };
            memory.fill(0xFF);
            memory[..x_bytes].copy_from_slice(bytemuck::cast_slice(&question.x));
            let start = NonNull::from(memory).cast::<u8>();
            let range = |offset| Some(DmaBufRange { id: DMA_BUF_ID, fd: heap.fd(), len, offset });
            let layout = |element: ElementType, columns| Layout {
                element,
                rows: m,
                columns,
                stride: columns * element.bytes(),
            };
            assert!(x_bytes + 4 * m * n <= len);
            // SAFETY: both lie in the mapping, apart, and X's size keeps Y aligned.
            let (x, y) = unsafe {
                let y = Output::from_raw(
                    start.add(x_bytes),
                    layout(element.product(), n),
                    range(x_bytes),
                );
                (Input::from_raw(start, layout(element, k), range(0)), y)
            };
            let copy = self.copy(&question.shape, &question.weight)?;
            self.run(question.shape, (&question.weight, Some(&copy)), x, y, true)?;
            // SAFETY: the job is over.
            question.judge(bytemuck::cast_slice(unsafe {
                heap.memory.bytes(x_bytes..x_bytes + 4 * m * n)
            }))
        });
        // The counts are of clients' operands.
        let counts = mem::replace(&mut *self.engine.in_place.lock(), earlier);
        let refusal = self.engine.imports.forget(DMA_BUF_ID);
        asked?;
        match refusal {
            Some(why) => Err(Fault::Device(format!("the import failed: {why}")).into()),
            None if counts.outputs < 2 => Err(Stop::Wrong("was right only on copies".into())),
            None => Ok(()),
        }
    }

    /// The quickest of a few calls, and its whole time. Results get the checks of normal service.
    pub fn time(&self, shape: Shape, is_resident: bool) -> Result<(Timing, Duration), Stop> {
        let Shape { weight: spec, m, .. } = shape;
        let weight = PlainWeight { spec, bytes: synthetic::weight(spec, 1) };
        let copy = is_resident.then(|| self.copy(&shape, &weight)).transpose()?;
        let (integers, floats) =
            (synthetic::integers(m * spec.k, 2), synthetic::floats(m * spec.k, 2));
        let mut y = vec![0i32; m * spec.n];
        let mut call = || {
            let (x, y) = match shape.input {
                ElementType::I8 => (Input::dense(&integers, spec.k), Output::dense(&mut y, spec.n)),
                _ => (
                    Input::dense(&floats, spec.k),
                    Output::dense::<f32>(bytemuck::cast_slice_mut(&mut y), spec.n),
                ),
            };
            let start = Instant::now();
            self.run(shape, (&weight, copy.as_ref()), x, y, false)
                .map(|timing| (timing, start.elapsed()))
        };
        // Modelled times do not vary.
        let repeats = if self.engine.kernel.is_simulated() { 0 } else { 4 };
        (0..repeats).try_fold(call()?, |best, _| {
            call().map(|next| if next.1 < best.1 { next } else { best })
        })
    }

    fn copy(&self, shape: &Shape, weight: &PlainWeight) -> Result<DeviceCopy, Stop> {
        let recipe = Recipe::new(Arithmetic::of(shape), &self.modes);
        // Not from the budget, which may be used up.
        Ok(Box::new(Resident::new(weight, recipe, &self.engine.transient, self.host)?))
    }

    fn run<'t>(
        &self,
        shape: Shape,
        (weight, copy): (&'t PlainWeight, Option<&'t DeviceCopy>),
        x: Input<'t>,
        y: Output<'t>,
        is_probe: bool,
    ) -> Result<Timing, Stop> {
        let plan = Plan {
            tactic: "self-test",
            cost: Duration::ZERO,
            copy: None,
            passed_over: None,
            rounding: Rounding::F32,
        };
        let task = Task::new((shape, plan), Op::Matmul { x }, weight, copy, y);
        self.engine.run(&mut [task], Settings { modes: self.modes, is_probe }, self.host)
    }
}
