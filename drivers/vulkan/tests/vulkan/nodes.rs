//! The conformance cases of the nodes that have no weight, each as a graph of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use ork_conformance::nodes::{FP16_TOLERANCE, Subject};
use ork_conformance::rows::{Case, Runner};
use ork_driver_api::{BadIndex, CheckedGraph, Driver, Fault, Host, Inline, Tensor};
use ork_graph::{Graph, Memory, Operator, RegionId, View};
use ork_planner::temporary_uses;
use ork_vulkan::{NoSupplies, Tier, Vulkan};

/// A device, and how many cases it has run or declined for each reason.
struct Device {
    vulkan: &'static Vulkan,
    tier: Tier,
    outcomes: RefCell<BTreeMap<&'static str, usize>>,
}

impl Device {
    /// The tests share a device, and with it their compiled shaders.
    fn open(tier: Tier) -> Option<Self> {
        static OPEN: [OnceLock<Option<Vulkan>>; 3] = [const { OnceLock::new() }; 3];
        let vulkan = OPEN[tier as usize].get_or_init(|| crate::open_tier(tier)).as_ref()?;
        Some(Self { vulkan, tier, outcomes: RefCell::default() })
    }

    /// Runs a graph, whose regions start at `starts`. Returns whether it ran.
    unsafe fn run_graph(&self, graph: &Graph, starts: &[*mut u8], ids: Option<&[i32]>) -> bool {
        let (graphs, host) = (self.vulkan.graphs().unwrap(), Host::uninterrupted(&Inline));
        let (nodes, uses) = (Vec::from_iter(0..graph.nodes.len()), &temporary_uses(graph));
        let given_ids = &vec![ids.map(|ids| 0..ids.len()); nodes.len()];
        let checked = CheckedGraph { graph, weights: &vec![None; nodes.len()], given_ids, uses };
        let bind = |view: &View| {
            let Memory::Region(RegionId(region)) = view.memory else { unreachable!() };
            let start = starts[usize::try_from(region).unwrap()];
            Tensor::new(start.wrapping_add(view.offset), view.layout)
        };
        let outcome = graphs.estimate(&checked, &nodes).map_or_else(
            |why| why.clause,
            |_| {
                let mirrors = &mut *graphs.mirrors();
                let recording =
                    graphs.record(&checked, &nodes, &NoSupplies, mirrors, &host).unwrap();
                // SAFETY: the caller's regions hold the node's views.
                match unsafe {
                    graphs.replay(&recording, ids.unwrap_or(&[]), &bind, mirrors, &host)
                } {
                    Err(Fault::Unsuited(_)) => "unsuited",
                    result => result.map(|_| "ran").unwrap(),
                }
            },
        );
        *self.outcomes.borrow_mut().entry(outcome).or_default() += 1;
        outcome == "ran"
    }

    /// Returns the output's region, and whether the case ran.
    fn run_case(&self, case: &Case, ids: Option<&[i32]>) -> (Vec<u8>, bool) {
        let mut regions =
            Vec::from_iter(case.inputs.iter().chain([&case.output]).map(|it| it.1.clone()));
        let starts = Vec::from_iter(regions.iter_mut().map(|bytes| bytes.as_mut_ptr()));
        // SAFETY: the regions are the case's own.
        let ran = unsafe { self.run_graph(&case.graph().0, &starts, ids) };
        (regions.pop().unwrap(), ran)
    }

    /// A larger device holds longer rows, so it may run more.
    fn assert_ran(&self, least: usize) {
        let outcomes = self.outcomes.borrow();
        assert!(outcomes.get("ran").copied().unwrap_or(0) >= least, "{outcomes:?}");
    }
}

