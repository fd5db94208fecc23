//! Packages that lie in folders of the user's. Each is installed from a copy, since a build
//! backend writes in the folder. Of one that is being edited, only the metadata and the scripts stay.

use std::path::{Path, PathBuf};

use super::definition::{Definition, Surroundings};
use crate::build::SourceFolders;
use crate::build::commands::{Pyproject, project_of};
use crate::diagnostic::Result;
use crate::host::{Digest, Readers, files, glob};
use crate::snapshot::{Purpose, SourceEntry, path_of};

pub(super) const PYPROJECT: &str = "pyproject.toml";
const SITE_PACKAGES: &str = "lib/python3*/site-packages";
/// A larger file is no part of a package's code, and its copy goes without it.
const LARGEST_COPIED: u64 = 64 << 20;
const LARGEST_HOOK: u64 = 4 << 20;

/// A package in a folder.
pub struct LocalPackage {
    /// There is no link in this path.
    pub folder: PathBuf,
    /// As a requirement writes them, such as `[dev]`.
    pub extras: String,
    /// Its name in `uv.lock`.
    pub name: Option<String>,
    /// Whether jobs import it from the frozen source. Otherwise it is installed as a whole.
    pub is_edited: bool,
}

pub(super) fn is_package(folder: &Path) -> bool {
    [PYPROJECT, "setup.py"].iter().any(|name| folder.join(name).is_file())
}

impl Definition {
    pub(super) fn add_local(
        &mut self,
        folder: &Path,
        extras: &str,
        is_editable: bool,
        name: Option<&str>,
        around: Surroundings,
    ) -> Result<()> {
        self.note_project(folder)?;
        self.readers = self.readers.and(Readers::of(folder));
        // The project itself changes with every edit, however it is listed.
        let is_edited = is_editable || around.root.starts_with(folder);
        self.note(&format!("{is_edited} {}", folder.join("src").is_dir()));
        let (folder, name) = (folder.to_owned(), name.map(str::to_owned));
        self.local.push(LocalPackage { folder, extras: extras.to_owned(), name, is_edited });
        Ok(())
    }

    /// Notes what decides the metadata of the project in `folder`. Returns whether its
    /// dependencies can be known without running its build backend.
    pub(super) fn note_project(&mut self, folder: &Path) -> Result<bool> {
        let (file, mut is_static) = (folder.join(PYPROJECT), false);
        if file.is_file() {
            let text = self.text_of(&file)?;
            let table: toml::Table =
                crate::host::Document::parse(&file.to_string_lossy(), &text)?.decode()?;
            let tool = |name| table.get("tool").and_then(|tools| tools.get(name));
            let tops = ["project", "dependency-groups", "build-system"].map(|key| table.get(key));
            let tools = ["uv", "setuptools", "hatch", "poetry", "pdm", "flit"].map(tool);
            for part in tops.into_iter().chain(tools) {
                self.note(&part.map(toml::Value::to_string).unwrap_or_default());
            }
            let dynamic = table.get("project").and_then(|it| it.get("dynamic")?.as_array());
            let is_dependencies = |it: &toml::Value| it.to_string().contains("dependencies");
            is_static = (table.contains_key("project") || !folder.join("setup.py").exists())
                && !dynamic.is_some_and(|keys| keys.iter().any(is_dependencies));
        }
        let lists = (!is_static).then_some("requirements*.txt");
        for pattern in ["setup.py", "setup.cfg"].into_iter().chain(lists) {
            for file in glob::matching_in(folder, Path::new(pattern)) {
                let text = self.text_of(&file)?;
                self.note(&text);
            }
        }
        Ok(is_static)
    }
}

impl LocalPackage {
    pub(super) fn entries(&self, sources: &SourceFolders) -> Result<Vec<(PathBuf, SourceEntry)>> {
        let listing = sources.list(&self.folder, Purpose::Jobs { allows_large: true })?;
        let is_product = |path: &Path| {
            path.starts_with("build")
                || path.iter().any(|it| it.as_encoded_bytes().ends_with(b".egg-info"))
        };
        let entries = listing.entries.into_iter().map(|(name, entry)| (path_of(&name), entry));
        let is_small =
            |entry: &SourceEntry| entry.file().is_none_or(|it| it.size <= LARGEST_COPIED);
        Ok(entries.filter(|(path, entry)| !is_product(path) && is_small(entry)).collect())
    }

