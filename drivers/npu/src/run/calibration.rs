//! The cost model, as the self-test measured it and as recent jobs have corrected it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::plan::Model;

/// Shorter times are mostly noise.
const SHORTEST_SAMPLE: f64 = 200e-6;
const LARGEST_DRIFT: f64 = 8.0;
/// A correction lapses, or one that sent all work elsewhere could never be undone.
const DRIFT_LASTS: Duration = Duration::from_secs(60);

/// Seconds spent, beside what the model expected.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    /// On the NPU and in its submits. Modelled if a simulated kernel tells no time.
    pub device: f64,
    pub modelled_device: f64,
    /// From handing each job over to hearing of its end, with both threads' wake-ups. That is the
    /// cost of a submit only for a lone job on an idle NPU.
    pub round_trip: f64,
    pub host: f64,
    pub modelled_host: f64,
    pub conversion: f64,
    pub modelled_conversion: f64,
    /// The most cores in one job.
    pub cores: usize,
    /// The most tasks that one core had in one job.
    pub longest_chain: usize,
}

impl Timing {
    /// Measured and modelled seconds, in the order of [`Model::slowed`].
    pub fn comparisons(&self) -> [(f64, f64); 3] {
        [
            (self.device, self.modelled_device),
            (self.host, self.modelled_host),
            (self.conversion, self.modelled_conversion),
        ]
    }

    pub fn add(&mut self, other: &Self) {
        self.device += other.device;
        self.modelled_device += other.modelled_device;
        self.round_trip += other.round_trip;
        self.host += other.host;
        self.modelled_host += other.modelled_host;
        self.conversion += other.conversion;
        self.modelled_conversion += other.modelled_conversion;
        self.cores = self.cores.max(other.cores);
        self.longest_chain = self.longest_chain.max(other.longest_chain);
    }
}

pub struct Calibration {
    published: Model,
    /// A simulated board's host is not this machine, whose times must stay out of its model.
    is_simulated: bool,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
struct State {
    measured: Model,
    /// The factors of [`Model::slowed`].
    drift: [f64; 3],
    observed: Instant,
}

impl State {
    fn new(measured: Model) -> Self {
        Self { measured, drift: [1.0; 3], observed: Instant::now() }
    }

    fn lapse(&mut self) {
        if self.observed.elapsed() > DRIFT_LASTS {
            *self = Self::new(self.measured);
        }
    }
}

impl Calibration {
    pub fn new(published: Model, is_simulated: bool) -> Self {
        Self { published, is_simulated, state: Mutex::new(State::new(published)) }
    }

    pub fn published(&self) -> Model {
        self.published
    }

    pub fn model(&self) -> Model {
        let mut state = self.state.lock();
        state.lapse();
        state.measured.slowed(state.drift)
    }

    pub fn set(&self, measured: Model) {
        *self.state.lock() = State::new(measured);
    }

    /// Moves the model a little towards a call's times. No one call can move it far.
    pub fn observe(&self, timing: &Timing) {
        let mut state = self.state.lock();
        state.lapse();
        let believed = if self.is_simulated { 1 } else { 3 };
        for (index, (measured, modelled)) in
            timing.comparisons().into_iter().take(believed).enumerate()
        {
            if modelled >= SHORTEST_SAMPLE {
                let step = (measured / modelled).clamp(0.5, 2.0).powf(0.125);
                state.drift[index] =
                    (state.drift[index] * step).clamp(1.0 / LARGEST_DRIFT, LARGEST_DRIFT);
                state.observed = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_times_keep_the_model_current_and_one_outlier_barely_moves_it() {
        let calibration =
            Calibration::new(Model::published(crate::KernelDriver::Rknpu, 1e9), false);
        let cost = || calibration.model().pass(128, 128, 4 << 20, 1);
        let (start, observe) = (cost(), |device| {
            calibration.observe(&Timing { device, modelled_device: cost(), ..Timing::default() });
        });
        observe(1000.0 * start);
        assert!(cost() < 1.1 * start);
        (0..50).for_each(|_| observe(3.0 * start));
        assert!((cost() / start - 3.0).abs() < 0.05);
    }
}
