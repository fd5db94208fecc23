//! What a builder has read beside the frozen source folders, and a later build would need too.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::fetch::{LockFile, Origin};
use super::outside::{self, OutsideInputs};
use super::software::module_list;
use super::tree::Tree;
use super::{Builder, Installed, Requirements, Software, manifest, read_stored};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::stand_in;

impl Installed {
    /// The names, from the top of its source, of the files that its build read. Returns `None` if the
    /// build was not traced.
    pub fn files_read(&self) -> Option<Vec<String>> {
        let trace = Tree { folder: self.stamp.0.parent()?.to_owned() }.notes()?.trace?;
        let names = trace.read_paths().filter_map(|path| Some(path.split_once('/')?.1.to_owned()));
        Some(names.collect())
    }

    /// What its build has read outside its source and the store.
    pub fn read_outside(&self) -> Option<OutsideInputs> {
        let in_tree = self.stamp.0.with_file_name(outside::FILE);
        let in_prefix = self.prefix.join(manifest::OWN).join(outside::FILE);
        let file = if self.frozen.is_some() { in_tree } else { in_prefix };
        (!self.is_external).then(|| read_stored(&file))?
    }
}

impl Builder<'_> {
    /// The lock file, the Python environment's files, and each source that is pinned but lies on this
    /// machine. Some may be absent, or folders.
    pub fn files_behind(&self, software: &Software) -> BTreeSet<PathBuf> {
        let local = software.packages.iter().filter_map(|package| {
            match package.node.origin(&self.context).ok_or_log()? {
                Origin::Fixed(remote) => Some(remote?.local_path()?.to_owned()),
                Origin::Prefix(_) => Some(package.prefix.clone()),
                Origin::Folder => None,
            }
        });
        let of_python = software.python.iter().flat_map(|python| python.files.iter().cloned());
        local.chain(of_python).chain([LockFile::path(&self.context.recipe.root)]).collect()
    }

    /// Each source folder that the recipe reaches through a link: that path, and the real one.
    pub fn linked_sources(&self, software: &Software) -> Vec<(PathBuf, PathBuf)> {
        let linked = software.packages.iter().filter_map(|package| {
            let real = &package.frozen.as_ref()?.source.snapshot.root;
            let named = stand_in::plain(&package.node.folder(&self.context).ok_or_log()?);
            (named != *real && named.exists()).then(|| (named, real.clone()))
        });
        linked.collect()
    }

    /// Fails if the modules that are `required` cannot be loaded. Nothing is built.
    pub fn try_modules(&mut self, required: &Requirements) -> Result<()> {
        let (needs, Requirements { target, modules, .. }) = (self.needs_of(required)?, required);
        let list = module_list(&target.toolchain, &needs.provided, &needs.packages, modules);
        self.prober.load(&list, &target.view.document).map(drop)
    }
}
