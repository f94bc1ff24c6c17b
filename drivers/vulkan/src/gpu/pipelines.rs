//! Compute pipelines, made on first use and cached on disk.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ash::vk;
use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::{Gpu, fault, word};

/// The buffers that every shader binds: the weight, X and Y.
pub const BINDINGS: u32 = 3;
/// The words of push constants that every shader takes.
pub const PUSH_WORDS: usize = 9;

/// A shader with its specialisation constants.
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
    made: Mutex<HashMap<Key, vk::Pipeline>>,
    cache: vk::PipelineCache,
    file: Option<PathBuf>,
    unsaved: AtomicBool,
}

impl Pipelines {
    pub fn new(gpu: &Arc<Gpu>, cache_dir: Option<&Path>) -> Result<Arc<Self>, Fault> {
        let name = format!("vulkan-{:032x}.cache", u128::from_be_bytes(gpu.cache_id));
        let mut this = Self {
            gpu: gpu.clone(),
            set_layout: Default::default(),
            layout: Default::default(),
            made: Default::default(),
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
    pub fn get(&self, program: &Program) -> Result<vk::Pipeline, Fault> {
        let key = (program.spirv.as_ptr().addr(), program.constants.clone());
        if let Some(&pipeline) = self.made.lock().get(&key) {
            return Ok(pipeline);
        }
        // Compiling can take seconds, for which work on other pipelines need not wait.
        let fresh = self.compile(program)?;
        let pipeline = *self.made.lock().entry(key).or_insert(fresh);
        if pipeline != fresh {
            // SAFETY: another thread was first, so nobody has seen this one.
            unsafe { self.gpu.device.destroy_pipeline(fresh, None) }
        }
        self.unsaved.store(true, Ordering::Relaxed);
        Ok(pipeline)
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
            self.made
                .get_mut()
                .values()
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
    let (hash, data) = bytes.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    (blake3::hash(data) == *hash).then(|| data.to_vec())
}

fn write_checked(file: &Path, data: &[u8]) -> io::Result<()> {
    let dir = file.parent().unwrap_or(file);
    std::fs::create_dir_all(dir)?;
    let mut fresh = tempfile::NamedTempFile::new_in(dir)?;
    fresh.write_all(blake3::hash(data).as_bytes())?;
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
        for len in [0, 32, whole.len() - 1] {
            std::fs::write(&file, &whole[..len]).unwrap();
            assert_eq!(read_checked(&file), None);
        }
    }
}
