//! Finding the NPU on every kind of board, and saying why not.

use std::path::Path;

use ork_linux::{Linux, Syscalls};
use ork_npu::{Npu, NpuConfig, locate};
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::WeightType;

use crate::rig::{KERNELS, Loaded, Rig};

#[test]
fn each_supported_board_is_found_among_its_other_nodes_and_works() {
    let daring = NpuConfig { allow_old_driver: true, allow_no_iommu: true, ..NpuConfig::default() };
    let boards = [
        (Profile::Rk3582, "/dev/dri/renderD128", "cores 2, chains on, dma-buf on"),
        (Profile::Rk3588Rknpu096, "/dev/dri/renderD130", "cores 3, chains on, dma-buf on"),
        (Profile::Rk3588Rknpu08, "/dev/dri/renderD129", "cores 3, chains on, dma-buf off"),
        (Profile::NoIommu, "/dev/dri/renderD129", "cores 3, chains on, dma-buf off"),
        (Profile::Rk3588Rocket73, "/dev/accel/accel0", "cores 3, chains on, dma-buf off"),
    ];
    for (profile, node, modes) in boards {
        let rig = Rig::on(Board::new(profile), &daring);
        assert_eq!(locate(&*rig.board).unwrap().node, Path::new(node));
        assert_eq!(rig.fact("int8"), modes, "{profile}");
        for ty in [WeightType::I8, WeightType::F16] {
            Loaded::random(&rig.npu, ty, 1100, 300).unwrap().check(70).unwrap();
        }
    }
}

#[test]
fn a_board_that_cannot_be_used_is_declined_with_the_cause_and_left_alone() {
    let mut cases = vec![
        (Profile::NoNpu, None, "no-npu", "rknpu or rocket"),
        (Profile::DmaHeap, None, "dma-heap-driver", "/dev/rknpu"),
        (Profile::Rk3576, None, "unsupported-soc", "RK3576"),
        (Profile::Rk3588Rknpu08, None, "old-driver", "0.8.2"),
        (Profile::NoIommu, None, "no-iommu", "npu.allow_no_iommu"),
        (Profile::Rk3588, Some(Injection::OpenDenied), "no-permission", "/dev/dri/renderD129"),
    ];
    for profile in KERNELS {
        cases.push((profile, Some(Injection::OpenDenied), "no-permission", "`render`"));
        cases.push((profile, Some(Injection::OpenForbidden), "device-policy", "DeviceAllow"));
        cases.push((profile, Some(Injection::NodeMissing), "no-npu", "/sys/class"));
    }
    for (profile, fault, clause, words) in cases {
        let board = Board::new(profile);
        fault.into_iter().for_each(|fault| board.inject(fault));
        let decline = Npu::open(board.clone(), &NpuConfig::default(), None).err().unwrap();
        assert!(decline.clause == clause && decline.detail.contains(words), "{decline:?}");
        assert_eq!((board.counters().submits, board.counters().creates), (0, 0));
        board.assert_clean();
    }
    let off = NpuConfig { enabled: Some(false), ..NpuConfig::default() };
    assert_eq!(
        Npu::open(Board::new(Profile::Rk3588), &off, None).err().unwrap().clause,
        "disabled"
    );
}

#[test]
fn the_real_system_calls_work_on_a_plain_file() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("node"), folder.path().join("link"));
    std::fs::write(&file, [0; 8192]).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    assert_eq!(Linux.read_dir(folder.path()).unwrap().len(), 2);
    assert_eq!(Linux.read_link(&link).unwrap(), file);

    let fd = Linux.open(&link).unwrap();
    let page = Linux.map(fd, 4096, 4096).unwrap();
    assert_eq!(Linux.map(fd, 1, 4096).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    let mut unread = 0i32.to_ne_bytes();
    // SAFETY: the page is mapped, FIONREAD writes one int, and neither is used after its release.
    unsafe {
        page.write(7);
        Linux.ioctl(fd, libc::FIONREAD.try_into().unwrap(), &mut unread).unwrap();
        let refusal = Linux.ioctl(fd, 0x4008_6200, &mut [0; 8]).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::ENOTTY));
        Linux.unmap(page, 4096);
        Linux.close(fd);
    }
    assert_eq!((i32::from_ne_bytes(unread), Linux.read(&file).unwrap()[4096]), (8192, 7));
}
