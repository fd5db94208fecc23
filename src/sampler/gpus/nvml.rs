//! NVIDIA's GPUs, through the driver's library NVML, which is loaded at run time.
//!
//! The signatures and layouts are those of `nvml.h`. A function that an older driver lacks, or that fails,
//! leaves its figure unknown.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::diagnostic::Result;
use crate::usage::GpuReading;

const LIBRARY: &str = "libnvidia-ml.so.1";
const SUCCESS: c_int = 0;
const NO_PERMISSION: c_int = 4;
const INSUFFICIENT_SIZE: c_int = 7;
const MIG_ENABLED: c_uint = 1;
/// `NVML_DEVICE_UUID_V2_BUFFER_SIZE`.
const LONGEST_UUID: usize = 96;
/// `nvmlMemory_v2`.
const MEMORY_VERSION: c_uint = size_of::<MemoryInfo>() as c_uint | 2 << 24;

type Device = *mut c_void;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    legacy_id: [u8; 16],
    numbers: [c_uint; 5],
    id: [u8; 32],
}

/// `nvmlMemory_v2_t`, which leaves the driver's own memory out of `used`, as `nvidia-smi` does.
#[repr(C)]
#[derive(Default)]
struct MemoryInfo {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// `nvmlMemory_t`.
#[repr(C)]
#[derive(Default)]
struct OldMemoryInfo {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlUtilization_t`.
#[repr(C)]
#[derive(Default)]
struct Utilization {
    of_kernels: c_uint,
    of_memory: c_uint,
}

/// The library, with the GPUs that this process may open, in the order of the bus.
pub struct Nvml {
    library: Library,
    devices: Vec<Option<Device>>,
}

fn text(bytes: &[u8]) -> Option<String> {
    Some(CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()?.to_owned())
        .filter(|it| !it.is_empty())
}

impl Nvml {
    pub fn open() -> Result<Self> {
        let failure = |error: libloading::Error| error!("cannot use {LIBRARY}: {error}");
        let succeeds = |status| match status {
            SUCCESS => Ok(()),
            other => Err(error!("{LIBRARY} answers with error {other}")),
        };
        // SAFETY: the library is the driver's own, and each function has the signature of its header.
        unsafe {
            let library = Library::new(LIBRARY).map_err(failure)?;
            succeeds(library
                .get::<unsafe extern "C" fn() -> c_int>("nvmlInit_v2")
                .map_err(failure)?())?;
            let mut count = 0;
            let get_count =
                library.get::<unsafe extern "C" fn(*mut c_uint) -> c_int>("nvmlDeviceGetCount_v2");
            succeeds(get_count.map_err(failure)?(&mut count))?;
            let get = library.get::<unsafe extern "C" fn(c_uint, *mut Device) -> c_int>(
                "nvmlDeviceGetHandleByIndex_v2",
            );
            let get = get.map_err(failure)?;
            // The count may include GPUs that are denied to this process, which CUDA's numbers leave out.
            let handle = |index| {
                let mut device = std::ptr::null_mut();
                let status = get(index, &mut device);
                (status != NO_PERMISSION).then_some((status == SUCCESS).then_some(device))
            };
            let devices = (0..count.min(1024)).filter_map(handle).collect();
            Ok(Self { library, devices })
        }
    }

    /// Calls a function that takes a device and fills in `value`.
    ///
    /// # Safety
    /// `T` must have the layout of what the function `name` writes.
    unsafe fn ask<T>(&self, name: &str, device: Device, mut value: T) -> Option<T> {
        // SAFETY: the caller guarantees the layout, and `value` outlives the call.
        unsafe {
            let function =
                self.library.get::<unsafe extern "C" fn(Device, *mut T) -> c_int>(name).ok()?;
            (function(device, &mut value) == SUCCESS).then_some(value)
        }
    }

    pub fn uuids(&self) -> Vec<Option<String>> {
        let uuid = |device: &Option<Device>| {
            let mut bytes = [0u8; LONGEST_UUID];
            // SAFETY: the signature is the header's, and the buffer has the length that is given.
            unsafe {
                let get =
                    self.library.get::<unsafe extern "C" fn(Device, *mut c_char, c_uint) -> c_int>(
                        "nvmlDeviceGetUUID",
                    );
                get.ok()?((*device)?, bytes.as_mut_ptr().cast(), LONGEST_UUID as c_uint);
            }
            text(&bytes)
        };
        self.devices.iter().map(uuid).collect()
    }

    pub fn read(&self, position: usize, counts_processes: bool) -> GpuReading {
        let Some(device) = self.devices[position] else { return GpuReading::default() };
        // SAFETY: each value has the layout that the header gives its function.
        unsafe {
            // NVML writes the domain with eight digits, and Linux with four.
            let address = self
                .ask("nvmlDeviceGetPciInfo_v3", device, PciInfo::default())
                .and_then(|it| text(&it.id));
            let pci = address.map(|id| {
                id.strip_prefix("0000").filter(|_| id.len() > 12).unwrap_or(&id).to_lowercase()
            });
            // A divided GPU tells only of all its instances together, and those may be other jobs'.
            if self.is_divided(device) {
                return GpuReading { pci, ..GpuReading::default() };
            }
            let memory = self.ask(
                "nvmlDeviceGetMemoryInfo_v2",
                device,
                MemoryInfo { version: MEMORY_VERSION, ..Default::default() },
            );
            let of_older_driver = || {
                self.ask("nvmlDeviceGetMemoryInfo", device, OldMemoryInfo::default())
                    .map(|it| (it.used, it.total))
            };
            let (memory, capacity) =
                memory.map(|it| (it.used, it.total)).or_else(of_older_driver).unzip();
            let busy = self.ask("nvmlDeviceGetUtilizationRates", device, Utilization::default());
            let joules = self
                .ask("nvmlDeviceGetTotalEnergyConsumption", device, 0u64)
                .map(|it| it as f64 / 1e3);
            let watts = || {
                self.ask::<c_uint>("nvmlDeviceGetPowerUsage", device, 0)
                    .map(|it| f64::from(it) / 1e3)
            };
            GpuReading {
                pci,
                busy: busy.map(|it| it.of_kernels).filter(|percent| *percent <= 100),
                memory,
                capacity,
                watts: joules.is_none().then(watts).flatten(),
                joules,
                processes: counts_processes.then(|| self.processes(device)).flatten(),
            }
        }
    }

    fn is_divided(&self, device: Device) -> bool {
        let (mut current, mut pending) = (0, 0);
        // SAFETY: the signature is the header's, and both numbers outlive the call.
        unsafe {
            let get = self
                .library
                .get::<unsafe extern "C" fn(Device, *mut c_uint, *mut c_uint) -> c_int>(
                    "nvmlDeviceGetMigMode",
                );
            get.is_ok_and(|get| get(device, &mut current, &mut pending) == SUCCESS)
                && current == MIG_ENABLED
        }
    }

    /// With no room for any, the function only says how many there are.
    fn processes(&self, device: Device) -> Option<u32> {
        let mut count = 0;
        // SAFETY: the signature is the header's, and with a count of 0 the list may be null.
        let status = unsafe {
            let get = self
                .library
                .get::<unsafe extern "C" fn(Device, *mut c_uint, *mut c_void) -> c_int>(
                    "nvmlDeviceGetComputeRunningProcesses_v3",
                );
            get.ok()?(device, &mut count, std::ptr::null_mut())
        };
        (status == INSUFFICIENT_SIZE).then_some(count)
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::path::PathBuf;
    use std::time::Duration;

    use super::*;
    use crate::host::{Command, Environment};

    #[test]
    fn the_layouts_and_constants_are_those_of_the_header() {
        let environment = Environment::of_this_process();
        let in_home = || std::env::home_dir().unwrap().join(".cache");
        let cache = environment.get("XDG_CACHE_HOME").map_or_else(in_home, PathBuf::from);
        let header = cache.join("sortie-dev/nvml/nvidia/nvml_dev/include/nvml.h");
        if !header.exists() && environment.get("CI") != Some("true") {
            return eprintln!("skipped: {} is missing; run dev/install", header.display());
        }
        let facts = [
            ("NVML_SUCCESS", SUCCESS as usize),
            ("NVML_ERROR_NO_PERMISSION", NO_PERMISSION as usize),
            ("NVML_ERROR_INSUFFICIENT_SIZE", INSUFFICIENT_SIZE as usize),
            ("NVML_DEVICE_MIG_ENABLE", MIG_ENABLED as usize),
            ("NVML_DEVICE_UUID_V2_BUFFER_SIZE", LONGEST_UUID),
            ("nvmlMemory_v2", MEMORY_VERSION as usize),
            ("sizeof(nvmlReturn_t)", size_of::<c_int>()),
            ("sizeof(nvmlDevice_t)", size_of::<Device>()),
            ("sizeof(nvmlPciInfo_t)", size_of::<PciInfo>()),
            ("offsetof(nvmlPciInfo_t, busId)", offset_of!(PciInfo, id)),
            ("offsetof(nvmlMemory_v2_t, total)", offset_of!(MemoryInfo, total)),
            ("offsetof(nvmlMemory_v2_t, used)", offset_of!(MemoryInfo, used)),
            ("sizeof(nvmlMemory_t)", size_of::<OldMemoryInfo>()),
            ("offsetof(nvmlMemory_t, total)", offset_of!(OldMemoryInfo, total)),
            ("offsetof(nvmlMemory_t, used)", offset_of!(OldMemoryInfo, used)),
            ("sizeof(nvmlUtilization_t)", size_of::<Utilization>()),
            ("offsetof(nvmlUtilization_t, gpu)", offset_of!(Utilization, of_kernels)),
        ];
        let checks =
            facts.map(|(name, own)| format!("_Static_assert({name} == {own}, \"{name}\");\n"));
        let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        std::fs::write(&source, checks.concat()).unwrap();
        Command::new("cc", &environment)
            .args(["-fsyntax-only", "-include", "stddef.h", "-include"])
            .args([&header, source.path()])
            .read(Duration::from_secs(300))
            .unwrap();
    }
}
