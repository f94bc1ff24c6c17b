//! The Vulkan objects, each behind a type that owns it.

mod buffer;
mod caps;
mod commands;
mod pipelines;
mod recorded;
mod submission;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use ash::{ext, khr, vk};
use ork_driver_api::{Decline, Fault};
use parking_lot::Mutex;

pub use self::buffer::{Binding, Buffer, Place};
pub use self::caps::{BINDING_ALIGNMENT, Caps, Matrix};
pub use self::pipelines::{BINDINGS, PRODUCT_BINDINGS, PUSH_WORDS, Pipelines, Program};
pub use self::recorded::{Command, Recorded};
pub use self::submission::{Dispatch, Export, Submission, Submissions};
use crate::{Tier, VulkanConfig};

/// A device and its one queue. Everything made on it holds an `Arc` of it.
pub struct Gpu {
    pub caps: Caps,
    device: ash::Device,
    queue: Mutex<vk::Queue>,
    family: u32,
    memory: vk::PhysicalDeviceMemoryProperties,
    allocations: AtomicUsize,
    /// Nanoseconds in a timestamp's tick and the mask of its valid bits, if the queue has a clock.
    clock: Option<(f64, u64)>,
    cache_id: [u8; vk::UUID_SIZE],
    timeout: Duration,
    compile_timeout: Duration,
    instance: Instance,
}

struct Instance {
    raw: ash::Instance,
    version: u32,
    entry: &'static ash::Entry,
}

/// A device that could serve, and its first family of compute queues.
struct Candidate {
    physical: vk::PhysicalDevice,
    properties: vk::PhysicalDeviceProperties,
    family: u32,
    clock_bits: u32,
}

impl Gpu {
    /// The name of the device that [`Gpu::open`] would choose, if that is a software one.
    pub fn software_name(config: &VulkanConfig) -> Result<Option<String>, Decline> {
        let Candidate { properties, .. } = Instance::new(config.max_tier)?.choose(config)?;
        let is_software = properties.device_type == vk::PhysicalDeviceType::CPU;
        Ok(is_software.then(|| caps::name_of(&properties)))
    }

    /// Opens the best device in this process, which a broken driver can crash: probe it first.
    pub fn open(config: &VulkanConfig) -> Result<Arc<Self>, Decline> {
        let instance = Instance::new(config.max_tier)?;
        let Candidate { physical, properties, family, clock_bits } = instance.choose(config)?;
        let version = properties.api_version.min(instance.version);
        // SAFETY: `choose` returns a device of this instance with Vulkan 1.1 or later.
        let caps = unsafe { Caps::query(instance.entry, &instance.raw, physical, version, config) }
            .map_err(broken("asking for the device's features"))?;
        let device = instance.create_device(physical, family, &caps)?;
        // SAFETY: the device was made from `physical`, with one queue of this family.
        let (queue, memory) = unsafe {
            let memory = instance.raw.get_physical_device_memory_properties(physical);
            (device.get_device_queue(family, 0), memory)
        };
        // Some drivers offer timestamps with a period of 0, which would make every job seem free.
        let tick = Some(properties.limits.timestamp_period.into()).filter(|&tick: &f64| tick > 0.0);
        // A software device compiles its shaders while the first job runs, on cores that may be busy.
        let slowdown = if caps.is_software() { 10 } else { 1 };
        Ok(Arc::new(Self {
            caps,
            device,
            queue: Mutex::new(queue),
            family,
            memory,
            allocations: AtomicUsize::new(0),
            clock: tick.zip(u64::MAX.checked_shr(64 - clock_bits)),
            cache_id: properties.pipeline_cache_uuid,
            timeout: Duration::from_millis(config.timeout_ms.saturating_mul(slowdown)),
            compile_timeout: Duration::from_millis(
                config.probe_timeout_ms.saturating_mul(slowdown),
            ),
            instance,
        }))
    }

    /// The longest that one job, or the compiling of one shader, is waited for.
    pub fn longest_wait(&self) -> Duration {
        self.timeout.max(self.compile_timeout)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: the device's objects are gone, and with them any job: a busy submission leaks its `Arc`.
        unsafe { self.device.destroy_device(None) }
    }
}

impl Instance {
    fn new(max_tier: Tier) -> Result<Self, Decline> {
        // SAFETY: this runs the system's loader, as any Vulkan program does.
        let entry = unsafe { ash::Entry::load() }.map_err(|error| {
            Decline::new("no-loader", format!("{error}; install libvulkan1 and a Vulkan driver"))
        })?;
        // Drivers leave threads and exit handlers behind, so the loader is never unloaded.
        let entry = Box::leak(Box::new(entry));
        // SAFETY: the call takes no arguments.
        let offered = unsafe { entry.try_enumerate_instance_version() }.ok().flatten();
        let version = offered.unwrap_or(vk::API_VERSION_1_0).min(match max_tier {
            Tier::Portable => vk::API_VERSION_1_1,
            _ => vk::API_VERSION_1_3,
        });
        let application =
            vk::ApplicationInfo::default().application_name(c"ork").api_version(version);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: `info` borrows all that it points to.
        match unsafe { entry.create_instance(&info, None) } {
            Ok(raw) => Ok(Self { raw, version, entry }),
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => {
                Err(Decline::new("no-device", "no working Vulkan driver is installed"))
            }
            Err(error) => Err(broken("starting Vulkan")(error)),
        }
    }

