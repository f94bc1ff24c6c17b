//! What a device offers, less what the configuration masks.

use std::ffi::CStr;

use ash::{ext, khr, nv, vk};
use ork_driver_api::Facts;

use super::pipelines::BINDINGS;
use crate::{Tier, VulkanConfig};

/// No system has smaller pages, so rounding a range out to this never leaves its mapping.
pub const IMPORT_ALIGNMENT: usize = 4096;

/// Any device can start a binding at a multiple of this.
pub const BINDING_ALIGNMENT: usize = 256;

/// The features and limits that the driver may use.
#[derive(Clone, Debug, Default)]
pub struct Caps {
    pub name: String,
    pub kind: vk::PhysicalDeviceType,
    /// The lower of the instance's version and the device's.
    pub version: u32,
    pub invocations: usize,
    pub shared_bytes: usize,
    pub max_buffer: usize,
    /// A buffer may be this large, though only `max_buffer` of it can be bound at once.
    pub largest_allocation: usize,
    pub max_allocations: usize,
    /// A binding starts at a multiple of this, which is from 16 to 256.
    pub alignment: usize,
    /// Whether shaders can choose among the operands that graphs need.
    pub binds_operands: bool,
    /// The size of the largest heap of the device's own memory.
    pub heap_bytes: usize,
    pub integer_dot: bool,
    /// The cooperative matrices that sum f16 in f32, largest first.
    pub f16_matrices: Vec<Matrix>,
    /// The cooperative matrices that sum i8 in i32, likewise.
    pub i8_matrices: Vec<Matrix>,
    pub subgroup: usize,
    /// Cores that run workgroups, where the device says.
    pub cores: Option<usize>,
    /// Whether the device can use any page of the process's memory.
    pub imports: bool,
}

