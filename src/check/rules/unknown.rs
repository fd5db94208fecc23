//! Notes on what could not be worked out, so that silence is not taken for approval.

use super::{Findings, Rule, RuleInput};
use crate::check::facts::Program;
use crate::check::launch::Launcher;
use crate::check::outside::Loading;
use crate::diagnostic::Severity::Note;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    let RuleInput { view, site, facts, .. } = input;
    if !facts.is_hand_written {
        let is_found =
            |program| matches!(program, &Program::Read(..) | &Program::Mpi4py(_) | &Program::Other);
        if !facts.is_here || !facts.programs.iter().any(is_found) {
            let message = "the job's modules or its program are not here yet, so GPU code, libraries and MPI may be unchecked";
            let fix = "`sortie run` checks them on the cluster, once it has built";
            found.add(Rule::NotChecked, Note, None, message, fix);
        }
        return;
    }
    for place in &view.blanks {
        let message = "this looks like a blank in a template, so its value is unknown";
        found.add(Rule::Placeholder, Note, place, message, "fill it in before you submit");
    }
    // Where the notes become one line, each gives only its `subject`.
    let mut note = |place, subject: &str, message: &str, fix: &str| {
        found.add(
            Rule::NotChecked,
            Note,
            place,
            if facts.folds_notes { subject } else { message },
            fix,
        );
    };
    if !site.has_slurm() && view.has_directives() {
        note(
            None,
            "partitions, limits and nodes, until you name the cluster with `--site`",
            "",
            "",
        );
    }
    let Some(script) = &view.script else {
        return note(
            None,
            "the commands, which are not in bash",
            "the script is not in bash, so only its directives were checked",
            "",
        );
    };
    let unparsed = script
        .unparsed
        .filter(|_| facts.syntax_error.is_none() && !view.exits && !script.is_too_long);
    let unparsed =
        unparsed.map(|start| view.source.place(start..view.source.line_around(start).end));
    if let Some(place) = &unparsed {
        let message = "sortie cannot read this command, so it and what follows were not checked";
        note(Some(place), "a command that sortie cannot read, and what follows", message, "");
    }
    if view.is_cut_short {
        let message = "the script is too long, or loops or nests too much, to be read to its end, so only its start was checked";
        note(
            None,
            "the script's end: it is too long, or loops or nests too much, so only its start was checked",
            message,
            "",
        );
    }
    if view.jobs.len() > 1 {
        let message = "the job is heterogeneous, so its launches were not compared with its nodes";
        note(None, "the launches of a heterogeneous job", message, "");
    }
    let on_cluster = if facts.is_here { "" } else { "run `sortie check` on the cluster" };
    if let Some((call, _)) = facts.modules.iter().find(|(_, it)| matches!(it, Loading::NotTried)) {
        let message = "modules cannot be tried here, so they were not checked";
        note(Some(&call.place), "modules", message, on_cluster);
    }
    for path in &view.unread {
        note(
            path.place.as_ref(),
            "sourced files",
            "this file was not read, so what it sets is unknown",
            on_cluster,
        );
    }
    let mut unseen =
        view.launches.iter().zip(&facts.programs).filter(|(_, it)| matches!(it, Program::NotFound));
    if let Some(word) = unseen.find_map(|(launch, _)| launch.first().words.first()) {
        let message = format!(
            "`{}` was not found here, so its GPU code, libraries and MPI were not checked",
            word.value
        );
        let fix =
            if facts.is_here { "check its path, unless the job makes it" } else { on_cluster };
        note(word.place.as_ref(), &format!("`{}`, which is not here", word.value), &message, fix);
    }
    for launch in view.launches.iter().filter(|launch| launch.launcher != Launcher::None) {
        if launch.options.open
            || launch.tasks_per_node.is_none()
            || launch.ranks.iter().any(|rank| rank.is_lost)
        {
            let fix = "where options come from sbatch's command line, give them with `--sbatch`; `sortie where` shows a real placement";
            let message = "the ranks of this launch cannot all be worked out without running it";
            note(Some(launch.place()), "the ranks of a launch", message, fix);
        }
    }
}
