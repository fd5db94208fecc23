//! The variables through which each maker's runtime is told which GPUs to use.

use super::{Gpu, GpuToken, Vendor};
use crate::host::Environment;

/// AMD's OpenCL obeys this variable in the place of HIP's two. HIP itself ignores it.
const OPENCL_ONLY: &str = "GPU_DEVICE_ORDINAL";

impl Vendor {
    /// The runtime's filters, outermost first. Each counts the GPUs that the one before has left,
    /// and obeys the first of its variables that is set.
    pub fn filters(self) -> &'static [&'static [&'static str]] {
        match self {
            Self::Nvidia => &[&["CUDA_VISIBLE_DEVICES"]],
            Self::Amd => &[
                &["ROCR_VISIBLE_DEVICES"],
                &["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", OPENCL_ONLY],
            ],
            Self::Intel => &[&["ZE_AFFINITY_MASK"]],
        }
    }

    pub fn variable(self) -> &'static str {
        self.filters()[0][0]
    }

    /// The setting under which the runtime counts whole devices in the order of the bus.
    pub fn counting(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Nvidia => Some(("CUDA_DEVICE_ORDER", "PCI_BUS_ID")),
            Self::Amd => None,
            Self::Intel => Some(("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE")),
        }
    }

    /// For each filter that `environment` sets, the variable that it obeys and the value.
    pub fn filters_in(self, environment: &Environment) -> Vec<(&'static str, &str)> {
        let obeyed = |names: &&[&'static str]| {
            let mut names = names.iter().filter(|name| **name != OPENCL_ONLY);
            names.find_map(|&name| Some((name, environment.raw(name)?)))
        };
        self.filters().iter().filter_map(obeyed).collect()
    }
}

impl GpuToken {
    /// The GPUs that a variable's value selects among `offered`, each with the token that names it.
    /// As in the runtimes, the list ends at the first token that names no GPU.
    pub fn select(value: &str, offered: &[Gpu]) -> Vec<(Self, Gpu)> {
        let mut selected: Vec<(Self, Gpu)> = Vec::new();
        for token in value.split(',').map(|token| Self(token.trim().to_owned())) {
            match token.find(offered) {
                Some(gpu) if selected.iter().all(|(_, earlier)| *earlier != gpu) => {
                    selected.push((token, gpu));
                }
                _ => break,
            }
        }
        selected
    }

    fn find(&self, offered: &[Gpu]) -> Option<Gpu> {
        let at = |position: &str| offered.get(position.parse::<usize>().ok()?);
        let part_of = |parent: &Gpu| Gpu { uuid: Some(self.0.clone()), ..parent.clone() };
        if let Some((device, _tile)) = self.0.split_once('.') {
            return at(device).map(part_of);
        }
        let instance = self.0.strip_prefix("MIG-");
        let uuid = instance.unwrap_or(&self.0).split('/').next().unwrap_or_default();
        if instance.is_none() && !uuid.starts_with("GPU-") {
            return at(&self.0).cloned();
        }
        let start = uuid.to_uppercase();
        let has_uuid = |gpu: &&Gpu| {
            gpu.uuid.as_ref().is_some_and(|own| own.to_uppercase().starts_with(&start))
        };
        match (offered.iter().find(has_uuid), offered) {
            (Some(gpu), _) if instance.is_none() => Some(gpu.clone()),
            (Some(parent), _) => Some(part_of(parent)),
            (None, _) if instance.is_none() && offered.iter().all(|gpu| gpu.uuid.is_some()) => None,
            (None, [only]) => Some(part_of(only)),
            // Only the driver's library knows which device holds an instance.
            (None, _) => Some(part_of(&Gpu { vendor: offered.first()?.vendor, ..Gpu::default() })),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_select_as_the_runtimes_do() {
        let gpu = |name: &str| Gpu {
            pci: Some(name.to_owned()),
            uuid: Some(format!("GPU-{name}0123")),
            ..Gpu::default()
        };
        let selected = |value: &str| {
            let selected = GpuToken::select(value, &[gpu("a"), gpu("b"), gpu("c")]);
            selected.into_iter().map(|(_, gpu)| gpu.pci.unwrap_or("?".into())).collect::<String>()
        };
        assert_eq!(selected("2, 0"), "ca");
        assert_eq!(selected("0,2,-1,1"), "ac");
        assert_eq!(selected("GPU-b0,GPU-f,0"), "b");
        assert_eq!(selected("GPU-C01"), "c");
        assert_eq!(selected("MIG-GPU-c0123/1/0,MIG-GPU-c0123/2/0,MIG-77"), "cc?");
        assert_eq!(selected("1.0,1.1"), "bb");
        assert_eq!(selected("3") + &selected("") + &selected("NoDevFiles"), "");
    }
}
