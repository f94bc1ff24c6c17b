//! A minimal driver for both kernels, whose every step a test can change or leave out.

use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use ork_linux::Syscalls;
use ork_npu_sim::{Board, Check, Profile};
use rustix::io::Errno;

use crate::program::{Program, WORDS};

pub const VERSION: u32 = 0xc040_6400;
pub const GEM_CLOSE: u32 = 0x4008_6409;
pub const EXPORT: u32 = 0xc00c_642d;
pub const IMPORT: u32 = 0xc00c_642e;
pub const DMA_BUF_SYNC: u32 = 0x4008_6200;
pub const ACTION: u32 = 0xc008_6440;
pub const SUBMIT: u32 = 0xc068_6441;
pub const MEM_CREATE: u32 = 0xc030_6442;
pub const MEM_MAP: u32 = 0xc010_6443;
pub const MEM_SYNC: u32 = 0xc020_6445;
pub const CREATE_BO: u32 = 0xc018_6440;
pub const ROCKET_SUBMIT: u32 = 0x4018_6441;
pub const PREP_BO: u32 = 0x4010_6442;
pub const FINI_BO: u32 = 0x4008_6443;

pub const BOTH_KERNELS: [Profile; 2] = [Profile::Rk3588, Profile::Rk3588Rocket];
pub const SHAPE: [usize; 3] = [4, 64, 32];
pub const MARKER: i32 = 0x5555_5555;

/// An argument's fields, by offset. A value takes four bytes unless it needs eight.
pub type Fields<'a> = &'a [(usize, usize)];

pub fn pack(len: usize, fields: Fields) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for &(offset, value) in fields {
        let width = if value >> 32 == 0 { 4 } else { 8 };
        bytes[offset..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    bytes
}

#[derive(Debug)]
pub struct Reply {
    pub result: i32,
    bytes: Vec<u8>,
}

impl Reply {
    pub fn u32(&self, offset: usize) -> usize {
        self.i32(offset).cast_unsigned() as usize
    }

    pub fn i32(&self, offset: usize) -> i32 {
        bytemuck::pod_read_unaligned(&self.bytes[offset..][..4])
    }

    pub fn u64(&self, offset: usize) -> usize {
        bytemuck::pod_read_unaligned(&self.bytes[offset..][..8])
    }
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_raw_os_error(error.raw_os_error().unwrap())
}

pub fn ioctl(board: &Board, fd: RawFd, number: u32, fields: Fields) -> rustix::io::Result<Reply> {
    let mut bytes = pack(number as usize >> 16 & 0x3fff, fields);
    // SAFETY: The tests put only null pointers and pointers to live data in the fields.
    let result = unsafe { board.ioctl(fd, number, &mut bytes) }.map_err(errno)?;
    Ok(Reply { result, bytes })
}

pub fn close(board: &Board, fd: RawFd) {
    // SAFETY: The stand-in closes only descriptors that it made.
    unsafe { board.close(fd) };
}

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub handle: usize,
    pub object: usize,
    pub address: usize,
    pub len: usize,
    /// Where the CPU sees it.
    pub mapping: usize,
}

