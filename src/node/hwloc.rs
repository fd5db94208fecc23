//! Reads the XML that `lstopo` writes, in the formats of hwloc 1, 2 and 3.

use std::path::Path;

use roxmltree::{Document, Node, ParsingOptions};

use super::pci::{self, PciId};
use super::{CpuSet, Gpu, Nic, NumaDomain, Topology, Vendor};
use crate::diagnostic::{Error, Location, Result};
use crate::host::{Sorting, files};

/// The largest real files have a few hundred kilobytes and twenty levels.
const MOST_BYTES: u64 = 16 << 20;
const MOST_LEVELS: usize = 64;
const MOST_ELEMENTS: usize = 100_000;
pub const MOST_DEVICES: usize = 1024;

/// The prefixes of the runtimes' device names, each followed by a number that gives the GPU's order.
const RUNTIMES: [(&str, Vendor); 4] = [
    ("nvml", Vendor::Nvidia),
    ("cuda", Vendor::Nvidia),
    ("rsmi", Vendor::Amd),
    ("ze", Vendor::Intel),
];

pub fn read(path: &Path) -> Result<Topology> {
    let text = files::read_text(path, MOST_BYTES)?;
    XmlFile { file: &path.to_string_lossy(), text: &text }.topology()
}

struct XmlFile<'a> {
    file: &'a str,
    text: &'a str,
}

