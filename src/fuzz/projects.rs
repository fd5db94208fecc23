//! Recipes with their placeholders, and what a run leaves: events, output and a profiler's tables.

use super::{accepted, as_file};
use crate::diagnostic::Severity;
use crate::host::{Document, Word};
use crate::node::Backend;
use crate::recipe::{Job, Placeholders, Recipe, Sweep};

pub fn recipe_or_output(input: &[u8]) -> bool {
    match accepted(Document::parse("sortie.toml", &String::from_utf8_lossy(input))) {
        Some(document) => recipe(document).is_some(),
        None => crate::record::fuzz::leftovers(&as_file("table.csv", input), input),
    }
}

fn recipe(document: Document) -> Option<()> {
    let recipe = accepted(Recipe::new("/project".as_ref(), document))?;
    for warning in recipe.warnings(|| vec!["lumi".into()]) {
        assert!(!warning.render(Severity::Warning).is_empty());
    }
    let view = accepted(recipe.view(Some(Backend::Hip), &["lumi".into()]))?;
    for name in view.job_names().unwrap() {
        let points = accepted(view.points(Some(&name), &Sweep::default()))?;
        points.iter().take(2).try_for_each(|(_, job)| fill(job))?;
    }
    Some(())
}

fn fill(job: &Job) -> Option<()> {
    let mut placeholders = Placeholders::default();
    for name in job.placeholders().filter(|name| *name != "vars.unset") {
        placeholders
            .set_words(name, vec![Word::literal("it's a \"word\""), Word::parse("$HOME/x")]);
    }
    let filling = placeholders.filling(&job.document);
    for command in job.command.iter().chain(&job.restart) {
        for word in accepted(command.split(filling))? {
            // bash's `$'...'`, in which control characters are written, is beyond shlex.
            if let Some(text) = word.as_literal().filter(|text| !text.contains(char::is_control)) {
                assert_eq!(shlex::split(&word.quoted()).unwrap(), [text]);
            }
        }
    }
    for bash in job.before.iter().chain(&job.after) {
        accepted(bash.fill(filling))?;
    }
    job.env.0.values().try_for_each(|value| accepted(filling.scalar(value)).map(drop))
}
