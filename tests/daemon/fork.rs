//! Clients that fork, and other ways to a second view of a client's memory.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, alarm, fork};
use ork_client::{ErrorKind, Op, Options, set_interrupt_check};

use crate::fake::Fake;
use crate::process::Home;
use crate::support::{assert_fails, connect, eventually, small};

/// Runs `work` in a forked child, which dies if it hangs.
fn spawn(work: impl FnOnce()) -> Pid {
    // SAFETY: the child takes only the C library's locks and the client library's, which are all
    // made safe for a fork, and never returns into the test runner.
    unsafe {
        if let ForkResult::Parent { child } = fork().unwrap() {
            return child;
        }
        alarm::set(90);
        libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
    }
}

#[track_caller]
fn join(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}

#[test]
fn a_childs_calls_and_drops_do_not_touch_a_call_of_its_parent() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let (known, spare) = (small(&client, 1), small(&client, 2));
    let mut handles = Some((spare, client.region(64).unwrap()));
    npu.running.shut();
    thread::scope(|scope| {
        // The call holds the session, and the daemon has yet to read its operands.
        let call = scope.spawn(|| known.check(4, Options::default()));
        npu.running.await_arrival();
        join(spawn(|| {
            assert_fails(
                known.weight.matmul(&[99i8; 128]),
                ErrorKind::Disconnected,
                "parent process",
            );
            assert_fails(client.status(), ErrorKind::Disconnected, "parent process");
            drop(handles.take());
        }));
        npu.running.open();
        call.join().unwrap();
    });
    handles.unwrap().0.check(1, Options::default());
}

#[test]
fn a_child_that_calls_an_inherited_weight_leaves_the_parents_operands_alone() {
    let (npu, daemon) = Fake::npu(None, "");
    let known = small(&connect(&daemon), 1);
    let (mut wait, mut go) = io::pipe().unwrap();
    let child = spawn(|| {
        wait.read_exact(&mut [0]).unwrap();
        assert_fails(known.weight.matmul(&[99i8; 128]), ErrorKind::Disconnected, "parent process");
    });
    npu.running.shut();
    thread::scope(|scope| {
        scope.spawn(|| known.check(4, Options::default()));
        npu.running.await_arrival();
        go.write_all(&[0]).unwrap();
        join(child);
        npu.running.open();
    });
}

#[test]
fn a_child_that_is_forked_inside_a_wait_does_not_take_the_reply() {
    let (npu, daemon) = Fake::npu(None, "");
    let known = small(&connect(&daemon), 1);
    let (parent, has_forked) = (Pid::this(), Cell::new(false));
    npu.running.shut();
    // As a Python signal handler may, the check forks and returns in both processes.
    set_interrupt_check(Some(Box::new(move || {
        // SAFETY: as in `spawn`. The child ends below.
        let forked = (!has_forked.replace(true)).then(|| unsafe { fork() }.unwrap());
        if let Some(ForkResult::Parent { child }) = forked {
            join(child);
            npu.running.open();
        }
        false
    })));
    let result = known.weight.matmul(&[0i8; 32]);
    if Pid::this() != parent {
        let is_refused = result.is_err_and(|error| error.to_string().contains("parent process"));
        // SAFETY: it only ends the child.
        unsafe { libc::_exit((!is_refused).into()) };
    }
    set_interrupt_check(None);
    assert_eq!(result.unwrap(), [0; 32]);
}

#[test]
fn a_childs_slice_does_not_follow_its_parents_writes() {
    let home = Home::new("");
    let _daemon = home.start();
    let mut region = home.connect().region(1 << 16).unwrap();
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    let child = spawn(|| {
        let slice = region.as_mut_slice::<u8>();
        theirs.write_all(&[0]).and_then(|()| theirs.read_exact(&mut [0])).unwrap();
        assert!(std::hint::black_box(slice).iter().all(|&byte| byte == 0));
    });
    ours.read_exact(&mut [0]).unwrap();
    region.as_mut_slice::<u8>().fill(1);
    ours.write_all(&[0]).unwrap();
    join(child);
}

#[test]
fn what_a_child_writes_to_a_region_stays_in_the_child() {
    let home = Home::new("");
    let _daemon = home.start();
    let mut region = home.connect().region(4096).unwrap();
    region.as_mut_slice::<i8>().fill(1);
    let (address, borrowed_before_the_fork) = (region.as_ptr(), region.as_mut_slice::<i8>());
    join(spawn(|| borrowed_before_the_fork.fill(2)));
    join(spawn(|| {
        region.as_mut_slice::<i8>()[0] = 3;
        let client = home.connect();
        region.move_to(&client).unwrap();
        let spec = ork_client::WeightSpec::new(ork_client::WeightType::I8, 1, 2).unwrap();
        let weight = client.load(spec, &[10i8, 1]).unwrap();
        let op = Op::matmul(&weight, region.matrix::<i8>(0, 1, 2), region.matrix::<i32>(64, 1, 1));
        client.run(&[op]).unwrap();
        assert_eq!((region.as_ptr(), region.as_mut_slice::<i32>()[16]), (address, 31));
        join(spawn(|| region.as_mut_slice::<i32>()[16] = 0));
        assert_eq!(region.as_mut_slice::<i32>()[16], 31);
    }));
    assert!(region.as_mut_slice::<i8>().iter().all(|&byte| byte == 1));
}

#[test]
fn a_session_ends_with_its_process_or_its_client_whoever_inherited_the_socket() {
    let home = Home::new("limits.keep_idle_seconds = 0");
    let _daemon = home.start();
    let watcher = home.connect();
    let held = || watcher.status().map(|it| (it.clients.len(), it.memory.weights)).unwrap();
    let linger = || thread::sleep(std::time::Duration::from_secs(80));

    let (mut reader, mut writer) = io::pipe().unwrap();
    let parent = spawn(|| {
        let _known = small(&home.connect(), 1);
        writer.write_all(&spawn(linger).as_raw().to_ne_bytes()).unwrap();
        linger();
    });
    let mut orphan = [0; 4];
    reader.read_exact(&mut orphan).unwrap();
    assert_eq!(held(), (2, 1));
    kill(parent, Signal::SIGKILL).unwrap();
    eventually("the dead client's weight is released", || held() == (1, 0));
    kill(Pid::from_raw(i32::from_ne_bytes(orphan)), Signal::SIGKILL).unwrap();

    let client = home.connect();
    let child = spawn(linger);
    drop(client);
    eventually("the dropped client's session has ended", || held() == (1, 0));
    kill(child, Signal::SIGKILL).unwrap();
    for process in [parent, child] {
        waitpid(process, None).unwrap();
    }
}

#[test]
fn one_process_cannot_have_two_regions_of_the_same_memory() {
    let home = Home::new("");
    let _daemon = home.start();
    let [first, second] = [(); 2].map(|()| home.connect());
    let region = first.region(64).unwrap();
    let same = region.as_fd().try_clone_to_owned().unwrap();
    for client in [&first, &second] {
        assert_fails(client.register(same.try_clone().unwrap()), ErrorKind::Invalid, "already is");
    }
    drop(region);
    second.register(same).unwrap();
}
