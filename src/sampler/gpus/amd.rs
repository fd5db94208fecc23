//! AMD's GPUs, through the files of the amdgpu driver, which ROCm's own tools read too.

use std::path::{Path, PathBuf};

use crate::host::procfs::read_number;
use crate::node::{KfdGpu, Sysfs};
use crate::usage::GpuReading;

/// The GPUs that this process may use, in ROCm's order.
pub struct AmdGpus {
    gpus: Vec<AmdGpu>,
    /// The folder with an entry for each process that computes.
    processes: PathBuf,
}

struct AmdGpu {
    listed: KfdGpu,
    /// This is `None` for a partition of a device, whose files tell of all its partitions.
    folder: Option<PathBuf>,
    power: Power,
}

/// The two dies of an MI250X are two GPUs. Only the first reports power, and for both.
enum Power {
    Unknown,
    Own(PathBuf),
    /// The file, and the address of the other die.
    OfBoth(PathBuf, String),
    /// The address of the die that reports.
    InOther(String),
}

/// The file of a device's power in microwatts. A die that reports none may have one that says 0.
fn power_file(device: &Path) -> Option<PathBuf> {
    let monitors = std::fs::read_dir(device.join("hwmon")).ok()?.flatten();
    let mut files =
        monitors.flat_map(|it| ["power1_average", "power1_input"].map(|name| it.path().join(name)));
    files.find(|file| read_number(file) > Some(0))
}

impl AmdGpus {
    pub fn find(sysfs: &Sysfs) -> Option<Self> {
        let listed = Some(sysfs.kfd_gpus()).filter(|gpus| !gpus.is_empty())?;
        // The bus also shows the GPUs of other jobs, and there the dies of a package are neighbours.
        let devices = std::fs::read_dir(sysfs.pci_devices()).ok()?.flatten();
        let devices = devices.filter(|device| device.path().join("gpu_busy_percent").exists());
        let mut on_bus = Vec::from_iter(devices.map(|device| {
            (device.file_name().to_string_lossy().into_owned(), power_file(&device.path()))
        }));
        on_bus.sort();
        let has_pairs = on_bus
            .chunks(2)
            .all(|pair| matches!(pair, [(_, a), (_, b)] if a.is_some() != b.is_some()));
        let power = |address: &str| {
            let at = on_bus.iter().position(|(own, _)| own == address)?;
            Some(match (on_bus[at].1.clone(), has_pairs) {
                (Some(file), true) => Power::OfBoth(file, on_bus[at ^ 1].0.clone()),
                (None, true) => Power::InOther(on_bus[at ^ 1].0.clone()),
                (file, false) => Power::Own(file?),
            })
        };
        let gpus = listed.iter().map(|gpu| {
            let device = sysfs.pci_devices().join(&gpu.pci);
            let mode = crate::host::procfs::read_file(device.join("current_compute_partition"));
            let is_whole = listed.iter().filter(|other| other.pci == gpu.pci).count() == 1
                && mode.is_none_or(|mode| !["DPX", "TPX", "QPX", "CPX"].contains(&mode.trim()));
            let power = power(&gpu.pci).filter(|_| is_whole).unwrap_or(Power::Unknown);
            AmdGpu { listed: gpu.clone(), folder: is_whole.then_some(device), power }
        });
        Some(Self { gpus: gpus.collect(), processes: sysfs.path("class/kfd/kfd/proc") })
    }

    pub fn uuids(&self) -> Vec<Option<String>> {
        self.gpus.iter().map(|gpu| gpu.listed.uuid.clone()).collect()
    }

    /// The power of a package counts only for a job that has both its dies among the `held` positions.
    pub fn read(
        &self,
        position: usize,
        held: &[Option<usize>],
        processes: Option<&[i32]>,
    ) -> GpuReading {
        let AmdGpu { listed, folder, power } = &self.gpus[position];
        let number = |file: &str| read_number(folder.as_ref()?.join(file));
        let holds = |address: &String| {
            held.iter().flatten().any(|at| self.gpus[*at].listed.pci == *address)
        };
        let microwatts = match power {
            Power::Own(file) => read_number(file),
            Power::OfBoth(file, other) if holds(other) => read_number(file),
            Power::InOther(other) if holds(other) => Some(0),
            _ => None,
        };
        let is_on_gpu = |pid: &&i32| {
            read_number(self.processes.join(format!("{pid}/vram_{}", listed.id))) > Some(0)
        };
        GpuReading {
            pci: Some(listed.pci.clone()),
            busy: number("gpu_busy_percent").filter(|percent| *percent <= 100).map(|it| it as u32),
            memory: number("mem_info_vram_used"),
            capacity: number("mem_info_vram_total"),
            watts: microwatts.map(|it| it as f64 / 1e6),
            joules: None,
            processes: processes
                .map(|pids| pids.iter().filter(is_on_gpu).count() as u32)
                .filter(|it| *it > 0),
        }
    }
}
