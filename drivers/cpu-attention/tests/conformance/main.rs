//! Every instruction set against the f64 reference, and the promises about time and memory.

mod attention;
mod harness;
mod matmul;
mod resources;

use ork_cpu_attention::Kernels;
use ork_graph::DataType::{self, BF16, F16, F32, Q4_0, Q8_0};

const CACHE_TYPES: [DataType; 5] = [F16, F32, BF16, Q8_0, Q4_0];

#[test]
fn sets_are_found_by_name() {
    let names = Vec::from_iter(Kernels::all().iter().map(Kernels::name));
    assert_eq!((names[0], names[names.len() - 1]), (Kernels::best().name(), "portable"));
    for name in names {
        assert_eq!(Kernels::named(name).unwrap().name(), name);
    }
    assert!(Kernels::named("mmx").is_none());
}
