//! Each mistake that would harm a real board is recorded as its own kind of violation.

use std::os::fd::AsRawFd;
use std::time::Duration;

use ork_linux::Syscalls;
use ork_npu_sim::{Board, Check, Injection, Profile};
use rustix::io::Errno;

use crate::driver::*;

/// Does something to a sound product, runs it, and expects the violation.
#[track_caller]
fn bites(profiles: &[Profile], check: Check, mistake: impl Fn(&Product)) {
    for &profile in profiles {
        let product = Product::new(profile);
        mistake(&product);
        _ = product.run();
        product.device.assert_broke(check);
    }
}

/// The same, for something done while a job is in flight.
#[track_caller]
fn bites_in_flight(profiles: &[Profile], check: Check, mistake: impl Fn(&Product)) {
    bites(profiles, check, |product| {
        product.device.board.inject(Injection::LateWrite(Duration::MAX));
        std::thread::scope(|scope| {
            scope.spawn(|| product.submit(&[]));
            product.await_job();
            mistake(product);
            product.device.board.heal();
        });
    });
}

const VENDOR: &[Profile] = &[Profile::Rk3588];
const ROCKET: &[Profile] = &[Profile::Rk3588Rocket, Profile::Rk3588Rocket73];

#[test]
fn reading_an_unsynced_line() {
    bites(&BOTH_KERNELS, Check::UnsyncedRead, |p| p.a.write(255, &[1]));
    bites(&BOTH_KERNELS, Check::UnsyncedRead, |p| p.b.write(2040, &[1; 8]));
    bites(&BOTH_KERNELS, Check::UnsyncedRead, |p| p.programs.write(0, &[0; 8]));
    bites(&BOTH_KERNELS, Check::UnsyncedRead, |p| {
        let never_synced = p.device.create(4096, 0x3).unwrap();
        p.load(0, &p.program().with(0x1070, never_synced.address));
        let inputs = handles(&[p.programs, never_synced, p.b]);
        let listed = [(8, at(&inputs))];
        p.submit(if p.device.board.profile().is_rocket() { &listed } else { &[] }).unwrap();
        p.result().unwrap();
    });
}

#[test]
fn a_dirty_line_beside_the_operands_is_harmless() {
    let product = Product::new(Profile::Rk3588);
    product.a.write(256, &[1]);
    product.assert_works();
}

#[test]
fn writing_a_dirty_line() {
    bites(&BOTH_KERNELS, Check::DirtyWrite, |p| p.c.write(500, &[1]));
    bites(VENDOR, Check::DirtyWrite, |p| {
        p.load(0, &p.program().with(0x4020, p.device.create(4096, 0x403).unwrap().address));
    });
}

#[test]
fn a_sync_that_discards_writes() {
    bites(&BOTH_KERNELS, Check::DiscardedWrite, |p| p.c.write(4000, &[1]));
    // Before 0.9.6 a sync reaches beyond its range.
    bites(&[Profile::Rk3588Rknpu08], Check::DiscardedWrite, |p| {
        p.c.write(4000, &[1]);
        p.device.sync(p.c, 2, 0, 64).unwrap();
    });
}

#[test]
fn a_sync_that_does_nothing() {
    for (flags, offset, len) in [(1, 0, 0), (0, 0, 64), (1, 4096 - 63, 64), (2, usize::MAX, 2)] {
        bites(VENDOR, Check::EmptySync, |p| drop(p.device.sync(p.a, flags, offset, len).unwrap()));
    }
}

#[test]
fn touching_unmapped_memory() {
    for register in [0x1070, 0x1110, 0x4020] {
        let last_atom = |buffer: Buffer| buffer.address + buffer.len - 16;
        bites(&BOTH_KERNELS, Check::Unmapped, |p| {
            p.load(0, &p.program().with(register, last_atom(p.a)))
        });
    }
    bites(VENDOR, Check::Unmapped, |p| p.device.free(p.b).unwrap());
    bites(VENDOR, Check::Unmapped, |p| p.device.update(p.tasks, 32, &[0; 4]));
}

#[test]
fn a_stale_kernel_pointer() {
    bites(VENDOR, Check::StaleObject, |p| {
        p.device.free(p.tasks).unwrap();
        assert_eq!(p.device.create(4096, 0x40b).unwrap().handle, p.tasks.handle);
    });
    bites(VENDOR, Check::StaleObject, |p| _ = p.submit(&[(24, p.tasks.object & 0xffff_ffff)]));
}

#[test]
fn a_bad_task_array() {
    bites(VENDOR, Check::TaskArray, |p| _ = p.submit(&[(24, p.a.object)]));
    bites(VENDOR, Check::TaskArray, |p| _ = p.submit(&[(64, 4096 / 40)]));
    bites(VENDOR, Check::TaskArray, |p| {
        let dma_buf = ork_npu_sim::dma_buf(4096).unwrap();
        let handle = p.device.ioctl(IMPORT, &[(8, number(dma_buf.as_raw_fd()))]).unwrap().u32(0);
        let imported = p.device.ioctl(MEM_CREATE, &[(0, handle), (4, 0x40b)]).unwrap();
        _ = p.submit(&[(24, imported.u64(16))]);
    });
    bites_in_flight(VENDOR, Check::TaskArray, |p| p.tasks.write(4, &[1]));
}

