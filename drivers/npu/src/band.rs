//! Bands of int8 products. A band is one job, whose rows the daemon's threads put and take.

use std::cell::RefCell;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{
    Band, Decline, DeviceCopy, Fault, Host, Input, Output, RunsBands, Shape, StagingError, Variance,
};
use ork_timeline::{Load, cycles};
use parking_lot::Mutex;

use crate::Npu;
use crate::host::{self, Rotation, Scaled};
use crate::plan::{Arithmetic, Limits, ProductOutline, Recipe};
use crate::program::Format;
use crate::run::{Launcher, QUAD, Results, RunningJob, StagedJob, Stop, quads, verify};
use crate::weight::{Panel, Resident, RowConverter};

/// What one task holds at K = 2048. A taller band would stream the weights again anyway.
const MOST_ROWS: usize = 128;
/// With fewer, streaming the weights for each band would cost more than the overlap saves.
const FEWEST_ROWS: usize = 64;

thread_local! {
    /// A thread's working space: a converter, the row that it makes, and sums of slices.
    static SPACE: RefCell<(RowConverter, Vec<u8>, Vec<i32>)> = RefCell::default();
}

struct OpenBand<'a> {
    npu: &'a Npu,
    launcher: Launcher<'a>,
    /// Those of each product.
    panels: Vec<&'a [Arc<Panel>]>,
    /// The sum of every column of every product, each times its product's [`multiplier`].
    weight_sum: Vec<i32>,
    weight_errors: Vec<Variance>,
    rows: Vec<Mutex<Row>>,
    state: State<'a>,
}

/// What is kept of a row of X.
#[derive(Clone, Copy, Default)]
struct Row {
    scaled: Scaled,
    /// What all its results must add up to.
    total: i32,
}

enum State<'a> {
    Staged(StagedJob<'a>),
    /// The lock is never taken. It lets threads share a band, as they do in the other states.
    Flying(Mutex<RunningJob<'a>>),
    Landed(Results<'a>),
    Failed,
}

impl RunsBands for Npu {
    fn band_rows(&self, shapes: &[Shape]) -> Result<usize, Decline> {
        if shapes.iter().any(|shape| Arithmetic::of(shape) != Arithmetic::Rotated) {
            return Err(Decline::new("band-precision", "bands are for precision auto"));
        } else if shapes.iter().any(|shape| shape.weight.experts > 1) {
            return Err(Decline::new("band-stack", "bands are for weights of one matrix"));
        }
        let settings = self.settings();
        let recipe = Recipe::new(Arithmetic::Rotated, &settings.modes);
        let depth = recipe.depth(shapes[0].weight.k);
        let product = |shape: &Shape| {
            let panels = recipe.panels(&depth, shape.weight.n, recipe.panel_bytes());
            ProductOutline { rows: MOST_ROWS, input: 0, panels: recipe.outline(0, &panels) }
        };
        let products = Vec::from_iter(shapes.iter().map(product));
        let launcher = Launcher::new(&self.engine, settings, &depth);
        match launcher.work(&products).rows_in_one_job(MOST_ROWS, &self.engine.limits()) {
            _ if self.engine.is_short_of_memory() => Err(Self::short_of_memory()),
            rows @ FEWEST_ROWS.. => Ok(rows),
            rows => Err(Decline::new(
                "band-too-short",
                format!(
                    "one job would hold {rows} rows of these products, and a band needs {FEWEST_ROWS}"
                ),
            )),
        }
    }

    fn open_band<'a>(
        &'a self,
        rows: usize,
        copies: &[&'a DeviceCopy],
    ) -> Result<Box<dyn Band + 'a>, Fault> {
        let settings = self.settings();
        let weights = Vec::from_iter(copies.iter().map(|copy| self.engine.resident(copy)));
        let Resident { depth, recipe, .. } = weights[0];
        assert!(
            recipe.arithmetic == Arithmetic::Rotated
                && weights.iter().all(|it| it.spec.k == depth.k && it.spec.experts == 1)
        );
        if !recipe.is_allowed(&settings.modes) || weights.iter().any(|it| it.recipe != *recipe) {
            return Err(Fault::Memory("a weight is laid out for other modes".into()));
        }
        let panels = Vec::from_iter(weights.iter().map(|weight| &weight.experts[0][..]));
        let outlines = Vec::from_iter(panels.iter().map(|panels| Panel::outline(panels, rows, 0)));
        let launcher = Launcher::new(&self.engine, settings, depth);
        let work = launcher.work(&outlines);
        // Copies that were made in a crowded address space have more panels than `band_rows` knew.
        if work.rows_in_one_job(rows, &Limits::roomy(f64::INFINITY)) < rows {
            return Err(Fault::Memory("the weights are in too many pieces for one job".into()));
        }
        let staged =
            launcher.stage(work.one_job()).inspect_err(|_| self.engine.note_memory_shortage())?;

        let mut weight_sum = vec![0; depth.padded()];
        for (product, panels) in panels.iter().enumerate() {
            for panel in *panels {
                host::add_multiples(&mut weight_sum, &panel.checksum.integers, multiplier(product));
            }
        }
        Ok(Box::new(OpenBand {
            npu: self,
            launcher,
            weight_errors: panels.iter().map(|panels| Panel::error(panels)).collect(),
            panels,
            weight_sum,
            rows: (0..rows).map(|_| Mutex::default()).collect(),
            state: State::Staged(staged),
        }))
    }
}

/// One exact check covers all of a row's products. In a plain sum, a bit that flipped one way in one
/// product and the other way in the next would cancel out, so each counts a different odd number of times.
fn multiplier(product: usize) -> i32 {
    i32::try_from(2 * product + 1).expect("a step has few products")
}

impl OpenBand<'_> {
    fn blame(&self, stop: Stop) -> Fault {
        self.npu.blame(&self.launcher.settings.modes, stop, Format::Int8)
    }

    /// Writes one of [`quads`] to `ys`, whose first row is the band's row `first`.
    fn take_quad(
        &self,
        results: &Results,
        quad: &Range<usize>,
        (ys, first): (&mut [Output], usize),
        sums: &mut Vec<i32>,
    ) -> Result<(), Stop> {
        let (mut rows, mut totals) = ([Row::default(); QUAD], [0i32; QUAD]);
        quad.clone().for_each(|row| rows[row % QUAD] = *self.rows[row].lock());
        for ((tile, panels), y) in results.job().tiles.iter().zip(&self.panels).zip(ys) {
            let multiplier = multiplier(tile.product);
            for block in &tile.outputs {
                let (columns, scales) = panels[block.panel].outputs(&block.columns);
                results.each_row(block, quad, sums, |row, results| {
                    // SAFETY: the matrix is borrowed mutably, and this is its only segment.
                    let out = unsafe { y.segment_mut(row - first, columns.clone()) };
                    let total =
                        host::scale_integers(results, scales, rows[row % QUAD].scaled.scale, out);
                    totals[row % QUAD] =
                        totals[row % QUAD].wrapping_add(total.wrapping_mul(multiplier));
                });
            }
        }
        totals
            .into_iter()
            .zip(rows)
            .try_for_each(|(total, row)| verify::check_total(total, row.total))
    }
}

