//! Telling GPUs and fast NICs from the other devices on the PCI bus.

use super::{Gpu, GpuIndex, Nic, Vendor};

/// What the bus says of a device, without any driver.
#[derive(Debug, Clone, Copy, Default)]
pub struct PciId {
    /// Class and subclass, such as 0x0302.
    pub class: u16,
    pub vendor: u16,
    pub device: u16,
}

const ETHERNET: u16 = 0x0200;
const VGA: u16 = 0x0300;
const ACCELERATOR: u16 = 0x1200;

impl PciId {
    pub fn may_be_gpu_or_nic(self) -> bool {
        matches!(self.class >> 8, 0x02 | 0x03) || matches!(self.class, ACCELERATOR | 0x0c06)
    }

    /// Returns the vendor if this GPU can compute, which a server's management VGA cannot.
    pub fn gpu_vendor(self, address: &str) -> Option<Vendor> {
        let is_display = self.class >> 8 == 0x03;
        match self.vendor {
            0x10de if is_display => Some(Vendor::Nvidia),
            // This range is older than GPU computing, and lives on in management controllers.
            0x1002 if self.class == VGA && (0x4000..0x6000).contains(&self.device) => None,
            0x1002 if is_display || self.class == ACCELERATOR => Some(Vendor::Amd),
            // The graphics inside a processor always has this address.
            0x8086 if is_display && !address.ends_with("00:02.0") => Some(Vendor::Intel),
            _ => None,
        }
    }

    pub fn is_nic(self) -> bool {
        matches!(self.class, ETHERNET | 0x0207 | 0x0208 | 0x0c06)
    }

    /// How likely MPI is to use this NIC. Cray's fabric calls itself Ethernet.
    pub fn nic_priority(self, has_rdma: bool) -> u8 {
        if self.class != ETHERNET || self.vendor == 0x17db { 2 } else { u8::from(has_rdma) }
    }
}

/// The NICs of the highest merit, which leaves out the management network beside a fabric.
pub fn best_nics(found: Vec<(u8, Nic)>) -> Vec<Nic> {
    let best = found.iter().map(|(priority, _)| *priority).max();
    found.into_iter().filter(|(priority, _)| Some(*priority) == best).map(|(_, nic)| nic).collect()
}

/// Keeps the GPUs of the vendor that has the most, and numbers them in the order given. Each runtime
/// counts only its own GPUs, and a stray one of another make is there to drive a screen.
pub fn numbered_gpus(mut gpus: Vec<Gpu>) -> Vec<Gpu> {
    let share = |vendor: &Vendor| gpus.iter().filter(|gpu| gpu.vendor == Some(*vendor)).count();
    let main = [Vendor::Intel, Vendor::Amd, Vendor::Nvidia].into_iter().max_by_key(share);
    gpus.retain(|gpu| gpu.vendor == main);
    gpus.iter_mut().zip(0..).for_each(|(gpu, index)| gpu.index = GpuIndex(index));
    gpus
}
