//! Holds the planning of a rerun to what the earlier runs had, and refuses drafts that differ from them.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::Rerun;
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result};
use crate::host::secrets::MASK;
use crate::host::stand_in;
use crate::modules::family;
use crate::recipe::{Job, Point};
use crate::record::{Original, Record, WatchKind, Watched};
use crate::run::compose::Composer;
use crate::run::{Draft, PlannedPoint};
use crate::shape::Request;

impl Rerun {
    fn original(&self, point: &Point, repeat: Option<u32>) -> Option<&Record> {
        let is_meant =
            |it: &&Record| it.point == *point && repeat.is_none_or(|own| own == it.repeat);
        self.originals.iter().find(is_meant)
    }

    /// The modules whose versions are to be loaded again at `point`.
    pub(in crate::run) fn modules_at(&self, point: &Point) -> Vec<String> {
        self.original(point, None)
            .filter(|_| !self.is_elsewhere)
            .map(|it| it.modules.to_vec())
            .unwrap_or_default()
    }

    pub(in crate::run) fn import_folders(&self, point: &Point) -> &[PathBuf] {
        self.original(point, None).map_or(&[], |record| &record.import_folders)
    }

    /// Takes out of `job` what must not be done or asked for again. Returns the folders that stand for
    /// the jobs which it depended on.
    pub(in crate::run) fn adapt(
        &self,
        point: &Point,
        job: &mut Job,
    ) -> Result<IndexMap<String, Vec<PathBuf>>> {
        let Some(Record { request, earlier_runs, .. }) = self.original(point, None) else {
            return Ok(IndexMap::new());
        };
        let (shape, flags) = (&mut job.shape, &self.flags);
        if self.is_elsewhere || self.archive.is_some() {
            shape
                .account
                .take_if(|it| Some(&*it) == request.account.as_ref() && flags.account.is_none());
            shape.reservation.clone_from(&flags.reservation);
        }
        if self.is_elsewhere {
            let is_old = |it: &mut String| Some(&*it) == request.partition.as_ref();
            shape.partition.take_if(|it| is_old(it) && flags.partition.is_none());
            shape
                .qos
                .take_if(|it| Some(it.as_str()) == request.option("qos") && flags.qos.is_none());
        }
        if self.surroundings.is_masked {
            self.do_without_secrets(job)?;
        }
        let Some(top) = &self.top else { return Ok(IndexMap::new()) };
        job.depend_on_nothing();
        let today = |dir: &PathBuf| {
            let dir = stand_in::original(dir);
            Some(stand_in::place(top, &dir))
                .filter(|it| it.is_dir() || self.archive.is_some())
                .unwrap_or(dir)
        };
        Ok(earlier_runs
            .iter()
            .map(|(job, dirs)| (job.clone(), dirs.iter().map(today).collect()))
            .collect())
    }

    /// A job takes a masked variable from the user's shell. Nothing can stand for any other secret.
    fn do_without_secrets(&self, job: &mut Job) -> Result<()> {
        let masked = job.env.0.iter().filter(|(_, value)| value.to_string().contains(MASK));
        let masked = Vec::from_iter(masked.map(|(name, _)| name.clone()));
        for name in &masked {
            job.inherit(name);
            self.remarks.warn(
                error!("the secret in `{name}` was not kept")
                    .hint("if the job needs it, export your own"),
            );
        }
        let strings = job.document.strings();
        let is_lost =
            |(key, text): &&(&str, &str)| text.contains(MASK) && masked.iter().all(|it| it != key);
        match strings.iter().find(is_lost) {
            Some((key, _)) => Err(error!("`{key}` held a secret, which was not kept")
                .at(job.document.locate_text(MASK))
                .hint("a run can be repeated if its secret comes from the shell, as in `$TOKEN`")),
            None => Ok(()),
        }
    }

    /// Says how the request of each point differs from the earlier one, where no flag has asked for that.
    fn compare_requests(&self, planned: &[PlannedPoint]) {
        let sizes = |it: &Request| {
            let counts = [it.processes(), it.nodes, it.cores_per_rank, it.gpus_per_node];
            ["ranks", "nodes", "cores for each rank", "GPUs on each node"].into_iter().zip(counts)
        };
        let flags = &self.flags;
        let counts = [flags.nodes, flags.ranks, flags.ranks_per_node, flags.cores_per_rank];
        if counts.iter().any(Option::is_some)
            || flags.gpus_per_rank.or(flags.gpus_per_node).is_some()
        {
            return;
        }
        for point in planned {
            let Some(original) = self.original(&point.point, None) else { continue };
            let pairs = sizes(&original.request).zip(sizes(&point.target.request));
            let changes = pairs.filter(|(then, now)| then != now);
            let changes = Vec::from_iter(
                changes.map(|((name, then), (_, now))| format!("{name}: {now} for {then}")),
            );
            if !changes.is_empty() {
                let change = error!("the request is not the same here ({})", changes.join("; "));
                self.remarks
                    .warn(change.hint("flags such as `--ranks` and `--cores-per-rank` set it"));
            }
        }
    }

