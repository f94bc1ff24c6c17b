//! Runs [`BandedSteps`] in bands of tokens, so that the host and an accelerator work at once.
//!
//! Each band goes through the steps at its own pace, with a [`Pass`] before and after each of its
//! jobs. While the device has one band's job, the host does another's pass.

use std::collections::{BTreeSet, VecDeque};
use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ork_cpu::RowSource;
use ork_driver_api::{Band, Fault, Host, Pacer, RunsBands};
use ork_guard::Guard;
use ork_planner::Step;

use super::Run;
use super::banded::{BandedSteps, Routed};
use super::bindings::Bindings;
use super::indices::Indices;
use super::pass::{Miss, Pass, Phase};
use super::product_step::Pending;
use super::rows::Source;
use super::turns::Unfinished;
use crate::store::WeightCopy;

/// The bands that are under way at once. With two, a long pass would leave the device idle after a
/// short job. Each holds the device's buffers for two jobs.
const BANDS_AT_ONCE: usize = 4;

/// What the bands share. Each list has an entry for each step.
struct Pipeline<'c, 'a> {
    banded: &'c BandedSteps<'a>,
    driver: &'c dyn RunsBands,
    phases: &'c [Phase<'c>],
    copies: &'c [Vec<Arc<WeightCopy>>],
}

/// How far one band has come.
struct Progress<'c> {
    tokens: Range<usize>,
    /// The phase of its next pass.
    phase: usize,
    /// The products of the phase before that, which are on the device.
    previous: Option<Box<dyn Band + 'c>>,
    /// Those of the phase before that again, from which a row that misses gets its X once more.
    before_previous: Option<Box<dyn Band + 'c>>,
    /// The rows of `before_previous` that were redone, and so are stored already.
    redone: BTreeSet<usize>,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    /// Returns the time of each phase's passes, and last that of the passes after the last phase.
    pub(super) fn run_in_bands(
        &mut self,
        banded: &BandedSteps<'a>,
        routed: &mut Routed<'_, 'a>,
        indices: &Indices,
    ) -> Result<Vec<Duration>, Unfinished> {
        let phases = self.phases(banded, routed, indices)?;
        let copies_of = |products: &Vec<Pending>| {
            products.iter().filter_map(|it| it.route.copy.clone()).collect()
        };
        let copies = Vec::from_iter(routed.iter().map(copies_of));
        let driver = banded.device.driver.bands().expect("the steps were chosen for it");
        let pipeline = Pipeline { banded, driver, phases: &phases, copies: &copies };

        let (mut waiting, mut on_device) = (banded.bands().map(Progress::new), VecDeque::new());
        let mut times = vec![Duration::ZERO; phases.len() + 1];
        loop {
            let new = if on_device.len() < BANDS_AT_ONCE { waiting.next() } else { None };
            let Some(mut band) = new.or_else(|| on_device.pop_front()) else { return Ok(times) };
            while band.phase < phases.len() || band.previous.is_some() {
                let phase = band.phase;
                times[phase] += self.pass(&pipeline, &mut band, routed)?;
                if band.previous.is_some() {
                    on_device.push_back(band);
                    break;
                }
            }
        }
    }

    fn phases<'s>(
        &mut self,
        banded: &BandedSteps<'a>,
        routed: &Routed<'s, 'a>,
        indices: &'s Indices,
    ) -> Result<Vec<Phase<'s>>, Unfinished>
    where
        'r: 's,
    {
        let phase = |(step, products): (&'s Step, &Vec<Pending<'s, 'a>>)| Phase {
            chain: step.chain().map(|chain| self.runner(chain, indices)),
            x: products.first().and_then(|it| it.product.x),
            ys: products.iter().map(|it| it.product.y).collect(),
            guards: Vec::new(),
        };
        let steps = self.program.plan.steps[banded.steps.clone()].iter();
        let mut phases = Vec::from_iter(steps.zip(routed).map(phase));
        let Self { service, bindings, .. } = *self;
        // The first guard of a weight measures it, which is work for a turn.
        self.in_turn(banded, |host| {
            let pacer = &mut Pacer::new(host);
            for (phase, products) in phases.iter_mut().zip(routed) {
                for Pending { product, route, .. } in products {
                    let operands =
                        (product.inputs(0..banded.tokens, bindings), &product.weight.master);
                    let rounding = route.candidate.plan.rounding;
                    let guard =
                        Guard::new(&service.cpu, operands, rounding, product.standard, pacer);
                    phase.guards.push(guard?);
                }
            }
            Ok(())
        })?;
        Ok(phases)
    }

    /// Waits for a band's previous job, does its pass, and starts its next job.
    fn pass<'c>(
        &mut self,
        pipeline: &Pipeline<'c, 'a>,
        band: &mut Progress<'c>,
        routed: &mut Routed<'_, 'a>,
    ) -> Result<Duration, Unfinished> {
        let (bindings, banded) = (self.bindings, pipeline.banded);
        let (mut next, mut misses) = (None, Vec::new());
        let mut busy = self.in_turn(banded, |host| {
            host.checkpoint()?;
            if let Some(previous) = &mut band.previous {
                share_out(previous.finish(host)?, &mut routed[band.phase - 1]);
            }
            next = pipeline.open(band)?;
            misses = pipeline.pass(bindings, band, next.as_deref()).run(&mut Pacer::new(host))?;
            Ok(())
        })?;
        let pass = pipeline.pass(bindings, band, next.as_deref());
        let fed = routed.get(band.phase).into_iter().flatten().map(|pending| pending.product.shape);
        self.put_pass_on_timeline(&pass, banded.tokens, fed);
        let redone = BTreeSet::from_iter(misses.iter().map(|miss| miss.row));
        if !redone.is_empty() {
            busy += self.in_turn(banded, |_| pipeline.store(&pass, band, &redone))?;
            busy += self.redo_misses(pipeline, band.phase - 1, &misses, routed)?;
            // SAFETY: the pool has left the band.
            redone.iter().for_each(|&row| unsafe { pass.feed(row..row + 1, None) });
        }
        if let Some(next) = &mut next {
            busy += self.in_turn(banded, |host| next.start(host))?;
        }
        band.before_previous = std::mem::replace(&mut band.previous, next);
        (band.phase, band.redone) = (band.phase + 1, redone);
        Ok(busy)
    }

    /// Computes the rows of a phase's products that missed again, where they are stored.
    fn redo_misses(
        &mut self,
        pipeline: &Pipeline<'_, 'a>,
        phase: usize,
        misses: &[Miss],
        routed: &mut Routed<'_, 'a>,
    ) -> Result<Duration, Unfinished> {
        let Phase { chain, x, .. } = &pipeline.phases[phase];
        let source = chain.as_ref().zip(*x).map(|(runner, x)| Source { runner, x, first_row: 0 });
        let source = source.as_ref().map(|source| source as &dyn RowSource);
        let redo = |misses: &[Miss]| {
            let rows = Vec::from_iter(misses.iter().map(|miss| miss.row));
            let pending = &mut routed[phase][misses[0].product];
            self.redo(pending, 0..pipeline.banded.tokens, source, &rows)
        };
        misses.chunk_by(|a, b| a.product == b.product).map(redo).sum()
    }

    fn in_turn(
        &mut self,
        banded: &BandedSteps<'a>,
        work: impl FnOnce(&Host) -> Result<(), Fault>,
    ) -> Result<Duration, Unfinished> {
        self.on_device((banded.processor, banded.device.generation), iter::empty(), |_, host| {
            // Jobs stay on the device between turns, and a self-test may have discarded them.
            if banded.processor.changes() != banded.changes {
                return Err(Fault::NotReady("the device changed state during a layer".into()));
            }
            work(&host)
        })
    }
}