impl XmlFile<'_> {
    fn topology(&self) -> Result<Topology> {
        let document = self.document()?;
        let root = document.root_element();
        let machine = objects(root).next().filter(|_| root.has_tag_name("topology"));
        let machine = machine.ok_or_else(|| self.error(root.range().start, "no hwloc topology"))?;
        let cpus = self.cpus(machine, "cpuset")?.unwrap_or_default();
        if cpus.is_empty() {
            return Err(self.error(machine.range().start, "the machine has no CPUs"));
        }
        let allowed = self.cpus(machine, "allowed_cpuset")?.unwrap_or(cpus.clone());
        let mut topology = Topology { reserved: cpus.difference(&allowed), ..Topology::default() };
        let mut last_level = 0;
        for object in objects(root) {
            let Some(own) = self.cpus(object, "cpuset")? else { continue };
            let own = own.intersection(&cpus);
            match kind(object) {
                "Core" => topology.cores.push(own),
                "Package" | "Socket" => topology.sockets.push(own),
                "NUMANode" => {
                    let id = number(object, "os_index").unwrap_or(0);
                    topology.numa.push(NumaDomain { id, cpus: own });
                }
                // The attribute `depth` is the cache's level, in every version of hwloc.
                kind if kind.ends_with("Cache") && kind != "MemCache" => {
                    let level = number(object, "depth").unwrap_or(0);
                    if level > last_level {
                        last_level = level;
                        topology.caches.clear();
                    }
                    if level == last_level && (2..=3).contains(&level) {
                        topology.caches.push(own);
                    }
                }
                _ => {}
            }
        }
        let in_no_core = cpus.difference(&topology.cpus());
        topology.cores.extend(in_no_core.iter().map(|cpu| CpuSet::from_iter([cpu])));
        topology.gpus = self.gpus(root)?;
        topology.nics = self.nics(root)?;
        self.check_count(topology.numa.len(), machine)?;
        Ok(topology.normalized())
    }

    fn check_count(&self, devices: usize, object: Node) -> Result<()> {
        if devices > MOST_DEVICES {
            let problem = format!("more than {MOST_DEVICES} GPUs, NICs or NUMA domains");
            return Err(self.error(object.range().start, &problem));
        }
        Ok(())
    }

    fn document(&self) -> Result<Document<'_>> {
        self.check_limits()?;
        let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
        Document::parse_with_options(self.text, options).map_err(|error| {
            use roxmltree::Error::{UnclosedRootNode, UnexpectedEndOfStream};
            if matches!(error, UnclosedRootNode | UnexpectedEndOfStream) {
                return self.error(self.text.trim_end().len(), "the file is cut short");
            }
            let place = error.pos();
            let lines = self.text.split_inclusive('\n').take(place.row as usize - 1);
            let line_start: usize = lines.map(str::len).sum();
            self.error(line_start + place.col as usize - 1, &error.to_string())
        })
    }

    /// The parser recurses, so depth is measured before it starts.
    fn check_limits(&self) -> Result<()> {
        if let Some(offset) = self.text.find("<!ENTITY") {
            return Err(self.error(offset, "hwloc declares no entities"));
        }
        let (mut depth, mut elements) = (0usize, 0);
        let mut offset = 0;
        while let Some(found) = self.text[offset..].find('<') {
            offset += found;
            let rest = &self.text[offset..];
            let skipped = [("<!--", "-->"), ("<![CDATA[", "]]>"), ("<?", "?>"), ("<!", ">")];
            let length = match skipped.iter().find(|(opening, _)| rest.starts_with(opening)) {
                Some((_, closing)) => rest.find(closing),
                None => tag_length(rest).inspect(|&length| match &rest[..length] {
                    tag if tag.starts_with("</") => depth = depth.saturating_sub(1),
                    tag if tag.ends_with('/') => {}
                    _ => depth += 1,
                }),
            };
            elements += usize::from(!rest.starts_with("</"));
            if elements > MOST_ELEMENTS {
                return Err(self.error(offset, &format!("more than {MOST_ELEMENTS} elements")));
            }
            if depth > MOST_LEVELS {
                return Err(self.error(offset, &format!("nested more than {MOST_LEVELS} deep")));
            }
            offset += length.unwrap_or(rest.len());
        }
        Ok(())
    }

    fn gpus(&self, root: Node) -> Result<Vec<Gpu>> {
        let mut found = Vec::new();
        for object in objects(root) {
            let address = object.attribute("pci_busid").filter(|_| kind(object) == "PCIDev");
            let by_class = address.and_then(|address| identity(object).gpu_vendor(address));
            let mut units = runtime_devices(object);
            if units.is_empty() {
                units.extend(by_class.map(|vendor| (None, vendor)));
            }
            for (number, vendor) in units {
                let (pci, near) = (address.map(str::to_ascii_lowercase), self.locality(object)?);
                found.push((number, Gpu { vendor: Some(vendor), pci, near, ..Gpu::default() }));
                self.check_count(found.len(), object)?;
            }
        }
        found.order_by(|(_, a), (_, b)| a.pci.cmp(&b.pci));
        // A file written inside a job numbers only that job's GPUs.
        if found.iter().all(|(number, _)| number.is_some()) {
            found.order_by_key(|(number, _)| *number);
        }
        Ok(pci::numbered_gpus(found.into_iter().map(|(_, gpu)| gpu).collect()))
    }

    fn nics(&self, root: Node) -> Result<Vec<Nic>> {
        let mut found = Vec::new();
        for object in objects(root).filter(|object| identity(*object).is_nic()) {
            // The RDMA device has type 3 until hwloc 2, and the bit 32 from hwloc 3.
            let is_rdma = |child: &Node| {
                number(*child, "osdev_type").is_some_and(|kind| kind == 3 || kind & 32 != 0)
            };
            let rdma = object.children().find(is_rdma);
            let named = rdma.into_iter().chain(object.children().filter(|c| kind(*c) == "OSDev"));
            let name = named.filter_map(|device| device.attribute("name")).next();
            let name = name.or(object.attribute("pci_busid")).unwrap_or_default().to_owned();
            let nic = Nic { name, near: self.locality(object)? };
            found.push((identity(object).nic_priority(rdma.is_some()), nic));
            self.check_count(found.len(), object)?;
        }
        Ok(pci::best_nics(found))
    }

    /// The CPUs of the closest object above a device that has any.
    fn locality(&self, device: Node) -> Result<CpuSet> {
        let found = device.ancestors().find_map(|above| self.cpus(above, "cpuset").transpose());
        Ok(found.transpose()?.unwrap_or_default())
    }

    fn cpus(&self, object: Node, name: &str) -> Result<Option<CpuSet>> {
        let Some(attribute) = object.attribute_node(name) else { return Ok(None) };
        // hwloc writes `0xf...f` for an endless run of set bits, which the machine's own set bounds.
        let mask = attribute.value().replace("0xf...f", "0xffffffff");
        let refuse = |error: Error| self.error(attribute.range().start, error.message());
        CpuSet::from_mask(&mask).map(Some).map_err(refuse)
    }

    fn error(&self, offset: usize, problem: &str) -> Error {
        error!("cannot read {} as hwloc XML: {problem}", self.file)
            .at(Location::in_source(self.file, self.text, offset..offset + 1))
            .hint("write the file on a compute node with `lstopo --of xml node.xml`")
    }
}

/// The numbers and vendor of the GPUs directly under `object`, by the runtime that lists the most.
/// A runtime's device lies under its PCI device, or anywhere if hwloc found none.
fn runtime_devices(object: Node) -> Vec<(Option<u32>, Vendor)> {
    let devices = || object.children().filter(|child| kind(*child) == "OSDev");
    let lists = RUNTIMES.map(|(prefix, vendor)| {
        let number = |child: Node| child.attribute("name")?.strip_prefix(prefix)?.parse().ok();
        Vec::from_iter(devices().filter_map(number).map(|number| (Some(number), vendor)))
    });
    lists.into_iter().rev().max_by_key(Vec::len).unwrap_or_default()
}

/// The bytes before the `>` that ends the tag at the start of `text`.
fn tag_length(text: &str) -> Option<usize> {
    let mut quote = None;
    text.bytes().position(|byte| {
        match quote {
            None if matches!(byte, b'"' | b'\'') => quote = Some(byte),
            Some(open) if open == byte => quote = None,
            _ => {}
        }
        quote.is_none() && byte == b'>'
    })
}

