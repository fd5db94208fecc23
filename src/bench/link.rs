//! The PCIe link between a device and the host, as the kernel reports it.

use std::path::Path;

use crate::diagnostic::OkOrLog;

/// Gigatransfers a second, for each generation from the first.
const SPEEDS: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// Names the slowest link on the way, such as `Gen4 x16`: a card may have a fast bridge of its own
/// behind a slow slot. `devices` is sysfs's folder of PCI devices, and `address` may lack a domain.
pub fn describe(devices: &Path, address: &str) -> Option<String> {
    let mut found = (fs_err::read_dir(devices).ok_or_log()?.flatten())
        .filter(|entry| entry.file_name().to_string_lossy().ends_with(address));
    let (Some(only), None) = (found.next(), found.next()) else { return None };
    let links = only.path().canonicalize().ok()?.ancestors().filter_map(link).collect::<Vec<_>>();
    let (index, lanes) = links.into_iter().min_by_key(|(index, lanes)| lanes << index)?;
    Some(format!("Gen{} x{lanes}", index + 1))
}

/// Returns the index of the link's speed in `SPEEDS`, and its number of lanes.
fn link(device: &Path) -> Option<(usize, u64)> {
    let first_word = |file| {
        let text = std::fs::read_to_string(device.join(file)).ok()?;
        text.split_whitespace().next().map(str::to_owned)
    };
    let speed: f64 = first_word("current_link_speed")?.parse().ok()?;
    let lanes = first_word("current_link_width")?.parse().ok().filter(|lanes| *lanes > 0)?;
    Some((SPEEDS.iter().position(|known| *known == speed)?, lanes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_link_on_the_way_counts() {
        let root = tempfile::tempdir().unwrap();
        let devices = root.path().join("bus");
        std::fs::create_dir(&devices).unwrap();
        let mut folder = root.path().to_owned();
        for (address, speed) in [
            ("0000:00:01.0", "Unknown"),
            ("0000:c0:00.0", "8.0 GT/s PCIe"),
            ("0000:c1:00.0", "16.0 GT/s PCIe"),
            ("0001:c0:00.0", "16 GT/s"),
        ] {
            folder.push(address);
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join("current_link_speed"), speed).unwrap();
            std::fs::write(folder.join("current_link_width"), "16\n").unwrap();
            std::os::unix::fs::symlink(&folder, devices.join(address)).unwrap();
        }
        assert_eq!(describe(&devices, "c1:00.0").as_deref(), Some("Gen3 x16"));
        assert_eq!(describe(&devices, "0000:00:01.0"), None);
        assert_eq!(describe(&devices, "c0:00.0"), None, "two domains have this address");
    }
}
