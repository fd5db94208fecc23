//! The GPU code that compilers embed in ELF sections. Only headers are read.

use std::collections::BTreeSet;
use std::io::Read;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder, errors::FrameDecoderError};

use super::target::{CodeKind, GpuTarget};
use super::{elf::Elf, span::FileSpan};
use crate::diagnostic::{Error, Result};

const FATBIN: &[u8] = &0xBA55_ED50_u32.to_le_bytes();
const BUNDLE: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const COMPRESSED_BUNDLE: &[u8] = b"CCOB";
const OFFLOAD_BINARY: &[u8] = b"\x10\xff\x10\xad";
/// A bundle's list of targets comes first, and takes about 60 bytes for each.
const BUNDLE_LIST: u64 = 16 << 10;
const MOST_TARGETS: usize = 1024;

/// The GPU code of one file.
#[derive(Debug, Clone, Default)]
pub struct DeviceCode {
    pub targets: BTreeSet<GpuTarget>,
    /// The targets that have kernels.
    pub runnable: BTreeSet<GpuTarget>,
    /// The distinct sets of targets among its source files, leaving out files without a kernel.
    pub units: BTreeSet<BTreeSet<GpuTarget>>,
    /// Descriptions of code that the file holds, or may hold, and that could not be read.
    pub unread: BTreeSet<String>,
    /// The reading stops at the first kernel that runs on this GPU.
    sought: Option<GpuTarget>,
}

impl DeviceCode {
    /// For the sole question whether a file has code for `gpu`.
    pub fn seeking(gpu: GpuTarget) -> Self {
        Self { sought: Some(gpu), ..Self::default() }
    }

    pub fn has_sought(&self) -> bool {
        self.sought.as_ref().is_some_and(|gpu| self.runnable.iter().any(|own| own.runs_on(gpu)))
    }

    pub fn read(&mut self, elf: &Elf) {
        let mut relocatable = Self::default();
        let listed = elf.sections(|name, section| {
            let read = match name {
                ".nv_fatbin" => self.read_all(section, &[FATBIN], Self::fatbin),
                "__nv_relfatbin" => relocatable.read_all(section, &[FATBIN], Self::fatbin),
                ".hip_fatbin" => self.read_all(section, &[BUNDLE, COMPRESSED_BUNDLE], Self::bundle),
                ".llvm.offloading" => {
                    self.read_all(section, &[OFFLOAD_BINARY], Self::offload_binary)
                }
                _ => return self.bundle_section(name),
            };
            if let Err(error) = read {
                self.skip(format!("section {name} is damaged: {}", error.message()));
            }
        });
        // Where the linked code does not fit a GPU, the driver links the relocatable code anew.
        if !relocatable.units.is_empty() {
            self.units = relocatable.units;
        }
        self.targets.extend(relocatable.targets);
        self.runnable.extend(relocatable.runnable);
        self.unread.extend(relocatable.unread);
        match listed {
            Ok(true) => {}
            Ok(false) => self.skip("it has no section table, by which GPU code is found"),
            Err(error) => self.skip(format!("its section table is damaged: {}", error.message())),
        }
    }

    fn skip(&mut self, what: impl Into<String>) {
        if self.unread.len() < MOST_TARGETS {
            self.unread.insert(what.into());
        }
    }

    fn add(&mut self, unit: BTreeSet<GpuTarget>, has_kernels: bool) -> Result<()> {
        self.targets.extend(unit.iter().cloned());
        if has_kernels && !unit.is_empty() {
            self.runnable.extend(unit.iter().cloned());
            self.units.insert(unit);
        }
        match self.targets.len().max(self.units.len()) > MOST_TARGETS {
            true => Err(error!("it names more than {MOST_TARGETS} targets")),
            false => Ok(()),
        }
    }

