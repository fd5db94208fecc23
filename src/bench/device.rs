//! What a device says of itself, and choosing one.

use std::collections::HashMap;

use super::opencl::{Api, Device};
use crate::diagnostic::{Error, Result, keywords};
use crate::node::GpuModel;

// The questions of CL/cl.h and CL/cl_ext.h.
const TYPE: u32 = 0x1000;
const COMPUTE_UNITS: u32 = 0x1002;
const LARGEST_GROUP: u32 = 0x1004;
const CLOCK: u32 = 0x100C;
const LARGEST_BUFFER: u32 = 0x1010;
const CACHE: u32 = 0x101E;
const MEMORY: u32 = 0x101F;
const NAME: u32 = 0x102B;
const DRIVER: u32 = 0x102D;
const EXTENSIONS: u32 = 0x1030;
const NV_CAPABILITY: [u32; 2] = [0x4000, 0x4001];
const NV_BUS_SLOT_DOMAIN: [u32; 3] = [0x4008, 0x4009, 0x400A];
const AMD_TOPOLOGY: u32 = 0x4037;
const AMD_BOARD_NAME: u32 = 0x4038;
const PCI_BUS_INFO: u32 = 0x410F;

const CPU_BIT: usize = 1 << 1;
const GPU_BIT: usize = 1 << 2;
/// Every GPU's driver allows work-groups of this size.
const USUAL_GROUP: usize = 256;

keywords! {
    /// In order of preference.
    pub enum Kind as "type of device" {
        Gpu = "gpu",
        Other = "other",
        Cpu = "cpu",
    }
}

pub struct Facts {
    pub name: String,
    pub kind: Kind,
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
    /// As sysfs writes it, without the domain where the driver gives none.
    pub pci_address: Option<String>,
}

impl Facts {
    fn of(device: Device) -> Self {
        let number = |question| device.number(question).unwrap_or(0);
        // AMD's driver gives the target as the name, and the product as the name of the board.
        let (own_name, board) = (device.text(NAME), device.text(AMD_BOARD_NAME));
        let arch = match NV_CAPABILITY.map(|question| device.number(question)) {
            [Some(major), Some(minor)] => format!("sm_{major}{minor}"),
            _ => own_name.split(':').next().unwrap_or_default().to_owned(),
        };
        let compute_units = number(COMPUTE_UNITS).max(1);
        Self {
            name: if board.is_empty() { own_name } else { board },
            kind: match number(TYPE) {
                bits if bits & GPU_BIT != 0 => Kind::Gpu,
                bits if bits & CPU_BIT != 0 => Kind::Cpu,
                _ => Kind::Other,
            },
            driver: device.text(DRIVER),
            compute_units,
            megahertz: number(CLOCK),
            cores: cores_per_unit(&arch).map(|each| each * compute_units),
            memory: number(MEMORY),
            cache: number(CACHE),
            largest_buffer: number(LARGEST_BUFFER),
            group: 1 << number(LARGEST_GROUP).clamp(1, USUAL_GROUP).ilog2(),
            largest_group: 1 << number(LARGEST_GROUP).clamp(1, 4096).ilog2(),
            extensions: device.text(EXTENSIONS),
            pci_address: pci_address(device),
        }
    }

    /// `wanted` bytes, halved until two such buffers leave most of the memory free.
    pub fn buffer_size(&self, wanted: usize) -> usize {
        let most = self.largest_buffer.min(self.memory / 8).max(1 << 20);
        wanted.min(1 << most.ilog2())
    }
}

fn cores_per_unit(arch: &str) -> Option<usize> {
    let table: HashMap<String, usize> = toml::from_str(super::shipped("bench-cores")).ok()?;
    table.get(arch).copied()
}

fn pci_address(device: Device) -> Option<String> {
    let on_bus =
        |bus: usize, slot: usize, function: usize| format!("{bus:02x}:{slot:02x}.{function}");
    if let Some(bytes) = device.bytes(PCI_BUS_INFO)
        && let Ok(fields) = <[[u8; 4]; 4]>::try_from(bytes.as_chunks().0)
    {
        let [domain, bus, slot, function] = fields.map(|field| u32::from_ne_bytes(field) as usize);
        return Some(format!("{domain:04x}:{}", on_bus(bus, slot, function)));
    }
    if let [Some(bus), Some(slot), domain] = NV_BUS_SLOT_DOMAIN.map(|ask| device.number(ask)) {
        let domain = domain.map(|domain| format!("{domain:04x}:")).unwrap_or_default();
        return Some(domain + &on_bus(bus, slot >> 3, slot & 7));
    }
    let &[bus, slot, function] = device.bytes(AMD_TOPOLOGY)?.get(21..)? else { return None };
    Some(on_bus(bus.into(), slot.into(), function.into()))
}

/// The device that `wanted` means or, with none, the first GPU if there is one.
pub fn choose<'a>(api: &'a Api, wanted: Option<&str>) -> Result<(Device<'a>, Facts)> {
    let devices = api.devices();
    let mut facts: Vec<Facts> = devices.iter().copied().map(Facts::of).collect();
    let offered: Vec<_> = facts.iter().map(|facts| (facts.kind, facts.name.as_str())).collect();
    let index = position(&offered, wanted)?;
    Ok((devices[index], facts.swap_remove(index)))
}

fn position(offered: &[(Kind, &str)], wanted: Option<&str>) -> Result<usize> {
    let best = (0..offered.len()).min_by_key(|index| offered[*index].0).ok_or_else(|| {
        Error::new("OpenCL finds no device on this machine")
            .hint("a GPU's driver must have a file in /etc/OpenCL/vendors, or in the folder that OCL_ICD_VENDORS names")
    })?;
    let Some(wanted) = wanted else { return Ok(best) };
    let index = wanted.parse().ok().filter(|index| *index < offered.len());
    let is_meant = |(kind, name): &(Kind, &str)| match (wanted.parse(), GpuModel::named(wanted)) {
        (Ok::<Kind, _>(wanted), _) => *kind == wanted,
        // By its letters alone, `l40` would also find an L40S.
        (_, Some(model)) => GpuModel::find(name) == Some(model),
        _ => wanted.len() > 2 && name.to_lowercase().contains(&wanted.to_lowercase()),
    };
    index.or_else(|| offered.iter().position(is_meant)).ok_or_else(|| {
        let listed = (0..).zip(offered).map(|(at, (kind, name))| format!("{at}: {name} ({kind})"));
        Error::new(format!("no OpenCL device on this machine matches `{wanted}`"))
            .quoting(listed.collect::<Vec<_>>().join("\n"))
            .hint("give `--device` one of these numbers, types or names")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_chosen_by_number_type_model_or_name() {
        let offered =
            [(Kind::Cpu, "pthread-EPYC"), (Kind::Gpu, "NVIDIA L40S"), (Kind::Gpu, "NVIDIA L40")];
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
