//! The texts whose digests name what is in a store.
//!
//! A change to any of these texts renames the builds of every user, who then waits for all of them
//! to be built again. So they are written out here, and do not follow the names of Rust's types.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use crate::host::{Word, WordPart};
use crate::modules::ModuleList;
use crate::site::{MpiKind, MpiSettings, Toolchain};

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

fn optional(item: Option<String>) -> String {
    item.map_or("None".into(), |item| format!("Some({item})"))
}

fn word(word: &Word) -> String {
    let parts = word.parts().iter().map(|part| match part {
        WordPart::Text(text) => format!("Text({text:?})"),
        WordPart::Variable { name, default } => {
            format!("Variable {{ name: {name:?}, default: {default:?} }}")
        }
    });
    format!("Word({})", list(parts))
}

fn mpi_kind(kind: MpiKind) -> String {
    String::from(match kind {
        MpiKind::OpenMpi => "OpenMpi",
        MpiKind::Mpich => "Mpich",
        MpiKind::CrayMpich => "CrayMpich",
        MpiKind::IntelMpi => "IntelMpi",
        MpiKind::None => "None",
    })
}

/// A toolchain, with the flags and the libraries that it gives each language.
pub fn toolchain(toolchain: &Toolchain, flags: &[Vec<Word>], libraries: &[Vec<Word>]) -> String {
    let [flags, libraries] =
        [flags, libraries].map(|each| list(each.iter().map(|words| list(words.iter().map(word)))));
    format!("({:?}, {:?}, {flags}, {libraries})", toolchain.backend.as_str(), toolchain.env)
}

pub fn modules(ModuleList { reset, inherited, names, .. }: &ModuleList) -> String {
    format!("Plan {{ reset: {reset:?}, inherited: {inherited:?}, names: {names:?} }}")
}

/// The search for an MPI of the given `kind`, with the modules `loaded`.
pub fn mpi_search(toolchain: &Toolchain, kind: Option<MpiKind>, loaded: Option<&str>) -> String {
    let declared = toolchain.mpi.as_ref().map(|mpi| {
        let MpiSettings { kind, cc, cxx, fc, cflags, libs, env, gpu_library, pmi } = mpi;
        format!(
            "Mpi {{ kind: {}, cc: {cc:?}, cxx: {cxx:?}, fc: {fc:?}, cflags: {cflags:?}, libs: {libs:?}, \
             env: {env:?}, gpu_library: {gpu_library:?}, pmi: {pmi:?} }}",
            mpi_kind(*kind)
        )
    });
    let (declared, kind) = (optional(declared), optional(kind.map(mpi_kind)));
    format!("({declared}, {:?}, {kind}, {loaded:?})", toolchain.cc)
}

/// The size and the time of a compiler's file.
pub fn compiler_file(file: Option<Metadata>) -> String {
    optional(file.map(|file| {
        let (size, seconds, nanoseconds) = (file.len(), file.mtime(), file.mtime_nsec());
        format!("({size}, Some(SystemTime {{ tv_sec: {seconds}, tv_nsec: {nanoseconds} }}))")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_texts_are_those_of_the_first_release() {
        let written = "name = 'gnu'\nbackend = 'cuda'\nmodules = []\nmodule_reset = 'purge'\nneeds = []\n\
                       cc = 'cc'\nenv = { A = 'é\"$B' }\nprovides = {}\nmpi = { kind = 'cray-mpich', libs = '-lm' }";
        let gnu: Toolchain = toml::from_str(written).unwrap();
        let flags = [vec![Word::parse("-I${X:-a}\t$Y"), Word::literal("-g")], Vec::new()];
        let plan = ModuleList {
            reset: Some("purge"),
            names: vec!["gcc/13".into()],
            ..ModuleList::default()
        };
        let file = tempfile::tempfile().unwrap();
        file.set_modified(std::time::UNIX_EPOCH + std::time::Duration::new(5, 6)).unwrap();
        let texts = [
            toolchain(&gnu, &flags, &[Vec::new()]),
            modules(&plan),
            mpi_search(&gnu, Some(MpiKind::OpenMpi), None),
            compiler_file(file.metadata().ok()),
        ];
        let released = [
            r#"("cuda", {"A": "é\"$B"}, [[Word([Text("-I"), Variable { name: "X", default: Some("a") }, Text("\t"), Variable { name: "Y", default: None }]), Word([Text("-g")])], []], [[]])"#,
            r#"Plan { reset: Some("purge"), inherited: [], names: ["gcc/13"] }"#,
            r#"(Some(Mpi { kind: CrayMpich, cc: None, cxx: None, fc: None, cflags: [], libs: ["-lm"], env: {}, gpu_library: None, pmi: None }), Some("cc"), Some(OpenMpi), None)"#,
            "Some((0, Some(SystemTime { tv_sec: 5, tv_nsec: 6 })))",
        ];
        assert_eq!(texts, released);
    }
}