impl Buffer {
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: The range is inside a mapping that lasts as long as the board.
        unsafe { ((self.mapping + offset) as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn read(&self, count: usize) -> Vec<i32> {
        assert!(4 * count <= self.len);
        // SAFETY: As for `write`.
        unsafe { std::slice::from_raw_parts(self.mapping as *const i32, count) }.to_vec()
    }
}

pub struct Device {
    pub board: Arc<Board>,
    pub fd: RawFd,
}

impl Device {
    pub fn new(profile: Profile) -> Self {
        Self::open(&Board::new(profile)).unwrap()
    }

    /// Finds the node through sysfs.
    pub fn open(board: &Arc<Board>) -> rustix::io::Result<Self> {
        let search = |class: &str, link: &str, target: &str, folder: &str| {
            let entries = board.read_dir(class.as_ref()).ok()?.into_iter();
            let mut nodes = entries.filter(|entry| !entry.to_str().unwrap().contains("card"));
            let node = nodes.find(|n| board.read_link(&n.join(link)).unwrap().ends_with(target))?;
            Some(std::path::Path::new(folder).join(node.file_name()?))
        };
        let path = search("/sys/class/drm", "device/driver", "RKNPU", "/dev/dri")
            .or_else(|| search("/sys/class/accel", "device", "rknn", "/dev/accel"));
        let fd = board.open(&path.ok_or(Errno::NOENT)?).map_err(errno)?;
        Ok(Self { board: board.clone(), fd })
    }

    fn is_rocket(&self) -> bool {
        self.board.profile().is_rocket()
    }

    pub fn ioctl(&self, number: u32, fields: Fields) -> rustix::io::Result<Reply> {
        ioctl(&self.board, self.fd, number, fields)
    }

    pub fn create(&self, len: usize, flags: usize) -> rustix::io::Result<Buffer> {
        let (handle, object, address, offset) = if self.is_rocket() {
            let reply = self.ioctl(CREATE_BO, &[(0, len)])?;
            (reply.u32(4), 0, reply.u64(8), reply.u64(16))
        } else {
            let reply = self.ioctl(MEM_CREATE, &[(4, flags), (8, len)])?;
            let offset = self.ioctl(MEM_MAP, &[(0, reply.u32(0))])?.u64(8);
            (reply.u32(0), reply.u64(16), reply.u64(24), offset)
        };
        assert!(offset >= 1 << 32);
        let mapping = self.board.map(self.fd, offset as u64, len).map_err(errno)?.as_ptr() as usize;
        Ok(Buffer { handle, object, address, len: len.next_multiple_of(4096), mapping })
    }

    /// Creates, fills and syncs a buffer.
    pub fn upload(&self, bytes: &[u8], flags: usize) -> Buffer {
        let buffer = self.create(bytes.len(), flags).unwrap();
        self.update(buffer, 0, bytes);
        buffer
    }

    pub fn update(&self, buffer: Buffer, offset: usize, bytes: &[u8]) {
        buffer.write(offset, bytes);
        self.give(buffer);
    }

    pub fn free(&self, buffer: Buffer) -> rustix::io::Result<()> {
        // SAFETY: The test does not touch the buffer again.
        unsafe { self.board.unmap(NonNull::new(buffer.mapping as *mut u8).unwrap(), buffer.len) };
        self.ioctl(GEM_CLOSE, &[(0, buffer.handle)]).map(drop)
    }

    pub fn sync(
        &self,
        buffer: Buffer,
        flags: usize,
        offset: usize,
        len: usize,
    ) -> rustix::io::Result<Reply> {
        self.ioctl(MEM_SYNC, &[(0, flags), (8, buffer.object), (16, offset), (24, len)])
    }

    /// Syncs a buffer to the device.
    pub fn give(&self, buffer: Buffer) {
        match self.is_rocket() {
            true => self.ioctl(FINI_BO, &[(0, buffer.handle)]).unwrap(),
            false => self.sync(buffer, 1, 0, buffer.len).unwrap(),
        };
    }

    /// Syncs a buffer from the device, which on `rocket` is also the wait.
    pub fn take(&self, buffer: Buffer) -> rustix::io::Result<Reply> {
        let now = std::time::Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap());
        let deadline = usize::try_from(now.as_nanos()).unwrap() + 6_000_000_000;
        match self.is_rocket() {
            true => self.ioctl(PREP_BO, &[(0, buffer.handle), (8, deadline)]),
            false => self.sync(buffer, 2, 0, buffer.len),
        }
    }

    #[track_caller]
    pub fn assert_broke(&self, check: Check) {
        let violations = self.board.violations();
        assert_eq!(
            violations.first().map(|violation| violation.check),
            Some(check),
            "{violations:?}"
        );
    }
}

/// One product, uploaded and ready to submit.
pub struct Product {
    pub device: Device,
    pub a: Buffer,
    pub b: Buffer,
    pub c: Buffer,
    pub programs: Buffer,
    pub tasks: Buffer,
    pub expected: Vec<i32>,
    shape: [usize; 3],
}

impl Product {
    pub fn new(profile: Profile) -> Self {
        Self::on(Device::new(profile), SHAPE)
    }

