//! Weights in the daemon, and the calls on them that take and return slices.

use std::time::Instant;

use ork_protocol::{ErrorKind, Reply, Request, WeightId};
use ork_tensor::WeightSpec;

use crate::session::Buffer;
use crate::staging::{self};
use crate::{Client, Error, Options, Result, interrupt};

/// Small enough to stay in cache between the two processes.
const CHUNK_BYTES: usize = 1 << 20;

/// A weight that the daemon holds.
#[derive(Debug)]
pub struct Weight {
    pub(crate) client: Client,
    pub(crate) id: WeightId,
    spec: WeightSpec,
}

impl Weight {
    /// Its type and shape.
    pub fn spec(&self) -> WeightSpec {
        self.spec
    }

    /// What a graph calls it.
    pub fn id(&self) -> WeightId {
        self.id
    }

    /// The parameters of a graph's node that multiplies by it, or takes its rows.
    pub fn product(&self, options: Options) -> ork_graph::Product {
        let Options { backend, precision, .. } = options;
        ork_graph::Product { weight: self.id, precision, backend }
    }

    /// Fills `bytes` with all that was loaded, byte for byte.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        let Self { ref client, id: weight, spec } = *self;
        if bytes.len() != spec.bytes() {
            return Err(wrong_size(spec, bytes.len()));
        }
        let rows = chunk_rows(spec);
        for (chunk, first_row) in bytes.chunks_mut(rows * spec.row_bytes()).zip((0..).step_by(rows))
        {
            let bytes = chunk.len();
            staging::lend(&client.0, bytes, |connection, Buffer { id: region, memory }| {
                let read = Request::Read { weight, first_row, region: *region, offset: 0, bytes };
                connection.call(&read, None)?;
                chunk.copy_from_slice(&memory.bytes()[..bytes]);
                Ok(())
            })?;
        }
        Ok(())
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        self.client.0.release(Request::Release { weight: self.id });
    }
}

/// A weight that has memory set aside, and is waiting for its bytes.
#[derive(Debug)]
pub struct Upload {
    weight: Weight,
    written: usize,
    /// A write was interrupted, so nobody knows which rows the daemon has.
    was_interrupted: bool,
}

impl Upload {
    pub(crate) fn new(client: Client, id: WeightId, spec: WeightSpec) -> Self {
        Self { weight: Weight { client, id, spec }, written: 0, was_interrupted: false }
    }

    /// The weight's type and shape.
    pub fn spec(&self) -> WeightSpec {
        self.weight.spec
    }

    /// Sends the next whole rows. After an interruption, the weight must be reserved again.
    pub fn write<T: bytemuck::Pod>(&mut self, rows: &[T]) -> Result<()> {
        if self.was_interrupted {
            let cause = "an earlier write was interrupted: reserve the weight again";
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let Weight { client, id, spec } = &self.weight;
        let (rows, row_bytes) = (bytemuck::cast_slice::<T, u8>(rows), spec.row_bytes());
        if !rows.len().is_multiple_of(row_bytes) || self.written + rows.len() > spec.bytes() {
            return Err(wrong_size(*spec, self.written + rows.len()));
        }
        let mut last_check = Instant::now();
        for chunk in rows.chunks(chunk_rows(*spec) * row_bytes) {
            // Each chunk is answered too quickly for its own wait to run the check.
            if last_check.elapsed() > interrupt::CHECK_EVERY / 2 {
                (self.was_interrupted, last_check) = (interrupt::is_requested(), Instant::now());
                if self.was_interrupted {
                    return Err(interrupt::error());
                }
            }
            let bytes = chunk.len();
            let sent =
                staging::lend(&client.0, bytes, |connection, Buffer { id: region, memory }| {
                    memory.bytes()[..bytes].copy_from_slice(chunk);
                    let write = Request::Write { weight: *id, region: *region, offset: 0, bytes };
                    connection.call(&write, None)
                });
            sent.inspect_err(|error| {
                self.was_interrupted = error.kind() == ErrorKind::Interrupted
            })?;
            self.written += chunk.len();
        }
        Ok(())
    }

    /// The weight, once all its rows have been sent.
    pub fn finish(self) -> Result<Weight> {
        if self.written < self.spec().bytes() {
            return Err(wrong_size(self.spec(), self.written));
        }
        Ok(self.weight)
    }

    /// Sends all the remaining rows, and finishes.
    pub fn load<T: bytemuck::Pod>(mut self, rows: &[T]) -> Result<Weight> {
        self.write(rows)?;
        self.finish()
    }
}

fn chunk_rows(spec: WeightSpec) -> usize {
    (CHUNK_BYTES / spec.row_bytes()).max(1)
}

fn wrong_size(spec: WeightSpec, given: usize) -> Error {
    let (bytes, row) = (spec.bytes(), spec.row_bytes());
    Error::new(
        ErrorKind::Invalid,
        format!("a {spec} weight is {bytes} bytes in rows of {row}, but got {given}"),
    )
}

impl Client {
    /// Loads a weight from its blocks, or from its elements.
    pub fn load<T: bytemuck::Pod>(&self, spec: WeightSpec, data: &[T]) -> Result<Weight> {
        self.reserve(spec)?.load(data)
    }

    /// Sets the daemon's memory aside for a weight whose bytes come later.
    pub fn reserve(&self, spec: WeightSpec) -> Result<Upload> {
        match self.call(&Request::Reserve(spec))? {
            Reply::Reserved { weight } => Ok(Upload::new(self.clone(), weight, spec)),
            reply => Err(Error::unexpected(&reply)),
        }
    }
}
