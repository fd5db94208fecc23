use std::path::PathBuf;

use super::selection::JobNameScope;
use super::{Context, Status};
use crate::diagnostic::text::count;
use crate::diagnostic::{Result, console};
use crate::record::{Run, RunState};
use crate::report::{csv, junit, page, standing, use_table};

/// Write the evidence of runs as a page, a table for a README, or JUnit XML
#[derive(clap::Args)]
pub struct Args {
    /// Ids, names of jobs, `last`, or the folders of runs from elsewhere; else all the project's
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
    /// The file, whose extension chooses the format: .html, .md, .xml or .csv
    #[arg(long, short, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    #[command(flatten)]
    scaling: super::compare::Scaling,
}

pub fn run(args: Args, context: &Context) -> Result<Status> {
    let file = args.output.to_string_lossy();
    let extension = args.output.extension().unwrap_or_default().to_ascii_lowercase();
    let scaling = args.scaling.kind()?;
    type Render<'a> = &'a dyn Fn(&[&Run]) -> Result<String>;
    let (render, has_our_form): (Render, fn(&str) -> bool) = match extension.to_str() {
        Some("html" | "htm") => (&|runs| Ok(page::document(runs, scaling)), page::is_document),
        Some("md" | "markdown") => (
            &|runs| Ok(standing::markdown_table(runs) + &use_table::markdown_table(runs)),
            standing::is_table,
        ),
        Some("xml") => (&|runs| Ok(junit::document(runs)), junit::is_document),
        Some("csv") => (&csv::runs, csv::is_table),
        _ => {
            return Err(error!("the name {file} does not tell the report's format")
                .hint("end it in `.html`, `.md`, `.xml` (JUnit) or `.csv`"));
        }
    };
    let selection = context.select(&args.runs, JobNameScope::AllRuns)?;
    let mut runs = selection.runs();
    runs.sort_by_key(|run| run.record.created);
    context.write_output(&args.output, &render(&runs)?, has_our_form)?;
    let passed = runs.iter().filter(|run| run.state() == RunState::Passed).count();
    console::step("Wrote", format!("{file}: {passed} of {} passed", count(runs.len(), "run")));
    let summary = serde_json::json!({ "file": file, "runs": runs.len(), "passed": passed });
    context.show(summary, String::new)?;
    Ok(selection.status)
}
