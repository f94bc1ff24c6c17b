//! Commands that are recorded once, and run many times.

use std::sync::Arc;

use ash::vk;
use ash::vk::PipelineStageFlags as PipelineStage;
use ork_driver_api::Fault;

use super::commands::Commands;
use super::{BINDINGS, Binding, PUSH_WORDS, Pipelines, fault};

pub enum Command {
    Dispatch {
        pipeline: vk::Pipeline,
        buffers: Box<[Binding; BINDINGS]>,
        push: [u32; PUSH_WORDS],
        workgroups: [u32; 3],
    },
    /// Later dispatches wait for earlier ones.
    Barrier,
    /// Makes these copies, and lets the host read them and all that the dispatches have written. Each
    /// pair is from and to.
    Download(Vec<(Binding, Binding)>),
}

/// A secondary command buffer. It does not keep the buffers that it uses alive.
pub struct Recorded {
    pipelines: Arc<Pipelines>,
    pool: vk::CommandPool,
    descriptors: vk::DescriptorPool,
    pub(super) raw: vk::CommandBuffer,
}

impl Recorded {
    pub fn new(pipelines: &Arc<Pipelines>, list: &[Command]) -> Result<Self, Fault> {
        let (pool, raw, descriptors) =
            (Default::default(), Default::default(), pipelines.descriptor_pool(list.len())?);
        let mut this = Self { pipelines: pipelines.clone(), pool, descriptors, raw };
        let (device, failed) = (&pipelines.gpu.device, fault("recording a graph"));
        // SAFETY: each `info` borrows all that it points to, and `drop` accepts a null pool. The
        // caller of `Submission::submit_recorded` vouches for the buffers.
        let mut commands = unsafe {
            let info =
                vk::CommandPoolCreateInfo::default().queue_family_index(pipelines.gpu.family);
            this.pool = device.create_command_pool(&info, None).map_err(&failed)?;
            let info = vk::CommandBufferAllocateInfo::default()
                .command_pool(this.pool)
                .level(vk::CommandBufferLevel::SECONDARY)
                .command_buffer_count(1);
            this.raw = device.allocate_command_buffers(&info).map_err(&failed)?[0];
            let inherited = vk::CommandBufferInheritanceInfo::default();
            let info = vk::CommandBufferBeginInfo::default().inheritance_info(&inherited);
            device.begin_command_buffer(this.raw, &info).map_err(&failed)?;
            Commands::new(pipelines, this.raw)
        };
        for command in list {
            match command {
                Command::Dispatch { pipeline, buffers, push, workgroups } => {
                    let set = commands.bind(descriptors, &buffers[..])?;
                    commands.dispatch(*pipeline, set, push, *workgroups);
                }
                Command::Barrier => {
                    commands.barrier(PipelineStage::COMPUTE_SHADER, PipelineStage::COMPUTE_SHADER)
                }
                Command::Download(copies) => {
                    commands.barrier(PipelineStage::COMPUTE_SHADER, PipelineStage::TRANSFER);
                    copies.iter().for_each(|&(from, to)| commands.copy(from, to));
                    commands.barrier(
                        PipelineStage::TRANSFER | PipelineStage::COMPUTE_SHADER,
                        PipelineStage::HOST,
                    );
                }
            }
        }
        // SAFETY: it is being recorded.
        unsafe { device.end_command_buffer(this.raw) }.map_err(failed)?;
        Ok(this)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        let device = &self.pipelines.gpu.device;
        // SAFETY: a submission keeps the owner of what it runs until the job is over.
        unsafe {
            device.destroy_command_pool(self.pool, None);
            device.destroy_descriptor_pool(self.descriptors, None);
        }
    }
}
