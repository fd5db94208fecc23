//! The summaries of a job's profiled runs.

use super::html::{Html, details, headings, note, table, text};
use super::left_out;
use crate::record::Run;

/// Reading a trace takes time.
const MOST_PROFILES: usize = 4;

/// `runs` has the oldest first.
pub fn summaries(runs: &[&Run]) -> Html {
    let profiled = || runs.iter().rev().filter(|run| run.record.profiler.is_some());
    let summary = |(at, run): (usize, &&Run)| {
        let profile = run.profile()?;
        let rows = profile.rows().map(|[share, time, imbalance, name]| {
            vec![text(name).within("code"), text(share), text(time), text(imbalance)]
        });
        let names = ["Kernel or function", "Share", "Time on a rank", "Imbalance"];
        let table = (!profile.top.is_empty()).then(|| table(headings(names), rows));
        let body: Html = table.into_iter().chain(profile.remarks().map(note)).collect();
        Some(details(&format!("{}: {}", run.id(), profile.title()), at == 0, body))
    };
    profiled().take(MOST_PROFILES).enumerate().filter_map(summary).collect::<Html>()
        + left_out(profiled().count(), MOST_PROFILES, "profile", "`sortie status RUN` shows one")
}
