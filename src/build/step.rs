//! One package in one configuration, and the commands that build it.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::commands::Commands;
use super::compilers::Compilers;
use super::fetch::Remote;
use super::inputs::BuildInputs;
use super::outside::Environments;
use super::plan::FinishedBuild;
use super::software::set_all;
use super::tree::Tree;
use super::{FrozenSource, Installed, PackageNode, Software};
use crate::diagnostic::Result;
use crate::recipe::System;

/// What a prefix is taken to hold before it is built.
const USUAL_FOLDERS: [&str; 3] = ["bin", "lib", "include"];

/// A package with all that it is built from and with.
pub struct BuildStep {
    pub node: Rc<PackageNode>,
    /// For a fixed source, this is `System::None` until the source has been fetched.
    pub system: System,
    pub source: StepSource,
    /// The top of the source, and the path in it where the build starts.
    pub root: PathBuf,
    pub subdir: PathBuf,
    pub software: Software,
    pub compilers: Compilers,
    pub inputs: BuildInputs,
    pub tree: Tree,
    /// Jobs may use the tree through `{build}`, so it is kept, and they may have written in it.
    pub jobs_use_tree: bool,
    /// The folder for what pip downloads.
    pub downloads: PathBuf,
    /// The key under which the history lists the build.
    pub key: String,
    /// The most compilers that may run at once.
    pub jobs: u32,
}

/// What a package is built from. Every source but a folder is called fixed, as it never changes.
pub enum StepSource {
    /// A folder that a person edits.
    Folder(Rc<FrozenSource>),
    /// A download with its commit or checksum, which a dry run may not know.
    Download(Remote, Option<String>),
    /// A script, a Spack spec or a Python environment, which need no source.
    Empty,
}

impl BuildStep {
    pub fn frozen(&self) -> Option<&Rc<FrozenSource>> {
        if let StepSource::Folder(frozen) = &self.source { Some(frozen) } else { None }
    }

    pub fn set_system(&mut self, system: System) {
        self.system = system;
        let source = self.root.join(&self.subdir);
        self.software.add_system_flags(&mut self.compilers, &self.node, system, &source);
    }

    /// Returns `None` where the modules cannot be loaded.
    pub fn environments(&self) -> Option<Environments<'_>> {
        let loaded = &self.software.loaded.as_ref()?.environment;
        Some(Environments { loaded, whole: self.software.environment()? })
    }

    /// The package as it is expected to be, once it is built into `prefix`.
    pub fn installed(&self, prefix: &Path) -> Installed {
        let top = self.frozen().map_or(self.root.clone(), |frozen| frozen.path());
        let work = self.tree.work();
        Installed {
            node: Rc::clone(&self.node),
            prefix: prefix.to_owned(),
            folders: USUAL_FOLDERS.map(String::from).to_vec(),
            source: self.subdir_of(&top),
            build_folder: if self.system == System::CMake { work } else { self.subdir_of(&work) },
            stamp: (self.tree.stamp(), "unbuilt".into()),
            built: false,
            is_external: false,
            frozen: self.frozen().cloned(),
        }
    }

    /// The package as `build` left it.
    pub fn installed_as(&self, build: FinishedBuild) -> Installed {
        let mut installed = Installed { folders: build.searched, ..self.installed(&build.prefix) };
        installed.stamp.1 = build.stamp.unwrap_or(installed.stamp.1);
        installed
    }

    fn subdir_of(&self, top: &Path) -> PathBuf {
        top.join(&self.subdir).components().collect()
    }

    /// The environment and the commands that build into `prefix`, as a dry run shows them.
    pub fn summary(&self, prefix: &Path) -> Result<String> {
        let commands = self.commands(prefix)?;
        Ok((commands.software.setup.summary() + &commands.steps()?).trim_end().to_owned())
    }

    /// The commands that build into `prefix`. They look for build files in the original source.
    pub fn commands<'a>(&'a self, prefix: &'a Path) -> Result<Commands<'a>> {
        let (node, installed) = (&*self.node, self.installed(prefix));
        let mut software = self.software.clone();
        let copy = self.subdir_of(&self.tree.copy(self.system));
        installed.describe_in(&mut software.placeholders);
        software.placeholders.set_path("source", &copy);
        set_all(&mut software.setup, &node.package.env, &software.placeholders, &node.document)?;
        Ok(Commands {
            node,
            system: self.system,
            software,
            compilers: &self.compilers,
            source: self.root.join(&self.subdir),
            copy,
            folder: installed.build_folder,
            prefix,
            downloads: &self.downloads,
            jobs: self.jobs,
        })
    }
}
