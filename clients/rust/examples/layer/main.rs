//! Runs one transformer layer for a few tokens, with one call to the daemon for each.
//!
//!     cargo run -p ork-client --example layer

mod layer;

use layer::{Layer, Sizes, made_up};
use ork_client::{Client, Options, Result};

fn main() -> Result<()> {
    let client = Client::connect()?;
    let sizes = Sizes { head: 64, heads: 8, kv_heads: 2, hidden: 1536, context: 256, tokens: 1 };
    let mut layer = Layer::new(&client, sizes)?;
    let graph = client.prepare(&layer.graph(Options::default()))?;

    for (position, seed) in (0..4).zip(1..) {
        let x = layer.x.as_mut_slice::<f32>();
        x.copy_from_slice(&Vec::from_iter(made_up(x.len(), seed)));
        layer.seek(position);
        let report = graph.run(&layer.regions())?;
        let y = &layer.y.as_mut_slice::<f32>()[..3];
        println!("token {position}: {y:.3?}, in {} steps", report.steps);
    }
    Ok(())
}
