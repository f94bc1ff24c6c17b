//! The master copy gives back what it was given.

use ork_cpu::Cpu;
use ork_driver_api::{Fault, WeightSource};
use ork_tensor::{MAX_K, MAX_ROWS, WeightSpec, WeightType};

#[test]
fn any_bytes_come_back_however_the_rows_are_cut() {
    let (cpu, mut rng) = (Cpu::new(Some(1)), fastrand::Rng::with_seed(1));
    for &ty in WeightType::ALL {
        for _ in 0..8 {
            let k = rng.usize(1..700).next_multiple_of(ty.block_weights());
            let spec = WeightSpec::stacked(ty, rng.usize(1..4), rng.usize(1..50), k).unwrap();
            let mut bytes = vec![0; spec.bytes()];
            rng.fill(&mut bytes);
            let mut packer = cpu.packer(spec).unwrap();
            packer.push(&[]);
            bytes.chunks(rng.usize(1..40) * spec.row_bytes()).for_each(|rows| packer.push(rows));
            let weight = packer.finish();

            let (rows, mut back) = (rng.usize(1..40), vec![0xee; bytes.len()]);
            for (index, out) in back.chunks_mut(rows * spec.row_bytes()).enumerate() {
                weight.read_rows(index * rows, out);
            }
            assert!(back == bytes, "{spec}");
        }
    }
}

#[test]
fn a_models_weights_keep_their_size() {
    let cpu = Cpu::new(Some(1));
    for &ty in WeightType::ALL {
        let spec = WeightSpec::new(ty, 50257, 768).unwrap();
        assert_eq!(cpu.packed_bytes(spec), 50272 * spec.row_bytes());
    }
}

#[test]
fn weights_that_share_a_huge_page_outlive_each_other() {
    let (cpu, spec) = (Cpu::new(Some(1)), WeightSpec::new(WeightType::I8, 48, 1056).unwrap());
    let pack = |fill: u8| (fill, cpu.pack(spec, &vec![fill; spec.bytes()]).unwrap());
    let mut weights: Vec<_> = (0..9).map(pack).collect();
    weights.retain(|(fill, _)| fill % 2 == 1);
    drop(cpu);
    for (fill, weight) in weights {
        let mut back = vec![0; spec.bytes()];
        weight.read_rows(0, &mut back);
        assert!(back.iter().all(|&byte| byte == fill));
    }
}

#[test]
fn a_weight_larger_than_the_address_space_is_refused() {
    let spec = WeightSpec::stacked(WeightType::F32, MAX_ROWS, 1, MAX_K).unwrap();
    assert!(matches!(Cpu::new(Some(1)).packer(spec), Err(Fault::Memory(_))));
}
