//! From what a job names to an image on disk.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{DATA, definition};
use crate::build::Builder;
use crate::diagnostic::{Error, OkOrLog, Result, console};
use crate::host::{Command, Digest, Environment, Lock, Readers, Word, files, readers, stand_in};
use crate::recipe::Recipe;
use crate::site::Site;

/// The folder of the store that holds the images which sortie makes.
const IMAGES: &str = "images";
const LARGEST_DEFINITION: u64 = 1 << 20;

/// An image on disk, or the place where it will be once it is made.
pub struct Image {
    pub path: PathBuf,
    /// The address or definition file that it is made from.
    pub origin: Option<String>,
    /// Who may read the files that it is made from.
    readers: Readers,
}

/// The places from which a job's image may be named.
pub struct ImageSearch<'a> {
    pub recipe: &'a Recipe,
    pub site: &'a Site,
    pub environment: &'a Environment,
    /// The user's working folder.
    pub folder: &'a Path,
}

impl ImageSearch<'_> {
    /// The site's runtime, or else the one that is installed.
    pub fn runtime(&self, environment: Option<&Environment>) -> Result<String> {
        let named = self.site.container.as_ref().and_then(|own| own.runtime.as_deref());
        let mut names = named.into_iter().chain(["apptainer", "singularity"]);
        let found = names.find(|name| environment.is_none_or(|it| it.which(name).is_some()));
        found.map(str::to_owned).ok_or_else(|| {
            Error::new("neither `apptainer` nor `singularity` is on the path")
                .hint("install one, or add its module to the job's `modules`")
        })
    }

    /// The image that `written` names. A bare name may also be one of the centre's images.
    pub fn image(&self, written: &Word, builder: &Builder) -> Result<Image> {
        let Self { recipe, site, environment, folder } = self;
        let earlier = stand_in::around(&recipe.root).map(|top| top.join(stand_in::IMAGE));
        if let Some(path) = earlier.and_then(|link| link.canonicalize().ok()) {
            return Ok(Image { path, origin: None, readers: Readers::All });
        }
        let locate = |written: &Word| {
            let (own, text) =
                (recipe.resolve_path(written, environment), written.expand(environment));
            let of_centre = site.container.iter().flat_map(|container| &container.images);
            let mut places = [own.clone(), folder.join(&text)]
                .into_iter()
                .chain(of_centre.map(|images| Path::new(images).join(&text)));
            places.find_map(|path| path.canonicalize().ok()).unwrap_or(own)
        };
        let made = |origin: String, sources: &[PathBuf]| {
            let mut digest = Digest::default();
            digest.add(&origin);
            for source in sources {
                digest.add(state_of(source, builder)?);
            }
            let readers = sources.iter().map(|it| Readers::of(it)).fold(Readers::All, Readers::and);
            let path = builder.store().root.join(IMAGES).join(digest.short() + ".sif");
            Ok(Image { path, origin: Some(origin), readers })
        };
        let text = written.expand(environment);
        let (transport, rest) = text.split_once(':').unwrap_or_default();
        if DATA.archives.iter().any(|known| known == transport) {
            let rest = rest.strip_prefix("//").unwrap_or(rest);
            // A tag may follow the path.
            let (path, tag) = rest.split_at(rest.find(':').unwrap_or(rest.len()));
            let path = locate(&Word::literal(path));
            return match path.exists() {
                true => made(format!("{transport}:{}{tag}", path.display()), &[path]),
                false => Ok(Image { path, origin: None, readers: Readers::All }),
            };
        }
        if rest.starts_with("//") {
            return made(text, &[]);
        }
        let path = locate(written);
        if path.is_file() && path.extension().is_some_and(|it| it.eq_ignore_ascii_case("def")) {
            let text = files::read_bytes(&path, LARGEST_DEFINITION)?;
            let folder = path.parent().unwrap_or(&path);
            let mut sources = definition::sources(&String::from_utf8_lossy(&text), folder);
            sources.push(path.clone());
            return made(path.display().to_string(), &sources);
        }
        Ok(Image { path, origin: None, readers: Readers::All })
    }
}

impl Image {
    pub fn missing(&self) -> Error {
        match &self.origin {
            Some(origin) => error!("no image has been made of {origin} yet")
                .hint("`sortie fetch` makes it, and so does a real run"),
            None => error!("there is no image {}", self.path.display()).hint(
                "name a SIF file, a sandbox folder, a `.def` file or an address such as docker://ubuntu",
            ),
        }
    }

    /// Pulls or builds the image, so that it appears whole or not at all.
    pub fn make(&self, origin: &str, runtime: &str, environment: &Environment) -> Result<()> {
        let work = self.path.with_extension("making");
        let _lock = Lock::acquire(&self.path.with_extension("lock"), origin)?;
        if !self.path.exists() {
            // An interrupted attempt may have left files there.
            files::remove(&work)?;
            readers::create_private(&work)?;
            let unfinished = files::temporary_beside(&work.join("image"));
            make_file(&unfinished, origin, runtime, environment).inspect_err(|_| {
                files::remove(&work).ok_or_log();
            })?;
            self.readers.restrict(&unfinished)?;
            fs_err::rename(unfinished, &self.path)?;
        }
        files::remove(&work)
    }

    /// The SHA-256 of a file; a folder has none. Images are large, so each is read once.
    pub fn digest(&self, store: &Path) -> Result<Option<String>> {
        let file = fs_err::metadata(&self.path)?;
        if file.is_dir() {
            return Ok(None);
        }
        let state = format!("{:?}", (&self.path, file.len(), file.ctime(), file.ctime_nsec()));
        let note = store.join(IMAGES).join(Digest::default().add(state).short() + ".sha256");
        if !note.exists() {
            fs_err::create_dir_all(store.join(IMAGES))?;
            files::write_atomic(&note, Digest::of_file(&self.path)?)?;
        }
        files::read_text(&note, 64).map(Some)
    }

    /// A file's size and time, as `stat -c '%s %Y'` prints them.
    pub fn stamp(&self) -> Option<(PathBuf, String)> {
        let file = self.path.metadata().ok().filter(|file| file.is_file())?;
        Some((self.path.clone(), format!("{} {}", file.len(), file.mtime())))
    }
}

fn make_file(file: &Path, origin: &str, runtime: &str, environment: &Environment) -> Result<()> {
    console::note(format!("making an image of {origin}"));
    let command = Command::new(runtime, environment);
    let (command, hint) = match Path::new(origin).parent().filter(|folder| folder.is_absolute()) {
        // A definition names its files from its own folder.
        Some(folder) => (
            command.arg("build").dir(folder),
            "if this site does not allow builds, build it elsewhere and name the SIF file",
        ),
        None => (
            command.arg("pull"),
            "check the address, the space in APPTAINER_TMPDIR, and whether the registry wants a login",
        ),
    };
    match command.arg(file).arg(origin).stdout(std::io::stderr()).status()? {
        0 => Ok(()),
        _ => Err(error!("`{runtime}` could not make an image of {origin}").hint(hint)),
    }
}

/// Text that changes when the file or folder does.
fn state_of(source: &Path, builder: &Builder) -> Result<String> {
    let file = fs_err::metadata(source)?;
    match file.len() {
        _ if file.is_dir() => builder.fingerprint(source),
        ..=LARGEST_DEFINITION if file.is_file() => Digest::of_file(source),
        length => Ok(format!("{length} {} {}", file.mtime(), file.mtime_nsec())),
    }
}