    pub fn on(device: Device, shape @ [m, k, n]: [usize; 3]) -> Self {
        if device.is_rocket() {
            // No job may use address 0.
            device.ioctl(CREATE_BO, &[(0, 1)]).unwrap();
        }
        let mut random = fastrand::Rng::with_seed(7);
        let mut values = |len| (0..len).map(|_| random.i8(..)).collect::<Vec<_>>();
        // Every row of A is the same, so that the expected result is cheap at any size.
        let (row, b) = (values(k), values(k * n));
        let weight = |step: usize, column: usize| {
            i32::from(b[column / 32 * 32 * k + step / 32 * 1024 + column % 32 * 32 + step % 32])
        };
        let dot = |column| (0..k).map(|step| i32::from(row[step]) * weight(step, column)).sum();
        let product = Self {
            a: device.upload(bytemuck::cast_slice(&row.repeat(m)), 0x403),
            b: device.upload(bytemuck::cast_slice(&b), 0x403),
            c: device.upload(&vec![0x55; 4 * m * n], 0x403),
            programs: device.upload(&[0; 4096], 0x403),
            tasks: device.upload(&[0; 4096], 0x40b),
            expected: (0..n).map(dot).collect::<Vec<i32>>().repeat(m),
            device,
            shape,
        };
        product.load(0, &product.program());
        product
    }

    pub fn program(&self) -> Program {
        Program::new(self.shape, [self.a.address, self.b.address, self.c.address])
    }

    /// The program for one row alone.
    pub fn row_program(&self, row: usize) -> Program {
        let [_, k, n] = self.shape;
        Program::new(
            [1, k, n],
            [self.a.address + row * k, self.b.address, self.c.address + 4 * row * n],
        )
    }

    pub fn program_address(&self, index: usize) -> usize {
        self.programs.address + 1024 * index
    }

    /// Stores a program and its task entry.
    pub fn load(&self, index: usize, program: &Program) {
        self.device.update(self.programs, 1024 * index, &program.bytes());
        let entry = [(12, 0x300), (24, WORDS - 4), (32, self.program_address(index))];
        self.device.update(self.tasks, 40 * index, &pack(40, &entry));
    }

    /// Submits the first task, with `changes` to `rknpu`'s submit or to `rocket`'s job.
    pub fn submit(&self, changes: Fields) -> rustix::io::Result<Reply> {
        if !self.device.is_rocket() {
            let usual = [(0, 5), (4, 2000), (12, 1), (24, self.tasks.object), (56, 1), (68, 1)];
            return self.device.ioctl(SUBMIT, &changed(&usual, changes));
        }
        let task = pack(8, &[(0, self.program_address(0)), (4, WORDS)]);
        let inputs = handles(&[self.programs, self.a, self.b]);
        let outputs = handles(&[self.c]);
        let pointers = [(0, at(&task)), (8, at(&inputs)), (16, at(&outputs))];
        let usual = [&pointers[..], &[(24, 1), (28, 8), (32, 3), (36, 1)]].concat();
        let job = pack(40, &changed(&usual, changes));
        self.device.ioctl(ROCKET_SUBMIT, &[(0, at(&job)), (8, 1), (12, 40)])
    }

    pub fn result(&self) -> rustix::io::Result<Vec<i32>> {
        self.device.take(self.c)?;
        Ok(self.c.read(self.expected.len()))
    }

    pub fn run(&self) -> rustix::io::Result<Vec<i32>> {
        self.submit(&[]).and_then(|_| self.result())
    }

    #[track_caller]
    pub fn assert_works(&self) {
        assert_eq!(self.run().unwrap(), self.expected);
        self.device.board.assert_clean();
    }

    /// Returns once another thread's submit has reached the NPU.
    pub fn await_job(&self) {
        while self.device.board.counters().jobs_in_flight == 0 {
            std::thread::yield_now();
        }
    }
}

fn changed(usual: Fields, changes: Fields) -> Vec<(usize, usize)> {
    let kept = usual.iter().filter(|(offset, _)| changes.iter().all(|(at, _)| at != offset));
    kept.chain(changes).copied().collect()
}

pub fn handles(buffers: &[Buffer]) -> Vec<u8> {
    buffers.iter().flat_map(|buffer| pack(4, &[(0, buffer.handle)])).collect()
}

pub fn at(bytes: &[u8]) -> usize {
    bytes.as_ptr() as usize
}

pub fn number(fd: RawFd) -> usize {
    fd.try_into().unwrap()
}