impl Runner for Device {
    fn check(&self, case: &Case, expected: &[u8]) {
        let ids = case.operator.index_input().map(|input| &case.inputs[input]);
        #[allow(clippy::cast_possible_truncation, reason = "they are whole numbers")]
        let values = ids.map(|(view, bytes)| {
            Vec::from_iter(ork_reference::read(view, bytes).iter().map(|&id| id as i32))
        });
        // The daemon keeps these from the device.
        if let (Operator::Scatter, Some(((view, _), values))) =
            (case.operator, ids.zip(values.as_ref()))
        {
            let repeats =
                |ids: &[i32]| (1..ids.len()).any(|index| ids[..index].contains(&ids[index]));
            if values.chunks(view.layout.sizes[0]).any(repeats) {
                return;
            }
        }
        match self.run_case(case, values.as_deref()) {
            (found, true) => case.compare(&found, expected, &format!("on Vulkan: {case:?}")),
            (found, false) => {
                assert!(found == case.output.1, "it was declined, but wrote: {case:?}")
            }
        }
    }

    /// The ids stay where they are, as if the graph had computed them.
    fn check_refused(&self, case: &Case, _: &BadIndex) {
        assert!(self.run_case(case, None) == (case.output.1.clone(), false), "{case:?}");
    }
}

impl Subject for Device {
    fn name(&self) -> String {
        format!("Vulkan's {} tier", self.tier)
    }

    fn tolerance(&self) -> f64 {
        if self.tier == Tier::Coopmat { FP16_TOLERANCE } else { 1e-9 }
    }

    unsafe fn run(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        _: &Host,
    ) -> bool {
        let all = || inputs.iter().chain([output]);
        let view = |(region, tensor): (u64, &Tensor)| View {
            memory: Memory::Region(RegionId(region)),
            offset: 0,
            layout: *tensor.layout(),
        };
        let (mut graph, mut views) = (Graph::default(), Vec::from_iter((0..).zip(all()).map(view)));
        // The cases' rows have odd gaps, and the faster kernels take only whole chunks.
        for view in views[..inputs.len()].iter_mut().filter(|_| self.tier == Tier::Coopmat) {
            let dense = graph.temporary(view.layout.ty, &view.layout.sizes);
            *view = graph.add(Operator::Copy, &[*view], dense);
        }
        graph.add(*operator, &views[..inputs.len()], views[inputs.len()]);
        let starts = Vec::from_iter(all().map(|tensor| tensor.row_at([0; 3])));
        // SAFETY: passed on to the caller.
        unsafe { self.run_graph(&graph, &starts, None) }
    }
}

/// The others have quantised or 8- or 64-bit operands, sections, or ids that are refused.
fn check_rows(name: &str, list: fn(&dyn Runner)) {
    let Some(device) = Device::open(Tier::Coopmat) else { return };
    list(&device);
    device.assert_ran(match name {
        "added_rows_of_a_table" => 12,
        "arithmetic_with_tiling" => 160,
        "concatenations" => 52,
        "copies_between_shapes_and_spacings" => 300,
        "copies_between_types" => 108,
        "functions_of_one_element" => 360,
        "functions_over_their_whole_range" => 406,
        "gates" => 126,
        "gathers_and_scatters" => 146,
        "hadamard" | "indices_out_of_range_are_refused" => 0,
        "norms_and_sums" => 146,
        "repeats_and_padding" => 64,
        "rope" => 48,
        "rounding_of_special_values" => 3,
        "softmax" => 84,
        "sorts" => 70,
        "windows" => 32,
        _ => panic!("{name} has no count"),
    });
}

ork_conformance::row_tests!(check_rows);

/// Each list, with the tiers that it runs on and how many runs those must not decline.
macro_rules! attention_tests {
    ($($list:ident: $($tier:ident $least:literal),*;)*) => {$(
        #[test]
        fn $list() {$(
            let devices = Vec::from_iter(Device::open(Tier::$tier));
            ork_conformance::nodes::attention::$list(&devices);
            devices.iter().for_each(|device| device.assert_ran($least));
        )*}
    )*};
}

attention_tests! {
    every_pair_of_cache_types: Portable 36;
    head_sizes: Coopmat 32;
    groups_of_heads: Coopmat 48, Portable 48;
    masks_with_each_option: Coopmat 168;
    streams: Coopmat 12, Portable 12;
    masked_cells_may_hold_anything: Coopmat 36, Portable 72;
    long_contexts: Coopmat 30;
    many_blocks: Coopmat 6;
    long_prompts: Coopmat 4;
    extreme_sizes_of_numbers: Coopmat 40, Portable 40;
    random_mixtures: Portable 44;
}
