//! Each kind of bad input gets a refusal that names the cause, while another session carries on.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use ork_client::{Op, Options};
use ork_daemon::Daemon;
use ork_protocol::ErrorKind::{self, Invalid, Limit, Protocol};
use ork_protocol::{MAX_BATCH_OPS, MAX_CHUNK_BYTES, Reply, frame::MAX_BYTES};
use serde_json::{Value, json};

use crate::properties::frames::send_with;
use crate::raw::{self, Raw, assert_refused, header, memfd, operand, product, run};
use crate::support::{Known, assert_fails, connect, cpu_daemon, small};

const REGION_BYTES: usize = 4096;

/// A session that makes mistakes, with a region and a 4x4 weight, and one that makes none.
struct Scene {
    raw: Raw,
    memory: File,
    region: u64,
    weight: u64,
    bystander: Known,
    daemon: Daemon,
}

impl Scene {
    fn new() -> Self {
        let daemon = cpu_daemon("");
        let (mut raw, memory) = (Raw::greet(daemon.socket()), File::from(memfd(REGION_BYTES)));
        let region = raw.register(&memory);
        let weight = raw.load([1, 4, 4], region);
        Self { raw, memory, region, weight, bystander: small(&connect(&daemon), 1), daemon }
    }

    /// A sound operation: X is bytes 0 to 8, and Y is bytes 64 to 96.
    fn op(&self) -> Value {
        product(self.weight, self.region, 64, 2, 4)
    }

    /// The sound operation with some fields replaced.
    fn op_with(&self, changes: Value) -> Value {
        let mut op = self.op();
        for (path, value) in changes.as_object().unwrap() {
            *path.split('.').fold(&mut op, |value, key| &mut value[key]) = value.clone();
        }
        op
    }

    #[track_caller]
    fn refuses(&mut self, request: Value, kind: ErrorKind, cause: &str) {
        assert_refused(self.raw.call(request), kind, cause);
        self.carries_on();
    }

    #[track_caller]
    fn refuses_op(&mut self, changes: Value, kind: ErrorKind, cause: &str) {
        self.refuses(run(&[self.op_with(changes)]), kind, cause);
    }

    #[track_caller]
    fn carries_on(&mut self) {
        assert!(matches!(self.raw.call(run(&[self.op()])), Reply::Ran { .. }));
        self.bystander.check(3, Options::default());
    }

    /// Breaks the framing of a new session, which must be told why and closed.
    #[track_caller]
    fn closes(&mut self, misbehave: impl FnOnce(&Raw), cause: &str) {
        let mut raw = Raw::greet(self.daemon.socket());
        misbehave(&raw);
        assert_refused(raw.reply(), Protocol, cause);
        assert!(raw.is_hung_up_on());
        self.carries_on();
    }
}

#[test]
fn wrong_shapes() {
    let mut scene = Scene::new();
    let ids = operand(scene.region, 512, "i32", 3, 1);
    for (changes, cause) in [
        (json!({"x.columns": 5}), "x has 5 columns, but the i8 4x4 weight needs 4"),
        (json!({"x.columns": 0}), "x has 0 columns"),
        (json!({"x.rows": 0}), "the result is i32 0x4"),
        (json!({"y.columns": 3}), "y is i32 2x3, but the result is i32 2x4"),
        (json!({"y.type": "f32"}), "y is f32 2x4, but the result is i32 2x4"),
        (json!({"x.type": "i32"}), "x is i32, but must be"),
        (json!({"x.stride": 3}), "rows of 4 bytes, but a stride of 3"),
        (json!({"y.offset": 66}), "must be multiples of 4"),
        (json!({"x": null}), "matmul needs `x`"),
        (json!({"ids": ids}), "matmul takes no `ids`"),
        (json!({"op": "matmul_id", "ids": ids}), "x has 2 rows, but the ids need 3"),
    ] {
        scene.refuses_op(changes, Invalid, cause);
    }
    let stack = scene.raw.load([2, 4, 4], scene.region);
    scene.refuses_op(json!({"weight": stack}), Invalid, "needs a dense weight, not 2 experts");

    let explain = |ty, k, m| json!({"explain": {"op": "matmul", "m": m, "input": "i8", "weight": {"type": ty, "experts": 1, "n": 1, "k": k}}});
    scene.refuses(explain("i8", 4, 0), Invalid, "M is 0");
    scene.refuses(explain("f16", 4, 1), Invalid, "needs an i8 weight, not f16");
    scene.refuses(explain("i8", 1 << 17, 1), Invalid, "could overflow");
}

