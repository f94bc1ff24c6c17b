//! A real daemon either refuses a batch and writes nothing, or does just what a plain model does:
//! operations in order, inside their regions, with no input overwritten.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use ork_daemon::{Config, Daemon, Devices};
use ork_protocol::{
    Batch, Channel, ErrorKind, Hello, Op, Operand, Priority, RegionId, Reply, Request,
    SharedMemory, WeightId,
};
use ork_tensor::ElementType::{self, BF16, F16, F32, I8, I32};
use ork_tensor::{Backend, MAX_ROWS, OpKind, Precision, WeightSpec, WeightType, synthetic};

use super::choices::Choices;

const REGION_BYTES: usize = 1024;
/// The memfd behind each region, from handle 1 on. The first is registered twice.
const MEMFDS: [usize; 3] = [0, 1, 0];
/// Type, experts, N and K of each weight. Their handles follow the regions'.
const WEIGHTS: [(WeightType, usize, usize, usize); 4] = [
    (WeightType::I8, 1, 3, 4),
    (WeightType::I8, 3, 2, 8),
    (WeightType::Q8_0, 1, 3, 32),
    (WeightType::F16, 3, 3, 2),
];
const FIRST_WEIGHT: usize = MEMFDS.len() + 1;
const ELEMENTS: [ElementType; 5] = [I8, F32, F16, BF16, I32];
const KINDS: [OpKind; 3] = [OpKind::Matmul, OpKind::MatmulId, OpKind::GetRows];

/// One session, which every input must leave usable.
pub struct Session {
    channel: Channel,
    memfds: [File; 2],
    weights: [(WeightSpec, Vec<u8>); 4],
    _daemon: Daemon,
}

/// Both memfds end to end. `None` is part of a float product, which no model gives bit for bit.
type Model = Vec<Option<u8>>;

impl Session {
    pub fn open() -> Self {
        let mut config = Config::default();
        config.cpu.threads = Some(1);
        let daemon = Daemon::private_on(Devices::none(), config).unwrap();
        let mut session = Self {
            channel: Channel::new(UnixStream::connect(daemon.socket()).unwrap()),
            memfds: [(); 2].map(|()| SharedMemory::new_memfd(REGION_BYTES).unwrap().into()),
            weights: WEIGHTS.map(|(ty, experts, n, k)| {
                let spec = WeightSpec::stacked(ty, experts, n, k).unwrap();
                (spec, synthetic::weight(spec, 1))
            }),
            _daemon: daemon,
        };
        let hello = Hello { version: 1, name: String::new(), priority: Priority::Normal };
        session.call(&Request::Hello(hello), None);
        for memfd in MEMFDS {
            session.call(&Request::Register { sparse: false }, Some(memfd));
        }
        for ((spec, blocks), id) in session.weights.clone().into_iter().zip(FIRST_WEIGHT as u64..) {
            let (weight, region, bytes) = (WeightId(id), RegionId(1), blocks.len());
            assert_eq!(session.call(&Request::Reserve(spec), None), Reply::Reserved { weight });
            session.memfds[0].write_all_at(&blocks, 0).unwrap();
            session.call(&Request::Write { weight, region, offset: 0, bytes }, None);
        }
        // The handle after the last weight's never gets its rows.
        session.call(&Request::Reserve(session.weights[0].0), None);
        session
    }

    /// Returns whether the batch ran.
    pub fn check(&mut self, input: &[u8]) -> bool {
        let mut choices = Choices(input);
        let ops: Vec<Op> = (0..=choices.below(4)).map(|_| self.choose_op(&mut choices)).collect();
        // Valid as ids, but for the few that are chosen.
        let mut words: Vec<i32> = (0..).map(|i| i * 5 / 3 % 3).take(REGION_BYTES / 2).collect();
        for _ in 0..choices.below(4) {
            words[choices.below(256) * 2] = choices.of(&[-1, -2, 3, i32::MAX, i32::MIN]);
        }
        let mut memory: Vec<u8> = words.into_iter().flat_map(i32::to_le_bytes).collect();
        let mut model: Model = memory.iter().copied().map(Some).collect();

        for (memfd, bytes) in self.memfds.iter().zip(memory.chunks(REGION_BYTES)) {
            memfd.write_all_at(bytes, 0).unwrap();
        }
        let reply = self.call(&Request::Run(Batch { ops: ops.clone(), declines: false }), None);
        for (memfd, bytes) in self.memfds.iter().zip(memory.chunks_mut(REGION_BYTES)) {
            memfd.read_exact_at(bytes, 0).unwrap();
        }
        match &reply {
            Reply::Ran { ops: reports } if reports.len() == ops.len() => self.run(&ops, &mut model),
            Reply::Refused(why) if matches!(why.kind, ErrorKind::Invalid | ErrorKind::Limit) => {}
            reply => panic!("{reply:?} to {ops:?}"),
        }
        let agrees = |(byte, model): (u8, Option<u8>)| model.is_none_or(|model| model == byte);
        assert!(memory.into_iter().zip(model).all(agrees), "wrong bytes from {ops:?}: {reply:?}");
        matches!(reply, Reply::Ran { .. })
    }

    fn call(&mut self, request: &Request, memfd: Option<usize>) -> Reply {
        self.channel.send(request, memfd.map(|index| self.memfds[index].as_fd())).unwrap();
        self.channel.receive().unwrap().0
    }

