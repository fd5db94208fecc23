//! The best point of a sweep, and its points in the order of a score.

use super::html::{Html, badge, headings, number, table, text};
use super::{left_out, plot};
use crate::report::compare::{Comparison, Rank, Score};

const MOST_ROWS: usize = 64;

pub fn ranking(comparison: &Comparison, score: &Score) -> Html {
    let shown = &score.ranking[..score.ranking.len().min(MOST_ROWS)];
    let measured = shown.iter().flat_map(|rank| &rank.measured);
    let axis = (score.ranking[0].value.is_some())
        .then(|| plot::PlotAxis::linear(measured.flat_map(|own| [own.lowest, own.highest])));
    let row = |rank: &Rank| {
        let all = comparison.configurations[rank.at].runs.len();
        let strip = || {
            Some(plot::strip(
                axis.as_ref()?,
                rank.measured.as_ref()?,
                (score.average(), rank.value?),
            ))
        };
        vec![
            text(&rank.configuration),
            number(score.shown(rank)),
            strip().unwrap_or_default(),
            number(format!("{} of {all}", rank.runs.len())),
            badge(rank.verdict.style(), rank.verdict.as_str()),
        ]
    };
    let figures = format!("The {} ± the standard deviation", score.average());
    let mut names = headings(["Configuration", &figures, "", "Passed", "Verdict"]);
    names[2] = axis.as_ref().map(plot::scale).unwrap_or_default();
    (text(score.name) + text(score.legend()).within("span class=note")).within("h3")
        + conclusion(comparison, score)
        + table(names, shown.iter().map(row)).within("div class=timing")
        + left_out(score.ranking.len(), MOST_ROWS, "point", "`sortie compare --all` has them all")
}

pub fn conclusion(comparison: &Comparison, score: &Score) -> Html {
    text(score.conclusion(&comparison.configurations).join(" ")).within("p")
}
