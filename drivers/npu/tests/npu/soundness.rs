//! Safe code can build a task whose parts disagree. That must never reach memory.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ork_driver_api::{Driver, Input, Op, Output, Routes, Task};
use ork_tensor::WeightType::I8;

use crate::rig::{KERNELS, Loaded, Rig, host};

#[test]
fn a_task_whose_parts_disagree_panics_before_anything_is_written_or_submitted() {
    for profile in KERNELS {
        let (rig, other) = (Rig::new(profile), Rig::new(profile));
        let load = |npu, n| Loaded::random(npu, I8, 64, n).unwrap();
        let (weight, wider, foreign) =
            (load(&rig.npu, 32), load(&rig.npu, 64), load(&other.npu, 32));
        let refuses = |task: Task| {
            let before = rig.board.counters().submits;
            let run = catch_unwind(AssertUnwindSafe(|| rig.npu.run(&mut [task], &host())));
            run.is_err() && rig.board.counters().submits == before
        };
        let x = Input::dense(&[1i8; 64], 64);

        // A row of zeros is four times as long as this Y.
        let mut bytes = [7i8; 128];
        let op = Op::MatmulId { x, routes: Routes { ids: &[-1], outputs_per_input: 1 } };
        let was_refused =
            refuses(Task { op, ..weight.task(x, Output::dense(&mut bytes[..32], 32)) });
        assert_eq!((was_refused, bytes), (true, [7; 128]));

        for copy in [&wider.copy, &foreign.copy] {
            let mut y = [0i32; 32];
            assert!(refuses(Task {
                copy: copy.as_ref(),
                ..weight.task(x, Output::dense(&mut y, 32))
            }));
        }
        weight.check(1).unwrap();
    }
}
