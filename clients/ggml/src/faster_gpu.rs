//! The plug-in hides the program's other GPUs. On a board that costs nothing, but a graphics card can
//! be many times faster than anything that Ork has. The plug-in then leaves the program alone.

use anyhow::{Result, bail};
use ork_client::{Backend, Client};

use crate::abi::{Gpu, Registry};

/// ggml's backends for a vendor's own driver, whose kernels beat Vulkan's.
const VENDOR_BACKENDS: [&str; 4] = ["CUDA", "ROCm", "MUSA", "SYCL"];

/// Fails if the program would do better with a GPU of its own.
pub fn check(registry: &Registry, client: &Client) -> Result<()> {
    let daemon_has_gpu = || {
        let backends = client.status().map(|status| status.backends).unwrap_or_default();
        backends.iter().any(|it| it.name == Backend::Vulkan && it.reason.is_none())
    };
    match registry.gpus().into_iter().find(|gpu| is_faster(gpu, daemon_has_gpu)) {
        Some(Gpu { name, description, .. }) => bail!(
            "the program's own GPU, {name} ({description}), is likely to be faster. \
             To use Ork anyway, pass --require to `ork-client run`"
        ),
        None => Ok(()),
    }
}

fn is_faster(gpu: &Gpu, daemon_has_gpu: impl Fn() -> bool) -> bool {
    let is_card = !gpu.is_integrated && !gpu.description.contains("llvmpipe");
    VENDOR_BACKENDS.iter().any(|backend| gpu.name.starts_with(backend))
        || gpu.name.starts_with("Vulkan") && is_card && !daemon_has_gpu()
}

#[test]
fn only_a_card_that_ork_cannot_match_keeps_the_model() {
    for (name, description, is_integrated, [without, with]) in [
        ("CUDA0", "NVIDIA H100", false, [true, true]),
        ("Vulkan0", "NVIDIA H100", false, [true, false]),
        ("Vulkan0", "Mali-G610", true, [false, false]),
        ("Vulkan0", "llvmpipe (LLVM 19.1.7, 256 bits)", false, [false, false]),
        ("RPC0", "10.0.0.2:50052", false, [false, false]),
    ] {
        let gpu = Gpu { name: name.into(), description: description.into(), is_integrated };
        assert_eq!([false, true].map(|has| is_faster(&gpu, || has)), [without, with], "{name}");
    }
}
