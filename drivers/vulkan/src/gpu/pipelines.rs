//! Compute pipelines, made on first use and cached on disk.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ash::vk;
use ork_driver_api::{Fault, Host};
use parking_lot::{Condvar, Mutex, MutexGuard};
use twox_hash::XxHash3_64;

use super::{Gpu, fault, word};

/// The buffers of a product: the weight, X, Y and a code book. Every device allows four.
pub const PRODUCT_BINDINGS: usize = 4;
/// Those, and then the array of operands that the shaders of graphs use.
pub const BINDINGS: usize = PRODUCT_BINDINGS + 8;
/// The words of push constants that a shader may take. Every device allows this many.
pub const PUSH_WORDS: usize = 32;
/// Clients' graphs decide which programs there are, and a pipeline is never freed.
const MOST_PIPELINES: usize = 8192;

/// A shader with its specialisation constants.
#[derive(Clone)]
pub struct Program {
    pub spirv: &'static [u8],
    /// The constants, in the order of their ids.
    pub constants: Vec<u32>,
    /// Whether it counts on whole subgroups of the device's usual size.
    pub fixed_subgroups: bool,
}

/// A module's address and its constants.
type Key = (usize, Vec<u32>);

impl Program {
    fn key(&self) -> Key {
        (self.spirv.as_ptr().addr(), self.constants.clone())
    }
}

/// The pipelines of one device, which all have the same layout.
pub struct Pipelines {
    pub(super) gpu: Arc<Gpu>,
    pub(super) set_layout: vk::DescriptorSetLayout,
    pub(super) layout: vk::PipelineLayout,
    made: Mutex<Made>,
    compiled: Condvar,
    cache: vk::PipelineCache,
    file: Option<PathBuf>,
    unsaved: AtomicBool,
}

#[derive(Default)]
struct Made {
    /// A failure stays until a caller has been told of it.
    pipelines: HashMap<Key, Result<vk::Pipeline, Fault>>,
    /// The programs that have been asked for. The first is being compiled.
    queue: VecDeque<Program>,
    /// When the shader that is being compiled was begun.
    compiling_since: Option<Instant>,
}

