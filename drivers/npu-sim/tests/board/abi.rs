//! What a well-behaved driver sees.

use std::os::fd::AsRawFd;

use ork_linux::Syscalls;
use ork_npu_sim::{Board, Check, Injection, Profile};
use rustix::io::Errno;

use crate::driver::*;

#[test]
fn every_profile_parses_and_those_with_a_usable_npu_multiply() {
    for &profile in Profile::ALL {
        assert_eq!(profile.to_string().parse(), Ok(profile));
        match profile {
            Profile::DmaHeap | Profile::NoNpu => {
                assert_eq!(Device::open(&Board::new(profile)).err(), Some(Errno::NOENT));
            }
            Profile::Rk3576 => {
                assert_eq!(Device::new(profile).ioctl(ACTION, &[(0, 1)]).unwrap().u32(4), 908)
            }
            _ => Product::on(Device::new(profile), [7, 96, 64]).assert_works(),
        }
    }
    assert!("rk3589".parse::<Profile>().unwrap_err().to_string().contains("rk3588-rocket"));
}

#[test]
fn three_cores_run_their_own_chains() {
    let product = Product::new(Profile::Rk3588);
    let mut first = product.row_program(0);
    first.next = Some(product.program_address(1));
    product.load(0, &first);
    (1..4).for_each(|row| product.load(row, &product.row_program(row)));
    let slots = [(12, 4), (56, 7), (68, 0), (84, 2), (88, 2), (92, 1), (96, 3), (100, 1)];
    let reply = product.submit(&slots).unwrap();
    assert_eq!(product.result().unwrap(), product.expected);

    // Two tasks of 2048 weight bytes on the busiest core.
    assert_eq!((reply.u32(16), reply.u64(48)), (4, 2 * (186 + 2)));
    let board = &product.device.board;
    let counters = board.counters();
    assert_eq!((counters.submits, counters.tasks, counters.core_jobs), (1, 4, [1; 3]));
    assert_eq!(counters.weight_bytes, 4 * 2048);
    assert_eq!(board.take_bank_splits(), [(1, 11)].into());
    board.assert_clean();
}

#[test]
fn harmless_mistakes_get_the_kernels_errno() {
    let product = Product::new(Profile::Rk3582);
    let device = &product.device;
    for mistake in [(12, 0), (56, 7), (0, 0x15), (24, 0)] {
        assert_eq!(product.submit(&[mistake]).unwrap_err(), Errno::INVAL);
    }
    for action in [3, 5, 7, 20, 21, 99] {
        assert_eq!(device.ioctl(ACTION, &[(0, action)]).unwrap_err(), Errno::INVAL);
    }
    assert_eq!(device.create(0, 0x403).unwrap_err(), Errno::INVAL);
    assert_eq!(device.create(5 << 30, 0x403).unwrap_err(), Errno::FAULT);
    assert_eq!(device.ioctl(MEM_MAP, &[(0, 99)]).unwrap_err(), Errno::NOENT);
    assert_eq!(device.ioctl(0xc008_6470, &[]).unwrap_err(), Errno::INVAL);
    assert_eq!(device.ioctl(0xc008_7200, &[]).unwrap_err(), Errno::NOTTY);
    let offset = device.ioctl(MEM_MAP, &[(0, 1)]).unwrap().u64(8) as u64;
    assert_eq!(device.board.map(device.fd, offset, 4097).map_err(errno), Err(Errno::INVAL));
    product.assert_works();
}

#[test]
fn arguments_follow_the_size_in_the_request_number() {
    let device = Device::new(Profile::Rk3588);
    assert_eq!(device.ioctl(0xc028_6442, &[(4, 0x403), (8, 1)]).unwrap().u64(8), 4096);

    let mut name = [b'-'; 4];
    let reply = device.ioctl(VERSION, &[(16, 3), (24, name.as_mut_ptr() as usize)]).unwrap();
    assert_eq!((reply.u32(4), reply.u32(8), reply.u64(16), &name), (9, 8, 5, b"rkn-"));
}

#[test]
fn addresses_are_handed_out_as_each_kernel_does() {
    let addresses = |profile| {
        let first = Device::new(profile);
        let second = Device::open(&first.board).unwrap();
        [&first, &first, &second].map(|device| device.create(3 << 12, 0x403).unwrap().address >> 12)
    };
    assert_eq!(addresses(Profile::Rk3588), [0xffffd, 0xffff9, 0xffff5]);
    assert_eq!(addresses(Profile::Rk3588Rknpu096), [0xffffc, 0xffff8, 0xffff4]);
    assert_eq!(addresses(Profile::Rk3588Rocket), [0, 4, 0]);
}

