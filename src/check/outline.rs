//! A job as one text, in which a pattern can look for anything that the job asks for or does.

use super::bash::Place;
use super::facts::Facts;
use super::launch::{Launch, Launcher};
use super::view::JobView;

/// The script's first line, a line for each option and each trait of the request, then each command
/// as it is written, each launch as it is expanded, and the Python code that the job runs.
pub fn outline(view: &JobView, facts: &Facts) -> String {
    let first = view.source.text.lines().next().filter(|line| line.starts_with("#!"));
    let mut lines = Vec::from_iter(first.map(str::to_owned));
    for job in &view.jobs {
        let options = &job.options;
        lines.extend(options.given.iter().map(|it| format!("--{}={}", it.name, it.value.value)));
        let traits = [
            (view.has_directives(), "@batch"),
            (job.fewest_nodes() > Some(1), "@several-nodes"),
            (job.tasks.max(job.tasks_per_node) > Some(1), "@several-tasks"),
            (options.may_want_gpus(), "@gpus"),
            (job.node_types().iter().any(|node| node.is_described()), "@known-nodes"),
            (view.steps().any(|step| step.launcher == Launcher::Srun), "@steps"),
            (facts.inherits_conda, "@conda-function"),
        ];
        lines.extend(traits.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()));
    }
    // The marks also have the commands that a branch has kept the reader from.
    for script in &view.scripts {
        let commands = script.marks.simple_commands.iter();
        lines.extend(commands.map(|span| on_one_line(&script.source.place(span.clone()))));
    }
    lines.extend(view.launches.iter().map(program_line));
    lines.push(facts.python_code.clone());
    lines.join("\n")
}

pub fn on_one_line(place: &Place) -> String {
    place.text().replace("\\\n", " ").replace('\n', " ")
}

/// The first rank's program, without its folder, and its arguments.
pub fn program_line(launch: &Launch) -> String {
    let rank = launch.first();
    let arguments = rank.words.iter().skip(1).map(|word| word.value.as_str());
    Vec::from_iter([rank.name()].into_iter().chain(arguments)).join(" ")
}
