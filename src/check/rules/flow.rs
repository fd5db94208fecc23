//! Mistakes in how the batch shell hands work to the ranks and waits for it.

use super::{Findings, Rule, RuleInput, severity_for};
use crate::check::bash::{Call, Place};
use crate::check::commands::COMMANDS;
use crate::check::launch::{Launch, Launcher, VISIBILITY};
use crate::check::rank::Rank;
use crate::diagnostic::Severity::{Error, Note, Warning};

pub(super) fn check(input: &RuleInput, found: &mut Findings) {
    for launch in &input.view.launches {
        if launch.launcher != Launcher::None {
            expanded_early(launch, found);
        }
        hidden_failure(input, launch, found);
        let name = &launch.call.words[0].value;
        let rank = launch.first();
        if rank.in_container && rank.name().starts_with('-') {
            let option = &rank.words[0];
            let message = format!(
                "`{}` follows the image, so it is taken for the command to run",
                option.value
            );
            let fix = "put the runtime's options before the image";
            found.add(
                Rule::InvalidOption,
                severity_for(launch, Error),
                option.place.as_ref(),
                message,
                fix,
            );
        } else if name.starts_with('-')
            && name.len() > 1
            && !found.has_error(&[Rule::BrokenContinuation])
        {
            let fix = "end the line above with a backslash, with no blank line between";
            let message = format!("`{name}` runs as a command of its own");
            found.add(Rule::BrokenContinuation, Warning, launch.place(), message, fix);
        }
    }
}

fn expanded_early(launch: &Launch, found: &mut Findings) {
    let first = launch.first();
    let matters = |early: &&Place| match early.text().contains("NODEID") {
        true => launch.nodes != Some(1),
        false => {
            launch.tasks != Some(1)
                && !(early.text().contains("LOCAL") && launch.tasks_per_node == Some(1))
        }
    };
    let has_word = |test: &dyn Fn(&str) -> bool| {
        first.words.iter().chain(&launch.command).any(|word| word.value.split([' ', '/']).any(test))
    };
    let spawns = has_word(&|word| COMMANDS.spawners.has(word));
    let finds_own_rank = spawns && has_word(&|word| word.contains(&COMMANDS.rendezvous));
    // With no count in the script, the job is one rank unless the command line says otherwise.
    let is_single_rank =
        launch.tasks.is_none() && launch.nodes.is_none() && launch.tasks_per_node == Some(1);
    let mut report = |early: &Place, severity, fix: &str| {
        let name = early.text();
        let message = format!(
            "the batch shell expands `{name}` once, before the ranks start, so they all get the same value"
        );
        let severity = if is_single_rank { Warning.min(severity) } else { severity };
        let finding = found.add(Rule::RankVariableExpandedEarly, severity, early, message, fix);
        if fix.contains("backslash") && name.starts_with('$') {
            finding.corrected = early.rewritten(name, &format!("\\{name}"));
        }
    };
    if let Some(early) = first.early.as_ref().filter(matters) {
        report(
            early,
            Error,
            "put a backslash before the `$`, or quote the here-document's marker, as in `<<'EOF'`",
        );
    }
    let is_shell = launch.command.iter().any(|word| COMMANDS.shells.has(word.file_name()))
        && launch.command.iter().any(|word| word.value == "-c");
    for early in launch.call.words.iter().filter_map(|word| word.early.as_ref()).filter(matters) {
        let fix = match is_shell {
            true => "put a backslash before the `$`, so that each rank's shell expands it",
            false => {
                "let each rank expand it: start the command with `bash -c '...'`, in single quotes; in srun's own file names use %t"
            }
        };
        let is_harmless =
            finds_own_rank || (first.is_utility() && !is_shell && first.name() != "echo");
        report(early, if is_harmless { Note } else { Error }, fix);
    }
    for (name, text) in first.state.exports() {
        let Some(early) = text.early.as_ref().filter(matters) else { continue };
        let severity = match name {
            _ if VISIBILITY.contains(&name) || name == "ZE_AFFINITY_MASK" => Error,
            _ if name.ends_with("RANK") && !spawns => Warning,
            _ if name.ends_with("RANK") => Note,
            _ => continue,
        };
        let fix = format!(
            "export {name} inside each rank, in a wrapper script that ends with `exec \"$@\"`"
        );
        report(early, severity, &fix);
    }
}

fn hidden_failure(input: &RuleInput, launch: &Launch, found: &mut Findings) {
    let view = input.view;
    let is_job = view.has_directives() && !launch.first().is_utility();
    let Some(later) = view.calls.get(launch.position + 1..).filter(|_| is_job) else { return };
    let does_work = |call: &Call| !Rank::new(&call.words, Default::default()).is_utility();
    let keeps_job_alive = |call: &Call| {
        let words: Vec<&str> = call.words.iter().map(|word| word.value.as_str()).collect();
        let sleeps_long = || !matches!(words[..], [_, time] if time.trim_end_matches('s').parse::<f64>().is_ok_and(|it| it <= 600.0));
        !call.background
            && match words[0] {
                "wait" | "kill" | "pkill" | "killall" | "tail" => true,
                "sleep" => call.polls || sleeps_long(),
                _ => call.polls || does_work(call),
            }
    };
    let is_fully_read =
        !view.is_cut_short && view.script.as_ref().is_some_and(|it| it.unparsed.is_none());
    if launch.call.background && is_fully_read && !later.iter().any(keeps_job_alive) {
        let message =
            "nothing waits for this background launch: the job ends, kills it, and reports success";
        let fix = "put `wait` after it; `wait $!` also gives its status";
        found.add(Rule::HiddenFailure, Warning, launch.place(), message, fix);
    }
    let awaits = |call: &Call| {
        let name = call.words[0].file_name();
        ["wait", "kill", "pkill"].contains(&name)
            || call.polls
            || (!call.background && COMMANDS.is_launcher(name))
    };
    if launch.call.background
        && launch.launcher != Launcher::None
        && later.iter().any(keeps_job_alive)
        && !later.iter().any(awaits)
    {
        let message =
            "nothing waits for this background launch, so it is killed when the later commands end";
        let fix = "unless it only serves them, put `wait` after it";
        found.add(Rule::HiddenFailure, Note, launch.place(), message, fix);
    }
    if launch.call.piped && !launch.call.state.pipefail && launch.launcher != Launcher::None {
        let message =
            "the pipe hides this launch's exit status, so a failed run can look completed";
        let fix = "put `set -o pipefail` above it";
        found.add(Rule::HiddenFailure, Note, launch.place(), message, fix);
    }
}
