//! Whole graphs, in the device's own memory.
//!
//! `builder` turns nodes into a list of `launch`es, and fuses row operators. `schedule` finds
//! where barriers are needed, and `record` writes the commands once. For each run, `replay` brings the
//! `mirrors` of the host's memory up to date and submits them, and `write_back` delivers the results.

mod builder;
mod exchange;
mod known_answer;
mod launch;
mod mirrors;
mod record;
mod replay;
mod schedule;
mod write_back;

use std::any::Any;
use std::time::Duration;

use ork_driver_api::{
    CheckedGraph, CopyNeed, Decline, Fault, Host, Mirrors, Recording, RunsGraphs, Shape, Supplies,
    Tensor,
};
use ork_graph::View;
use ork_tensor::WeightSpec;

use self::builder::Builder;
use self::exchange::Run;
pub use self::known_answer::NoSupplies;
use self::mirrors::SessionMemory;
use self::record::Recorder;
use self::replay::Replay;
use crate::engine::Engine;
use crate::plan::Work;

impl RunsGraphs for Engine {
    fn product_time(&self, shape: &Shape) -> Option<Duration> {
        Some(Duration::from_secs_f64(Work::of(self, shape).ok()?.seconds(self).0))
    }

    fn transfer_time(&self, bytes: usize) -> Duration {
        let rates = self.rates.lock();
        Duration::from_secs_f64(rates.call + bytes as f64 * rates.operand_byte)
    }

    fn estimate(&self, graph: &CheckedGraph, nodes: &[usize]) -> Result<Duration, Decline> {
        let list = Builder::build(self, graph, nodes)?.list;
        let barriers = schedule::waves(&list).len() as f64 * self.rates.lock().barrier();
        Ok(Duration::from_secs_f64(barriers + list.iter().map(|it| it.1.seconds).sum::<f64>()))
    }

    fn copy_need(&self, weight: WeightSpec) -> Option<CopyNeed> {
        self.panels(weight).ok().map(|panels| crate::plan::copy_need(&panels))
    }

    fn mirrors(&self) -> Box<dyn Mirrors> {
        Box::new(SessionMemory::default())
    }

    fn record(
        &self,
        graph: &CheckedGraph,
        nodes: &[usize],
        supplies: &dyn Supplies,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Recording, Fault> {
        let passed = &self.has_passed_known_graph;
        if passed.get().is_none() {
            let _ = passed.set(known_answer::check(self, host)?);
        }
        if passed.get() == Some(&false) {
            return Err(Fault::Unsuited("the device got a graph with a known answer wrong".into()));
        }
        let (replay, nodes) =
            Recorder::new(self, graph, nodes, supplies)?.record(own(mirrors), host)?;
        Ok(Recording { nodes, data: Box::new(self.recordings.insert(replay)) })
    }

    unsafe fn replay<'t>(
        &self,
        recording: &Recording,
        ids: &[i32],
        bind: &dyn Fn(&View) -> Tensor<'t>,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Option<Duration>, Fault> {
        let replay = recording.data.downcast_ref().and_then(|it| self.recordings.get::<Replay>(it));
        let replay =
            replay.ok_or_else(|| Fault::NotReady("the device has been opened again".into()))?;
        // SAFETY: passed on to the caller.
        unsafe {
            replay.run(&Run { submissions: &self.submissions, ids, bind, host }, own(mirrors))
        }
    }
}

fn own(mirrors: &mut dyn Mirrors) -> &mut SessionMemory {
    (mirrors as &mut dyn Any).downcast_mut().expect("this driver made them")
}
