//! Reads the properties of OpenCL devices, and chooses one.

use std::collections::HashMap;

use opencl3::device::{self as cl, Device};

use crate::diagnostic::{Error, Result, keywords};
use crate::node::GpuModel;

/// NVIDIA's driver answers this query, but Khronos's headers do not name it.
const CL_DEVICE_PCI_DOMAIN_ID_NV: u32 = 0x400A;
/// Every GPU's driver allows work-groups of this size.
const USUAL_GROUP: usize = 256;

keywords! {
    /// The types of OpenCL device, in order of preference.
    pub enum DeviceType as "type of device" {
        Gpu = "gpu",
        Other = "other",
        Cpu = "cpu",
    }
}

/// What the driver reports of a device. An amount that it does not report is 0.
pub struct DeviceInfo {
    pub name: String,
    pub kind: DeviceType,
    pub driver: String,
    pub compute_units: usize,
    pub megahertz: usize,
    pub cores: Option<usize>,
    pub memory: usize,
    pub cache: usize,
    pub largest_buffer: usize,
    /// The size of work-group to use, a power of two.
    pub group: usize,
    pub largest_group: usize,
    pub extensions: String,
    /// The PCI address as sysfs writes it, without the domain if the driver gives none.
    pub pci_address: Option<String>,
}

impl DeviceInfo {
    fn of(device: Device) -> Self {
        let number = |query| query_number(device, query);
        let amount = |query| number(query).unwrap_or(0);
        let text = |query| {
            let bytes = device.get_data(query).unwrap_or_default();
            String::from_utf8_lossy(&bytes).trim_end_matches('\0').trim().to_owned()
        };
        // AMD's driver gives the target as the name, and the product as the name of the board.
        let (own_name, board) = (text(cl::CL_DEVICE_NAME), text(cl::CL_DEVICE_BOARD_NAME_AMD));
        let major = number(cl::CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV);
        let arch = match major.zip(number(cl::CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV)) {
            Some((major, minor)) => format!("sm_{major}{minor}"),
            None => own_name.split(':').next().unwrap_or_default().to_owned(),
        };
        let compute_units = amount(cl::CL_DEVICE_MAX_COMPUTE_UNITS).max(1);
        Self {
            name: if board.is_empty() { own_name } else { board },
            kind: match amount(cl::CL_DEVICE_TYPE) as u64 {
                bits if bits & cl::CL_DEVICE_TYPE_GPU != 0 => DeviceType::Gpu,
                bits if bits & cl::CL_DEVICE_TYPE_CPU != 0 => DeviceType::Cpu,
                _ => DeviceType::Other,
            },
            driver: text(cl::CL_DRIVER_VERSION),
            compute_units,
            megahertz: amount(cl::CL_DEVICE_MAX_CLOCK_FREQUENCY),
            cores: cores_per_unit(&arch).map(|each| each * compute_units),
            memory: amount(cl::CL_DEVICE_GLOBAL_MEM_SIZE),
            cache: amount(cl::CL_DEVICE_GLOBAL_MEM_CACHE_SIZE),
            largest_buffer: amount(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE),
            group: 1 << amount(cl::CL_DEVICE_MAX_WORK_GROUP_SIZE).clamp(1, USUAL_GROUP).ilog2(),
            largest_group: 1 << amount(cl::CL_DEVICE_MAX_WORK_GROUP_SIZE).clamp(1, 4096).ilog2(),
            extensions: text(cl::CL_DEVICE_EXTENSIONS),
            pci_address: pci_address(device),
        }
    }

    /// Caps `wanted` at a power of two such that two buffers leave most of the memory free.
    pub fn buffer_size(&self, wanted: usize) -> usize {
        let most = self.largest_buffer.min(self.memory / 8).max(1 << 20);
        wanted.min(1 << most.ilog2())
    }
}

/// Asks for a number of 32 or 64 bits. Returns `None` when the driver does not know the query.
pub fn query_number(device: Device, query: u32) -> Option<usize> {
    let bytes = device.get_data(query).ok()?;
    let narrow = bytes[..].try_into().map(|bytes| u32::from_ne_bytes(bytes) as usize);
    narrow.or(bytes[..].try_into().map(usize::from_ne_bytes)).ok()
}

fn cores_per_unit(arch: &str) -> Option<usize> {
    let table: HashMap<String, usize> = toml::from_str(super::shipped("bench-cores")).ok()?;
    table.get(arch).copied()
}