/// A cooperative matrix product: `m` rows of X against `n` rows of the weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Caps {
    /// # Safety
    /// `device` belongs to `instance`, and both have at least `version`, which is 1.1 or later.
    pub unsafe fn query(
        entry: &ash::Entry,
        instance: &ash::Instance,
        device: vk::PhysicalDevice,
        version: u32,
        config: &VulkanConfig,
    ) -> Result<Self, vk::Result> {
        // SAFETY: the caller vouches for the handles.
        let extensions = unsafe { instance.enumerate_device_extension_properties(device) }?;
        let beyond_baseline = config.max_tier > Tier::Portable;
        let has = |name: &CStr| {
            beyond_baseline && extensions.iter().any(|e| e.extension_name_as_c_str() == Ok(name))
        };

        let mut subgroups = vk::PhysicalDeviceSubgroupProperties::default();
        let mut allocation = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut limits13 = vk::PhysicalDeviceVulkan13Properties::default();
        let mut import = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut cores = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut subgroups)
            .push_next(&mut allocation);
        let mut features12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut features13 = vk::PhysicalDeviceVulkan13Features::default();
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        let mut features = vk::PhysicalDeviceFeatures2::default();
        if version >= vk::API_VERSION_1_3 {
            properties = properties.push_next(&mut limits13);
            features = features.push_next(&mut features12).push_next(&mut features13);
        }
        if has(ext::external_memory_host::NAME) {
            properties = properties.push_next(&mut import);
        }
        if has(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut cores);
        }
        if has(khr::cooperative_matrix::NAME) && config.max_tier >= Tier::Coopmat {
            features = features.push_next(&mut matrices);
        }
        // SAFETY: the chains hold only structures of the device's version and extensions.
        let memory = unsafe {
            instance.get_physical_device_properties2(device, &mut properties);
            instance.get_physical_device_features2(device, &mut features);
            instance.get_physical_device_memory_properties(device)
        };
        let (properties, features) = (properties.properties, features.features);

        let cooperative = [
            matrices.cooperative_matrix,
            features12.vulkan_memory_model,
            features12.vulkan_memory_model_device_scope,
            features12.shader_float16,
            features12.shader_int8,
            features13.subgroup_size_control,
            features13.compute_full_subgroups,
        ] == [vk::TRUE; 7]
            && limits13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let functions = khr::cooperative_matrix::Instance::new(entry, instance);
        let shapes = if cooperative {
            // SAFETY: the device has the extension.
            unsafe { functions.get_physical_device_cooperative_matrix_properties(device) }?
        } else {
            Vec::new()
        };

        let limits = properties.limits;
        let limit = |own: u64, baseline: u64| {
            usize::try_from(if beyond_baseline { own } else { own.min(baseline) })
                .unwrap_or(usize::MAX)
        };
        let max_buffer = u64::from(limits.max_storage_buffer_range)
            .min(allocation.max_memory_allocation_size)
            .min(config.max_buffer.as_u64().clamp(1 << 16, 1 << 30));
        let heaps = memory.memory_heaps_as_slice().iter();
        let heaps = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        use vk::ComponentTypeKHR as Type;
        Ok(Self {
            name: name_of(&properties),
            kind: properties.device_type,
            version,
            invocations: limit(limits.max_compute_work_group_invocations.into(), 64),
            shared_bytes: limit(limits.max_compute_shared_memory_size.into(), 16 << 10),
            max_buffer: limit(max_buffer, 128 << 20),
            largest_allocation: limit(allocation.max_memory_allocation_size, u64::MAX),
            alignment: limit(limits.min_storage_buffer_offset_alignment, u64::MAX).max(16),
            binds_operands: features.shader_storage_buffer_array_dynamic_indexing == vk::TRUE
                && limits.max_per_stage_descriptor_storage_buffers as usize >= BINDINGS,
            max_allocations: limits.max_memory_allocation_count as usize,
            heap_bytes: limit(heaps.map(|heap| heap.size).max().unwrap_or(0), u64::MAX),
            integer_dot: features13.shader_integer_dot_product == vk::TRUE,
            f16_matrices: usable_matrices(&shapes, Type::FLOAT16, Type::FLOAT32),
            i8_matrices: usable_matrices(&shapes, Type::SINT8, Type::SINT32),
            subgroup: subgroups.subgroup_size as usize,
            cores: Some(cores.shader_sm_count as usize).filter(|&cores| cores > 0),
            imports: (1..=IMPORT_ALIGNMENT as u64)
                .contains(&import.min_imported_host_pointer_alignment),
        })
    }

    pub fn is_discrete(&self) -> bool {
        self.kind == vk::PhysicalDeviceType::DISCRETE_GPU
    }

    /// A guess, for a device that does not say.
    pub fn usable_cores(&self) -> usize {
        self.cores.unwrap_or(16)
    }

    pub fn is_software(&self) -> bool {
        self.kind == vk::PhysicalDeviceType::CPU
    }

    pub fn has_matrices(&self) -> bool {
        !(self.f16_matrices.is_empty() && self.i8_matrices.is_empty())
    }

    /// The highest tier whose features are in use.
    pub fn tier(&self) -> Tier {
        match (self.has_matrices(), self.integer_dot || self.invocations > 64) {
            (true, _) => Tier::Coopmat,
            (false, true) => Tier::Standard,
            (false, false) => Tier::Portable,
        }
    }

    pub fn facts(&self) -> Facts {
        let (major, minor) = (vk::api_version_major, vk::api_version_minor);
        let shapes = |matrices: &[Matrix]| {
            Vec::from_iter(matrices.iter().map(|Matrix { m, n, k }| format!("{m}x{k}x{n}")))
                .join(" ")
        };
        crate::facts([
            ("vulkan", format!("{}.{}", major(self.version), minor(self.version))),
            ("tier", self.tier().to_string()),
            ("cores", self.cores.map_or("unknown".into(), |cores| cores.to_string())),
            ("subgroup", self.subgroup.to_string()),
            ("shared_memory_bytes", self.shared_bytes.to_string()),
            ("max_buffer_bytes", self.max_buffer.to_string()),
            ("integer_dot", self.integer_dot.to_string()),
            ("f16_matrices", shapes(&self.f16_matrices)),
            ("i8_matrices", shapes(&self.i8_matrices)),
        ])
    }
}

pub fn name_of(properties: &vk::PhysicalDeviceProperties) -> String {
    properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into_owned()
}

/// The shapes that the shader's blocks can be cut into, largest first.
fn usable_matrices(
    shapes: &[vk::CooperativeMatrixPropertiesKHR],
    operand: vk::ComponentTypeKHR,
    sum: vk::ComponentTypeKHR,
) -> Vec<Matrix> {
    let mut usable: Vec<Matrix> = shapes
        .iter()
        .filter(|s| [s.a_type, s.b_type, s.c_type, s.result_type] == [operand, operand, sum, sum])
        .filter(|s| s.scope == vk::ScopeKHR::SUBGROUP && s.saturating_accumulation == vk::FALSE)
        .map(|s| Matrix { m: s.n_size as usize, n: s.m_size as usize, k: s.k_size as usize })
        .filter(|&Matrix { m, n, k }| matches!((m, n, k), (8 | 16, 8 | 16, 8 | 16 | 32)))
        .collect();
    usable.sort_by_key(|&Matrix { m, n, k }| std::cmp::Reverse(m * n * k));
    usable
}