    /// An operation whose shapes agree, and then perhaps a few mistakes.
    fn choose_op(&self, choices: &mut Choices) -> Op {
        let index = choices.below(WEIGHTS.len());
        let spec = self.weights[index].0;
        let kind = if spec.experts > 1 { OpKind::MatmulId } else { choices.of(&KINDS) };
        let has_integers = spec.ty == WeightType::I8 && kind != OpKind::GetRows;
        let input = choices.of(if has_integers { &[I8, I8, F32] } else { &[F32, F16, BF16] });
        let tokens = choices.of(&[1, 2, 3, 0]);
        let used = if kind == OpKind::Matmul { 1 } else { choices.of(&[1, 2]) };
        let (m, columns) = (tokens * used, if kind == OpKind::GetRows { spec.k } else { spec.n });
        let x_rows = choices.of(&[tokens, m]);
        let mut operand = |element: ElementType, rows, columns: usize| Operand {
            region: RegionId(choices.of(&[1, 2, 3])),
            offset: 4 * choices.below(192),
            element,
            rows,
            columns,
            stride: choices.of(&[None, None, Some(columns * element.bytes() + 8)]),
        };
        let mut op = Op {
            op: kind,
            weight: WeightId((FIRST_WEIGHT + index) as u64),
            x: (kind != OpKind::GetRows).then(|| operand(input, x_rows, spec.k)),
            ids: (kind != OpKind::Matmul).then(|| operand(I32, tokens, used)),
            y: operand(input.product(), m, columns),
            precision: choices.of(&[Precision::Auto, Precision::High]),
            backend: choices.of(&[None, Some(Backend::Cpu)]),
        };
        (0..choices.of(&[0, 0, 0, 0, 0, 1, 1, 4])).for_each(|_| spoil(&mut op, choices));
        op
    }

    /// Runs an accepted batch on the model, and panics at anything that should have been refused.
    fn run(&self, ops: &[Op], model: &mut Model) {
        let mut inputs = Vec::new();
        for op in ops {
            inputs.extend(op.x.iter().chain(&op.ids).flat_map(rows));
            let (spec, blocks) =
                &self.weights[usize::try_from(op.weight.0).unwrap() - FIRST_WEIGHT];
            let weight = spec.ty.decode_to_vec(blocks);
            let weight: Vec<&[f32]> = weight.chunks(spec.k).collect();
            let ids: Vec<u8> =
                op.ids.iter().flat_map(rows).flatten().map(|at| model[at].unwrap()).collect();
            let ids: Vec<i32> =
                ids.as_chunks().0.iter().map(|&id| i32::from_le_bytes(id)).collect();
            let (x, y): (Vec<_>, _) = (op.x.iter().flat_map(rows).collect(), rows(&op.y));
            assert_eq!(y.len(), if op.op == OpKind::Matmul { x.len() } else { ids.len() });

            for (row, y_row) in y.iter().enumerate() {
                let is_apart = |x: &Range<usize>| x.end <= y_row.start || y_row.end <= x.start;
                assert!(inputs.iter().all(is_apart), "an input is overwritten: {ops:?}");
                let id = usize::try_from(ids.get(row).copied().unwrap_or(0));
                let values: Vec<Option<[u8; 4]>> = match (op.op, id) {
                    (OpKind::GetRows, id) => {
                        weight[id.unwrap()].iter().map(|value| Some(value.to_le_bytes())).collect()
                    }
                    (_, Err(_)) if ids[row] == -1 => vec![Some([0; 4]); spec.n],
                    (_, expert) => {
                        let x = &model[x[row * x.len() / y.len()].clone()];
                        let exact = |w: &&[f32]| (op.y.element == I32).then(|| dot(x, w))?;
                        weight[expert.unwrap() * spec.n..][..spec.n].iter().map(exact).collect()
                    }
                };
                let bytes = values.iter().flat_map(|value| (0..4).map(|i| Some((*value)?[i])));
                model[y_row.clone()].copy_from_slice(&bytes.collect::<Model>());
            }
        }
    }
}

fn spoil(op: &mut Op, choices: &mut Choices) {
    let edges = [0, 0, REGION_BYTES, MAX_ROWS, 1 << 32, 1 << 62, 1 << 63];
    let number = choices.of(&edges).wrapping_add(choices.below(16)).wrapping_sub(4);
    let (field, y) = (choices.below(12), op.y);
    let operand = match choices.below(3) {
        0 => op.x.get_or_insert(y),
        1 => op.ids.get_or_insert(y),
        _ => &mut op.y,
    };
    match field {
        0 => operand.region = RegionId(number as u64),
        1 => operand.offset = number,
        2 => operand.rows = number,
        3 => operand.columns = number,
        4 => operand.stride = Some(number),
        5 => operand.element = choices.of(&ELEMENTS),
        6 => operand.offset = y.offset.wrapping_add(number),
        7 => op.weight = WeightId(number as u64),
        8 => op.op = choices.of(&KINDS),
        9 => op.x = None,
        10 => op.ids = None,
        _ => {}
    }
}

/// Where an operand's rows lie in the model.
fn rows(operand: &Operand) -> Vec<Range<usize>> {
    let Operand { region, offset, element, rows, columns, stride } = *operand;
    let base = REGION_BYTES * MEMFDS[usize::try_from(region.0).unwrap() - 1];
    let len = columns * element.bytes();
    let row = |row: usize| {
        let start = offset + row * stride.unwrap_or(len);
        assert!(
            start + len <= REGION_BYTES && start.is_multiple_of(element.bytes()),
            "{operand:?}"
        );
        base + start..base + start + len
    };
    (0..if len == 0 { 0 } else { rows }).map(row).collect()
}

#[allow(clippy::cast_possible_truncation, reason = "an i8 weight's values are whole")]
fn dot(x: &[Option<u8>], weight: &[f32]) -> Option<[u8; 4]> {
    assert_eq!(x.len(), weight.len());
    let terms = x.iter().zip(weight).map(|(&x, &w)| Some(i32::from(x?.cast_signed()) * w as i32));
    terms.sum::<Option<i32>>().map(i32::to_le_bytes)
}
