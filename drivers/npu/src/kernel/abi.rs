//! The kernels' request numbers and argument layouts, for 64-bit little-endian Linux.

use bytemuck::{Pod, Zeroable};

/// Declares structs under their C field names, and lists their layouts for the test below.
macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $ty:ty),* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            pub struct $name { $(pub $field: $ty),* }
        )*

        #[cfg(test)]
        fn layouts() -> Vec<serde_json::Value> {
            vec![$(serde_json::json!({
                "name": $c_name,
                "size": size_of::<$name>(),
                "fields": {$(stringify!($field): [std::mem::offset_of!($name, $field), size_of::<$ty>()]),*},
            })),*]
        }
    };
}

structs! {
    Version = "drm_version" {
        version_major: i32, version_minor: i32, version_patchlevel: i32, padding: u32,
        name_len: u64, name: u64, date_len: u64, date: u64, desc_len: u64, desc: u64
    }
    GemClose = "drm_gem_close" { handle: u32, pad: u32 }
    PrimeImport = "drm_prime_handle" { handle: u32, flags: u32, fd: i32 }

    Action = "rknpu_action" { flags: u32, value: u32 }
    TaskRange = "rknpu_subcore_task" { task_start: u32, task_number: u32 }
    RknpuSubmit = "rknpu_submit" {
        flags: u32, timeout: u32, task_start: u32, task_number: u32, task_counter: u32,
        priority: i32, task_obj_addr: u64, iommu_domain_id: u32, reserved: u32,
        task_base_addr: u64, hw_elapse_time: i64, core_mask: u32, fence_fd: i32,
        subcore_task: [TaskRange; 5]
    }
    RknpuTask = "rknpu_task" {
        flags: u32, op_idx: u32, enable_mask: u32, int_mask: u32, int_clear: u32, int_status: u32,
        regcfg_amount: u32, regcfg_offset: u32, regcmd_addr: u64
    }
    MemCreate = "rknpu_mem_create" {
        handle: u32, flags: u32, size: u64, obj_addr: u64, dma_addr: u64, sram_size: u64,
        iommu_domain_id: i32, core_mask: u32
    }
    MemMap = "rknpu_mem_map" { handle: u32, reserved: u32, offset: u64 }
    MemDestroy = "rknpu_mem_destroy" { handle: u32, reserved: u32, obj_addr: u64 }
    MemSync = "rknpu_mem_sync" { flags: u32, reserved: u32, obj_addr: u64, offset: u64, size: u64 }

    CreateBo = "drm_rocket_create_bo" { size: u32, handle: u32, dma_address: u64, offset: u64 }
    RocketSubmit = "drm_rocket_submit" { jobs: u64, job_count: u32, job_struct_size: u32, reserved: u64 }
    PrepBo = "drm_rocket_prep_bo" { handle: u32, reserved: u32, timeout_ns: i64 }
    FiniBo = "drm_rocket_fini_bo" { handle: u32, reserved: u32 }
    RocketJob = "drm_rocket_job" {
        tasks: u64, in_bo_handles: u64, out_bo_handles: u64, task_count: u32,
        task_struct_size: u32, in_bo_handle_count: u32, out_bo_handle_count: u32
    }
    RocketTask = "drm_rocket_task" { regcmd: u32, regcmd_count: u32 }
}

/// The argument of one ioctl.
pub trait Request: Pod {
    const NUMBER: u32;
    /// Whether to make it again after a signal. An interrupted vendor submit may still be running.
    const RESTARTABLE: bool = Self::NUMBER != RknpuSubmit::NUMBER;
}

/// A request that holds no pointer, so that no value of it can corrupt memory.
pub trait Plain: Request {}

const WRITE: u32 = 1;
const READ_WRITE: u32 = 3;

macro_rules! requests {
    ($($name:ident = $c_name:literal $direction:ident $kind:literal $nr:literal $($plain:ident)?;)*) => {
        $(
            impl Request for $name {
                #[allow(clippy::cast_possible_truncation, reason = "the structs are small")]
                const NUMBER: u32 =
                    $direction << 30 | (size_of::<Self>() as u32) << 16 | ($kind as u32) << 8 | $nr;
            }
            $(impl $plain for $name {})?
        )*

        #[cfg(test)]
        const NUMBERS: &[(&str, u32)] = &[$(($c_name, $name::NUMBER)),*];
    };
}

requests! {
    Version = "DRM_IOCTL_VERSION" READ_WRITE 'd' 0x00;
    GemClose = "DRM_IOCTL_GEM_CLOSE" WRITE 'd' 0x09 Plain;
    PrimeImport = "DRM_IOCTL_PRIME_FD_TO_HANDLE" READ_WRITE 'd' 0x2e Plain;

    Action = "DRM_IOCTL_RKNPU_ACTION" READ_WRITE 'd' 0x40 Plain;
    RknpuSubmit = "DRM_IOCTL_RKNPU_SUBMIT" READ_WRITE 'd' 0x41;
    MemCreate = "DRM_IOCTL_RKNPU_MEM_CREATE" READ_WRITE 'd' 0x42 Plain;
    MemMap = "DRM_IOCTL_RKNPU_MEM_MAP" READ_WRITE 'd' 0x43 Plain;
    MemDestroy = "DRM_IOCTL_RKNPU_MEM_DESTROY" READ_WRITE 'd' 0x44;
    MemSync = "DRM_IOCTL_RKNPU_MEM_SYNC" READ_WRITE 'd' 0x45;

    CreateBo = "DRM_IOCTL_ROCKET_CREATE_BO" READ_WRITE 'd' 0x40 Plain;
    RocketSubmit = "DRM_IOCTL_ROCKET_SUBMIT" WRITE 'd' 0x41;
    PrepBo = "DRM_IOCTL_ROCKET_PREP_BO" WRITE 'd' 0x42 Plain;
    FiniBo = "DRM_IOCTL_ROCKET_FINI_BO" WRITE 'd' 0x43 Plain;
}

/// A count or size that the planner's limits keep far below 2^32.
pub fn small(value: usize) -> u32 {
    u32::try_from(value).expect("jobs and buffers are bounded")
}

/// A pointer as the kernel takes it.
pub fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    #[ignore = "needs ORK_VECTORS, the folder of golden vectors"]
    fn structs_and_numbers_match_the_kernels_headers() {
        let path = std::env::var("ORK_VECTORS").unwrap() + "/abi.json";
        let abi: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let find = |kind: &str, name: &str| {
            let headers = ["rknpu", "rocket", "drm", "dma_buf"];
            headers.iter().find_map(|header| abi[header][kind].get(name)).expect(name)
        };
        for &(name, number) in super::NUMBERS {
            assert_eq!(find("ioctls", name)["request"], number, "{name}");
        }
        for ours in super::layouts() {
            let theirs = find("structs", ours["name"].as_str().unwrap());
            assert_eq!(ours["size"], theirs["size"], "{ours}");
            for (name, field) in theirs["fields"].as_object().unwrap() {
                assert_eq!(ours["fields"][name], json!([field["offset"], field["size"]]), "{ours}");
            }
        }
    }
}
