//! What works in a terminal, and not in the shell that Slurm starts.

use super::{Findings, Rule, RuleInput};
use crate::check::bash::{Call, Certainty, SPOOL, Text};
use crate::check::commands::COMMANDS;
use crate::check::launch::Launcher;
use crate::check::mistakes::MISTAKES;
use crate::diagnostic::Severity::Warning;
use crate::slurm::variable::SUBMIT_DIR;

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    spool(input, found);
    log_folders(input, found);
    for call in input.view.calls.iter().filter(|call| call.gets_loops_input) {
        let name = call.words[0].file_name();
        let line = Vec::from_iter(call.words.iter().map(|it| it.value.as_str())).join(" ");
        if (COMMANDS.is_launcher(name) || name == "ssh")
            && !MISTAKES.signs.leaves_stdin.is_match(&line)
        {
            let message = format!(
                "`{name}` reads the rest of the loop's input, so the loop ends after its first line"
            );
            found.add(Rule::StdinConsumed, Warning, &call.place, message, "give it `< /dev/null`");
        }
    }
}

fn spool(input: &RuleInput, found: &mut Findings) {
    let view = input.view;
    let is_beside =
        |word: &&Text| word.value.contains(SPOOL) && !word.value.ends_with("/slurm_script");
    let uses =
        view.launches.iter().filter(|it| it.call.certainty == Certainty::Sure).find_map(|launch| {
            let named = launch.call.words.iter().find(is_beside).map(|word| word.place.as_ref());
            let is_there = launch.call.state.folder.starts_with(SPOOL)
                && (launch.launcher != Launcher::None
                    || !COMMANDS.is_housekeeping(launch.first().name()));
            named.or(is_there.then(|| Some(launch.place())))
        });
    let Some(used) = view.unread.iter().find(is_beside).map(|it| it.place.as_ref()).or(uses) else {
        return;
    };
    let mut commands = view.reached.commands.iter().map(|it| &it.place);
    let origin = commands
        .find(|it| ["$0", "${0", "BASH_SOURCE"].iter().any(|name| it.text().contains(name)));
    let message = "Slurm runs a copy of the script from its spool folder, so the files beside the script are not found from its own path";
    let fix = format!(
        "start from `${SUBMIT_DIR}`, the folder where the job was submitted, or write the path out"
    );
    found.add(Rule::ScriptInSpool, Warning, origin.or(used), message, fix);
}

fn log_folders(input: &RuleInput, found: &mut Findings) {
    let is_old = input.slurm_is_at_least(23, 2).map(|is_new| !is_new);
    for folder in input.facts.absent_log_folders.iter().filter(|_| is_old != Some(false)) {
        let is_same = |call: &Call, word: &Text| {
            let (made, wanted) =
                (call.state.resolve(&word.value), input.view.resolve(&folder.value));
            made == wanted || made.starts_with(&format!("{wanted}/"))
        };
        let makes = |call: &Call| {
            call.words[0].file_name() == "mkdir"
                && call.words[1..].iter().any(|word| is_same(call, word))
        };
        let is_made_late = input.view.calls.iter().any(makes);
        if is_made_late || (is_old == Some(true) && input.facts.is_here) {
            let cause =
                if is_made_late { "before the script makes" } else { "and there is no folder" };
            let slurm = if is_old.is_some() { "this Slurm" } else { "a Slurm before 23.02" };
            let message = format!(
                "the log is opened as the job starts, {cause} `{}`; {slurm} then fails the job without a word",
                folder.value
            );
            let fix = format!("run `mkdir -p {}` before you submit", folder.value);
            found.add(Rule::MissingLogFolder, Warning, folder.place.as_ref(), message, fix);
        }
    }
}
