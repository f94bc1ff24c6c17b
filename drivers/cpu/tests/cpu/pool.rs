//! The thread pool.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ork_cpu::Cpu;

fn assert_each_job_runs_once(cpu: &Cpu, jobs: usize) {
    let runs: Vec<_> = (0..jobs).map(|_| AtomicUsize::new(0)).collect();
    cpu.workers().run(jobs, &|job| _ = runs[job].fetch_add(1, Relaxed));
    assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
}

#[test]
fn callers_share_the_pool_while_it_is_resized() {
    let cpu = Cpu::new(Some(3));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..2000).for_each(|i| assert_each_job_runs_once(&cpu, i % 17)));
        }
        (0..200).for_each(|i| cpu.set_threads(Some(1 + i % 6)));
    });
}

#[test]
fn sleeping_workers_all_wake() {
    let cpu = Cpu::new(Some(1));
    for threads in [4, 2, 5] {
        cpu.set_threads(Some(threads));
        assert_eq!(cpu.workers().threads(), threads);
        thread::sleep(Duration::from_millis(20));
        let all = Barrier::new(threads);
        cpu.workers().run(threads, &|_| _ = all.wait());
    }
}

#[test]
fn work_that_was_not_expected_still_reaches_every_worker() {
    let (cpu, all) = (Cpu::new(Some(3)), Barrier::new(3));
    for pause in 0..200 {
        cpu.workers().run(3, &|_| _ = all.wait());
        cpu.expect_no_work();
        thread::sleep(Duration::from_micros(pause));
    }
}

#[test]
fn a_job_may_use_the_pool() {
    let cpu = Cpu::new(Some(2));
    cpu.workers().run(4, &|_| assert_each_job_runs_once(&cpu, 5));
}

#[test]
fn a_jobs_panic_reaches_the_caller_and_spares_the_pool() {
    let (cpu, both) = (Cpu::new(Some(2)), Barrier::new(2));
    let caller = thread::current().id();
    let job = |_| {
        both.wait();
        assert_eq!(thread::current().id(), caller, "the worker's job fails");
    };
    assert!(catch_unwind(AssertUnwindSafe(|| cpu.workers().run(2, &job))).is_err());
    assert_each_job_runs_once(&cpu, 9);
}