    fn choose(&self, config: &VulkanConfig) -> Result<Candidate, Decline> {
        // SAFETY: the instance is alive.
        let devices = unsafe { self.raw.enumerate_physical_devices() }.map_err(|error| {
            Decline::new("no-device", format!("no Vulkan driver found a device ({error:?})"))
        })?;
        let wanted = config.device.as_deref().unwrap_or_default();
        let (mut usable, mut reasons) = (Vec::new(), vec!["no usable Vulkan device".to_owned()]);
        for physical in devices {
            // SAFETY: the device belongs to the instance.
            let (properties, families) = unsafe {
                let families = self.raw.get_physical_device_queue_family_properties(physical);
                (self.raw.get_physical_device_properties(physical), families)
            };
            let name = caps::name_of(&properties);
            let compute =
                (0..).zip(families).find(|(_, f)| f.queue_flags.contains(vk::QueueFlags::COMPUTE));
            if !name.to_lowercase().contains(&wanted.to_lowercase()) {
                reasons.push(format!("{name} does not match vulkan.device = {wanted:?}"));
            } else if properties.api_version.min(self.version) < vk::API_VERSION_1_1 {
                reasons.push(format!("{name} has Vulkan 1.0, and 1.1 is needed"));
            } else if let Some((family, queues)) = compute {
                let clock_bits = queues.timestamp_valid_bits;
                usable.push(Candidate { physical, properties, family, clock_bits });
            } else {
                reasons.push(format!("{name} has no compute queue"));
            }
        }
        let rank = |candidate: &Candidate| match candidate.properties.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => 0,
            vk::PhysicalDeviceType::CPU => 2,
            _ => 1,
        };
        usable
            .into_iter()
            .min_by_key(rank)
            .ok_or_else(|| Decline::new("no-device", reasons.join("; ")))
    }

    /// Enables what `caps` lists and no more, so that validation notices any other use.
    fn create_device(
        &self,
        physical: vk::PhysicalDevice,
        family: u32,
        caps: &Caps,
    ) -> Result<ash::Device, Decline> {
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&[0.5])];
        let features = vk::PhysicalDeviceFeatures::default()
            .shader_storage_buffer_array_dynamic_indexing(caps.binds_operands);
        let mut info =
            vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&features);
        let mut extensions = Vec::new();
        let cooperative = caps.has_matrices();
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut features12 = vk::PhysicalDeviceVulkan12Features::default()
            .vulkan_memory_model(true)
            .vulkan_memory_model_device_scope(true)
            .shader_float16(true)
            .shader_int8(true);
        let mut features13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(caps.integer_dot)
            .subgroup_size_control(cooperative)
            .compute_full_subgroups(cooperative);
        if cooperative || caps.integer_dot {
            info = info.push_next(&mut features13);
        }
        if cooperative {
            info = info.push_next(&mut features12).push_next(&mut matrices);
            extensions.push(khr::cooperative_matrix::NAME.as_ptr());
        }
        if caps.imports {
            extensions.push(ext::external_memory_host::NAME.as_ptr());
        }
        // SAFETY: `caps` found each of these features and extensions on `physical`.
        unsafe {
            self.raw.create_device(physical, &info.enabled_extension_names(&extensions), None)
        }
        .map_err(broken("opening the device"))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: `Gpu` has destroyed the only device.
        unsafe { self.raw.destroy_instance(None) }
    }
}

/// Cuts a timeout into short waits.
///
/// One long wait would run out while the process is stopped or the machine is suspended, and blame
/// the device. Such a pause uses up only one of these.
fn short_waits(timeout: Duration) -> impl Iterator<Item = Duration> {
    const LONGEST: Duration = Duration::from_millis(50);
    let wait = timeout.clamp(Duration::from_millis(1), LONGEST);
    (0..timeout.as_millis().div_ceil(wait.as_millis()).max(1)).map(move |_| wait)
}

fn broken(doing: &'static str) -> impl Fn(vk::Result) -> Decline {
    move |error| Decline::new("driver-broken", format!("{doing} failed ({error:?})"))
}

/// Sorts a Vulkan error into a passing lack of memory or a failure of the device.
fn fault(doing: &'static str) -> impl Fn(vk::Result) -> Fault {
    move |error| {
        let message = format!("{doing} failed ({error:?})");
        match error {
            vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_MEMORY_MAP_FAILED
            | vk::Result::ERROR_TOO_MANY_OBJECTS => Fault::Memory(message),
            _ => Fault::Device(message),
        }
    }
}

/// A size or count that a binding's limit keeps within 32 bits.
pub fn word(value: usize) -> u32 {
    u32::try_from(value).expect("sizes are bounded by the largest binding")
}
