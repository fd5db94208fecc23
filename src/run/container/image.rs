//! From what a job names to an image on disk.

use std::path::{Path, PathBuf};

use crate::diagnostic::{Error, Result, talk};
use crate::host::{Command, Digest, Environment, Word, files};
use crate::run::Workspace;

/// In the store.
const IMAGES: &str = "images";

pub struct Image {
    pub path: PathBuf,
    /// The registry address or definition file that it is made from.
    pub origin: Option<String>,
}

impl Image {
    /// A bare name may also be one of the centre's images.
    pub fn named(written: &Word, workspace: &Workspace, store: &Path) -> Result<Self> {
        let Workspace { recipe, site, environment, folder, .. } = workspace;
        let made = |origin: String, digest: &str| Self {
            path: store.join(IMAGES).join(format!("{}.sif", &digest[..12])),
            origin: Some(origin),
        };
        let text = written.expand(environment);
        if text.contains("://") {
            let digest = Digest::default().add(&text).hex();
            return Ok(made(text, &digest));
        }
        let own = recipe.resolve_path(written, environment);
        let of_centre = site.container.iter().flat_map(|container| &container.images);
        let mut places = [own.clone(), folder.join(&text)]
            .into_iter()
            .chain(of_centre.map(|images| Path::new(images).join(&text)));
        let path = places.find_map(|path| path.canonicalize().ok()).unwrap_or(own);
        if path.is_file() && path.extension().is_some_and(|ending| ending == "def") {
            return Ok(made(path.display().to_string(), &Digest::of_file(&path)?));
        }
        Ok(Self { path, origin: None })
    }

    pub fn missing(&self) -> Error {
        match &self.origin {
            Some(origin) => Error::new(format!("no image has been made of {origin} yet"))
                .hint("`sortie fetch` makes it, and so does a real run"),
            None => Error::new(format!("there is no image {}", self.path.display())).hint(
                "name a SIF file, a sandbox folder, a `.def` file or an address such as docker://ubuntu",
            ),
        }
    }

    /// Pulls or builds it, so that it is whole or absent.
    pub fn make(&self, origin: &str, runtime: &str, environment: &Environment) -> Result<()> {
        talk::note(format!("making an image of {origin}"));
        fs_err::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        let unfinished = files::temporary_beside(&self.path);
        let mut build =
            Command::new(runtime, environment).arg("build").arg(&unfinished).arg(origin);
        // A definition names its files from its own folder.
        if let Some(folder) = Path::new(origin).parent().filter(|folder| folder.is_absolute()) {
            build = build.dir(folder);
        }
        if build.stdout(std::io::stderr()).status()? != 0 {
            files::remove(&unfinished)?;
            return Err(Error::new(format!("`{runtime}` could not make an image of {origin}"))
                .hint(
                    "if this site does not allow that, build it elsewhere and name the SIF file",
                ));
        }
        Ok(fs_err::rename(unfinished, &self.path)?)
    }

    /// The SHA-256 of a file; a folder has none. Images are large, so each is read once.
    pub fn digest(&self, store: &Path) -> Result<Option<String>> {
        let metadata = fs_err::metadata(&self.path)?;
        if metadata.is_dir() {
            return Ok(None);
        }
        let state = format!("{:?}", (&self.path, metadata.len(), metadata.modified()?));
        let note = store.join(IMAGES).join(Digest::default().add(state).short() + ".sha256");
        if !note.exists() {
            fs_err::create_dir_all(store.join(IMAGES))?;
            files::write_atomic(&note, Digest::of_file(&self.path)?)?;
        }
        files::read_text(&note, 64).map(Some)
    }
}