impl Progress<'_> {
    fn new(tokens: Range<usize>) -> Self {
        Self { tokens, phase: 0, previous: None, before_previous: None, redone: BTreeSet::new() }
    }
}

impl<'c> Pipeline<'c, '_> {
    /// The products that a band's next pass feeds, if there are any.
    fn open(&self, band: &Progress) -> Result<Option<Box<dyn Band + 'c>>, Fault> {
        let copies = self.copies.get(band.phase).filter(|copies| !copies.is_empty());
        let open = |copies: &'c Vec<Arc<WeightCopy>>| {
            self.driver
                .open_band(band.tokens.len(), &Vec::from_iter(copies.iter().map(|it| &it.data)))
        };
        copies.map(open).transpose()
    }

    fn pass<'p>(
        &'p self,
        bindings: &'p Bindings<'p>,
        band: &'p Progress,
        next: Option<&'p (dyn Band + 'c)>,
    ) -> Pass<'p> {
        let phase = self.phases.get(band.phase);
        Pass {
            bindings,
            tokens: band.tokens.clone(),
            previous: band
                .previous
                .as_deref()
                .map(|previous| (&self.phases[band.phase - 1], previous as _)),
            chain: phase.and_then(|phase| phase.chain.as_ref()),
            next: phase.zip(next.map(|next| next as _)),
        }
    }

    /// Stores what was fused away of some rows: the previous results, and those behind their X.
    fn store(&self, pass: &Pass, band: &Progress, rows: &BTreeSet<usize>) -> Result<(), Fault> {
        let before_previous =
            band.before_previous.as_deref().map(|it| (&self.phases[band.phase - 2], it as _));
        for &row in rows {
            for products in before_previous
                .filter(|_| !band.redone.contains(&row))
                .into_iter()
                .chain(pass.previous)
            {
                // SAFETY: the pool has left the band.
                unsafe { pass.take(products, &(row..row + 1), None) }?;
            }
        }
        Ok(())
    }
}

/// Gives each of a job's products its share of the device's time.
fn share_out(time: Duration, products: &mut [Pending]) {
    let columns = |pending: &Pending| pending.product.shape.weight.n as f64;
    let total: f64 = products.iter().map(columns).sum();
    for pending in products {
        let share = time.mul_f64(columns(pending) / total);
        *pending.device_time.get_or_insert_default() += share;
    }
}
