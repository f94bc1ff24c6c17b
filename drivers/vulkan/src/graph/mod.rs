//! Whole graphs, in the device's own memory.
//!
//! `builder` turns nodes into a list of `launch`es, with `chain` fusing row operators. `schedule` finds
//! where barriers are needed, and `record` writes the commands once. For each run, `replay` brings the
//! `mirrors` of the host's memory up to date and submits them, and `write_back` delivers the results.

mod attention;
mod builder;
mod chain;
mod known_answer;
mod launch;
mod mirrors;
mod moves;
mod products;
mod record;
mod replay;
mod rows;
mod scatter;
mod schedule;
mod whole_rows;
mod write_back;

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ork_driver_api::{
    CheckedGraph, CopyNeed, Decline, Fault, Host, Mirrors, Recording, RunsGraphs, Shape, Supplies,
    Tensor,
};
use ork_graph::View;
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use self::builder::Builder;
pub use self::known_answer::NoSupplies;
use self::mirrors::SessionMemory;
use self::record::Recorder;
use self::replay::{Replay, Run};
use crate::engine::Engine;
use crate::plan::Work;

/// A device's recordings, by their addresses. An idle session may hold its handles for days, and a
/// lost device must be closed before that, so the device owns them.
#[derive(Default)]
pub struct Recordings {
    table: Arc<Table>,
    /// The outcome of [`known_answer::check`], once it has run.
    has_passed: OnceLock<bool>,
}

type Table = Mutex<HashMap<usize, Arc<Replay>>>;

/// What a [`Recording`] holds.
struct Handle {
    table: Weak<Table>,
    key: usize,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // It is freed after the lock has been released.
        let _replay = self.table.upgrade().and_then(|table| table.lock().remove(&self.key));
    }
}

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
        let passed = &self.recordings.has_passed;
        if passed.get().is_none() {
            let _ = passed.set(known_answer::check(self, host)?);
        }
        if passed.get() == Some(&false) {
            return Err(Fault::Unsuited("the device got a graph with a known answer wrong".into()));
        }
        let (replay, nodes) =
            Recorder::new(self, graph, nodes, supplies)?.record(own(mirrors), host)?;
        let table = &self.recordings.table;
        let key = Arc::as_ptr(&replay).addr();
        table.lock().insert(key, replay);
        Ok(Recording { nodes, data: Box::new(Handle { table: Arc::downgrade(table), key }) })
    }

    unsafe fn replay<'t>(
        &self,
        recording: &Recording,
        ids: &[i32],
        bind: &dyn Fn(&View) -> Tensor<'t>,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Option<Duration>, Fault> {
        let table = &self.recordings.table;
        let handle = recording.data.downcast_ref::<Handle>();
        let handle = handle.filter(|handle| handle.table.as_ptr() == Arc::as_ptr(table));
        let replay = handle.and_then(|handle| table.lock().get(&handle.key).cloned());
        let replay =
            replay.ok_or_else(|| Fault::NotReady("the device has been opened again".into()))?;
        // SAFETY: passed on to the caller.
        unsafe { replay.run(&Run { lanes: &self.lanes, ids, bind, host }, own(mirrors)) }
    }
}

fn own(mirrors: &mut dyn Mirrors) -> &mut SessionMemory {
    (mirrors as &mut dyn Any).downcast_mut().expect("this driver made them")
}
