//! Buffers and their memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk::MemoryPropertyFlags as Memory;
use ash::{ext, vk};
use ork_driver_api::Fault;

use super::caps::IMPORT_ALIGNMENT;
use super::{Gpu, fault};

/// A range of a buffer.
pub type Binding = vk::DescriptorBufferInfo;

const HOST_PAGES: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

/// Who touches a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The device alone.
    Device,
    /// The host writes it.
    Upload,
    /// The host reads it, which is slow unless the memory is cached.
    Download,
}

/// A buffer with an allocation of its own.
pub struct Buffer {
    gpu: Arc<Gpu>,
    raw: vk::Buffer,
    memory: vk::DeviceMemory,
    len: usize,
    mapping: Option<NonNull<u8>>,
}

// SAFETY: the mapping is reached only through `&mut self`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, len: usize, place: Place) -> Result<Self, Fault> {
        if len > gpu.caps.largest_allocation {
            return Err(Fault::Memory(format!("the device allows no buffer of {len} bytes")));
        }
        let coherent = Memory::HOST_VISIBLE | Memory::HOST_COHERENT;
        let preferences = match place {
            Place::Device => [Memory::DEVICE_LOCAL, Memory::empty()],
            Place::Upload => [coherent | Memory::HOST_CACHED, coherent],
            Place::Download => [Memory::HOST_VISIBLE | Memory::HOST_CACHED, coherent],
        };
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let mut buffer = Self::unbound(gpu, len, vk::BufferCreateInfo::default().usage(usage))?;
        buffer.bind(vk::MemoryAllocateInfo::default(), u32::MAX, &preferences)?;
        if place != Place::Device {
            // SAFETY: the memory is host-visible and not yet mapped.
            let start = unsafe {
                gpu.device.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, Default::default())
            }
            .map_err(fault("mapping a buffer"))?;
            buffer.mapping = NonNull::new(start.cast());
        }
        Ok(buffer)
    }

    /// The pages that hold `len` bytes at `start`, as a target of copies, and where `start` is in them.
    ///
    /// # Safety
    /// The device [`imports`](super::Caps::imports), and the bytes stay mapped while it may use them.
    pub unsafe fn import(
        gpu: &Arc<Gpu>,
        start: *mut u8,
        len: usize,
    ) -> Result<(Self, usize), Fault> {
        let offset = start.addr() % IMPORT_ALIGNMENT;
        let (pages, len) =
            (start.wrapping_sub(offset), (offset + len).next_multiple_of(IMPORT_ALIGNMENT));
        let functions = ext::external_memory_host::Device::new(&gpu.instance.raw, &gpu.device);
        let mut allowed = vk::MemoryHostPointerPropertiesEXT::default();
        let query = functions.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the caller vouches for the extension and the pages.
        unsafe { query(gpu.device.handle(), HOST_PAGES, pages.cast(), &mut allowed) }
            .result()
            .map_err(fault("importing memory"))?;

        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_PAGES);
        let info = vk::BufferCreateInfo::default().usage(vk::BufferUsageFlags::TRANSFER_DST);
        let mut buffer = Self::unbound(gpu, len, info.push_next(&mut external))?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(HOST_PAGES)
            .host_pointer(pages.cast());
        let info =
            vk::MemoryAllocateInfo::default().allocation_size(len as u64).push_next(&mut import);
        buffer.bind(info, allowed.memory_type_bits, &[Memory::HOST_COHERENT])?;
        Ok((buffer, offset))
    }

    fn unbound(gpu: &Arc<Gpu>, len: usize, info: vk::BufferCreateInfo) -> Result<Self, Fault> {
        // SAFETY: `info` borrows all that it points to.
        let raw = unsafe { gpu.device.create_buffer(&info.size(len as u64), None) }
            .map_err(fault("creating a buffer"))?;
        gpu.allocations.fetch_add(1, Ordering::Relaxed);
        Ok(Self { gpu: gpu.clone(), raw, memory: vk::DeviceMemory::null(), len, mapping: None })
    }

    /// Allocates from the first of the `allowed` types that meets the first preference that any does.
    /// The size is what the buffer needs, unless `info` fixes it.
    fn bind(
        &mut self,
        mut info: vk::MemoryAllocateInfo,
        allowed: u32,
        preferences: &[Memory],
    ) -> Result<(), Fault> {
        let Gpu { device, memory, allocations, caps, .. } = &*self.gpu;
        if allocations.load(Ordering::Relaxed) > caps.max_allocations {
            return Err(Fault::Memory(format!(
                "the device allows {} buffers",
                caps.max_allocations
            )));
        }
        // SAFETY: the buffer belongs to the device.
        let needs = unsafe { device.get_buffer_memory_requirements(self.raw) };
        if info.allocation_size == 0 {
            info.allocation_size = needs.size;
        }
        let with = |&flags: &Memory| {
            (0u32..).zip(memory.memory_types_as_slice()).find(|(index, ty)| {
                (needs.memory_type_bits & allowed) >> index & 1 == 1
                    && ty.property_flags.contains(flags)
            })
        };
        let (index, _) = (preferences.iter().find_map(with))
            .filter(|_| info.allocation_size >= needs.size)
            .ok_or_else(|| Fault::Device("the device has no memory that suits a buffer".into()))?;
        // SAFETY: the type and size are ones that the buffer accepts, and it has no memory yet.
        unsafe {
            self.memory = (device.allocate_memory(&info.memory_type_index(index), None))
                .map_err(fault("allocating a buffer"))?;
            device.bind_buffer_memory(self.raw, self.memory, 0).map_err(fault("binding a buffer"))
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_on(&self, gpu: &Arc<Gpu>) -> bool {
        Arc::ptr_eq(&self.gpu, gpu)
    }

    pub fn binding(&self, bytes: Range<usize>) -> Binding {
        assert!(!bytes.is_empty() && bytes.end <= self.len);
        Binding { buffer: self.raw, offset: bytes.start as u64, range: bytes.len() as u64 }
    }

    /// The contents of an upload or download buffer.
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let start = self.mapping.expect("the host touches only mapped buffers");
        // SAFETY: the mapping covers the buffer, and its owner lends it out only while the device is idle.
        unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.len) }
    }

    /// What the device has written to a download buffer, once its job is over.
    pub fn downloaded(&mut self) -> Result<&[u8], Fault> {
        self.invalidate()?;
        Ok(self.bytes())
    }

    /// Makes the device's writes visible where the memory is cached but not coherent.
    fn invalidate(&self) -> Result<(), Fault> {
        let whole = vk::MappedMemoryRange::default().memory(self.memory).size(vk::WHOLE_SIZE);
        // SAFETY: the whole allocation is mapped.
        unsafe { self.gpu.device.invalidate_mapped_memory_ranges(&[whole]) }
            .map_err(fault("reading a buffer"))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: a submission keeps every buffer that it uses until its job is over. Null memory is allowed.
        unsafe {
            self.gpu.device.destroy_buffer(self.raw, None);
            self.gpu.device.free_memory(self.memory, None);
        }
        self.gpu.allocations.fetch_sub(1, Ordering::Relaxed);
    }
}