#[test]
fn bad_submit_fields() {
    let three_cores_in_the_first_slots = [(56, 7), (76, 1), (84, 1)];
    let mistakes: [Fields; 9] = [
        &[(68, 0)],
        &[(68, 4096)],
        &[(56, 2)],
        &three_cores_in_the_first_slots,
        &[(56, 5)],
        &[(56, 6)],
        &[(0, 4)],
        &[(4, 0)],
        &[(40, 4096)],
    ];
    for mistake in mistakes {
        bites(VENDOR, Check::SubmitFields, |p| _ = p.submit(mistake));
    }
}

#[test]
fn the_wrong_interrupt() {
    for mask in [0x100, 0xc00, 0x3c0] {
        bites(VENDOR, Check::InterruptMask, |p| {
            p.device.update(p.tasks, 12, &pack(4, &[(0, mask)]))
        });
    }
}

#[test]
fn a_program_that_cannot_be_fetched_or_started() {
    for (field, value) in [(24, 108), (24, 102)] {
        bites(VENDOR, Check::Program, |p| p.device.update(p.tasks, field, &pack(4, &[(0, value)])));
    }
    bites(VENDOR, Check::Program, |p| p.device.update(p.tasks, 32, &[8]));
    bites(VENDOR, Check::Program, |p| {
        p.load(1, &p.program());
        assert_eq!(p.submit(&[(12, 2), (68, 2)]).unwrap_err(), Errno::TIMEDOUT);
    });
    bites(&BOTH_KERNELS, Check::Program, |p| {
        let mut program = p.program();
        program.start = 0x0c;
        p.load(0, &program);
    });
}

#[test]
fn racing_for_memory() {
    let two_cores = [(12, 2), (56, 3), (72, 1), (76, 1)];
    bites(VENDOR, Check::Race, |p| {
        p.load(1, &p.row_program(3));
        p.submit(&two_cores).unwrap();
    });
    bites(VENDOR, Check::Race, |p| {
        p.load(1, &p.program().with(0x1070, p.c.address).with(0x4020, p.c.address + 2048));
        p.submit(&two_cores).unwrap();
    });
    bites_in_flight(VENDOR, Check::Race, |p| _ = p.submit(&[(56, 2), (76, 1)]));
    bites_in_flight(&BOTH_KERNELS, Check::Race, |p| p.device.update(p.a, 0, &[1; 64]));
}

#[test]
fn relying_on_the_chips_state() {
    bites(&BOTH_KERNELS, Check::OnChipState, |p| {
        p.assert_works();
        p.load(0, &p.program().without(0x3030));
    });
    bites(&BOTH_KERNELS, Check::OnChipState, |p| p.load(0, &p.program().with(0x1040, 0x20b1)));
}

#[test]
fn releasing_what_is_in_use() {
    bites_in_flight(&BOTH_KERNELS, Check::Lifetime, |p| p.device.free(p.b).unwrap());
    bites_in_flight(&BOTH_KERNELS, Check::Lifetime, |p| close(&p.device.board, p.device.fd));
    bites(&BOTH_KERNELS, Check::Lifetime, |p| {
        p.device.free(p.a).unwrap();
        assert_eq!(p.device.ioctl(GEM_CLOSE, &[(0, p.a.handle)]).unwrap_err(), Errno::INVAL);
    });
    bites(&[Profile::Rk3588Rocket], Check::Lifetime, |p| close(&p.device.board, p.device.fd));
}

#[test]
fn forbidden_requests() {
    let requests: [(u32, Fields); 7] = [
        (MEM_CREATE, &[(4, 0x402), (8, 1)]),
        (MEM_CREATE, &[(4, 0x401), (8, 1)]),
        (MEM_CREATE, &[(4, 0x403), (8, 1), (40, 1)]),
        (ACTION, &[(0, 4)]),
        (ACTION, &[(0, 6)]),
        (ACTION, &[(0, 19)]),
        (ACTION, &[(0, 25), (4, 1)]),
    ];
    for (number, fields) in requests {
        bites(VENDOR, Check::Forbidden, |p| _ = p.device.ioctl(number, fields));
    }
    bites(VENDOR, Check::Forbidden, |p| _ = p.submit(&[(0, 7)]));
    bites(VENDOR, Check::Forbidden, |p| _ = p.submit(&[(32, 1)]));

    let product = Product::new(Profile::Rk3588);
    product.device.board.allow_reset();
    product.device.ioctl(ACTION, &[(0, 6)]).unwrap();
    product.assert_works();
}

#[test]
fn the_wrong_node() {
    let cases = [
        (Profile::Rk3588, "/dev/dri/card1", VERSION),
        (Profile::Rk3588, "/dev/dri/renderD128", ACTION),
        (Profile::DmaHeap, "/dev/rknpu", VERSION),
    ];
    for (profile, path, number) in cases {
        let board = Board::new(profile);
        let device = Device { fd: board.open(path.as_ref()).unwrap(), board };
        _ = device.ioctl(number, &[]);
        device.assert_broke(Check::WrongNode);
    }
}

