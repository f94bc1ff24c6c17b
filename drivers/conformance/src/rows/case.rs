//! One node with its operands, and how close its result must be.

use std::collections::HashMap;

use ork_graph::{DataType, Graph, Operator, RegionId, View};

/// A node, and the region of each of its views.
pub struct Case {
    /// What it computes.
    pub operator: Operator,
    /// Their regions are numbered from 0.
    pub inputs: Vec<(View, Vec<u8>)>,
    /// Its region comes last.
    pub output: (View, Vec<u8>),
}

impl Case {
    /// The node as a graph, and its regions.
    pub fn graph(&self) -> (Graph, HashMap<RegionId, Vec<u8>>) {
        let mut graph = Graph::default();
        graph.add(self.operator, &Vec::from_iter(self.inputs.iter().map(|x| x.0)), self.output.0);
        let all = self.inputs.iter().chain([&self.output]).map(|(_, bytes)| bytes.clone());
        (graph, HashMap::from_iter((0..).map(RegionId).zip(all)))
    }

    /// The output's region, by the reference.
    pub fn reference(&self) -> Result<Vec<u8>, String> {
        let (graph, mut regions) = self.graph();
        ork_reference::run(&graph, &mut regions, &HashMap::new())?;
        Ok(regions.remove(&RegionId(self.inputs.len() as u64)).unwrap())
    }

    /// What only moves or rounds elements must match in every bit. Any other element must be within
    /// one step of its type, and 1e-5 of its own size and the median's. ggml's tests allow an RMS
    /// error of 3e-4.
    #[track_caller]
    pub fn compare(&self, found: &[u8], expected: &[u8], context: &str) {
        use Operator::{Argsort, Concat, Copy, Gather, Pad, Repeat, Scatter, Windows};
        if matches!(
            self.operator,
            Argsort { .. }
                | Copy
                | Gather
                | Scatter
                | Concat { .. }
                | Repeat
                | Pad { .. }
                | Windows(_)
        ) {
            let difference = found.iter().zip(expected).position(|(a, b)| a != b);
            return assert_eq!(difference, None, "a byte differs {context}");
        }
        let (step, least) = match self.output.0.layout.ty {
            DataType::F16 => (1.0 / 1024.0, 6e-8),
            DataType::BF16 => (1.0 / 128.0, 1e-35),
            _ => (0.0, 1e-35),
        };
        let values = self.values(expected);
        let mut sizes = Vec::from_iter(values.iter().filter(|x| x.is_finite()).map(|x| x.abs()));
        sizes.sort_by(f64::total_cmp);
        let median = sizes.get(sizes.len() / 2).copied().unwrap_or(0.0);
        for (n, (found, expected)) in self.values(found).into_iter().zip(values).enumerate() {
            let allowed = step * expected.abs() + 1e-5 * (expected.abs() + median) + least;
            let is_close = expected.is_finite() && (found - expected).abs() <= allowed;
            let is_same = found == expected || found.is_nan() && expected.is_nan();
            assert!(is_close || is_same, "element {n} is {found:e}, not {expected:e}, {context}");
        }
        assert!(
            self.gaps(found) == self.gaps(expected),
            "a byte outside the output changed {context}"
        );
    }

    /// The elements in the output's region.
    pub fn values(&self, region: &[u8]) -> Vec<f64> {
        ork_reference::read(&self.output.0, region)
    }

    /// The output's region with its elements cleared.
    fn gaps(&self, region: &[u8]) -> Vec<u8> {
        let (view, mut gaps) = (&self.output.0, region.to_vec());
        ork_reference::write(view, &mut gaps, &vec![0.0; view.layout.elements()]);
        gaps
    }
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?}", self.operator)?;
        let mut views = self.inputs.iter().chain([&self.output]);
        views
            .try_for_each(|(view, _)| write!(f, "\n  {} by {:?}", view.layout, view.layout.strides))
    }
}
