//! What the loader reads of a 64-bit little-endian ELF file, and where its sections lie.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use object::LittleEndian as LE;
use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64};
use object::pod::Pod;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};

use super::Loader;
use super::span::{FileReader, FileSpan};
use crate::diagnostic::{Error, Result};

pub const MAGIC: &[u8] = b"\x7fELF";
/// The start of an ELF file that sortie can read: the magic, then 64-bit and little-endian.
pub const READABLE: &[u8] = b"\x7fELF\x02\x01";
/// A limit on needed libraries, symbol versions and notes. Real files have at most a few hundred.
const MOST_ENTRIES: u64 = 4096;
/// A limit on a library's or version's name, since thousands of entries could share one long text.
const LONGEST_NAME: u64 = 4096;

/// An ELF file whose header has been read.
pub struct Elf<'a> {
    file: FileSpan<'a>,
    header: FileHeader64<LE>,
}

/// What a file asks of the loader, and offers to other files.
#[derive(Debug, Default)]
pub struct LinkInfo {
    pub interpreter: Option<String>,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    pub rpath: Option<String>,
    pub runpath: Option<String>,
    /// Whether the file was linked with `-z nodefaultlib`.
    pub skips_system_folders: bool,
    /// Whether the file was linked as a program, even a position-independent one.
    pub is_program: bool,
    /// Pairs of a library and a symbol version of it.
    pub versions_needed: Vec<(String, String)>,
    pub versions_defined: BTreeSet<String>,
    /// N of x86-64-vN, where the file states it.
    pub cpu_level: Option<u8>,
}

impl Loader<'_> {
    /// Whether `path` is a compiled program without source lines, in itself or in a file beside it.
    pub fn lacks_debug_info(&self, path: &Path) -> bool {
        let mut has_lines = false;
        let read = FileReader::open(&self.absolute(path)).and_then(|file| {
            Elf::new(file.whole())?.sections(|name, _| {
                has_lines |= matches!(name, ".debug_line" | ".zdebug_line" | ".gnu_debuglink");
            })
        });
        read.is_ok() && !has_lines
    }
}

impl<'a> Elf<'a> {
    pub fn new(file: FileSpan<'a>) -> Result<Self> {
        if file.head(READABLE.len() as u64)? != READABLE {
            return Err(Error::new("it has no ELF header"));
        }
        Ok(Self { file, header: record(file, 0)? })
    }

    /// The CPU architecture, as `uname -m` spells it.
    pub fn machine(&self) -> String {
        match self.header.e_machine(LE) {
            elf::EM_X86_64 => "x86_64".into(),
            elf::EM_AARCH64 => "aarch64".into(),
            elf::EM_PPC64 => "ppc64le".into(),
            elf::EM_RISCV => "riscv64".into(),
            other => format!("ELF machine {}", other.0),
        }
    }

    pub fn is_object_file(&self) -> bool {
        self.header.e_type(LE) == elf::ET_REL
    }

    pub fn is_core_dump(&self) -> bool {
        self.header.e_type(LE) == elf::ET_CORE
    }

