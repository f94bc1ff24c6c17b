//! Operations and batches give the right numbers.

use ork_client::{Backend, Op, Options, Precision, WeightSpec, WeightType, f16};
use ork_tensor::{reference, synthetic};

use crate::support::{Known, backend_status, connect, cpu_daemon};

#[test]
fn every_type_multiplies_over_both_carriers() {
    let daemon = cpu_daemon("");
    for mailbox in [true, false] {
        let client = ork_client::Client::options()
            .socket(daemon.socket())
            .mailbox(mailbox)
            .connect()
            .unwrap();
        for &ty in WeightType::ALL {
            assert_eq!(
                Known::load(&client, ty, 33, 256, 1).check(5, Options::default()).backend,
                Backend::Cpu
            );
        }
    }
    assert_eq!(
        backend_status(&connect(&daemon), Backend::Cpu).ops,
        2 * WeightType::ALL.len() as u64
    );
}

#[test]
fn experts_and_rows_follow_their_ids() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let spec = WeightSpec::stacked(WeightType::I8, 3, 20, 40).unwrap();
    let (bytes, ids) = (synthetic::weight(spec, 1), [2, 0, -1, 2, 1, 1]);
    let experts = client.load(spec, &bytes).unwrap();
    for rows in [3, 6] {
        let x = synthetic::integers(rows * 40, 2);
        let y = experts.matmul_id(&x, &ids, 2, Options::default()).unwrap().values;
        assert_eq!(
            reference::relative_error(&y, &reference::matmul_id(&x, &ids, 2, spec, &bytes)),
            0.0
        );
    }

    let table = Known::load(&client, WeightType::Q4_0, 9, 32, 3);
    let rows = table.weight.get_rows(&[8, 0], Options::default()).unwrap().values;
    assert_eq!(
        rows,
        WeightType::Q4_0.decode_to_vec(&[&table.bytes[8 * 18..], &table.bytes[..18]].concat())
    );
}

#[test]
fn an_output_feeds_a_later_operation_of_its_batch() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let swap = client
        .load(WeightSpec::new(WeightType::F32, 2, 2).unwrap(), &[0.0f32, 2.0, 3.0, 0.0])
        .unwrap();
    let mut region = client.region(32).unwrap();
    region.as_mut_slice()[..2].copy_from_slice(&[1.0f32, 10.0]);

    let step = |i: usize| {
        Op::matmul(&swap, region.matrix::<f32>(8 * i, 1, 2), region.matrix::<f32>(8 * i + 8, 1, 2))
    };
    assert_eq!(client.run(&[step(0), step(1), step(2)]).unwrap().len(), 3);
    assert_eq!(region.as_mut_slice::<f32>(), [1.0, 10.0, 20.0, 3.0, 6.0, 60.0, 120.0, 18.0]);
}

#[test]
fn strided_operands_leave_their_gaps_alone() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let sum = client.load(WeightSpec::new(WeightType::F16, 1, 2).unwrap(), &[f16::ONE; 2]).unwrap();
    let (mut x, mut y) = (client.region(10).unwrap(), client.region(12).unwrap());
    x.as_mut_slice().copy_from_slice(&[1.0, 2.0, f32::NAN, 4.0, 8.0].map(f16::from_f32));
    y.as_mut_slice().fill(-1.0f32);

    let op =
        Op::matmul(&sum, x.matrix::<f16>(0, 2, 2).stride(6), y.matrix::<f32>(0, 2, 1).stride(8));
    client.run(&[op.with(Options::default().precision(Precision::High))]).unwrap();
    assert_eq!(y.as_mut_slice::<f32>(), [3.0, -1.0, 12.0]);
}

#[test]
fn a_reused_region_gives_each_input_its_own_answer() {
    let daemon = cpu_daemon("");
    let known = Known::load(&connect(&daemon), WeightType::Q8_0, 16, 64, 1);
    let [a, b, a_again] =
        [1, 2, 1].map(|seed| known.weight.matmul(&synthetic::floats(64, seed)).unwrap());
    assert_eq!(a, a_again);
    assert_ne!(a, b);
}

#[test]
fn no_rows_in_is_no_rows_out() {
    let daemon = cpu_daemon("");
    let known = Known::load(&connect(&daemon), WeightType::F16, 4, 4, 1);
    let product = known.weight.matmul_with::<f32>(&[], Options::default()).unwrap();
    assert_eq!((product.values.len(), &*product.report.tactic), (0, "empty"));
}

#[test]
fn a_weight_of_any_type_reads_back_as_it_was_loaded() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    // The last takes several requests.
    let shapes = WeightType::ALL.iter().map(|&ty| (ty, 33)).chain([(WeightType::F16, 5000)]);
    for (ty, rows) in shapes {
        let known = Known::load(&client, ty, rows, 256, 1);
        let mut bytes = vec![0; known.bytes.len()];
        known.weight.read(&mut bytes).unwrap();
        assert!(bytes == known.bytes, "{ty}");
    }
}
