//! Any bytes give a printable error, or weights whose lengths match their shapes.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let tensors = match ork_files::gguf::parse(bytes.to_vec()) {
        Ok(tensors) => tensors,
        Err(error) => return assert!(!error.to_string().contains(char::is_control)),
    };
    for weight in tensors.iter().filter_map(|tensor| tensor.usable().ok()) {
        assert_eq!(weight.bytes.len(), weight.spec.bytes());
        let mut row = weight.spec.ty.decode_to_vec(&weight.bytes[..weight.spec.row_bytes()]);
        if let Some(rotation) = weight.rotation {
            rotation.restore(&mut row);
            rotation.rotate(&mut row);
        }
    }
});