    /// Fails unless each of `drafts` is the same computation as the run that it repeats.
    fn require_same(&self, drafts: &[Draft], store: &Path) -> Result<()> {
        for new in drafts.iter().map(|draft| &draft.record) {
            let Some(old) = self.original(&new.point, Some(new.repeat)) else { continue };
            match &self.top {
                Some(top) => {
                    self.compare_inputs(old, new, top, store);
                    self.compare_watched(old, new, top, store);
                }
                None => self.compare_commands(old, new),
            }
            self.compare_modules(old, new);
            self.compare_surroundings(old, new, store);
        }
        self.remarks.stop(&self.label())
    }

    /// Whether `path` lies in the store. An archive's run may have only its own builds of that.
    fn is_built(&self, new: &Record, path: &Path, store: &Path) -> bool {
        let path = stand_in::plain(path);
        let is_own = || new.holds.iter().any(|held| path.starts_with(held));
        path.starts_with(store) && (self.archive.is_none() || is_own())
    }

    fn compare_inputs(&self, old: &Record, new: &Record, top: &Path, store: &Path) {
        let is_awaited = |from: &Path| {
            new.earlier_runs.values().flatten().any(|it| stand_in::plain(from).starts_with(it))
        };
        for input in &new.inputs {
            let (name, from) = (input.name.display(), &input.from);
            let is_restored = stand_in::plain(from).starts_with(top) || is_awaited(from);
            let earlier = old.inputs.iter().find(|it| it.name == input.name);
            let is_same =
                earlier.is_some_and(|it| input.digest.is_none() || it.digest == input.digest);
            if self.is_built(new, from, store) && !is_restored {
                if !is_same {
                    self.remarks.warn(error!("its input {name} comes from a build, and differs"));
                }
            } else if !is_restored && self.archive.is_some() && from != Path::new("/dev/null") {
                self.remarks.refuse(
                    error!(
                        "its recipe asks for your file {}, which is not in the archive",
                        from.display()
                    )
                    .hint("an archive's run gets only the archive's inputs"),
                );
            } else if !is_same {
                self.remarks.refuse(error!("its input {name} would not be what it was"));
            }
        }
        let is_lost = |name: &&PathBuf| new.inputs.iter().all(|it| it.name != **name);
        // A dry run does not find what a build would bring.
        for name in
            old.inputs.iter().map(|it| &it.name).filter(is_lost).filter(|_| !self.is_dry_run)
        {
            self.remarks.refuse(error!("its input {} cannot be found again", name.display()));
        }
    }

    fn compare_watched(&self, old: &Record, new: &Record, top: &Path, store: &Path) {
        let is_outside = |it: &&Watched| {
            !stand_in::plain(&it.path).starts_with(top) && !self.is_built(new, &it.path, store)
        };
        for watched in new.watched.iter().filter(is_outside) {
            let is_counterpart = |it: &&Watched| {
                it.kind == watched.kind
                    && (stand_in::original(&it.path) == watched.path
                        || (it.name.is_some() && it.name == watched.name))
            };
            let earlier = old.watched.iter().find(is_counterpart);
            let is_same = earlier.is_some_and(|it| self.is_dry_run || it.state == watched.state);
            let path = watched.path.display();
            match watched.kind {
                WatchKind::Data if !is_same => self.remarks.refuse(error!(
                    "its recipe would link {path}, which is not the data that it had"
                )),
                WatchKind::Program | WatchKind::Library if !is_same => {
                    let change = error!("{path} is not the {} that it ran", watched.kind);
                    match self.archive.is_some() || self.has_other_software() {
                        true => self.remarks.warn(change),
                        false => self.object(&self.remarks, change.hint("check `PATH`")),
                    }
                }
                _ => {}
            }
        }
        let has_other = |name: &String| new.watched.iter().any(|it| it.name.as_ref() == Some(name));
        let programs =
            old.watched.iter().filter(|it| it.kind == WatchKind::Program && !self.is_dry_run);
        for program in programs.filter(|it| it.name.as_ref().is_some_and(|name| !has_other(name))) {
            let change =
                error!("its program {} is not the one on `PATH` here", program.path.display());
            match self.archive.is_some() || self.has_other_software() {
                true => self.remarks.warn(change),
                false => self.object(&self.remarks, change),
            }
        }
    }

    pub(super) fn has_other_software(&self) -> bool {
        !self.flags.added_modules.is_empty() || self.flags.toolchain.is_some()
    }

    /// For a record that does not have its call. Only the folders in a path may differ.
    fn compare_commands(&self, old: &Record, new: &Record) {
        let is_alike = |(a, b): (&String, &String)| {
            a == b
                || (a.contains('/')
                    && b.contains('/')
                    && a.rsplit('/').next() == b.rsplit('/').next())
        };
        if old.command.len() != new.command.len()
            || !old.command.iter().zip(&new.command).all(is_alike)
        {
            let (then, now) = (old.command.join(" "), new.command.join(" "));
            self.remarks.refuse(error!("it ran `{then}`, and the recipe gives `{now}`"));
        }
    }

