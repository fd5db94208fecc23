//! Gets a source through the site's own git and curl, which know its proxies, keys and certificates.

use std::path::{Path, PathBuf};

use super::origin::Remote;
use crate::build::progress;
use crate::diagnostic::{Error, OkOrLog, Result, suggestion};
use crate::host::git::OTHER_REPOSITORY;
use crate::host::{Command, Environment, Lock, files, secrets};
use crate::slurm::variable;

const LARGEST_ARCHIVE: u64 = 16 << 30;

/// One download of one source.
pub struct Download<'a> {
    pub remote: &'a Remote,
    /// An empty folder to work in.
    pub scratch: &'a Path,
    pub environment: &'a Environment,
    pub lock: &'a Lock,
}

impl Download<'_> {
    /// The archive's file, which stays where it is if it is on this machine.
    pub fn archive(&self) -> Result<PathBuf> {
        match self.remote.local_path() {
            Some(path) if path.is_file() => return Ok(path.to_owned()),
            Some(path) if path.is_dir() => {
                return Err(error!("{} is a folder, not an archive", path.display())
                    .hint("name it with `path` in place of `url`"));
            }
            // curl decodes the escapes of an address.
            Some(path) if !self.remote.address.contains('%') => {
                return Err(error!(
                    "there is no file {}",
                    crate::host::secrets::mask(&path.to_string_lossy())
                )
                .hint("a path starts from the recipe's folder, and an address with `https://`"));
            }
            _ => {}
        }
        let file = self.scratch.join("archive");
        let curl = Command::new("curl", self.environment)
            .args(["--fail", "--location", "--silent", "--show-error", "--globoff"])
            .args(["--retry", "2", "--connect-timeout", "30", "--speed-time", "120"])
            .args(["--max-filesize", &LARGEST_ARCHIVE.to_string(), "--output"])
            .arg(&file)
            .args(["--url", &self.remote.address]);
        self.run(curl)?.map_err(|printed| self.unreachable(&printed))?;
        Ok(file)
    }

    /// Checks out `pin`, or else the remote's reference, with its submodules. Returns the commit.
    pub fn checkout(&self, pin: Option<&str>, folder: &Path) -> Result<String> {
        fs_err::create_dir_all(folder)?;
        let git = |words: &[&str]| self.run(self.git(folder).args(words));
        let must = |words: &[&str]| {
            git(words)?.map_err(|printed| error!("`git {}` failed", words[0]).quoting(printed))
        };
        must(&["init", "--quiet", "--template="])?;
        // git stores this address, so each call is given the password apart from it.
        let address = match self.remote.login() {
            Some((with, without)) => self.remote.address.replacen(&with, &without, 1),
            None => self.remote.address.clone(),
        };
        must(&["remote", "add", "--", "origin", &address])?;
        let wanted = pin.or(self.remote.reference()).unwrap_or("HEAD");
        let name = match git(&["fetch", "--quiet", "--depth=1", "origin", wanted])? {
            Ok(_) => "FETCH_HEAD",
            // Not every server gives a shallow history or a commit by name, and none takes a short hash.
            Err(_) => {
                let all = ["+refs/heads/*:refs/remotes/*", "+HEAD:refs/remotes/default-branch"];
                let all = if wanted == "HEAD" { &all[1..] } else { &all[..1] };
                git(&[&["fetch", "--quiet", "--tags", "origin"], all].concat())?
                    .map_err(|printed| self.unreachable(&printed))?;
                if wanted == "HEAD" { "default-branch" } else { wanted }
            }
        };
        let Ok(commit) = git(&["rev-parse", "--quiet", "--verify", &format!("{name}^{{commit}}")])?
        else {
            let names = must(&["for-each-ref", "--format=%(refname:short)"])?;
            return Err(self.unknown_reference(wanted, &names));
        };
        let commit = commit.trim().lines().last().unwrap_or_default().to_owned();
        must(&["checkout", "--quiet", "--detach", &commit])?;
        if folder.join(".gitmodules").exists() {
            let update = ["submodule", "--quiet", "update", "--init", "--recursive", "--depth=1"];
            if git(&update)?.is_err() {
                git(&["submodule", "--quiet", "deinit", "--force", "."])?.ok_or_log();
                files::remove(&folder.join(".git/modules"))?;
                git(&update[..5])?.map_err(|printed| {
                    error!("cannot get the submodules of {}", self.remote.written)
                        .quoting(printed)
                        .hint("check the addresses in its .gitmodules, and that this machine can reach them")
                })?;
            }
        }
        // git's configuration and FETCH_HEAD would keep a token from the query of the address.
        must(&["config", "remote.origin.url", &secrets::mask_addresses(&address)])?;
        files::remove(&folder.join(".git/FETCH_HEAD"))?;
        Ok(commit)
    }

    fn git(&self, folder: &Path) -> Command {
        let environment = self.environment.without(|name| OTHER_REPOSITORY.contains(&name));
        // These settings keep one pack in place of a file for each object, and leave nothing running.
        let settings =
            ["core.autocrlf=false", "fetch.unpackLimit=1", "gc.auto=0", "maintenance.auto=false"];
        // A repository on this machine may have its submodules here too.
        let local = self.remote.local_path().map(|_| "protocol.file.allow=always");
        // git ends the name of a setting at its first `=`.
        let login = (self.remote.login())
            .map(|(with, without)| format!("url.{}.insteadOf={without}", with.replace('=', "%3D")));
        let settings = settings.into_iter().chain(local).chain(login.as_deref());
        let settings = settings.flat_map(|setting| ["-c", setting]);
        let git = Command::new("git", &environment).dir(folder).args(settings);
        match std::io::IsTerminal::is_terminal(&std::io::stdin()) {
            true => git,
            false => git.env("GIT_TERMINAL_PROMPT", "0"),
        }
    }

    /// Returns what the command printed, as the inner `Err` if it failed.
    fn run(&self, command: Command) -> Result<Result<String, String>> {
        let log = self.scratch.join("log");
        let status = progress::watch(command, &log, self.environment, self.lock)?;
        let printed = String::from_utf8_lossy(&fs_err::read(&log)?).into_owned();
        Ok(if status == 0 {
            Ok(printed)
        } else {
            Err(secrets::mask_addresses(&files::tail(&log).unwrap_or(printed)).into_owned())
        })
    }

    fn unreachable(&self, printed: &str) -> Error {
        let error = error!("cannot download {}", self.remote.written).quoting(printed);
        match self.environment.get(variable::NODE_NAME) {
            Some(_) => {
                error.hint("compute nodes may be offline: run `sortie fetch` on a login node")
            }
            None => error.hint("check the address and the network, or name a copy on this machine"),
        }
    }

    fn unknown_reference(&self, wanted: &str, names: &str) -> Error {
        let repository = &self.remote.written;
        if Some(wanted) != self.remote.reference() && wanted != "HEAD" {
            return error!("{repository} no longer has the pinned commit {wanted}")
                .hint("`sortie fetch --update` pins what it has now");
        }
        let error = error!("{repository} has no branch, tag or commit `{wanted}`");
        let hint = suggestion(wanted, names.lines());
        error.hint(hint.unwrap_or("`git ls-remote` lists its branches and tags".into()))
    }
}