    /// Hands each section that has contents to `visit`, with its name. Returns whether the file
    /// lists its sections at all.
    pub fn sections(&self, mut visit: impl FnMut(&str, FileSpan<'a>)) -> Result<bool> {
        if self.header.e_shoff(LE) == 0 {
            return Ok(false);
        }
        let table = self.file.after(self.header.e_shoff(LE))?;
        // Values too large for the file header are kept in the first section header.
        let first: SectionHeader64<LE> = record(table, 0)?;
        let count = match self.header.e_shnum(LE) {
            0 => first.sh_size(LE),
            count => count.into(),
        };
        let names = match self.header.e_shstrndx(LE) {
            elf::SHN_XINDEX => first.sh_link(LE).into(),
            index => index.0.into(),
        };
        let names: SectionHeader64<LE> = record(table, names)?;
        let names = self.file.part(names.sh_offset(LE), names.sh_size(LE))?;
        for index in 1..count {
            let section: SectionHeader64<LE> = record(table, index)?;
            if let Some((offset, length)) = section.file_range(LE)
                && length > 0
            {
                visit(&names.text(section.sh_name(LE).into())?, self.file.part(offset, length)?);
            }
        }
        Ok(true)
    }

    /// Reads the segments, as the loader does, because the sections may have been stripped.
    pub fn linkage(&self) -> Result<LinkInfo> {
        let table = self.file.after(self.header.e_phoff(LE))?;
        let segments = (0..self.header.e_phnum(LE).into())
            .map(|index| record(table, index))
            .collect::<Result<Vec<ProgramHeader64<LE>>>>()?;
        let is_program = self.header.e_type(LE) == elf::ET_EXEC;
        let mut linkage = LinkInfo { is_program, ..LinkInfo::default() };
        let mut kinds = BTreeSet::new();
        for segment in segments.iter().filter(|segment| segment.p_filesz(LE) > 0) {
            let contents = self.file.part(segment.p_offset(LE), segment.p_filesz(LE))?;
            match segment.p_type(LE) {
                // A valid file has one segment of each of these kinds, so repeats are ignored.
                kind if !kinds.insert(kind.0) => {}
                elf::PT_INTERP => linkage.interpreter = Some(contents.text(0)?),
                elf::PT_DYNAMIC => self.read_dynamic(contents, &segments, &mut linkage)?,
                elf::PT_GNU_PROPERTY if self.header.e_machine(LE) == elf::EM_X86_64 => {
                    linkage.cpu_level = cpu_level(contents);
                }
                _ => {}
            }
        }
        linkage.is_program |= linkage.interpreter.is_some() && linkage.soname.is_none();
        Ok(linkage)
    }

    fn read_dynamic(
        &self,
        table: FileSpan,
        segments: &[ProgramHeader64<LE>],
        linkage: &mut LinkInfo,
    ) -> Result<()> {
        let mut needed = Vec::new();
        let mut values = BTreeMap::new();
        for index in 0..(table.length / size_of::<Dyn64<LE>>() as u64).min(MOST_ENTRIES) {
            let entry: Dyn64<LE> = record(table, index)?;
            match entry.d_tag(LE) {
                elf::DT_NULL => break,
                elf::DT_NEEDED => needed.push(entry.d_val(LE)),
                tag => drop(values.insert(tag.0, entry.d_val(LE))),
            }
        }
        let value = |tag: elf::DynamicTag| values.get(&tag.0).copied();
        let place = |tag| value(tag).map(|address| self.at_address(address, segments)).transpose();
        let Some(strings) = place(elf::DT_STRTAB)? else { return Ok(()) };
        let text = |tag| value(tag).map(|offset| strings.text(offset)).transpose();
        let name = |at: u64| {
            let rest = strings.after(at)?;
            rest.part(0, rest.length.min(LONGEST_NAME))?.text(0)
        };
        linkage.needed = needed.into_iter().map(name).collect::<Result<_>>()?;
        linkage.soname = text(elf::DT_SONAME)?;
        linkage.runpath = text(elf::DT_RUNPATH)?;
        linkage.rpath = text(elf::DT_RPATH)?.filter(|_| linkage.runpath.is_none());
        let flags = value(elf::DT_FLAGS_1).unwrap_or(0);
        linkage.skips_system_folders = flags & elf::DF_1_NODEFLIB.0 != 0;
        linkage.is_program |= flags & elf::DF_1_PIE.0 != 0;
        if let Some(first) = place(elf::DT_VERNEED)? {
            for (library, version) in versions_needed(first)? {
                linkage.versions_needed.push((name(library)?, name(version)?));
            }
        }
        if let Some(first) = place(elf::DT_VERDEF)? {
            for version in versions_defined(first)? {
                linkage.versions_defined.insert(name(version)?);
            }
        }
        Ok(())
    }

    fn at_address(&self, address: u64, segments: &[ProgramHeader64<LE>]) -> Result<FileSpan<'a>> {
        for segment in segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD) {
            let inside = address.wrapping_sub(segment.p_vaddr(LE));
            if inside < segment.p_filesz(LE) {
                return self.file.part(segment.p_offset(LE), segment.p_filesz(LE))?.after(inside);
            }
        }
        Err(Error::new("its dynamic section points outside it"))
    }
}

fn record<T: Pod>(table: FileSpan, index: u64) -> Result<T> {
    let size = size_of::<T>() as u64;
    let bytes = table.part(index.saturating_mul(size), size)?.head(size)?;
    let (record, _) =
        object::from_bytes(&bytes).map_err(|()| Error::new("a header is cut short"))?;
    Ok(*record)
}

/// Reads a linked list, in which each record gives the distance to the next.
fn chain<'a, T: Pod>(
    mut at: FileSpan<'a>,
    next: impl Fn(&T) -> u32,
) -> Result<Vec<(FileSpan<'a>, T)>> {
    let mut records = Vec::new();
    while (records.len() as u64) < MOST_ENTRIES {
        let entry = record(at, 0)?;
        records.push((at, entry));
        match next(&entry) {
            0 => return Ok(records),
            step => at = at.after(step.into())?,
        }
    }
    Err(Error::new("a list of symbol versions in it has no end"))
}

/// Returns the offsets of each library's and version's name. Weak versions are optional, so are skipped.
fn versions_needed(first: FileSpan) -> Result<Vec<(u64, u64)>> {
    let mut names = Vec::new();
    for (at, library) in chain(first, |need: &elf::Verneed<LE>| need.vn_next.get(LE))? {
        let first = at.after(library.vn_aux.get(LE).into())?;
        for (_, version) in chain(first, |need: &elf::Vernaux<LE>| need.vna_next.get(LE))? {
            if version.vna_flags.get(LE).0 & elf::VER_FLG_WEAK.0 == 0 {
                names.push((library.vn_file.get(LE).into(), version.vna_name.get(LE).into()));
            }
        }
        if names.len() as u64 > MOST_ENTRIES {
            return Err(error!("it needs more than {MOST_ENTRIES} symbol versions"));
        }
    }
    Ok(names)
}

fn versions_defined(first: FileSpan) -> Result<Vec<u64>> {
    let versions = chain(first, |version: &elf::Verdef<LE>| version.vd_next.get(LE))?;
    versions.iter().map(|(at, version)| at.u32(version.vd_aux.get(LE).into())).collect()
}

/// The note holds a 16-byte header, then properties: a type, a size, and data padded to 8 bytes.
fn cpu_level(note: FileSpan) -> Option<u8> {
    let mut property = note.after(16).ok()?;
    for _ in 0..MOST_ENTRIES {
        if property.u32(0).ok()? == u64::from(elf::GNU_PROPERTY_X86_ISA_1_NEEDED.0) {
            // Bit 0 is the baseline, and each further bit one level.
            return (property.u32(8).ok()? & 0b1110).checked_ilog2().map(|bit| bit as u8 + 1);
        }
        property = property.after(8 + property.u32(4).ok()?.next_multiple_of(8)).ok()?;
    }
    None
}
