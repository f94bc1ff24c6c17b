//! The example's transformer layer, checked against the f64 reference.

#[path = "../../clients/rust/examples/layer/layer.rs"]
mod layer;

use std::collections::HashMap;

pub use layer::{Layer, Sizes};
use ork_client::graph::Graph;
use ork_client::{Client, Region};
use ork_tensor::reference;

/// A layer whose X and positions are set.
pub fn layer(client: &Client, sizes: Sizes) -> Layer {
    let mut layer = Layer::new(client, sizes).unwrap();
    let x = layer.x.as_mut_slice::<f32>();
    x.copy_from_slice(&Vec::from_iter(layer::made_up(x.len(), 9)));
    layer.seek(0);
    layer
}

/// What the graph should add to X, given what the regions hold now.
pub fn expected(layer: &Layer, graph: &Graph) -> Vec<f64> {
    let weight = |(index, weight): (usize, &ork_client::Weight)| {
        let elements = layer::made_up_weight(weight.spec(), index);
        (weight.id(), (weight.spec(), bytemuck::pod_collect_to_vec(&elements)))
    };
    let weights = layer.weights.iter().enumerate().map(weight).collect();
    // SAFETY: no run is under way, and the regions are borrowed.
    let contents =
        |it: &Region| unsafe { std::slice::from_raw_parts(it.as_ptr(), it.size()).to_vec() };
    let mut regions = HashMap::from_iter(layer.regions().map(|it| (it.id(), contents(it))));
    ork_reference::run(graph, &mut regions, &weights).unwrap();
    let [x, y] =
        [&layer.x, &layer.y].map(|it| bytemuck::pod_collect_to_vec::<u8, f32>(&regions[&it.id()]));
    y.iter().zip(x).map(|(y, x)| f64::from(y - x)).collect()
}

/// The relative error of what the latest run added to X. Leaves Y unfit to pass again.
pub fn error(layer: &mut Layer, expected: &[f64]) -> f64 {
    let (x, y) = (layer.x.as_mut_slice::<f32>(), layer.y.as_mut_slice::<f32>());
    let added = Vec::from_iter(y.iter().zip(x).map(|(y, x)| y - *x));
    y.fill(f32::NAN);
    reference::relative_error(&added, expected)
}
