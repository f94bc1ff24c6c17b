//! Batches of operations, sent to a real daemon.

#![no_main]

use std::sync::{LazyLock, Mutex};

use ork_fuzz::requests::Session;

static SESSION: LazyLock<Mutex<Session>> = LazyLock::new(|| Session::open().into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    SESSION.lock().unwrap().check(bytes);
});
