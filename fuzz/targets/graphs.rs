//! Graphs, sent to a real daemon. The first byte chooses how much sense the rest must make.

#![no_main]

use std::sync::{LazyLock, Mutex};

use ork_fuzz::graphs::Session;

static SESSION: LazyLock<Mutex<Session>> = LazyLock::new(|| Session::open(1).into());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut session = SESSION.lock().unwrap();
    match bytes {
        [b'v', choices @ ..] => drop(session.check_valid(choices)),
        [b'd', description @ ..] => drop(session.check_description(description)),
        choices => drop(session.check_spoiled(choices)),
    }
});