    fn compare_modules(&self, old: &Record, new: &Record) {
        let is_chosen =
            |name: &str| self.flags.added_modules.iter().any(|it| family(it) == family(name));
        let only_in = |own: &Record, other: &Record| {
            let names =
                own.modules.iter().filter(|it| !other.modules.contains(it) && !is_chosen(it));
            Vec::from_iter(names.cloned())
        };
        let (lacking, added) = (only_in(old, new), only_in(new, old));
        let instead = match added.is_empty() {
            true => String::new(),
            false => format!("; it gets {}", quoted_list(&added)),
        };
        if !lacking.is_empty() {
            let change = error!("the new run lacks the modules {}{instead}", quoted_list(&lacking));
            match self.has_other_software() || self.is_dry_run {
                true => self.remarks.warn(change),
                false => {
                    self.object(&self.remarks, change.hint("`--module NAME/VERSION` takes another"))
                }
            }
        } else if !added.is_empty() {
            self.remarks.warn(error!("the new run also has the modules {}", quoted_list(&added)));
        }
    }

    fn compare_surroundings(&self, old: &Record, new: &Record, store: &Path) {
        if let Some((then, now)) = old.container.as_ref().zip(new.container.as_ref())
            && now.sha256.is_some()
            && then.sha256 != now.sha256
        {
            let change = error!("the image {} is not the one that it ran in", now.path.display());
            // An image that is pulled or made again never has the same digest.
            match now.path.starts_with(store) {
                true => self.remarks.warn(change),
                false => self.object(&self.remarks, change),
            }
        }
        if let Some((then, now)) = old.python.as_ref().zip(new.python.as_ref())
            && (&then.version, &then.inventory.packages) != (&now.version, &now.inventory.packages)
        {
            let message = format!("its Python was {}, and is now {}", then.label(), now.label());
            self.remarks
                .warn(Error::new(message).hint("`sortie compare` names the packages that differ"));
        }
    }

    /// Makes the records of `drafts` name the runs that they repeat, and the user's paths.
    pub(in crate::run) fn note_in(&self, drafts: &mut [Draft]) {
        for Draft { record, inputs, .. } in drafts {
            let Some(old) = self.original(&record.point, Some(record.repeat)) else { continue };
            record.rerun_of = Some(Original { id: old.id.clone(), archive: self.archive.clone() });
            let Some(top) = &self.top else { continue };
            record.holds.push(top.clone());
            for input in record.inputs.iter_mut().filter(|it| it.digest.is_some()) {
                input.from = stand_in::original(&input.from);
            }
            for package in &mut record.packages {
                let earlier = old.packages.iter().find(|it| it.name == package.name);
                package.source = earlier.and_then(|it| it.source.clone());
            }
            // The link in the run's folder outlives the stand-in.
            for input in inputs.iter_mut().filter(|it| it.is_data() && it.from.starts_with(top)) {
                input.from = input
                    .from
                    .read_link()
                    .ok()
                    .filter(|it| it.is_absolute())
                    .unwrap_or(input.from.clone());
            }
        }
    }

    /// Whether the earlier run started without `path`, which is in the stand-in, as an old result.
    pub(in crate::run) fn was_old_result(&self, path: &Path) -> bool {
        let copies = self.originals.iter().filter_map(|record| record.project_copy.as_ref());
        copies.take(1).any(|copy| {
            let mut names = copy.emptied.iter().chain(&copy.left_out);
            names.any(|name| {
                stand_in::original(&copy.original.join(name)) == stand_in::original(path)
            })
        })
    }
}

impl Composer<'_> {
    /// Says what a rerun cannot have of its request and its modules, before a build that may take hours.
    pub(in crate::run) fn try_earlier_modules(&mut self, planned: &[PlannedPoint]) -> Result<()> {
        let Some(rerun) = &self.workspace.rerun else { return Ok(()) };
        rerun.compare_requests(planned);
        for point in planned.iter().take(1).filter(|_| rerun.surroundings.is_masked) {
            let of_builds = point.target.view.document.without(&["job", "defaults"]);
            for (key, _) in of_builds.strings().iter().filter(|(_, text)| text.contains(MASK)) {
                let lack =
                    error!("`{key}` of a build held a secret, and now has `{MASK}` in its place");
                rerun.remarks.warn(lack);
            }
        }
        for same in planned.chunk_by(PlannedPoint::has_software_of) {
            self.builder.try_modules(&same[0].requirements()).map_err(|error| {
                let hint = "`--module NAME/VERSION` takes another version of a module that is gone";
                error.within(format!("cannot repeat {}", rerun.label())).hint(hint)
            })?;
        }
        rerun.remarks.stop(&rerun.label())
    }

    pub(in crate::run) fn require_same(&self, drafts: &[Draft]) -> Result<()> {
        let store = &self.builder.store().root;
        self.workspace.rerun.iter().try_for_each(|rerun| rerun.require_same(drafts, store))
    }
}
