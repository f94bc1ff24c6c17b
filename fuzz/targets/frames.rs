//! Bytes and descriptors on a socket.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ork_fuzz::frames::check(bytes);
});
