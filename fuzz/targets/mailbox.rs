//! Messages through a mailbox that is scribbled on.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ork_fuzz::mailbox::check(bytes);
});
