//! Writes the folders of a script's runs: all of them, or none.

use std::path::Path;

use super::plan::ScriptPlan;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::files::Versioned;
use crate::host::{ProcessId, Readers, files, readers, secrets};
use crate::job::{names, own_script};
use crate::record::{Run, ScriptCall};
use crate::run::create::publish;
use crate::slurm::own_script::{asks_for_its_path, path_showers};

impl ScriptPlan {
    /// The caller holds the lock on the project's runs.
    pub fn create(&self, mut runs: Vec<Run>, sortie: &Path) -> Result<Vec<Run>> {
        let staging = files::temporary_beside(&runs[0].dir);
        let created =
            self.stage(&mut runs, sortie, &staging).and_then(|()| publish(runs, &staging));
        files::remove(&staging).ok_or_log();
        created
    }

    fn stage(&self, runs: &mut [Run], sortie: &Path, staging: &Path) -> Result<()> {
        readers::create_private(staging)?;
        let text = String::from_utf8_lossy(&self.bytes);
        // The record and the output quote the script, and the files of the folder that it runs in.
        let of_run = Readers::of(&self.path).and(Readers::of(&self.call.folder));
        let of_script = if secrets::mask(&text) == text { of_run } else { Readers::Owner };
        files::write_for(of_script, &staging.join(names::OWN_SCRIPT), &self.bytes)?;
        let patch = self.git.write_patch(staging)?.then_some(names::CHANGES);
        let submitter = ProcessId::current();
        for Run { record, .. } in runs.iter_mut() {
            let staged = staging.join(&record.id);
            fs_err::create_dir(&staged)?;
            of_run.restrict(&staged)?;
            // NFS remembers for up to a minute that a file was absent, so these are there from the start.
            fs_err::write(staged.join(names::EVENTS), "")?;
            fs_err::write(staged.join(names::OUTPUT), "")?;
            for name in [names::OWN_SCRIPT].into_iter().chain(patch) {
                files::link_or_copy(&staging.join(name), &staged.join(name))?;
            }
            record.submitter = Some(submitter.clone());
            record.mask_secrets();
            files::write_json(&staged.join(names::RECORD), record)?;
        }
        let (leader, staged) = (&runs[0].dir, staging.join(runs[0].id()));
        files::write_for(
            of_script,
            &staged.join(names::SCRIPT),
            &own_script(&self.bytes, leader, sortie),
        )?;
        let spool = staged.join(names::SPOOL);
        fs_err::create_dir(&spool)?;
        files::link_or_copy(&staging.join(names::OWN_SCRIPT), &spool.join(names::OWN_SCRIPT))?;
        readers::set_mode(&spool, 0o555)?;
        let link = Path::new(names::LINK).join(self.path.file_name().unwrap_or_default());
        fs_err::create_dir(staged.join(names::LINK))?;
        fs_err::os::unix::fs::symlink(Path::new("..").join(names::SCRIPT), staged.join(&link))?;
        let call = ScriptCall { link: leader.join(link), ..self.call.clone() };
        if asks_for_its_path(&text) {
            fs_err::create_dir(staged.join(names::COMMANDS))?;
            for (name, text) in path_showers(&leader.join(names::COMMANDS), &call.link, &self.path)
            {
                files::write_script(&staged.join(names::COMMANDS).join(name), &text)?;
            }
        }
        files::write_for(
            Readers::Owner,
            &staged.join(names::CALL),
            (Versioned::json(call)? + "\n").as_bytes(),
        )
    }
}