#[test]
fn unknown_types_and_impossible_weights() {
    let mut scene = Scene::new();
    for (ty, n, k, cause) in [
        (json!(255), 1, 32, "255"),
        (json!("q9_9"), 1, 32, "unknown variant `q9_9`"),
        (json!("i8"), 0, 32, "every dimension must be at least 1"),
        (json!("q4_0"), 1, 33, "K is 33, but q4_0 needs a multiple of 32"),
        (json!("f32"), 1, u64::MAX, "over the limit"),
        (json!("f32"), u64::MAX, 1, "over the limit"),
    ] {
        scene.refuses(
            json!({"reserve": {"type": ty, "experts": 1, "n": n, "k": k}}),
            Protocol,
            cause,
        );
    }
    scene.refuses_op(json!({"x.type": "f64"}), Protocol, "unknown variant `f64`");
    scene.refuses_op(json!({"op": "conv"}), Protocol, "unknown variant `conv`");
    scene.refuses_op(json!({"backend": "tpu"}), Protocol, "unknown variant `tpu`");
    scene.refuses(json!({"reboot": {}}), Protocol, "unknown variant `reboot`");
}

#[test]
fn unknown_handles() {
    let mut scene = Scene::new();
    scene.refuses_op(json!({"weight": 99}), Invalid, "no weight 99");
    scene.refuses_op(json!({"weight": scene.region}), Invalid, "no weight 1");
    scene.refuses_op(json!({"y.region": 99}), Invalid, "no region 99");
    scene.refuses(raw::write(99, scene.region, 0, 4), Invalid, "no weight 99");

    let (weight, region) = (scene.raw.load([1, 4, 4], scene.region), scene.raw.register(memfd(8)));
    for request in
        [json!({"release": {"weight": weight}}), json!({"unregister": {"region": region}})]
    {
        assert_eq!(scene.raw.call(request.clone()), Reply::Done {});
        scene.refuses(request, Invalid, "this session has no");
    }
    scene.refuses_op(json!({"weight": weight}), Invalid, "this session has no weight");
}

#[test]
fn another_sessions_handles_are_out_of_reach() {
    let mut scene = Scene::new();
    let (mut other, Scene { weight, region, .. }) = (Raw::greet(scene.daemon.socket()), &scene);
    for request in [
        run(&[scene.op()]),
        raw::write(*weight, *region, 0, 4),
        raw::read(*weight, 0, *region, 4),
        json!({"release": {"weight": weight}}),
        json!({"unregister": {"region": region}}),
    ] {
        assert_refused(other.call(request), Invalid, "this session has no");
    }
    scene.carries_on();

    let client = connect(&scene.daemon);
    let own = client.region(256).unwrap();
    let (x, y) = (own.matrix::<i8>(0, 1, 32), own.matrix::<i32>(128, 1, 32));
    let result = client.run(&[Op::matmul(&scene.bystander.weight, x, y)]);
    assert_fails(result, Invalid, "belongs to another client");
}

#[test]
fn ranges_outside_a_region() {
    let mut scene = Scene::new();
    let last = scene.op_with(json!({"y.offset": REGION_BYTES - 32}));
    assert!(matches!(scene.raw.call(run(&[last])), Reply::Ran { .. }));
    for changes in [
        json!({"y.offset": REGION_BYTES - 28}),
        json!({"x.offset": REGION_BYTES - 7}),
        json!({"x.offset": u64::MAX}),
        json!({"x.stride": u64::MAX}),
        json!({"x.rows": 5, "y.rows": 5, "y.stride": 1u64 << 62}),
    ] {
        scene.refuses_op(changes, Invalid, "outside a region of 4096");
    }
    scene.refuses_op(json!({"x.rows": u64::MAX}), Limit, "over the limit");
}

