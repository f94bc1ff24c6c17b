//! Compute pipelines, made on first use and cached on disk.

use std::collections::HashMap;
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

/// The buffers that every shader binds: the weight, X, Y and a code book. Every device allows four.
pub const BINDINGS: u32 = 4;
/// The words of push constants that every shader takes.
pub const PUSH_WORDS: usize = 9;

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

/// The pipelines of one device, which all have the same layout.
pub struct Pipelines {
    gpu: Arc<Gpu>,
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
        let bindings: Vec<_> = (0..BINDINGS).map(|index| buffer.binding(index)).collect();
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

    /// The program's pipeline, which lives as long as `self`.
    ///
    /// A driver's compiler may take seconds or hang, and cannot be interrupted. So it runs on a
    /// thread of its own, one shader at a time, and the caller waits only if the host allows it.
    pub fn get(self: &Arc<Self>, program: &Program, host: &Host) -> Result<vk::Pipeline, Fault> {
        let key = (program.spirv.as_ptr().addr(), program.constants.clone());
        let mut made = self.made.lock();
        loop {
            match made.pipelines.get(&key) {
                Some(Ok(pipeline)) => return Ok(*pipeline),
                Some(Err(_)) => return made.pipelines.remove(&key).expect("it was just found"),
                None if made.compiling_since.is_some() => self.check_deadline(&made)?,
                None => {
                    self.start_compiling(key.clone(), program.clone())?;
                    made.compiling_since = Some(Instant::now());
                }
            }
            if !host.may_wait {
                return Err(Fault::NotReady("its shader is still being compiled".into()));
            }
            if self.compiled.wait_for(&mut made, Duration::from_millis(50)).timed_out() {
                MutexGuard::unlocked(&mut made, || host.checkpoint())?;
            }
        }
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

    /// Gives a shader that is being compiled this long to finish.
    pub fn wait_until_idle(&self, timeout: Duration) {
        self.compiled.wait_while_for(
            &mut self.made.lock(),
            |made| made.compiling_since.is_some(),
            timeout,
        );
    }

    fn start_compiling(self: &Arc<Self>, key: Key, program: Program) -> Result<(), Fault> {
        let this = Arc::clone(self);
        let compile = move || {
            let pipeline = this.compile(&program);
            this.unsaved.store(true, Ordering::Relaxed);
            let mut made = this.made.lock();
            made.pipelines.insert(key, pipeline);
            made.compiling_since = None;
            this.compiled.notify_all();
        };
        let thread = thread::Builder::new().name("ork-shader".into()).spawn(compile);
        thread.map(drop).map_err(|error| Fault::Memory(format!("cannot start a thread: {error}")))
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
        // SAFETY: every lane holds an `Arc` of this, which a busy lane leaks.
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
