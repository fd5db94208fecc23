//! A program of the host that runs in any image, whatever its C library: it brings the host's
//! loader and libraries along, and the image's own programs see nothing of them.

use std::path::{Path, PathBuf};

use super::start::Binds;
use crate::binary::Loader;
use crate::diagnostic::Result;
use crate::host::Environment;

/// A program of the host, as the container gets it.
pub struct HostProgram {
    pub binds: Binds,
    /// What starts it in the container.
    pub words: Vec<String>,
}

impl HostProgram {
    pub fn of(name: &str, program: &Path, environment: &Environment) -> Result<Self> {
        let folder = PathBuf::from(format!("/.sortie-{name}"));
        let text = |path: &Path| path.display().to_string();
        let mut own = Self { binds: Binds::new(), words: Vec::new() };
        let environment = environment.without(|name| name == "LD_PRELOAD");
        for library in Loader::new(&environment).libraries(program)? {
            let Some(path) = library.path else { continue };
            let place = folder.join(Path::new(&library.name).file_name().unwrap_or_default());
            // The loader is asked for by its path, and is the last in the list.
            if library.name.starts_with('/') {
                own.words = vec![text(&place), "--library-path".into(), text(&folder)];
            }
            own.binds.insert(place, path);
        }
        own.words.push(text(&folder.join(name)));
        own.binds.insert(folder.join(name), program.into());
        Ok(own)
    }
}