impl Pipelines {
    pub fn new(gpu: &Arc<Gpu>, cache_dir: Option<&Path>) -> Result<Arc<Self>, Fault> {
        let name = format!("vulkan-{:032x}.cache", u128::from_be_bytes(gpu.cache_id));
        let mut this = Self {
            gpu: gpu.clone(),
            set_layout: Default::default(),
            layout: Default::default(),
            made: Default::default(),
            compiled: Condvar::new(),
            cache: Default::default(),
            file: cache_dir.map(|dir| dir.join(name)),
            unsaved: AtomicBool::new(false),
        };
        let saved = this.file.as_deref().and_then(read_checked).unwrap_or_default();
        let compute = vk::ShaderStageFlags::COMPUTE;
        let buffer = vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .descriptor_count(1)
            .stage_flags(compute);
        let single = word(PRODUCT_BINDINGS);
        let mut bindings: Vec<_> = (0..single).map(|index| buffer.binding(index)).collect();
        let operands = buffer.binding(single).descriptor_count(word(BINDINGS) - single);
        bindings.extend(gpu.caps.binds_operands.then_some(operands));
        let push =
            [vk::PushConstantRange::default().stage_flags(compute).size(word(4 * PUSH_WORDS))];
        let failed = fault("preparing for pipelines");
        // SAFETY: each `info` borrows all that it points to, and the cache is the driver's own.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            this.set_layout =
                gpu.device.create_descriptor_set_layout(&info, None).map_err(&failed)?;
            let sets = [this.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&sets)
                .push_constant_ranges(&push);
            this.layout = gpu.device.create_pipeline_layout(&info, None).map_err(&failed)?;
            let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
            this.cache = gpu.device.create_pipeline_cache(&info, None).map_err(&failed)?;
        }
        Ok(Arc::new(this))
    }

    /// The programs' pipelines, which live as long as `self`.
    ///
    /// A driver's compiler may take seconds or hang, and cannot be interrupted. So it runs on a
    /// thread of its own, one shader at a time, and the caller waits only if the host allows it.
    pub fn get(
        self: &Arc<Self>,
        programs: &[&Program],
        host: &Host,
    ) -> Result<Vec<vk::Pipeline>, Fault> {
        let mut made = self.made.lock();
        loop {
            let mut found = Vec::with_capacity(programs.len());
            for &program in programs {
                let key = program.key();
                match made.pipelines.get(&key) {
                    Some(Ok(pipeline)) => found.push(*pipeline),
                    Some(Err(fault)) => {
                        let fault = fault.clone();
                        made.pipelines.remove(&key);
                        return Err(fault);
                    }
                    None => self.request(program, &mut made)?,
                }
            }
            if found.len() == programs.len() {
                return Ok(found);
            }
            self.check_deadline(&made)?;
            if !host.may_wait {
                return Err(Fault::NotReady("its shader is still being compiled".into()));
            }
            self.compiled.wait_for(&mut made, Duration::from_millis(50));
            MutexGuard::unlocked(&mut made, || host.checkpoint())?;
        }
    }

    /// Room for this many descriptor sets.
    pub(super) fn descriptor_pool(&self, sets: usize) -> Result<vk::DescriptorPool, Fault> {
        let ty = vk::DescriptorType::STORAGE_BUFFER;
        let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: word(BINDINGS * sets) }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(word(sets)).pool_sizes(&sizes);
        // SAFETY: `info` borrows all that it points to.
        unsafe { self.gpu.device.create_descriptor_pool(&info, None) }
            .map_err(fault("making room for bindings"))
    }

    /// Fails if the compiler has hung.
    pub fn check_compiler(&self) -> Result<(), Fault> {
        self.check_deadline(&self.made.lock())
    }

    fn check_deadline(&self, made: &Made) -> Result<(), Fault> {
        let timeout = self.gpu.compile_timeout;
        match made.compiling_since.is_some_and(|since| since.elapsed() > timeout) {
            true => Err(Fault::Device(format!("a shader was not compiled within {timeout:?}"))),
            false => Ok(()),
        }
    }

    /// Gives a shader that is being compiled this long to finish, and starts no other.
    pub fn wait_until_idle(&self, timeout: Duration) {
        let mut made = self.made.lock();
        made.queue.truncate(1);
        self.compiled.wait_while_for(&mut made, |made| made.compiling_since.is_some(), timeout);
    }

    fn request(self: &Arc<Self>, program: &Program, made: &mut Made) -> Result<(), Fault> {
        let is_same = |other: &Program| {
            std::ptr::eq(other.spirv, program.spirv) && other.constants == program.constants
        };
        if made.queue.iter().any(is_same) {
            return Ok(());
        } else if made.pipelines.len() + made.queue.len() >= MOST_PIPELINES {
            return Err(Fault::Memory(format!("{MOST_PIPELINES} shaders have been compiled")));
        } else if made.queue.is_empty() {
            let this = Arc::clone(self);
            (thread::Builder::new().name("ork-shader".into()).spawn(move || this.compile_queue()))
                .map_err(|error| Fault::Memory(format!("cannot start a thread: {error}")))?;
            made.compiling_since = Some(Instant::now());
        }
        made.queue.push_back(program.clone());
        Ok(())
    }

    fn compile_queue(&self) {
        let mut made = self.made.lock();
        while let Some(program) = made.queue.front().cloned() {
            let pipeline = MutexGuard::unlocked(&mut made, || self.compile(&program));
            self.unsaved.store(true, Ordering::Relaxed);
            made.pipelines.insert(program.key(), pipeline);
            made.queue.pop_front();
            made.compiling_since = made.queue.front().map(|_| Instant::now());
            self.compiled.notify_all();
        }
    }

    fn compile(&self, program: &Program) -> Result<vk::Pipeline, Fault> {
        let device = &self.gpu.device;
        let code: Vec<u32> = bytemuck::pod_collect_to_vec(program.spirv);
        let entries: Vec<_> = (0..word(program.constants.len()))
            .map(|id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 })
            .collect();
        let constants = vk::SpecializationInfo::default()
            .map_entries(&entries)
            .data(bytemuck::cast_slice(&program.constants));
        let mut subgroups = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(word(self.gpu.caps.subgroup));
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .name(c"main")
            .specialization_info(&constants);
        if program.fixed_subgroups {
            let whole = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            stage = stage.flags(whole).push_next(&mut subgroups);
        }
        // SAFETY: the code is one of Ork's modules, chosen for the features that the device enabled.
        unsafe {
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)
                .map_err(fault("loading a shader"))?;
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage.module(module))
                .layout(self.layout);
            let pipelines = device.create_compute_pipelines(self.cache, &[info], None);
            device.destroy_shader_module(module, None);
            Ok(pipelines.map_err(|(_, error)| fault("compiling a shader")(error))?[0])
        }
    }

    /// Writes the cache if it has grown. Without it the next start is only slower.
    pub fn save(&self) {
        let Some(file) = &self.file else { return };
        // SAFETY: the cache belongs to the device, and guards itself against other threads.
        let data = || unsafe { self.gpu.device.get_pipeline_cache_data(self.cache) };
        if self.unsaved.swap(false, Ordering::Relaxed)
            && let Err(error) =
                data().map_err(io::Error::other).and_then(|data| write_checked(file, &data))
        {
            tracing::warn!("cannot save compiled shaders to {file:?}: {error}");
        }
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        let device = &self.gpu.device;
        // SAFETY: every submission holds an `Arc` of this, which a busy submission leaks.
        unsafe {
            (self.made.get_mut().pipelines.values().flatten())
                .for_each(|&pipeline| device.destroy_pipeline(pipeline, None));
            device.destroy_pipeline_cache(self.cache, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

/// Drivers trust their caches, and boards lose power, so the file starts with a hash of the rest.
fn read_checked(file: &Path) -> Option<Vec<u8>> {
    let bytes = std::fs::read(file).ok()?;
    let (hash, data) = bytes.split_first_chunk()?;
    (XxHash3_64::oneshot(data).to_le_bytes() == *hash).then(|| data.to_vec())
}

fn write_checked(file: &Path, data: &[u8]) -> io::Result<()> {
    let dir = file.parent().unwrap_or(file);
    std::fs::create_dir_all(dir)?;
    let mut fresh = tempfile::NamedTempFile::new_in(dir)?;
    fresh.write_all(&XxHash3_64::oneshot(data).to_le_bytes())?;
    fresh.write_all(data)?;
    fresh.persist(file)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_is_not_given_to_the_driver() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("new/cache");
        write_checked(&file, b"pipelines").unwrap();
        assert_eq!(read_checked(&file).unwrap(), b"pipelines");
        let whole = std::fs::read(&file).unwrap();
        for len in [0, size_of::<u64>(), whole.len() - 1] {
            std::fs::write(&file, &whole[..len]).unwrap();
            assert_eq!(read_checked(&file), None);
        }
    }
}
