//! Runs a segment of a prompt: in bands where its routes allow, and otherwise step by step.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{Fault, MAX_CALL_ROWS};
use ork_planner::{Segment, Step};
use ork_protocol::Refusal;

use super::indices::Indices;
use super::product_step::Pending;
use super::turns::Unfinished;
use super::{Halt, Run};
use crate::processor::{Device, Processor};
use crate::router::{Declines, Preference};

/// The products of each of some consecutive steps.
pub type Routed<'p, 'a> = [Vec<Pending<'p, 'a>>];

/// Consecutive steps of a segment whose products all go to one device that has bands.
pub struct BandedSteps<'a> {
    pub steps: Range<usize>,
    pub tokens: usize,
    /// The most tokens in a band.
    band_rows: usize,
    pub processor: &'a Processor,
    pub device: Arc<Device>,
    /// [`Processor::changes`] when the steps were chosen.
    pub changes: u64,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    pub(super) fn segment(&mut self, segment: &Segment, indices: &Indices) -> Result<(), Halt> {
        let steps = self.program.plan.steps[segment.steps.clone()].iter();
        let routed = steps.map(|step| self.route_together(step.products(), indices));
        let (mut routed, mut index) = (routed.collect::<Result<Vec<_>, _>>()?, segment.steps.start);
        while !routed.is_empty() {
            let banded = self.find_stretch(index, segment.tokens, &routed, indices);
            let steps = banded.as_ref().map_or(index..index + 1, |it| it.steps.clone());
            let products = Vec::from_iter(routed.drain(..steps.len()));
            let left = match banded {
                Some(banded) => self.try_banded(&banded, products, indices)?,
                None => Some(products),
            };
            for (index, products) in steps.clone().zip(left.into_iter().flatten()) {
                self.step(index, products, indices)?;
            }
            index = steps.end;
        }
        Ok(())
    }

    /// Routes products that share an X. If a device with bands gets one, it is offered the others.
    fn route_together<'p>(
        &mut self,
        nodes: &[usize],
        indices: &'p Indices,
    ) -> Result<Vec<Pending<'p, 'a>>, Refusal>
    where
        'r: 'p,
    {
        let mut products = self.route_all(nodes, indices)?;
        let has_bands = |it: &&Pending| {
            let device =
                it.route.copy.as_ref().and_then(|_| it.route.candidate.processor.device().ok());
            device.is_some_and(|device| device.driver.bands().is_some())
        };
        if let Some((backend, _)) = products.iter().find(has_bands).map(Pending::device) {
            for pending in products.iter_mut().filter(|it| it.device().0 != backend) {
                *pending =
                    self.route(pending.product, Preference::Beside(backend), Declines::new())?;
            }
        }
        Ok(products)
    }

    /// The most steps that can run in bands from step `first` on, if they have anything to fuse.
    fn find_stretch(
        &self,
        first: usize,
        tokens: usize,
        routed: &Routed<'_, 'a>,
        indices: &Indices,
    ) -> Option<BandedSteps<'a>> {
        // No quota counts the guards' record of each token, so they get no more than in one call.
        if tokens > MAX_CALL_ROWS {
            return None;
        }
        let leader = routed[0].first()?;
        let processor = leader.route.candidate.processor;
        let (changes, device) = (processor.changes(), processor.device().ok()?);
        let driver = device.driver.bands()?;
        let band_rows = |(step, products): (&Step, &Vec<Pending>)| {
            // Of rows that are scattered to one place the last must win, and bands overtake each other.
            let has_repeats =
                step.nodes().any(|node| step.products().is_empty() && indices.has_repeats(node));
            let is_there = |it: &Pending| {
                it.device() == (processor.backend, device.generation) && it.route.copy.is_some()
            };
            if has_repeats || !products.iter().all(is_there) {
                return None;
            } else if products.is_empty() {
                return Some(tokens);
            }
            let rows =
                driver.band_rows(&Vec::from_iter(products.iter().map(|it| it.product.shape)));
            rows.map_err(|why| processor.counters.lock().declined(&Arc::new(why))).ok()
        };
        let steps = &self.program.plan.steps[first..];
        let limits = Vec::from_iter(steps.iter().zip(routed).map_while(band_rows));
        steps[..limits.len()].iter().find_map(Step::chain)?;
        let (steps, band_rows) = (first..first + limits.len(), limits.into_iter().min()?);
        Some(BandedSteps { steps, tokens, band_rows, processor, device, changes })
    }

    /// If the bands fail, it returns each step's products, to be run step by step after all.
    fn try_banded<'p>(
        &mut self,
        banded: &BandedSteps<'a>,
        mut routed: Vec<Vec<Pending<'p, 'a>>>,
        indices: &Indices,
    ) -> Result<Option<Vec<Vec<Pending<'p, 'a>>>>, Halt> {
        let commits = self.program.plan.commit.is_some_and(|step| banded.steps.contains(&step));
        self.turns.begin_step(commits)?;
        let unfinished = match self.run_in_bands(banded, &mut routed, indices) {
            Ok(times) => {
                self.count_banded(banded, routed, &times, indices);
                return Ok(None);
            }
            Err(unfinished) => unfinished,
        };
        if let Unfinished::Fault(Fault::Memory(_) | Fault::NotReady(_)) = unfinished {
            // The device may still manage whole products, whose jobs it can make smaller.
            unfinished
                .into_decline()?
                .inspect(|why| banded.processor.counters.lock().declined(why));
            for pending in routed.iter_mut().flatten() {
                (pending.device_time, pending.redone) = Default::default();
            }
            return Ok(Some(routed));
        }
        let again = |products: Vec<_>| match products.is_empty() {
            true => Ok(products),
            false => self.route_again(products, unfinished.clone()),
        };
        routed.into_iter().map(again).collect::<Result<_, _>>().map(Some)
    }

    /// A pass's time goes to its chain, as far as that is estimated to need it. The rest goes to the
    /// products that it waited for, or else to those that it fed.
    fn count_banded(
        &mut self,
        banded: &BandedSteps<'a>,
        routed: Vec<Vec<Pending>>,
        times: &[Duration],
        indices: &Indices,
    ) {
        let steps = &self.program.plan.steps[banded.steps.clone()];
        let threads = self.service.cpu.workers().threads();
        let mut of_products = vec![Duration::ZERO; times.len()];
        for (phase, mut time) in times.iter().copied().enumerate() {
            let taken = phase.checked_sub(1).map_or(&[][..], |before| &routed[before]);
            if let Some(chain) = steps.get(phase).and_then(Step::chain) {
                let nanoseconds =
                    self.runner(chain, indices).unit_time * (chain.units / threads) as f32;
                let own = time.min(Duration::from_secs_f32(1e-9 * nanoseconds));
                self.count_chain(chain, own, !routed[phase].is_empty());
                self.summary.fused +=
                    taken.iter().filter_map(|it| self.bindings.result_slot(it.product.y)).count();
                time -= own;
            }
            of_products[phase - usize::from(!taken.is_empty())] += time;
        }
        for (products, time) in routed.into_iter().zip(of_products) {
            self.finish(products, time);
        }
        self.summary.banded_steps += steps.len();
    }
}

impl BandedSteps<'_> {
    /// The fewest bands, about even. Devices pad rows to a multiple of 4, so that is their height.
    pub fn bands(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let tokens = self.tokens;
        let rows = tokens
            .div_ceil(tokens.div_ceil(self.band_rows))
            .next_multiple_of(4)
            .min(self.band_rows);
        (0..tokens).step_by(rows).map(move |first| first..tokens.min(first + rows))
    }
}