fn pci_address(device: Device) -> Option<String> {
    let on_bus =
        |bus: usize, slot: usize, function: usize| format!("{bus:02x}:{slot:02x}.{function}");
    if let Ok(bytes) = device.get_data(cl::CL_DEVICE_PCI_BUS_INFO_KHR)
        && let Ok(fields) = <[[u8; 4]; 4]>::try_from(bytes.as_chunks().0)
    {
        let [domain, bus, slot, function] = fields.map(|field| u32::from_ne_bytes(field) as usize);
        return Some(format!("{domain:04x}:{}", on_bus(bus, slot, function)));
    }
    let queries =
        [cl::CL_DEVICE_PCI_BUS_ID_NV, cl::CL_DEVICE_PCI_SLOT_ID_NV, CL_DEVICE_PCI_DOMAIN_ID_NV];
    if let [Some(bus), Some(slot), domain] = queries.map(|query| query_number(device, query)) {
        let domain = domain.map(|domain| format!("{domain:04x}:")).unwrap_or_default();
        return Some(domain + &on_bus(bus, slot >> 3, slot & 7));
    }
    let topology = device.get_data(cl::CL_DEVICE_TOPOLOGY_AMD).ok()?;
    let &[bus, slot, function] = topology.get(21..)? else { return None };
    Some(on_bus(bus.into(), slot.into(), function.into()))
}

/// Chooses the device that `wanted` names, or else the first GPU, or else any device.
pub fn choose(wanted: Option<&str>) -> Result<(Device, DeviceInfo)> {
    let devices = super::opencl::devices()?;
    let mut info: Vec<DeviceInfo> = devices.iter().copied().map(DeviceInfo::of).collect();
    let offered: Vec<_> = info.iter().map(|info| (info.kind, info.name.as_str())).collect();
    let index = position(&offered, wanted)?;
    Ok((devices[index], info.swap_remove(index)))
}

fn position(offered: &[(DeviceType, &str)], wanted: Option<&str>) -> Result<usize> {
    let best = (0..offered.len()).min_by_key(|index| offered[*index].0).ok_or_else(|| {
        Error::new("OpenCL finds no device on this machine")
            .hint("a GPU's driver must have a file in /etc/OpenCL/vendors, or in the folder that OCL_ICD_VENDORS names")
    })?;
    let Some(wanted) = wanted else { return Ok(best) };
    let index = wanted.parse().ok().filter(|index| *index < offered.len());
    let is_match =
        |(kind, name): &(DeviceType, &str)| match (wanted.parse(), GpuModel::named(wanted)) {
            (Ok::<DeviceType, _>(wanted), _) => *kind == wanted,
            // Models are compared whole, because as a substring `l40` would also find an L40S.
            (_, Some(model)) => GpuModel::find(name) == Some(model),
            _ => wanted.len() > 2 && name.to_lowercase().contains(&wanted.to_lowercase()),
        };
    index.or_else(|| offered.iter().position(is_match)).ok_or_else(|| {
        let listed = (0..).zip(offered).map(|(at, (kind, name))| format!("{at}: {name} ({kind})"));
        error!("no OpenCL device on this machine matches `{wanted}`")
            .quoting(listed.collect::<Vec<_>>().join("\n"))
            .hint("give `--device` one of these numbers, types or names")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_chosen_by_number_type_model_or_name() {
        let offered = [
            (DeviceType::Cpu, "pthread-EPYC"),
            (DeviceType::Gpu, "NVIDIA L40S"),
            (DeviceType::Gpu, "NVIDIA L40"),
        ];
        let chosen = |wanted| position(&offered, wanted).ok();
        assert_eq!(chosen(None), Some(1));
        let wanted = ["2", "CPU", "l40", "epyc", "4", "a40", ""].map(|word| chosen(Some(word)));
        assert_eq!(wanted, [Some(2), Some(0), Some(2), Some(0), None, None, None]);
    }

    #[test]
    fn cores_agree_with_the_data_sheets() {
        for (model, units, cores) in [("p100", 56, 3584), ("a40", 84, 10752), ("a100", 108, 6912)] {
            let each = cores_per_unit(&GpuModel::named(model).unwrap().arch);
            assert_eq!(each.unwrap() * units, cores);
        }
    }
}
