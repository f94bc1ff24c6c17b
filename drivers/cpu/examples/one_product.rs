//! One warm product, for `benches/model_neon.py` to trace. It prints the size of the weight.
//!
//! Usage: `one_product SET TYPE M K N`

use std::hint::black_box;

use ork_cpu::Cpu;
use ork_driver_api::{Driver, Host, Inline, Input, Op, Output, Residency, Shape, Task};
use ork_tensor::{OpKind, Precision, WeightSpec, WeightType};

/// The trace is cut at the first and the last instruction of this function.
#[inline(never)]
fn traced(call: &mut dyn FnMut()) {
    call();
    black_box(());
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let set = arguments.next().and_then(|name| name.parse().ok()).expect("a set's name");
    let ty = arguments.next().and_then(|name| name.parse().ok()).expect("a type's name");
    let [m, k, n] =
        [(); 3].map(|()| arguments.next().and_then(|word| word.parse().ok()).expect("three sizes"));

    let cpu = Cpu::with_kernels(Some(1), set).expect("this CPU has the set");
    let spec = WeightSpec::new(ty, n, k).expect("K is whole blocks");
    // No kernel branches on a value, so zeros take as long as any.
    let weight = cpu.pack(spec, &vec![0; spec.bytes()]).expect("there is memory for the weight");
    let (floats, integers, mut y) = (vec![0f32; m * k], vec![0i8; m * k], vec![0i32; m * n]);
    let (x, y) = match ty {
        WeightType::I8 => (Input::dense(&integers, k), Output::dense(&mut y, n)),
        _ => (Input::dense(&floats, k), Output::dense::<f32>(bytemuck::cast_slice_mut(&mut y), n)),
    };
    let shape = Shape::new(OpKind::Matmul, spec, m, x.layout().element, Precision::Auto);
    let plan = cpu.plan(&shape, Residency::Resident).expect("the CPU declines nothing");
    let mut tasks = [Task::new((shape, plan), Op::Matmul { x }, &weight, None, y)];
    let mut call = || cpu.run(&mut tasks, &Host::uninterrupted(&Inline)).expect("the CPU runs");
    if m < 16 {
        // The first call allocates, which only a short one would notice.
        call();
    }
    traced(black_box(&mut call));
    println!("{}", spec.bytes());
}
