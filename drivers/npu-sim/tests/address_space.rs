//! Buffers under a limit on the address space. The limit is the process's, so this test has its own.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ork_linux::Syscalls;
use ork_npu_sim::{Board, Profile};

const CREATE_BO: u32 = 0xc018_6440;

#[test]
fn buffers_are_refused_with_an_errno_while_the_heap_still_has_room() {
    let board = Board::new(Profile::Rk3588Rocket);
    let fd = board.open("/dev/accel/accel0".as_ref()).unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
    let limit = (size.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10) + (300 << 20);
    let (soft, hard) = getrlimit(Resource::RLIMIT_AS).unwrap();
    setrlimit(Resource::RLIMIT_AS, limit, hard).unwrap();
    if getrlimit(Resource::RLIMIT_AS).unwrap().0 != limit {
        return eprintln!("skipped: qemu ignores a limit on the address space");
    }

    let create = || {
        let mut argument = [0; 24];
        argument[..4].copy_from_slice(&(4u32 << 20).to_le_bytes());
        // SAFETY: The argument has the request's size, and holds no pointer.
        unsafe { board.ioctl(fd, CREATE_BO, &mut argument) }
    };
    let (created, refusal) = (0..100).find_map(|count| Some((count, create().err()?))).unwrap();
    let has_room = Vec::<u8>::new().try_reserve_exact(80 << 20).is_ok();
    setrlimit(Resource::RLIMIT_AS, soft, hard).unwrap();
    assert_eq!(refusal.kind(), std::io::ErrorKind::OutOfMemory);
    assert!(created >= 20 && has_room, "{created} buffers");
}
