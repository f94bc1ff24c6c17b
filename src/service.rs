//! The state that all of a daemon's threads share.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ork_cpu::Cpu;
use ork_cpu_operators::Operators;
use ork_linux::Syscalls;
use ork_tensor::Backend;
use parking_lot::{Mutex, RwLock};
use tracing::warn;

use crate::mapping::RetiredMemory;
use crate::memory::SystemMemory;
use crate::peer::Peer;
use crate::processor::Processor;
use crate::profile::Profile;
use crate::quota::{Meter, User, to_usize};
use crate::store::Store;
use crate::{Board, Config, Limits, allocator};

pub struct Service {
    pub board: Board,
    /// For clients' dma-bufs.
    pub syscalls: Arc<dyn Syscalls>,
    pub started: Instant,
    pub cpu: Arc<Cpu>,
    pub operators: Operators,
    pub attention: ork_cpu_attention::Kernels,
    pub profile: Mutex<Profile>,
    pub store: Arc<Store>,
    /// The NPU's, Vulkan's and the CPU's.
    pub processors: [Processor; 3],
    pub memory: SystemMemory,
    pub sessions: Meter,
    pub region_bytes: Meter,
    /// The full sizes of sparse regions, which take address space.
    pub sparse_bytes: Meter,
    pub id_bytes: Meter,
    pub retired_memory: RetiredMemory,
    /// What is doubtful in the configuration.
    pub warnings: Mutex<Vec<String>>,
    pub refusals: AtomicU64,
    pub peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
    users: Mutex<HashMap<u32, Weak<User>>>,
    limits: RwLock<Limits>,
    next_id: AtomicU64,
    stopping: AtomicBool,
}

impl Service {
    pub fn new(
        config: &Config,
        board: Board,
        syscalls: Arc<dyn Syscalls>,
        processors: [Processor; 3],
    ) -> Self {
        let cpu = Arc::new(Cpu::new(config.cpu.threads));
        let memory = SystemMemory::new(Path::new("/"));
        let service = Self {
            board,
            syscalls,
            started: Instant::now(),
            store: Store::new(Arc::clone(&cpu), memory.clone()),
            cpu,
            operators: Operators::best(),
            attention: ork_cpu_attention::Kernels::best(),
            profile: Mutex::default(),
            processors,
            sessions: memory.sessions.clone(),
            memory,
            region_bytes: Meter::default(),
            sparse_bytes: Meter::default(),
            id_bytes: Meter::default(),
            retired_memory: RetiredMemory::default(),
            warnings: Mutex::default(),
            refusals: AtomicU64::new(0),
            peers: Mutex::default(),
            users: Mutex::default(),
            limits: RwLock::default(),
            next_id: AtomicU64::new(1),
            stopping: AtomicBool::new(false),
        };
        service.set_limits(config);
        service
    }

    pub fn limits(&self) -> Limits {
        *self.limits.read()
    }

    /// What is already over a new limit stays; only new requests are refused.
    pub fn set_limits(&self, config: &Config) {
        let (limits, warnings) = (config.limits, config.warnings());
        warnings.iter().for_each(|warning| warn!("{warning}"));
        *self.warnings.lock() = warnings;
        self.store.set_budget(limits.memory.map_or(self.memory.capacity / 10 * 7, to_usize));
        *self.limits.write() = limits;
    }

    /// The value of `limits.region_memory`.
    pub fn region_budget(&self) -> usize {
        self.limits().region_memory.map_or(self.memory.capacity / 4, to_usize)
    }

    pub fn processor(&self, backend: Backend) -> &Processor {
        self.processors
            .iter()
            .find(|processor| processor.backend == backend)
            .expect("every backend has a processor")
    }

    pub fn user(&self, uid: u32) -> Arc<User> {
        let mut users = self.users.lock();
        users.retain(|_, user| user.strong_count() > 0);
        let user = users.get(&uid).and_then(Weak::upgrade).unwrap_or_default();
        users.insert(uid, Arc::downgrade(&user));
        user
    }

    /// A number that is never given out again.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn free_unused(&self) {
        self.store.free_unused(Duration::from_secs(self.limits().keep_idle_seconds.into()));
        allocator::trim();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub fn begin_stopping(&self) {
        self.stopping.store(true, SeqCst);
    }
}