    /// A digest of the files of a package that is installed as a whole.
    pub(super) fn contents(&self, sources: &SourceFolders) -> Result<String> {
        let mut digest = Digest::default();
        for (path, _) in self.entries(sources)?.iter().filter(|(_, it)| it.file().is_some()) {
            digest.add(path.as_os_str().as_encoded_bytes());
            digest.add(Digest::of_file(&self.folder.join(path))?);
        }
        Ok(digest.hex())
    }

    pub(super) fn copy_to(&self, copy: &Path, sources: &SourceFolders) -> Result<()> {
        fs_err::create_dir_all(copy)?;
        for (path, entry) in self.entries(sources)? {
            let to = copy.join(&path);
            fs_err::create_dir_all(to.parent().unwrap_or(copy))?;
            match entry {
                SourceEntry::Folder => fs_err::create_dir_all(to)?,
                SourceEntry::Link(target) => std::os::unix::fs::symlink(path_of(&target), to)?,
                SourceEntry::File(_) => files::copy(&self.folder.join(&path), &to)?,
            }
        }
        // The copy has no repository. A backend that asks git for the version reads this file instead.
        let Pyproject { name, build_requirements, .. } = Pyproject::of(copy)?;
        let asks_git = |it: &String| ["scm", "vcs"].iter().any(|end| project_of(it).ends_with(end));
        if build_requirements.iter().flatten().any(asks_git) && !copy.join("PKG-INFO").exists() {
            let name = name.unwrap_or_default();
            let text = format!("Metadata-Version: 2.1\nName: {name}\nVersion: 0+unknown\n");
            files::write_atomic(&copy.join("PKG-INFO"), text)?;
        }
        Ok(())
    }

    /// Cuts the ties of the environment `prefix` to `copy`, which was installed as editable. Returns
    /// the folders of the package from which Python would have imported.
    pub(super) fn detach(&self, copy: &Path, prefix: &Path) -> Result<Vec<PathBuf>> {
        let in_site =
            |pattern: &str| glob::matching_in(prefix, &Path::new(SITE_PACKAGES).join(pattern));
        let (real, mut folders) = (fs_err::canonicalize(copy)?, Vec::<PathBuf>::new());
        for hook in ["*.pth", "_*.py", "*.egg-link"].into_iter().flat_map(in_site) {
            let text =
                String::from_utf8_lossy(&files::read_bytes(&hook, LARGEST_HOOK)?).into_owned();
            let is_finder = hook.extension().is_some_and(|it| it == "py");
            let words = text.split(['\n', '\'', '"']).map(Path::new);
            let inside =
                words.filter_map(|it| it.strip_prefix(&real).or(it.strip_prefix(copy)).ok());
            // A finder names each package's own folder, where a path file names the one above.
            let found =
                Vec::from_iter(inside.map(|it| it.parent().filter(|_| is_finder).unwrap_or(it)));
            if found.is_empty() {
                continue;
            }
            for folder in &found {
                let is_within = |it: &&Path| is_finder && it != folder && folder.starts_with(it);
                if !found.iter().any(is_within) && !folders.iter().any(|it| it == folder) {
                    folders.push(folder.to_path_buf());
                }
            }
            // A path file imports the finder and calls this.
            files::write_atomic(&hook, if is_finder { "def install(): pass\n" } else { "" })?;
        }
        let address =
            super::requirements::address_of(Path::new(copy.file_name().unwrap_or_default()));
        for file in in_site("*.dist-info/direct_url.json") {
            if files::read_text(&file, LARGEST_HOOK)?.contains(&address["file://".len()..]) {
                files::remove(&file)?;
            }
        }
        let is_compiled =
            |entry: &walkdir::DirEntry| entry.path().extension().is_some_and(|it| it == "so");
        let mut compiled = walkdir::WalkDir::new(copy).into_iter().flatten().filter(is_compiled);
        let is_new = |entry: walkdir::DirEntry| {
            entry.path().strip_prefix(copy).is_ok_and(|it| !self.folder.join(it).exists())
        };
        let has_native_build =
            ["CMakeLists.txt", "meson.build"].iter().any(|it| copy.join(it).exists());
        let backend = Pyproject::of(copy)?.backend.unwrap_or_default();
        let is_native =
            has_native_build && (backend.contains("scikit_build") || backend == "mesonpy");
        if is_native || compiled.any(is_new) {
            return Err(error!(
                "the package in {} has compiled code, so jobs cannot import it from its source",
                self.folder.display()
            )
            .hint("list a dependency without `-e`; give the project itself a `[build]` with `system = \"pip\"`"));
        }
        Ok(folders)
    }
}