#[test]
fn overlaps() {
    let mut scene = Scene::new();
    let alias = scene.raw.register(&scene.memory);
    scene.refuses_op(json!({"y.offset": 4}), Invalid, "y overlaps an input of its own operation");
    scene.refuses_op(json!({"y.offset": 4, "y.region": alias}), Invalid, "y overlaps an input");

    let backwards = scene.op_with(json!({"x.offset": 128, "y.offset": 0}));
    let cause = "operation 1: y overlaps an input of operation 0";
    scene.refuses(run(&[scene.op(), backwards]), Invalid, cause);

    let ids = operand(scene.region, 64, "i32", 2, 1);
    let computed = scene.op_with(json!({"op": "matmul_id", "ids": ids, "y.offset": 128}));
    scene.refuses(
        run(&[scene.op(), computed]),
        Invalid,
        "the ids overlap the output of operation 0",
    );
}

#[test]
fn ids_out_of_range() {
    let mut scene = Scene::new();
    let ids = operand(scene.region, 512, "i32", 2, 1);
    let experts = json!({"op": "matmul_id", "ids": ids});
    let rows = json!({"op": "get_rows", "ids": ids, "x": null, "y.type": "f32"});
    for (op, id, count) in [
        (&experts, 1, "1 experts"),
        (&experts, -2, "1 experts"),
        (&rows, 4, "4 rows"),
        (&rows, -1, "4 rows"),
    ] {
        scene.memory.write_all_at(&i32::to_le_bytes(id), 516).unwrap();
        scene.refuses_op(
            op.clone(),
            Invalid,
            &format!("id {id} is out of range: the weight has {count}"),
        );
    }
}

#[test]
fn a_refused_batch_writes_nothing() {
    let mut scene = Scene::new();
    scene.memory.write_all_at(&[7; 32], 64).unwrap();
    let batch = run(&[scene.op(), scene.op_with(json!({"weight": 99}))]);
    assert_refused(scene.raw.call(batch), Invalid, "operation 1: ");
    let mut y = [0; 32];
    scene.memory.read_exact_at(&mut y, 64).unwrap();
    assert_eq!(y, [7; 32]);
}

#[test]
fn a_weight_is_unreadable_until_every_row_is_its_clients_own() {
    let mut scene = Scene::new();
    let (weight, region) = (scene.raw.reserve("i8", [1, 4, 4]), scene.region);
    assert_eq!(scene.raw.call(raw::write(weight, region, 0, 12)), Reply::Done {});
    scene.refuses_op(json!({"weight": weight}), Invalid, "has not received all its rows");
    scene.refuses(raw::read(weight, 0, region, 4), Invalid, "has not received all its rows");
    for bytes in [0, 3, 8] {
        scene.refuses(raw::write(weight, region, 0, bytes), Invalid, "lacks 4, in rows of 4");
    }
    scene.refuses(raw::write(weight, region, REGION_BYTES, 4), Invalid, "outside a region");
    assert_eq!(scene.raw.call(raw::write(weight, region, 0, 4)), Reply::Done {});
    scene.refuses(raw::write(weight, region, 0, 4), Invalid, "already has all its rows");
}

#[test]
fn a_read_takes_whole_rows_into_its_region() {
    let mut scene = Scene::new();
    let (weight, region) = (scene.weight, scene.region);
    for (first_row, bytes) in [(0, 3), (4, 4), (1, 16), (usize::MAX, 4)] {
        scene.refuses(raw::read(weight, first_row, region, bytes), Invalid, "not whole rows");
    }
    scene.refuses(raw::read(weight, 0, region, MAX_CHUNK_BYTES + 4), Limit, "over the limit");
    let small = scene.raw.register(memfd(8));
    scene.refuses(raw::read(weight, 0, small, 12), Invalid, "outside a region");
}