#[test]
fn rocket_runs_a_job_only_for_a_wait_with_a_deadline_ahead() {
    for (profile, positive) in [(Profile::Rk3588Rocket, true), (Profile::Rk3588Rocket73, false)] {
        let product = Product::new(profile);
        product.submit(&[]).unwrap();
        let duration = [(0, product.c.handle), (8, 1_000_000)];
        assert_eq!(product.device.ioctl(PREP_BO, &duration).unwrap_err(), Errno::BUSY);
        product.device.take(product.a).unwrap();
        assert_eq!(product.c.read(128), [MARKER; 128]);
        assert_eq!(product.device.take(product.c).unwrap().result > 0, positive);
        assert_eq!(product.c.read(128), product.expected);
        product.device.board.assert_clean();
    }
}

/// Makes a product write to a new dma-buf, which is synced before or after its import.
fn run_into_dma_buf(product: &Product, sync_first: bool) -> rustix::io::Result<Vec<i32>> {
    let (device, board) = (&product.device, &*product.device.board);
    let heap = board.open("/dev/dma_heap/system".as_ref()).unwrap();
    let fd = ioctl(board, heap, 0xc018_4800, &[(0, 512), (12, 0x80002)])?.i32(8);
    let mapping = board.map(fd, 0, 512).unwrap().as_ptr() as usize;
    let sync = |flags| ioctl(board, fd, DMA_BUF_SYNC, &[(0, flags)]).unwrap();
    sync(6);
    let handle = device.ioctl(IMPORT, &[(8, number(fd))])?.u32(0);
    assert_eq!(device.ioctl(IMPORT, &[(8, number(fd))])?.u32(0), handle);
    assert_eq!(device.ioctl(MEM_MAP, &[(0, handle)]).unwrap_err(), Errno::INVAL);
    if !sync_first {
        sync(6);
    }
    let address = device.ioctl(MEM_CREATE, &[(0, handle)])?.u64(24);
    product.load(0, &product.program().with(0x4020, address));
    product.submit(&[])?;
    sync(1);
    close(board, fd);
    Ok(Buffer { mapping, ..product.c }.read(128))
}

#[test]
fn an_imported_dma_buf_is_synced_only_after_its_import() {
    let product = Product::new(Profile::Rk3588);
    assert_eq!(run_into_dma_buf(&product, false).unwrap(), product.expected);
    product.device.board.assert_clean();
    run_into_dma_buf(&product, true).unwrap();
    product.device.assert_broke(Check::DirtyWrite);
}

#[test]
fn an_import_can_land_in_another_domain() {
    let product = Product::new(Profile::Rk3588);
    product.device.board.inject(Injection::ForeignDomain);
    assert_eq!(product.device.ioctl(ACTION, &[(0, 24)]).unwrap().u32(4), 1);
    assert_eq!(run_into_dma_buf(&product, false), Err(Errno::TIMEDOUT));
    product.device.assert_broke(Check::Unmapped);
}

#[test]
fn rocket_imports_nothing_and_a_memfd_is_no_dma_buf() {
    assert_eq!(run_into_dma_buf(&Product::new(Profile::Rk3588Rocket), false), Err(Errno::INVAL));

    let device = Device::new(Profile::Rk3588);
    let memfd = nix::sys::memfd::memfd_create("plain", nix::sys::memfd::MFdFlags::empty()).unwrap();
    let fd = memfd.as_raw_fd();
    assert_eq!(device.ioctl(IMPORT, &[(8, number(fd))]).unwrap_err(), Errno::INVAL);
    assert_eq!(ioctl(&device.board, fd, DMA_BUF_SYNC, &[(0, 1)]).unwrap_err(), Errno::NOTTY);
}

#[test]
fn a_sync_on_an_export_touches_no_cache() {
    for profile in BOTH_KERNELS {
        let product = Product::new(profile);
        let board = &product.device.board;
        let fd = product.device.ioctl(EXPORT, &[(0, product.a.handle)]).unwrap().i32(8);
        let mapping = board.map(fd, 0, 4096).unwrap().as_ptr() as usize;
        Buffer { mapping, ..product.a }.write(0, &[1; 64]);
        ioctl(board, fd, DMA_BUF_SYNC, &[(0, 6)]).unwrap();
        _ = product.run();
        product.device.assert_broke(Check::UnsyncedRead);
    }
}