#[test]
fn malformed_rocket_jobs_are_dropped_in_silence() {
    let dropped = |mistake: &dyn Fn(&Product) -> (usize, Vec<u8>), more: Fields| {
        bites(ROCKET, Check::RocketJob, |p| {
            let (field, list) = mistake(p);
            assert_eq!(p.submit(&[&[(field, at(&list))], more].concat()).unwrap().result, 0);
        });
    };
    for mistake in [(24, 0), (28, 4), (8, 0), (32, 2), (36, 0)] {
        bites(ROCKET, Check::RocketJob, |p| assert_eq!(p.submit(&[mistake]).unwrap().result, 0));
    }
    dropped(&|p| (0, pack(8, &[(0, p.program_address(0))])), &[]);
    dropped(&|p| (8, handles(&[p.programs, p.a, Buffer { handle: 99, ..p.b }])), &[]);
    dropped(&|p| (8, handles(&[p.programs, p.a, p.b, p.c])), &[(32, 4)]);
    dropped(&|p| (8, handles(&[p.programs, p.a, p.b, p.c])), &[(32, 4), (36, 0)]);
    let with_another_files_buffer = |p: &Product| {
        let other = Device::open(&p.device.board).unwrap();
        let fd = other.ioctl(EXPORT, &[(0, other.create(64, 0).unwrap().handle)]).unwrap().u32(8);
        let handle = p.device.ioctl(IMPORT, &[(8, fd)]).unwrap().u32(0);
        (8, handles(&[p.programs, p.a, p.b, Buffer { handle, ..p.b }]))
    };
    dropped(&with_another_files_buffer, &[(32, 4)]);
}

#[test]
fn oversize_rocket_buffers_and_jobs() {
    bites(ROCKET, Check::RocketJob, |p| _ = p.device.create(1 << 31, 0).unwrap_err());
    bites(ROCKET, Check::RocketJob, |p| {
        (0..3).for_each(|_| _ = p.device.create(1 << 30, 0).unwrap());
        assert_eq!(p.device.create(1 << 30, 0).unwrap_err(), Errno::NOSPC);
    });

    // At 200 MHz each of these tasks is modelled at 1.7 ms.
    let product = Product::on(Device::new(Profile::Rk3588Rocket), [320, 1024, 1024]);
    let tasks = pack(8, &[(0, product.program_address(0)), (4, crate::program::WORDS)]).repeat(300);
    product.submit(&[(0, at(&tasks)), (24, 300)]).unwrap();
    product.device.assert_broke(Check::RocketJob);
}

#[test]
fn bad_registers() {
    let mistakes = [
        (0x1040, 0xa1, Check::BankSum),
        (0x1088, 32, Check::FieldRange),
        (0x3010, 0x201, Check::FieldRange),
        (0x4038, 7, Check::Unsupported),
        (0x1040, 0x1b1, Check::Unsupported),
    ];
    for (register, value, check) in mistakes {
        bites(&BOTH_KERNELS, check, |p| p.load(0, &p.program().with(register, value)));
    }
    bites(&[Profile::Rk3576], Check::Unsupported, |p| assert_eq!(p.run().unwrap(), [MARKER; 128]));
}

#[test]
fn a_bad_bank_split_completes_with_wrong_rows() {
    let cases = [
        ([8, 6144, 32], 0x48, Check::WeightBanks, 0),
        ([8, 1024, 32], 0x1b, Check::WeightMargin, 0),
        ([40, 1024, 32], 0xb1, Check::DataBanks, 32),
    ];
    for (shape, split, check, sound_rows) in cases {
        let product = Product::on(Device::new(Profile::Rk3588), shape);
        product.load(0, &product.program().with(0x1040, split));
        let result = product.run().unwrap();
        let first_wrong = result.iter().zip(&product.expected).position(|(got, want)| got != want);
        assert_eq!(first_wrong, Some(sound_rows * 32));
        product.device.assert_broke(check);
    }
}

#[test]
fn a_small_size_field_leaves_part_of_each_group_unwritten() {
    let product = Product::new(Profile::Rk3588);
    product.load(0, &product.program().with(0x4050, 0x36c));
    let result = product.run().unwrap();
    assert_eq!((&result[..16], &result[16..32]), (&product.expected[..16], &[MARKER; 16][..]));
}

#[test]
fn fp16_weights_from_two_buffers() {
    bites(VENDOR, Check::ScatteredWeights, |p| {
        let mut first = p.row_program(0).into_fp16();
        first.next = Some(p.program_address(1));
        p.load(0, &first);
        p.load(1, &p.row_program(1).into_fp16());
        p.submit(&[(12, 2), (68, 2)]).unwrap();
        p.device.board.assert_clean();
        p.load(1, &p.row_program(1).into_fp16().with(0x1110, p.a.address));
        p.submit(&[(12, 2), (68, 2)]).unwrap();
    });
}