#[test]
fn requests_past_a_limit() {
    let mut scene = Scene::new();
    let batch = vec![scene.op(); MAX_BATCH_OPS + 1];
    assert!(matches!(scene.raw.call(run(&batch[1..])), Reply::Ran { .. }));
    scene.refuses(run(&batch), Limit, "more than 1024 operations");
    scene.refuses(
        raw::write(scene.weight, scene.region, 0, MAX_CHUNK_BYTES + 1),
        Limit,
        "over the limit",
    );

    let (large, count) = (scene.raw.register(memfd(96 << 20)), (1 << 22) + 1);
    let (ids, y) = (operand(large, 0, "i32", count, 1), operand(large, 20 << 20, "f32", count, 4));
    scene.refuses_op(
        json!({"op": "get_rows", "x": null, "ids": ids, "y": y}),
        Limit,
        "more than 4194304 ids",
    );
    scene.closes(|raw| raw.write(&header(MAX_BYTES + 1, 0)), "over the limit of 1048576");
}

#[test]
fn garbled_messages() {
    let mut scene = Scene::new();
    let nested = [&b"\x81\xa6status\x81\xa1x"[..], &[0x91; 100_000], &[0]].concat();
    let billions_of_ops = b"\x81\xa3run\x81\xa3ops\xdd\xff\xff\xff\xff";
    for message in [&b""[..], b"\xc1", b"\x81\xa3ru", billions_of_ops, &nested] {
        scene.raw.write(&[&header(message.len(), 0), message].concat());
        assert_refused(scene.raw.reply(), Protocol, "could not be read");
        scene.carries_on();
    }
    scene.closes(|raw| raw.write(b"GET / HTTP/1.1\r\n\r\n"), "over the limit");
}

#[test]
fn greetings_out_of_place() {
    let mut scene = Scene::new();
    scene.refuses(json!({"hello": {"version": 1}}), Protocol, "already said `hello`");
    for (request, cause) in [
        (json!({"status": {}}), "must be `hello`"),
        (json!({"hello": {"version": 0}}), "start at 1"),
    ] {
        let mut raw = Raw::connect(scene.daemon.socket());
        assert_refused(raw.call(request), Protocol, cause);
        assert!(raw.is_hung_up_on());
    }
    let reply =
        Raw::connect(scene.daemon.socket()).call(json!({"hello": {"version": 99, "new": 1}}));
    assert!(matches!(reply, Reply::Welcome(welcome) if welcome.version == 1));
}

#[test]
fn descriptors_that_are_not_safe_memory() {
    let mut scene = Scene::new();
    let unsealed = File::from(memfd_create("test", MFdFlags::MFD_CLOEXEC).unwrap());
    unsealed.set_len(4096).unwrap();
    let (pipe, read_only, empty) = (std::io::pipe().unwrap().0, memfd(4096), memfd(0));
    fcntl(&read_only, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE)).unwrap();
    let short_file = tempfile::tempfile().unwrap();
    short_file.set_len(1).unwrap();
    for (fd, cause) in [
        (unsealed.as_fd(), "not sealed against shrinking"),
        (pipe.as_fd(), "neither a dma-buf nor a memfd"),
        (short_file.as_fd(), "memfd"),
        (empty.as_fd(), "at least one byte"),
        (read_only.as_fd(), "for reading and writing"),
    ] {
        assert_refused(scene.raw.attach("register", fd), Invalid, cause);
        scene.carries_on();
    }
    for size in [4096, 1 << 60] {
        assert_refused(
            scene.raw.attach("open_mailbox", memfd(size).as_fd()),
            Invalid,
            "a mailbox is",
        );
    }
    scene.refuses(json!({"register": {}}), Protocol, "needs a descriptor");
}

#[test]
fn descriptors_that_do_not_match_their_frame() {
    let (mut scene, fd) = (Scene::new(), memfd(1));
    for (declared, sent, cause) in [
        (100, 100, "more than one descriptor"),
        (1, 2, "more than one descriptor"),
        (1, 0, "declared 1 descriptors and carried 0"),
        (0, 1, "declared 0 descriptors and carried 1"),
    ] {
        let fds = vec![fd.as_fd(); sent];
        scene.closes(|raw| send_with(raw.0.socket(), &header(0, declared), &fds), cause);
    }
}
