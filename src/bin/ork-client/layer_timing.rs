//! Times one whole layer on the NPU, to show how far a board is from the modelled timeline.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ork_client::{Backend, Client, Options, Precision};
use ork_tensor::reference;
use serde::Serialize;

use crate::layer::{self, Layer, Sizes};

/// A prompt through a layer with Qwen3-1.7B's sizes.
pub const QWEN3: Sizes =
    Sizes { head: 128, heads: 16, kv_heads: 8, hidden: 6144, context: 512, tokens: 512 };
/// The first makes the NPU's copies of the weights.
const RUNS: usize = 4;
/// Four products in a row each round to 8 bits.
const TOLERANCE: f64 = 0.1;

#[derive(Debug, Serialize)]
pub struct LayerTiming {
    tokens: usize,
    /// The quickest run.
    seconds: f64,
    modelled_seconds: f64,
    modelled_npu_seconds: f64,
    modelled_host_seconds: f64,
    /// Against the CPU at precision `high`.
    relative_error: f64,
}

impl LayerTiming {
    pub fn measure(client: &Client, sizes: Sizes) -> Result<Self> {
        let mut layer = Layer::new(client, sizes)?;
        let x = layer.x.as_mut_slice::<f32>();
        x.copy_from_slice(&Vec::from_iter(layer::made_up(x.len(), 9)));
        layer.seek(0);
        let exact = Options::default().backend(Backend::Cpu).precision(Precision::High);
        client.prepare(&layer.graph(exact))?.run(&layer.regions())?;
        let expected = Vec::from_iter(take_added(&mut layer).into_iter().map(f64::from));

        let graph = client.prepare(&layer.graph(Options::default().backend(Backend::Npu)))?;
        let (mut seconds, mut modelled) = (f64::INFINITY, None);
        for _ in 0..RUNS {
            let start = Instant::now();
            modelled = graph.run(&layer.regions())?.modelled;
            seconds = seconds.min(start.elapsed().as_secs_f64());
        }
        let relative_error = reference::relative_error(&take_added(&mut layer), &expected);
        ensure!(relative_error < TOLERANCE, "its result has an error of {relative_error:.1e}");
        let modelled = modelled.context("the daemon has no model of the time")?;
        Ok(Self {
            tokens: sizes.tokens,
            seconds,
            modelled_seconds: modelled.seconds,
            modelled_npu_seconds: modelled.npu_seconds,
            modelled_host_seconds: modelled.host_seconds,
            relative_error,
        })
    }

    pub fn text(&self) -> String {
        let [measured, modelled] =
            [self.seconds, self.modelled_seconds].map(|seconds| 1e3 * seconds);
        format!(
            "a layer of {} tokens on the NPU: {measured:.1} ms measured, {modelled:.1} ms modelled",
            self.tokens
        )
    }
}

/// What the latest run added to X. Leaves Y unfit to pass again.
fn take_added(layer: &mut Layer) -> Vec<f32> {
    let (x, y) = (layer.x.as_mut_slice::<f32>(), layer.y.as_mut_slice::<f32>());
    y.iter_mut().zip(x).map(|(y, x)| std::mem::replace(y, f32::NAN) - *x).collect()
}

#[cfg(test)]
mod tests {
    use ork_daemon::{Config, Daemon};

    use super::*;

    #[test]
    fn a_layer_is_checked_timed_and_set_beside_the_model() {
        let mut config: Config = toml::from_str("vulkan.enabled = false").unwrap();
        config.simulate = Some("rk3588".into());
        let daemon = Daemon::private(config).unwrap();
        let client = Client::options().socket(daemon.socket()).connect().unwrap();
        let timing = LayerTiming::measure(
            &client,
            Sizes { heads: 2, kv_heads: 1, hidden: 256, tokens: 64, ..QWEN3 },
        )
        .unwrap();
        assert!(
            timing.relative_error > 0.0 && timing.modelled_npu_seconds < timing.modelled_seconds
        );
        assert!(timing.text().starts_with("a layer of 64 tokens on the NPU: "));
    }
}
