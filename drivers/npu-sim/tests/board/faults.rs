//! Injected faults look as they would on a board, and are not the driver's violations.

use std::time::Duration;

use ork_npu_sim::{Board, Check, Injection, Profile};
use rustix::io::Errno;

use crate::driver::*;

#[test]
fn failed_jobs_are_errors_on_rknpu_and_successes_on_rocket() {
    let cases = [
        (Injection::Timeout, Some(Errno::TIMEDOUT), 64),
        (Injection::BystanderReset, Some(Errno::INVAL), 0),
        (Injection::NothingWritten, None, 0),
    ];
    for profile in BOTH_KERNELS {
        for (fault, error, written) in cases {
            let product = Product::new(profile);
            product.device.board.inject(fault);
            assert_eq!(product.submit(&[]).err(), error.filter(|_| !profile.is_rocket()));
            let result = product.result().unwrap();
            assert_eq!(result[..written], product.expected[..written]);
            assert!(result[written..].iter().all(|&value| value == MARKER));
            product.assert_works();
        }
    }
}

#[test]
fn a_fence_tells_a_cancelled_rocket_job_from_a_finished_one() {
    let product = Product::new(Profile::Rk3588Rocket73);
    let board = &product.device.board;
    let exported = product.device.ioctl(EXPORT, &[(0, product.c.handle)]).unwrap().i32(8);
    board.inject_after(1, Injection::Timeout);
    board.inject_after(2, Injection::LateWrite(Duration::MAX));
    for status in [1, -125, 0] {
        product.submit(&[]).unwrap();
        let fence = ioctl(board, exported, 0xc008_6202, &[(0, 1)]).unwrap().i32(4);
        assert_eq!(ioctl(board, fence, 0xc038_3e04, &[]).unwrap().i32(32), status);
        close(board, fence);
    }
    board.assert_clean();
}

#[test]
fn a_dead_npu_fails_until_healed() {
    for profile in BOTH_KERNELS {
        let product = Product::new(profile);
        product.device.board.inject(Injection::Dead);
        for _ in 0..3 {
            let expected =
                if profile.is_rocket() { Ok(vec![MARKER; 128]) } else { Err(Errno::TIMEDOUT) };
            assert_eq!(product.run(), expected);
        }
        product.device.board.heal();
        product.assert_works();
    }
}

#[test]
fn a_stall_blocks_for_three_scaled_timeouts() {
    let product = Product::new(Profile::Rk3588);
    product.device.board.inject(Injection::Stall);
    let start = std::time::Instant::now();
    assert_eq!(product.run(), Err(Errno::INVAL));
    assert!(start.elapsed() >= Duration::from_millis(60));
    product.assert_works();
}

#[test]
fn a_late_write_lands_after_the_wait_has_failed() {
    let product = Product::new(Profile::Rk3588Rocket);
    product.device.board.inject(Injection::LateWrite(Duration::MAX));
    assert_eq!(product.run(), Err(Errno::TIMEDOUT));
    assert_eq!(product.c.read(128), [MARKER; 128]);
    // A fallback that used the buffer now would be overwritten.
    product.c.write(0, &[1]);
    product.device.board.heal();
    product.device.give(product.a);
    product.device.assert_broke(Check::DirtyWrite);

    let product = Product::new(Profile::Rk3588);
    product.device.board.inject(Injection::LateWrite(Duration::from_millis(5)));
    assert_eq!(product.run(), Err(Errno::TIMEDOUT));
    assert_eq!(product.result().unwrap(), product.expected);
}

#[test]
fn wrong_answers_come_with_success() {
    for profile in BOTH_KERNELS {
        for fault in
            [Injection::WrongAnswer, Injection::WrongElement { seed: 5 }, Injection::BadCore(0)]
        {
            let product = Product::new(profile);
            product.device.board.inject(fault);
            let result = product.run().unwrap();
            assert_eq!(result.iter().zip(&product.expected).filter(|(a, b)| a != b).count(), 1);
            product.device.board.heal();
            product.device.board.inject(Injection::BadCore(1));
            product.assert_works();
        }
    }
}

#[test]
fn an_idle_rocket_file_takes_whichever_core_has_least_to_do() {
    let board = Board::new(Profile::Rk3588Rocket);
    let [first, second] = [0; 2].map(|_| Product::on(Device::open(&board).unwrap(), SHAPE));
    second.assert_works();
    assert_eq!(board.counters().core_jobs, [1, 0, 0]);
    first.submit(&[]).unwrap();
    second.assert_works();
    assert_eq!(board.counters().core_jobs, [2, 1, 0]);
}

#[test]
fn the_nth_create_fails() {
    let cases = [
        (Profile::Rk3588, Injection::OutOfMemory { nth: 2 }, Errno::NOMEM),
        (Profile::Rk3588, Injection::OutOfAddresses { nth: 2 }, Errno::FAULT),
        (Profile::Rk3588Rocket, Injection::OutOfMemory { nth: 2 }, Errno::NOMEM),
        (Profile::Rk3588Rocket73, Injection::OutOfAddresses { nth: 2 }, Errno::NOSPC),
    ];
    for (profile, fault, error) in cases {
        let device = Device::new(profile);
        device.board.inject(fault);
        assert_eq!([0; 3].map(|_| device.create(1, 0x403).err()), [None, Some(error), None]);
    }
}

#[test]
fn a_crowded_window_has_little_room_in_small_holes() {
    let device = Device::new(Profile::Rk3588);
    device.board.inject(Injection::WindowTaken { free: 64 << 20 });
    device.board.inject(Injection::Fragmented { largest: 8 << 20 });
    assert_eq!(device.create(9 << 20, 0x403).unwrap_err(), Errno::FAULT);
    let buffers = [0; 8].map(|_| device.create(8 << 20, 0x403).unwrap());
    assert_eq!(device.create(1, 0x403).unwrap_err(), Errno::FAULT);
    device.free(buffers[3]).unwrap();
    device.create(8 << 20, 0x403).unwrap();
}

#[test]
fn an_interrupted_wait_can_be_repeated() {
    let product = Product::new(Profile::Rk3588Rocket);
    product.device.board.inject(Injection::Interrupted);
    assert_eq!(product.run(), Err(Errno::INTR));
    assert_eq!(product.result().unwrap(), product.expected);
}

#[test]
fn opening_fails_until_healed() {
    let cases = [
        (Injection::OpenDenied, Errno::ACCESS),
        (Injection::OpenForbidden, Errno::PERM),
        (Injection::NodeMissing, Errno::NOENT),
    ];
    for profile in BOTH_KERNELS {
        for (fault, error) in cases {
            let board = Board::new(profile);
            board.inject(fault);
            assert_eq!(Device::open(&board).err(), Some(error));
            board.heal();
            Product::on(Device::open(&board).unwrap(), SHAPE).assert_works();
        }
    }
}

#[test]
fn dropped_syncs_show() {
    for profile in BOTH_KERNELS {
        let product = Product::new(profile);
        product.assert_works();
        product.device.board.inject(Injection::DropSyncsFromDevice);
        assert_ne!(product.run().unwrap(), product.expected);

        product.device.board.inject(Injection::DropSyncsToDevice);
        product.device.update(product.a, 0, &[1; 64]);
        _ = product.run();
        product.device.assert_broke(Check::UnsyncedRead);
    }
}
