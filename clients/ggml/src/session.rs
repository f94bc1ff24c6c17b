//! The process's connection to the daemon, and its recovery when the daemon restarts.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result};
use ork_client::{Client, ErrorKind, MAX_BATCH_OPS, Op, Operand, Options, Region, Weight};
use ork_tensor::{Backend, Precision, WeightSpec, WeightType};

use crate::abi::Tensor;
use crate::product::{Rows, Step};
use crate::say;
use crate::settings::Settings;
use crate::tally::Tally;
use crate::weights::Weights;

/// How long a daemon that has gone is given to come back.
const RESTART_WAIT: Duration = Duration::from_secs(20);
const RESTART_POLL: Duration = Duration::from_millis(100);
/// A call that outlives this many daemons may be what ends them.
const MOST_RESTARTS_PER_CALL: usize = 3;

/// An operation, and the address of the tensor that its weight is part of.
pub struct Job {
    pub tensor: usize,
    pub step: Step,
    pub precision: Precision,
}

pub struct Session {
    client: Client,
    regions: Vec<Region>,
    pub weights: Weights,
    backend: Option<Backend>,
    tally: Option<Tally>,
    /// An error in one of the calls for which ggml has no way to report one.
    failure: Option<Error>,
    /// The daemon has been waited for in vain, so further calls do not wait.
    given_up: bool,
}

impl Session {
    pub fn open(settings: &Settings) -> Result<Self> {
        let tally = settings.tally.as_deref().map(Tally::open).transpose();
        Ok(Self {
            client: Client::connect()?,
            regions: Vec::new(),
            weights: Weights::default(),
            backend: settings.backend,
            tally: tally.context("cannot open ORK_GGML_TALLY")?,
            failure: None,
            given_up: false,
        })
    }

    /// New memory that the daemon maps too.
    pub fn share(&mut self, bytes: usize) -> Result<*mut u8> {
        let region = self.reconnecting(|session| Ok(session.client.region(bytes)?))?;
        let start = region.as_ptr();
        self.regions.push(region);
        Ok(start)
    }

    pub fn unshare(&mut self, start: *mut u8) {
        self.regions.retain(|region| region.as_ptr() != start);
    }

    /// Reserves the daemon's memory for a weight that is about to be loaded.
    pub fn claim(&mut self, name: String, spec: WeightSpec) -> Result<()> {
        let claim = (name, spec);
        self.reconnecting(|session| session.weights.claim(&session.client, &claim))
    }

    /// Sets bytes of a tensor of `size` bytes in a buffer of weights.
    pub fn write_weight(&mut self, tensor: &Tensor, size: usize, offset: usize, bytes: &[u8]) {
        let ([k, n, experts, _], address) = (tensor.ne, tensor.data.addr());
        let claim = WeightType::from_gguf_id(tensor.ty)
            .and_then(|ty| Some((tensor.name(), WeightSpec::stacked(ty, experts, n, k).ok()?)))
            .filter(|claim| bytes.len() == size && self.weights.has_claim(claim));
        let written = match claim {
            Some(claim) => self.reconnecting(|s| s.weights.load(&s.client, &claim, address, bytes)),
            None => self.weights.keep(tensor.name(), address, size, offset, bytes),
        };
        if let Err(error) = written {
            self.fail_next_compute(error.context(format!("cannot load {:?}", tensor.name())));
        }
    }

    pub fn fail_next_compute(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Runs jobs in order, in as few batches as the daemon's rules allow.
    pub fn run(&mut self, mut jobs: &[Job]) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.weights.end_loading();
        while let Some(batch) = jobs.split_off(..batch_len(jobs)).filter(|batch| !batch.is_empty())
        {
            self.reconnecting(|session| {
                for job in batch {
                    session.weights.send(&session.client, job.tensor, job.step.weight)?;
                }
                let ops = batch.iter().map(|job| {
                    let weight = session.weights.get(job.tensor, job.step.weight);
                    session.op(job, weight.context("a weight has not been sent")?)
                });
                let reports = session.client.run(&ops.collect::<Result<Vec<_>>>()?)?;
                session.count(&reports)
            })?;
        }
        Ok(())
    }

    /// Runs jobs whose first operand is no weight but `tensor`, which is sent for each of them.
    pub fn run_with_operand(&mut self, tensor: &[u8], jobs: &[Job]) -> Result<()> {
        jobs.iter().try_for_each(|job| {
            self.reconnecting(|session| {
                let part = job.step.weight;
                let weight = session.client.load(part.spec, &part.gather(tensor))?;
                let reports = session.client.run(&[session.op(job, &weight)?])?;
                session.count(&reports)
            })
        })
    }