    /// A section is a padded run of containers, one for each source file. `read` returns the
    /// length of one.
    fn read_all(
        &mut self,
        section: FileSpan,
        marks: &[&[u8]],
        read: fn(&mut Self, FileSpan) -> Result<u64>,
    ) -> Result<()> {
        let mut next = section.seek(marks)?;
        if next.is_none() {
            return Err(Error::new("it holds nothing in a known format"));
        }
        while let Some(container) = next.filter(|_| !self.has_sought()) {
            next = container.after(read(self, container)?.max(1))?.seek(marks)?;
        }
        Ok(())
    }

    /// Reads NVIDIA's container. Its layout is not published; the tests compare with `cuobjdump`.
    fn fatbin(&mut self, container: FileSpan) -> Result<u64> {
        const PTX: u16 = 1;
        const MACHINE_CODE: u16 = 2;
        const SMALLEST_HEADER: u64 = 48;
        let header = u64::from(container.u16(6)?);
        let all = container.part(header, container.u64(8)?)?;
        let mut unit = BTreeSet::new();
        let (mut entry, mut has_kernels) = (all, false);
        while entry.length > 0 && unit.len() <= MOST_TARGETS {
            let (size, flags) = (entry.u32(4)?, entry.u64(40)?);
            if size < SMALLEST_HEADER {
                return Err(Error::new("an entry has no header"));
            }
            let suffix = match (flags & 0x10_0000 != 0, flags & 0x20_0000 != 0) {
                (true, _) => "a",
                (_, true) => "f",
                _ => "",
            };
            let arch = format!("sm_{}{suffix}", entry.u32(28)?);
            let next = entry.after(size)?.after(entry.u64(8)?)?;
            has_kernels =
                has_kernels || !is_empty_cubin(entry.after(size)?.part(0, entry.u64(8)?)?);
            match entry.u16(0)? {
                MACHINE_CODE => drop(unit.insert(GpuTarget::new(&arch, CodeKind::Native))),
                PTX => {
                    let ptx_version = Some(format!("{}.{}", entry.u16(26)?, entry.u16(24)?));
                    unit.insert(GpuTarget { ptx_version, ..GpuTarget::new(&arch, CodeKind::Ptx) });
                }
                _ => self.skip(format!("it holds intermediate code for {arch}, yet to be linked")),
            }
            entry = next;
        }
        self.add(unit, has_kernels)?;
        Ok(header + all.length)
    }

    /// Reads Clang's offload bundle, plain or compressed.
    fn bundle(&mut self, container: FileSpan) -> Result<u64> {
        if container.bytes::<4>(0)? != COMPRESSED_BUNDLE {
            return self.bundle_list(&container.head(BUNDLE_LIST)?);
        }
        let (header, length) = match container.u16(4)? {
            1 => (20, None),
            2 => (24, Some(container.u32(8)?)),
            3 => (32, Some(container.u64(8)?)),
            version => return Err(error!("bundles of version {version} are unknown")),
        };
        let packed = container.part(0, length.unwrap_or(container.length))?.after(header)?;
        let mut list = Vec::new();
        if container.u16(6)? == 0 {
            flate2::read::ZlibDecoder::new(packed).take(BUNDLE_LIST).read_to_end(&mut list)?;
        } else {
            list = zstd_start(packed).map_err(|error| Error::new(error.to_string()))?;
        }
        self.bundle_list(&list)?;
        // Version 1 gives no length, so the search for the next bundle starts inside this one.
        Ok(length.unwrap_or(header))
    }

    /// Returns where the last of the listed code ends.
    fn bundle_list(&mut self, list: &[u8]) -> Result<u64> {
        let (names, end) =
            bundle_entries(list).ok_or_else(|| Error::new("a list of targets is cut short"))?;
        let mut unit = BTreeSet::new();
        for name in names.iter().filter(|name| !name.starts_with("host-")) {
            match name.find("-gfx").or_else(|| name.find("-sm_")) {
                Some(dash) => unit.extend([GpuTarget::new(&name[dash + 1..], CodeKind::Native)]),
                None => self.skip(format!("it holds code for `{name}`, which names no one GPU")),
            }
        }
        self.add(unit, true)?;
        Ok(end)
    }

