//! Every instruction set against the f64 reference, and the promises about time and memory.

mod attention;
mod matmul;
mod resources;
mod sets;

use ork_cpu_attention::Kernels;

#[test]
fn sets_are_found_by_name() {
    let names = Vec::from_iter(Kernels::all().iter().map(Kernels::name));
    assert_eq!((names[0], names[names.len() - 1]), (Kernels::best().name(), "portable"));
    for name in names {
        assert_eq!(Kernels::named(name).unwrap().name(), name);
    }
    assert!(Kernels::named("mmx").is_none());
}
