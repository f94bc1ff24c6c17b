//! Has the driver record an offload, with the copies and the memory that it needs.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ork_driver_api::{
    Decline, DeviceCopy, Fault, Host, Mirrors, Pacer, Recording, Rounding, Supplies, WeightSource,
};
use ork_graph::Graph;
use ork_guard::Standard;

use super::choice::{Offload, Tables};
use super::left_service;
use crate::processor::{Device, Processor};
use crate::router::{COPY_PENDING, find_copy};
use crate::service::Service;
use crate::session::execute::turns::NO_MEMORY;
use crate::session::execute::{Halt, Run};
use crate::store::{DeviceMemory, Weight, WeightCopy};

/// Shaders and copies of weights are made in the background, on one thread, so that a short request
/// is not held up. Once that has cost a session this much, it waits and has all threads make them.
const WORTH_WAITING: Duration = Duration::from_millis(100);

struct Supplier<'s> {
    service: &'s Service,
    graph: &'s Graph,
    /// By node.
    weights: HashMap<usize, (&'s Weight, Arc<WeightCopy>)>,
    memory: DeviceMemory,
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    pub(super) fn record(
        &mut self,
        (processor, device): (&'a Processor, &Device),
        offload: &Offload,
        mirrors: &mut dyn Mirrors,
    ) -> Result<Result<Recording, Arc<Decline>>, Halt> {
        let Self { service, program, handles, .. } = *self;
        let graphs = device.driver.graphs().expect("it was asked for estimates");
        self.gpu.missed += offload.saves;
        let may_wait = offload.is_named || self.gpu.missed > WORTH_WAITING;
        let waiting_session = may_wait.then_some(self.peer.id);
        let (mut weights, mut pending) = (HashMap::new(), None);
        for &node in &offload.nodes {
            let Some(product) = program.graph.nodes[node].operator.product() else { continue };
            let weight = handles.weight(product.weight)?;
            let need = program.weights[node].and_then(|spec| graphs.copy_need(spec));
            let need = need.expect("the driver can run the product");
            // Building all of a model's copies takes seconds.
            self.turns.begin_step(false)?;
            match find_copy(service, (processor, device.generation), need, weight, waiting_session)
            {
                Ok(copy) => drop(weights.insert(node, (&***weight, copy))),
                Err(why) if why.clause == COPY_PENDING => pending = Some(why),
                Err(why) => return Ok(Err(Decline::new(NO_MEMORY, &why.detail).into())),
            }
        }
        if let Some(why) = pending {
            return Ok(Err(why));
        }
        // Copies leave a quarter of the device's memory free, most of which is for this.
        let memory = processor.memory(device);
        let memory = DeviceMemory {
            capacity: memory.capacity.saturating_add(memory.capacity / 4),
            ..memory
        };
        let (supplier, tables) =
            (Supplier { service, graph: &program.graph, weights, memory }, Tables::of(program));
        let mut recording = None;
        let result =
            self.on_device((processor, device.generation), std::iter::empty(), |_, mut host| {
                host.may_wait = may_wait;
                recording = Some(graphs.record(
                    &tables.with(program),
                    &offload.nodes,
                    &supplier,
                    mirrors,
                    &host,
                )?);
                Ok(())
            });
        if recording.is_some() {
            self.gpu.missed = Duration::ZERO;
        }
        let why = result.err().map(|unfinished| unfinished.into_decline()).transpose()?;
        Ok(recording.ok_or_else(|| why.flatten().unwrap_or_else(left_service)))
    }
}

impl Supplies for Supplier<'_> {
    fn copy(&self, node: usize) -> &DeviceCopy {
        &self.weights[&node].1.data
    }

    fn demands(&self, node: usize, rounding: Rounding, host: &Host) -> Result<Vec<f64>, Fault> {
        let (weight, product) = (self.weights[&node].0, self.graph.nodes[node].operator.product());
        let precision =
            product.expect("it has a weight").precision.for_weights(weight.master.spec().ty);
        let standard = Standard { norms: &weight.norms, precision };
        host.checkpoint()?;
        Ok(ork_guard::demands(
            &self.service.cpu,
            &weight.master,
            rounding,
            standard,
            &mut Pacer::new(host),
        )?)
    }

    fn charge(&self, bytes: usize, is_on_host: bool) -> Result<Box<dyn Any + Send + Sync>, Fault> {
        let memory = DeviceMemory {
            has_own_memory: self.memory.has_own_memory && !is_on_host,
            ..self.memory.clone()
        };
        let charges = self.service.store.charge_device(bytes, &memory, || false);
        Ok(Box::new(charges.map_err(|why| Fault::Memory(why.detail))?))
    }
}