    fn op<'a>(&'a self, job: &Job, weight: &'a Weight) -> Result<Op<'a>> {
        let (x, y) = (self.operand(job.step.x)?, self.operand(job.step.y)?);
        let op = match job.step.ids {
            Some(ids) => Op::matmul_id(weight, x, self.operand(ids)?, y),
            None => Op::matmul(weight, x, y),
        };
        Ok(op.with(Options::default().backend(self.backend).precision(job.precision)))
    }

    fn operand(&self, matrix: Rows) -> Result<Operand<'_>> {
        let Rows { address, ty, rows, columns, stride } = matrix;
        let within = |region: &Region| {
            address.checked_sub(region.as_ptr().addr()).filter(|&offset| offset < region.size())
        };
        let (region, offset) = (self.regions.iter())
            .find_map(|region| Some((region, within(region)?)))
            .context("an operand lies outside the ORK device's buffers")?;
        let operand = region.operand(ty, offset, rows, columns);
        Ok(if stride == columns * ty.bytes() { operand } else { operand.stride(stride) })
    }

    fn count(&mut self, reports: &[ork_client::OpReport]) -> Result<()> {
        if let Some(tally) = &mut self.tally {
            for report in reports {
                tally.count(report.backend, &report.tactic).context("cannot count operations")?;
            }
        }
        Ok(())
    }

    /// Makes a call, and makes it again with a new connection if the daemon went away.
    fn reconnecting<T>(&mut self, mut call: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        for _ in 0..MOST_RESTARTS_PER_CALL {
            match call(self) {
                Err(error) if is_disconnection(&error) => self.reconnect()?,
                result => return result,
            }
        }
        call(self)
    }

    fn reconnect(&mut self) -> Result<()> {
        let deadline = Instant::now() + RESTART_WAIT;
        if !self.given_up {
            say("the daemon has gone; waiting for it to come back");
        }
        self.weights.disconnect();
        while let Err(error) = self.connect_again() {
            if self.given_up || Instant::now() > deadline {
                self.given_up = true;
                return Err(error);
            }
            thread::sleep(RESTART_POLL);
        }
        self.given_up = false;
        say("the daemon is back; sending it the weights again");
        Ok(())
    }

    fn connect_again(&mut self) -> Result<()> {
        let client = Client::connect()?;
        self.regions.iter_mut().try_for_each(|region| region.move_to(&client))?;
        self.client = client;
        Ok(())
    }
}

fn is_disconnection(error: &Error) -> bool {
    let error = error.downcast_ref::<ork_client::Error>();
    error.is_some_and(|error| error.kind() == ErrorKind::Disconnected)
}

/// How many of these jobs can go in one batch. ggml reuses an input's memory once it has been read,
/// but a batch must leave its inputs as they were, so that it can be run again.
fn batch_len(jobs: &[Job]) -> usize {
    let overwrites_an_input = |&index: &usize| {
        let output = jobs[index].step.y.span();
        let inputs = jobs[..index].iter().flat_map(|job| job.step.ids.iter().chain([&job.step.x]));
        inputs.map(Rows::span).any(|input| input.start < output.end && output.start < input.end)
    };
    let most = jobs.len().min(MAX_BATCH_OPS);
    (1..most).find(overwrites_an_input).unwrap_or(most)
}

#[cfg(test)]
mod tests {
    use ork_tensor::ElementType;

    use super::*;
    use crate::product::Part;

    fn job(x: usize, y: usize) -> Job {
        let row = |address| Rows { address, ty: ElementType::F32, rows: 1, columns: 4, stride: 16 };
        let weight = Part::whole(WeightSpec::new(WeightType::F32, 4, 4).unwrap());
        let step = Step { weight, x: row(x), ids: None, y: row(y) };
        Job { tensor: 0, step, precision: Precision::Auto }
    }

    #[test]
    fn a_batch_ends_before_an_output_that_reuses_an_input() {
        assert_eq!(batch_len(&[]), 0);
        assert_eq!(batch_len(&[job(0, 16), job(0, 32), job(32, 48)]), 3);
        assert_eq!(batch_len(&[job(0, 32), job(0, 48), job(32, 12)]), 2);
        let many: Vec<_> = (1..=MAX_BATCH_OPS + 1).map(|index| job(0, 16 * index)).collect();
        assert_eq!(batch_len(&many), MAX_BATCH_OPS);
    }
}