fn objects<'a, 'input>(root: Node<'a, 'input>) -> impl Iterator<Item = Node<'a, 'input>> {
    root.descendants().filter(|node| node.has_tag_name("object"))
}

fn kind<'a>(object: Node<'a, '_>) -> &'a str {
    object.attribute("type").unwrap_or_default()
}

fn number(object: Node, name: &str) -> Option<u32> {
    object.attribute(name)?.parse().ok()
}

/// Parses an attribute such as `pci_type="0302 [10de:1db8] ..."`.
fn identity(object: Node) -> PciId {
    let text = object.attribute("pci_type").unwrap_or_default();
    let fields = text.split([' ', '[', ':', ']']).filter(|field| !field.is_empty());
    let mut fields = fields.map(|field| u16::from_str_radix(field, 16).unwrap_or(0));
    let mut next = || fields.next().unwrap_or(0);
    PciId { class: next(), vendor: next(), device: next() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parsed(text: &str) -> Result<Topology> {
        XmlFile { file: "node.xml", text }.topology()
    }

    #[test]
    fn finds_partitions_and_skips_the_management_display() {
        let topology = parsed(
            "\u{feff}<topology version='2.0'>\r
            <object type='Machine' cpuset='0xf' allowed_cpuset='0xe'>
              <object type='Package' cpuset='0x5'>
                <object type='NUMANode' os_index='0' cpuset='0x5'/>
                <object type='NUMANode' os_index='7' cpuset='0x5'/>
                <object type='Core' cpuset='0x5'/>
                <object type='PCIDev' pci_busid='0000:01:00.0' pci_type='1200 [1002:74a0]'>
                  <object type='OSDev' name='rsmi1'/><object type='OSDev' name='rsmi2'/>
                </object>
                <object type='PCIDev' pci_busid='0000:02:00.0' pci_type='0300 [1002:515e]'/>
              </object>
              <object type='PCIDev' pci_busid='0000:03:00.0' pci_type='0300 [1a03:2000]'/>
              <object type='OSDev' name='rsmi0'/>
            </object></topology>",
        )
        .unwrap();
        let gpus = topology.gpus.iter().map(|gpu| (gpu.pci.as_deref(), gpu.near.to_string()));
        let partition = (Some("0000:01:00.0"), "0,2".to_owned());
        assert_eq!(gpus.collect::<Vec<_>>(), [(None, "0-3".into()), partition.clone(), partition]);
        assert_eq!(format!("{:?} {}", topology.cores, topology.reserved), "[{0,2}, {1}, {3}] 0");
        assert!(topology.numa[1].cpus.is_empty());
    }

    #[test]
    fn refuses_bad_files_with_the_place() {
        let deep = format!("<topology>\n{}", "<a b='/>'><!-- </a> -->".repeat(100_000));
        for (text, line, problem) in [
            ("<topology>\n<object>\n</topology>", 3, "expected"),
            ("<topology>\n<object type='Machine' cpuset='0x1'>\n", 2, "cut short"),
            ("<topology>\n\n<object cpuset='0xzz'/></topology>", 3, "not a CPU mask"),
            ("<html><object/></html>", 1, "no hwloc topology"),
            ("", 1, "root"),
            (&deep, 2, "nested"),
        ] {
            let error = parsed(text).unwrap_err();
            assert!(error.message().contains(problem), "{error}");
            assert_eq!(error.location().unwrap().line, line, "{error}");
        }
    }

    #[test]
    fn real_files_read_as_hwloc_reads_them() {
        let Some(cases) = crate::node::tests::outside_case("topologies") else { return };
        let expected = std::fs::read(cases.join("expected.json")).unwrap();
        let expected: serde_json::Map<String, Value> = serde_json::from_slice(&expected).unwrap();
        for (file, expected) in expected {
            let topology = read(&cases.join(&file)).unwrap();
            // Where the file lists no cores, each of the machine's CPUs stands for one.
            if expected["cores"] != 0 {
                assert_eq!(expected["cores"], topology.cores.len(), "{file}");
                assert_eq!(expected["pus"], topology.cpus().len(), "{file}");
            }
            let numa =
                topology.numa.iter().map(|domain| (domain.id.to_string(), json!(domain.cpus)));
            assert_eq!(expected["numa"], Value::Object(numa.collect()), "{file}");
            let mut gpus = topology.gpus.clone();
            gpus.sort_by_key(|gpu| gpu.pci.clone());
            let gpus: Vec<_> = gpus.iter().map(|gpu| json!([gpu.pci, gpu.near])).collect();
            let listed = expected["gpus"].as_array().unwrap().iter();
            assert_eq!(
                gpus,
                listed.map(|gpu| json!([gpu["pci"], gpu["cpus"]])).collect::<Vec<_>>()
            );
        }
    }
}
