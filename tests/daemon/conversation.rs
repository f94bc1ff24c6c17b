//! A recorded conversation of protocol version 1, which every later release must still serve.
//!
//! The requests come from a separate client, written from `docs/protocol.md`. Never record it again.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use ork_protocol::{SharedMemory, frame};
use serde_json::Value;

use crate::support::cpu_daemon;

/// Fields that programs act on. The others need only keep their types.
const EXACT: [&str; 6] = ["region", "weight", "kind", "backend", "state", "outcome"];

#[test]
fn version_1_is_still_served() {
    let recording: Value = serde_json::from_str(include_str!("conversation-v1.json")).unwrap();
    let before = bytes(&recording["region_before"]);
    let region = File::from(SharedMemory::new_memfd(before.len()).unwrap());
    region.write_all_at(&before, 0).unwrap();
    let daemon = cpu_daemon("");
    let socket = UnixStream::connect(daemon.socket()).unwrap();

    let exchanges = recording["exchanges"].as_array().unwrap();
    assert_eq!(exchanges.len(), 17);
    for exchange in exchanges {
        let attached = (exchange["attach"] == true).then(|| region.as_fd());
        frame::send(&socket, &bytes(&exchange["request"]), attached).unwrap();
        let mut reply = Vec::new();
        frame::receive(&socket, &mut reply).unwrap();
        let reply: Value = rmp_serde::from_slice(&reply).unwrap();
        assert!(extends(&reply, &exchange["reply"]), "{reply} does not fit {exchange}");
    }
    let mut after = vec![0; before.len()];
    region.read_exact_at(&mut after, 0).unwrap();
    assert_eq!(after, bytes(&recording["region_after"]));
}

#[test]
fn a_reply_in_another_order_does_not_fit() {
    let [npu, cpu] = ["npu", "cpu"].map(|name| serde_json::json!({"backend": name}));
    let old = Value::from([npu.clone(), cpu.clone()]);
    assert!(extends(&[npu.clone(), cpu.clone(), cpu.clone()].into(), &old));
    assert!(!extends(&[cpu, npu].into(), &old));
}

/// Whether a client that understood `old` would understand `new`.
fn extends(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().all(|(key, old)| {
            new.get(key).is_some_and(|new| {
                if EXACT.contains(&key.as_str()) { new == old } else { extends(new, old) }
            })
        }),
        // Programs find a backend or an operation's report by its position. Later entries may be added.
        (Value::Array(new), Value::Array(old)) => {
            new.len() >= old.len()
                && new.iter().zip(old).all(|(new, old)| match old {
                    Value::String(_) => new == old,
                    _ => extends(new, old),
                })
        }
        _ => std::mem::discriminant(new) == std::mem::discriminant(old),
    }
}

fn bytes(hex: &Value) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}