impl Band for OpenBand<'_> {
    fn rows_together(&self) -> usize {
        if self.launcher.depth.is_cube { QUAD } else { 1 }
    }

    fn put(&self, first: usize, x: &Input) {
        let State::Staged(staged) = &self.state else { panic!("the band has started") };
        let (depth, mut widened) = (self.launcher.depth, Vec::new());
        assert_eq!(x.layout().columns, depth.k);
        SPACE.with_borrow_mut(|(converter, codes, _)| {
            codes.resize(depth.row_bytes(), 0);
            for index in 0..x.layout().rows {
                let mut row = self.rows[first + index].lock();
                row.scaled = converter.convert(depth, x.floats(index, &mut widened), false, codes);
                row.total = host::dot(bytemuck::cast_slice(codes), &self.weight_sum);
                for block in &staged.job.inputs {
                    // SAFETY: the row is locked.
                    unsafe { staged.put_row(block, first + index, codes) };
                }
            }
        });
    }

    fn start(&mut self, host: &Host) -> Result<(), Fault> {
        let State::Staged(staged) = mem::replace(&mut self.state, State::Failed) else {
            panic!("the band has started")
        };
        if self.npu.settings().modes != self.launcher.settings.modes {
            return Err(Fault::NotReady("a self-test has changed the NPU's modes".into()));
        }
        let elements = self.rows.len() * self.launcher.depth.padded();
        host.note(Load::of(elements, cycles::ROTATE + cycles::CHECK));
        let running = staged.start(&self.panels, host).map_err(|stop| self.blame(stop))?;
        self.state = State::Flying(Mutex::new(running));
        Ok(())
    }

    fn finish(&mut self, host: &Host) -> Result<Duration, Fault> {
        let State::Flying(running) = mem::replace(&mut self.state, State::Failed) else {
            panic!("the band is not on the device")
        };
        let results =
            Results::wait_for(running.into_inner(), host).map_err(|stop| self.blame(stop))?;
        let columns = self.panels.iter().copied().flatten().map(|panel| panel.scales.len());
        host.note(Load::of(self.rows.len() * columns.sum::<usize>(), cycles::SCALE));
        self.npu.engine.calibration.observe(&results.timing);
        let time = Duration::from_secs_f64(results.timing.device);
        self.state = State::Landed(results);
        Ok(time)
    }

    fn take(&self, rows: Range<usize>, ys: &mut [Output]) -> Result<(), Fault> {
        let State::Landed(results) = &self.state else { panic!("the band has no results") };
        assert_eq!(ys.len(), self.panels.len());
        let taken = SPACE.with_borrow_mut(|(_, _, sums)| {
            quads(rows.clone())
                .try_for_each(|it| self.take_quad(results, &it, (ys, rows.start), sums))
        });
        taken.map_err(|stop| self.blame(stop))
    }

    fn staging_error(&self, product: usize, row: usize) -> StagingError {
        let x = Rotation::new(self.launcher.depth.k).variance(self.rows[row].lock().scaled);
        StagingError { x, weight: self.weight_errors[product] }
    }
}
