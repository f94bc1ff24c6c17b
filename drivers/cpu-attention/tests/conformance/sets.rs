//! Each instruction set, as a subject of the shared cases.

use ork_conformance::nodes::{FP16_TOLERANCE, Subject};
use ork_cpu_attention::Kernels;
use ork_driver_api::{Host, Pacer, Tensor};
use ork_graph::Operator;

pub struct Set(Kernels);

pub fn all() -> Vec<Set> {
    Kernels::all().into_iter().map(Set).collect()
}

impl Subject for Set {
    fn name(&self) -> String {
        self.0.name().into()
    }

    /// f32 has 24 bits, of which the exponential of a large logit loses some.
    fn tolerance(&self) -> f64 {
        if self.0.name() == "neon-dotprod" { FP16_TOLERANCE } else { 1e-9 }
    }

    unsafe fn run(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        host: &Host,
    ) -> bool {
        // SAFETY: passed on to the caller.
        unsafe { self.0.run(operator, inputs, output, &mut Pacer::new(host)) }.unwrap();
        true
    }
}