    /// SYCL programs and relocatable HIP objects have a section for each target.
    fn bundle_section(&mut self, name: &str) {
        if let Some(target) = name.as_bytes().strip_prefix(BUNDLE)
            && !target.starts_with(b"host-")
        {
            let target = String::from_utf8_lossy(target);
            self.skip(format!("it holds code for `{target}` in a form that is not read"));
        }
    }

    /// Reads LLVM's container for OpenMP offloading: one image, and a map of texts that describes it.
    fn offload_binary(&mut self, container: FileSpan) -> Result<u64> {
        const BITCODE: u16 = 2;
        const PTX: u16 = 5;
        let binary = container.part(0, container.u64(8)?)?;
        if binary.u32(4)? != 1 {
            self.skip("it holds offloaded code in a newer format");
            return Ok(binary.length);
        }
        let entry = binary.after(binary.u64(16)?)?;
        let texts = binary.after(entry.u64(8)?)?;
        let mut arch = String::new();
        for pair in (0..entry.u64(16)?.min(64)).map(|index| index * 16) {
            if binary.text(texts.u64(pair)?)? == "arch" {
                arch = binary.text(texts.u64(pair + 8)?)?;
            }
        }
        let target = match entry.u16(0)? {
            PTX => GpuTarget::new(&arch, CodeKind::Ptx),
            _ => GpuTarget::new(&arch, CodeKind::Native),
        };
        if entry.u16(0)? == BITCODE || target.backend().is_none() {
            self.skip(format!("it holds offloaded code for `{arch}` that is compiled later"));
        } else {
            // Each target has a container of its own, so these say nothing about source files.
            self.runnable.insert(target.clone());
            self.add([target].into(), false)?;
        }
        Ok(binary.length)
    }
}

/// nvcc's link step adds a cubin without code, for its default GPU unless it is told another.
fn is_empty_cubin(payload: FileSpan) -> bool {
    const LARGEST: u64 = 16 << 10;
    let mut has_code = false;
    let note_code = |name: &str, _| has_code |= name.starts_with(".text");
    payload.length <= LARGEST
        && Elf::new(payload).and_then(|cubin| cubin.sections(note_code)).is_ok()
        && !has_code
}

fn bundle_entries(list: &[u8]) -> Option<(Vec<String>, u64)> {
    fn number(rest: &mut &[u8]) -> Option<u64> {
        Some(u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?))
    }
    let mut rest = list.strip_prefix(BUNDLE)?;
    let (mut names, mut end) = (Vec::new(), BUNDLE.len() as u64);
    for _ in 0..number(&mut rest)? {
        end = end.max(number(&mut rest)?.checked_add(number(&mut rest)?)?);
        let length = number(&mut rest)?.try_into().ok()?;
        names.push(String::from_utf8_lossy(rest.split_off(..length)?).into_owned());
    }
    Some((names, end))
}

/// Decodes the start of a zstd frame. The decoder holds its whole window back until the frame ends, and
/// clang makes the window as large as the bundle; so the frame is ended early, with an empty last block
/// and room for a checksum.
fn zstd_start(mut packed: FileSpan) -> Result<Vec<u8>, FrameDecoderError> {
    const END: &[u8] = &[1, 0, 0, 0, 0, 0, 0];
    let mut decoder = FrameDecoder::new();
    decoder.set_max_window_size(u64::MAX);
    decoder.init(&mut packed)?;
    let enough = BlockDecodingStrategy::UptoBytes(BUNDLE_LIST as usize);
    if !decoder.decode_blocks(&mut packed, enough)? {
        decoder.decode_blocks(END, BlockDecodingStrategy::All)?;
    }
    Ok(decoder.collect().unwrap_or_default())
}
