//! The process's connection to the daemon, and its recovery after a restart or a fork.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Context, Error, Result};
use ork_client::{Client, ErrorKind, Op, Operand, Options, Region, Weight};
use ork_tensor::{Backend, WeightSpec, WeightType};

use crate::abi::Tensor;
use crate::job::{Job, batch_len};
use crate::lookahead::{Lookahead, SPARE_BYTES};
use crate::product::Rows;
use crate::say;
use crate::settings::Settings;
use crate::tally::Tally;
use crate::weights::Weights;

/// How long a daemon that has gone is given to come back.
const RESTART_WAIT: Duration = Duration::from_secs(20);
const RESTART_POLL: Duration = Duration::from_millis(100);
/// A call that outlives this many daemons may be what ends them.
const MOST_RESTARTS_PER_CALL: usize = 3;

pub struct Session {
    client: Client,
    /// The first is spare memory for `lookahead`, and the rest are ggml's buffers.
    regions: Vec<Region>,
    lookahead: Lookahead,
    pub weights: Weights,
    backend: Option<Backend>,
    tally: Option<Tally>,
    /// An error in one of the calls for which ggml has no way to report one.
    failure: Option<Error>,
    /// The daemon has been waited for in vain, so further calls do not wait.
    given_up: bool,
    /// This process is a forked child, and the connection is still its parent's.
    is_inherited: bool,
    topics_said: BTreeSet<String>,
}

impl Session {
    pub fn open(settings: &Settings) -> Result<Self> {
        let tally = settings.tally.as_deref().map(Tally::open).transpose();
        let client = Client::connect()?;
        Ok(Self {
            regions: vec![client.region(SPARE_BYTES)?],
            client,
            lookahead: Lookahead::default(),
            weights: Weights::default(),
            backend: settings.backend,
            tally: tally.context("cannot open ORK_GGML_TALLY")?,
            failure: None,
            given_up: false,
            is_inherited: false,
            topics_said: BTreeSet::new(),
        })
    }

    /// Notes that this is a forked child. It connects at its first call, since most never make one.
    pub fn mark_inherited(&mut self) {
        self.is_inherited = true;
    }

    /// [`say`], unless this topic has come up before.
    pub fn say_once(&mut self, topic: &str, message: impl Display) {
        if self.topics_said.insert(topic.to_owned()) {
            say(message);
        }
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
        self.lookahead = Lookahead::default();
        let ([k, n, experts, _], address) = (tensor.ne, tensor.data.addr());
        let claim = WeightType::from_gguf_id(tensor.ty)
            .and_then(|ty| Some((tensor.name(), WeightSpec::stacked(ty, experts, n, k).ok()?)))
            .filter(|claim| bytes.len() == size && self.weights.is_awaited(claim, address));
        let written = match claim {
            Some(claim) => self.reconnecting(|s| s.weights.load(&s.client, &claim, address, bytes)),
            None => self.weights.keep(tensor.name(), address, size, offset, bytes),
        };
        if let Err(error) = written {
            self.fail_next_compute(error.context(format!("cannot load {:?}", tensor.name())));
        }
    }

    /// Drops the tensors of a buffer of weights.
    pub fn forget_weights(&mut self, addresses: Range<usize>) {
        self.lookahead = Lookahead::default();
        self.weights.forget(addresses);
    }

    pub fn fail_next_compute(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    /// Runs jobs in order, and leaves the list empty.
    pub fn run(&mut self, jobs: &mut Vec<Job>) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.leave_parent()?;
        self.weights.end_loading();
        if let Some(x) = Lookahead::common_input(jobs) {
            let (spare, input) = (self.regions[0].as_ptr().addr(), self.pointer(x.address)?);
            // SAFETY: the operands lie in regions, and only this call uses them while it lasts.
            let input = unsafe { slice::from_raw_parts(input, x.span().len()) };
            for (from, to) in self.lookahead.revise(jobs, input, spare) {
                // SAFETY: as above.
                unsafe { self.pointer(to)?.copy_from(self.pointer(from.start)?, from.len()) };
            }
        }
        self.submit(jobs).inspect_err(|_| self.lookahead = Lookahead::default())?;
        jobs.clear();
        Ok(())
    }

    /// Sends as few batches as the daemon's rules allow.
    fn submit(&mut self, mut jobs: &[Job]) -> Result<()> {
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
        let (region, offset) = self.locate(address)?;
        let operand = region.operand(ty, offset, rows, columns);
        Ok(if stride == columns * ty.bytes() { operand } else { operand.stride(stride) })
    }

    fn pointer(&self, address: usize) -> Result<*mut u8> {
        self.locate(address).map(|(region, offset)| region.as_ptr().wrapping_add(offset))
    }

    fn locate(&self, address: usize) -> Result<(&Region, usize)> {
        let offsets = self
            .regions
            .iter()
            .map(|region| (region, address.wrapping_sub(region.as_ptr().addr())));
        offsets
            .into_iter()
            .find(|&(region, offset)| offset < region.size())
            .context("an operand lies outside the ORK device's buffers")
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
        self.leave_parent()?;
        for _ in 0..MOST_RESTARTS_PER_CALL {
            match call(self) {
                Err(error) if is_disconnection(&error) => self.reconnect()?,
                result => return result,
            }
        }
        call(self)
    }

    /// Gives a forked child its own connection, memory and counts.
    fn leave_parent(&mut self) -> Result<()> {
        if !self.is_inherited {
            return Ok(());
        }
        // The early results lie in memory that the parent has gone on writing to.
        self.lookahead = Lookahead::default();
        if let Some(tally) = &mut self.tally {
            *tally = tally.reopen().context("cannot open ORK_GGML_TALLY")?;
        }
        self.weights.disconnect();
        match self.connect_again() {
            Err(error) if is_disconnection(&error) => self.reconnect()?,
            result => result?,
        }
        self.is_inherited = false;
        Ok(())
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
