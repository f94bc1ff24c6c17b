//! Writing commands to a command buffer.

use ash::vk;
use ash::vk::{AccessFlags as Access, PipelineStageFlags as PipelineStage};
use ork_driver_api::Fault;

use super::{Binding, PRODUCT_BINDINGS, Pipelines, fault, word};

/// A command buffer that is being recorded.
pub struct Commands<'a> {
    pipelines: &'a Pipelines,
    raw: vk::CommandBuffer,
    bound: vk::Pipeline,
}

impl<'a> Commands<'a> {
    /// # Safety
    /// `raw` is being recorded. It is run only while every buffer that it is given is alive, and the
    /// ranges that it is given lie inside their buffers.
    pub unsafe fn new(pipelines: &'a Pipelines, raw: vk::CommandBuffer) -> Self {
        Self { pipelines, raw, bound: vk::Pipeline::null() }
    }

    /// A descriptor set from `pool`. Its ranges are exact, so that validation sees any overrun.
    pub fn bind(
        &self,
        pool: vk::DescriptorPool,
        buffers: &[Binding],
    ) -> Result<vk::DescriptorSet, Fault> {
        let (device, layouts) = (&self.pipelines.gpu.device, [self.pipelines.set_layout]);
        let info =
            vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        let (product, operands) = buffers.split_at(PRODUCT_BINDINGS);
        // SAFETY: the pool is the recorder's own, and the set is new.
        unsafe {
            let set = device.allocate_descriptor_sets(&info).map_err(fault("binding buffers"))?[0];
            let write = vk::WriteDescriptorSet::default()
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .dst_set(set);
            let array = write.dst_binding(word(PRODUCT_BINDINGS)).buffer_info(operands);
            let writes = [write.buffer_info(product), array];
            device.update_descriptor_sets(&writes[..1 + usize::from(!operands.is_empty())], &[]);
            Ok(set)
        }
    }

    pub fn dispatch(
        &mut self,
        pipeline: vk::Pipeline,
        set: vk::DescriptorSet,
        push: &[u32],
        [x, y, z]: [u32; 3],
    ) {
        let (device, layout) = (&self.pipelines.gpu.device, self.pipelines.layout);
        let (compute, stage) = (vk::PipelineBindPoint::COMPUTE, vk::ShaderStageFlags::COMPUTE);
        // SAFETY: see `new`. The shaders stay inside their bindings whatever the operands hold.
        unsafe {
            if std::mem::replace(&mut self.bound, pipeline) != pipeline {
                device.cmd_bind_pipeline(self.raw, compute, pipeline);
            }
            device.cmd_bind_descriptor_sets(self.raw, compute, layout, 0, &[set], &[]);
            device.cmd_push_constants(self.raw, layout, stage, 0, bytemuck::cast_slice(push));
            device.cmd_dispatch(self.raw, x, y, z);
        }
    }

    /// Copies between the buffers of two bindings. The regions count from the buffers' starts.
    pub fn copy_regions(&self, from: Binding, to: Binding, regions: &[vk::BufferCopy]) {
        let device = &self.pipelines.gpu.device;
        // SAFETY: see `new`.
        unsafe { device.cmd_copy_buffer(self.raw, from.buffer, to.buffer, regions) }
    }

    /// Fills `to` from the start of `from`.
    pub fn copy(&self, from: Binding, to: Binding) {
        let region =
            vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: to.range };
        self.copy_regions(from, to, &[region]);
    }

    /// Fills whole words with zeros.
    pub fn clear(&self, words: Binding) {
        let device = &self.pipelines.gpu.device;
        // SAFETY: see `new`.
        unsafe { device.cmd_fill_buffer(self.raw, words.buffer, words.offset, words.range, 0) }
    }

    /// Lets the stage `to` use what the stage `from` wrote.
    pub fn barrier(&self, from: PipelineStage, to: PipelineStage) {
        let (writes, uses) = match from | to {
            PipelineStage::COMPUTE_SHADER => (Access::SHADER_WRITE, Access::SHADER_READ),
            _ => (Access::MEMORY_WRITE, Access::MEMORY_READ),
        };
        let memory =
            [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(writes | uses)];
        let (device, flags) = (&self.pipelines.gpu.device, Default::default());
        // SAFETY: see `new`.
        unsafe { device.cmd_pipeline_barrier(self.raw, from, to, flags, &memory, &[], &[]) }
    }
}
