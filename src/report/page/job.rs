//! One job's part of the page: its values, timings, use, placement and provenance.

use indexmap::{IndexMap, IndexSet};

use super::html::{Html, badge, definitions, details, headings, note, number, prose, table, text};
use super::{left_out, placement, plot, profile, scores, usage};
use crate::diagnostic::text::count;
use crate::host::Sorting;
use crate::recipe::ScalingKind;
use crate::record::Run;
use crate::report::compare::{
    Agreement, CompareOptions, ComparedMetric, Comparison, ConfigurationTiming, Quantity, Score,
    Timing, facts, figure, some_of,
};
use crate::report::standing::{Standing, SweepRuns};

/// Earlier sweeps are shown beside the latest, up to this many configurations in all.
const HISTORY: usize = 12;
const MOST_ROWS: usize = 64;
const MOST_METRICS: usize = 12;
const MOST_CHANGES: usize = 60;
const MOST_VARIANTS: usize = 8;
const MOST_FACTS: usize = 300;

/// `standings` are those of one job. The use of at most `plotted` runs is plotted.
pub fn section(standings: &[Standing], scaling: Option<ScalingKind>, plotted: usize) -> Html {
    let sweeps = recent(standings);
    let runs: Vec<&Run> = sweeps.iter().flat_map(|sweep| sweep.0.iter().copied()).collect();
    let comparison = Comparison::of(&runs, CompareOptions { scaling, names: 0 });
    let all: usize = standings.iter().flat_map(|own| &own.sweeps).map(|sweep| sweep.0.len()).sum();
    let configurations = comparison.configurations.len();
    let mut summary =
        format!("{} in {}", count(runs.len(), "run"), count(configurations, "configuration"));
    if all > runs.len() {
        summary += &format!(", without {}", count(all - runs.len(), "earlier run"));
    }
    let warnings = comparison.warnings.iter().chain(&comparison.notes).filter(|_| runs.len() > 1);
    let warnings = warnings.map(|warning| prose(warning).within("li"));
    // As in `sortie compare JOB`, the earlier sweeps do not compete.
    let newest = Vec::from_iter(standings.iter().flat_map(|own| own.latest().0.iter().copied()));
    let of_newest = (newest.len() < runs.len())
        .then(|| Comparison::of(&newest, CompareOptions { scaling, names: 0 }));
    let contest = of_newest.as_ref().unwrap_or(&comparison);
    let ranked = if contest.configurations.len() > 1 { &contest.scores[..] } else { &[] };
    let has_ranking =
        |score: &Score| score.quantity == Quantity::Score || score.ranking.len() > HISTORY;
    let rankings = ranked.iter().take(MOST_METRICS).map(|score| match has_ranking(score) {
        true => scores::ranking(contest, score),
        false => scores::conclusion(contest, score),
    });
    let is_ranked = |timing: &Timing| {
        comparison.is_one_sweep() && ranked.iter().any(|it| it.is_of(timing) && has_ranking(it))
    };
    let timings = comparison.timings.iter().take(MOST_METRICS);
    let timings = timings.filter(|it| !is_ranked(it)).map(timing);
    let elsewhere = "`sortie compare --all` has them all";
    let latest = sweeps.last().and_then(|sweep| sweep.0.first());
    text(&runs[0].record.job).within("h2")
        + note(summary + ".")
        + rankings.collect()
        + left_out(configurations, MOST_ROWS, "configuration", elsewhere)
        + values(&comparison).titled("h3", text("Values"))
        + left_out(comparison.values.len(), MOST_METRICS, "metric", elsewhere)
        + timings.collect()
        + left_out(comparison.timings.len(), MOST_METRICS, "timing", elsewhere)
        + comparison.titled_energy().filter(|_| runs.len() > 1).map(energy).collect()
        + warnings.collect::<Html>().within("ul class=doubts")
        + usage::section(&runs, plotted).titled("h3", text("Use"))
        + profile::summaries(&runs).titled("h3", text("Profiles"))
        + placement::pictures(&comparison.configurations).titled("h3", text("Placement"))
        + (latest.map(|run| provenance(run)).unwrap_or_default() + changes(&comparison))
            .titled("h3", text("Provenance"))
}

/// Returns the latest sweep at each site and as many earlier ones as fit, the oldest first.
fn recent<'s, 'a>(standings: &'s [Standing<'a>]) -> Vec<&'s SweepRuns<'a>> {
    let points = |sweep: &SweepRuns| {
        sweep.0.iter().map(|run| run.record.point_label()).collect::<IndexSet<_>>().len()
    };
    let mut chosen: Vec<&SweepRuns> = standings.iter().map(Standing::latest).collect();
    let mut earlier: Vec<&SweepRuns> =
        standings.iter().flat_map(|own| own.sweeps.iter().rev().skip(1)).collect();
    earlier.order_by_key(|sweep| std::cmp::Reverse(sweep.record().created));
    let mut shown: usize = chosen.iter().map(|sweep| points(sweep)).sum();
    chosen.extend(earlier.into_iter().take_while(|sweep| {
        shown += points(sweep);
        shown <= HISTORY
    }));
    chosen.order_by_key(|sweep| sweep.record().created);
    chosen
}

fn values(comparison: &Comparison) -> Html {
    let metrics = &comparison.values[..comparison.values.len().min(MOST_METRICS)];
    if metrics.is_empty() {
        return Html::default();
    }
    let mut names = headings(["Configuration", "Passed"]);
    names.extend(metrics.iter().map(|values| {
        let unit = values.unit.map(|unit| format!(" ({unit})")).unwrap_or_default();
        text(format!("{}{unit}", values.name)) + verdict(values).within("div")
    }));
    let rows = comparison.configurations.iter().enumerate().take(MOST_ROWS).map(|(at, own)| {
        let (passed, all) = (own.passed().count(), own.runs.len());
        let state = SweepRuns(own.runs.clone()).state();
        let mut row = vec![text(&own.label), badge(state.style(), format!("{passed} of {all}"))];
        row.extend(metrics.iter().map(|values| {
            let Some(found) = values.found.iter().find(|found| found.at == at) else {
                return text("-");
            };
            let remark = match found.verdict {
                Some(Agreement::Differs) => text(found.remark()).within("small class=bad"),
                Some(Agreement::WithinTolerance) => text(found.remark()).within("small"),
                _ => Html::default(),
            };
            text(found.shown()).within("code") + remark
        }));
        row
    });
    let all = comparison.configurations.len();
    if all <= HISTORY || comparison.values.iter().any(|values| values.verdict == Agreement::Differs)
    {
        return table(names, rows);
    }
    // A long table in which nothing is amiss would bury the plots.
    let summary = metrics.iter().map(|values| {
        let distinct: IndexSet<String> = values.found.iter().map(|found| found.shown()).collect();
        let shown = some_of(distinct).unwrap_or_default();
        vec![text(values.name), verdict(values), text(shown).within("code")]
    });
    table(headings(["Metric", "Verdict", "Values"]), summary)
        + details(&format!("Each of the {all} configurations"), false, table(names, rows))
}

fn verdict(values: &ComparedMetric) -> Html {
    match values.verdict {
        Agreement::NotCompared => Html::default(),
        verdict @ Agreement::FollowsPoint => badge(verdict.style(), verdict.as_str()),
        verdict => badge(verdict.style(), values.conclusion()),
    }
}

fn timing(timing: &Timing) -> Html {
    let shown = &timing.measured[..timing.measured.len().min(MOST_ROWS)];
    let axis = plot::PlotAxis::linear(shown.iter().flat_map(|own| [own.lowest, own.highest]));
    // A scaling study has its own plots.
    let is_plotted = (shown.len() > 1 || shown[0].samples.len() > 1)
        && shown.iter().any(|own| own.scaling.is_none());
    let baseline = timing.common_baseline();
    let row = |own: &ConfigurationTiming| {
        let [speedup, efficiency] =
            own.scaling.as_ref().map(|scaled| scaled.figures()).unwrap_or_default();
        let against = own.against.as_ref().filter(|_| baseline.is_none());
        let against = text(against.map(|label| format!("against {label}")).unwrap_or_default());
        let verdict = own.verdict.map(|verdict| badge(verdict.style(), verdict.as_str()));
        let spread = match own.samples.len() {
            1 => "1 run".into(),
            runs => format!("{}, {runs} runs", own.spread()),
        };
        vec![
            text(&own.configuration),
            number(figure(own.median)) + number(spread).within("small"),
            if is_plotted {
                plot::strip(&axis, own, ("median", own.median))
            } else {
                Html::default()
            },
            number(speedup),
            number(efficiency),
            verdict.unwrap_or_default() + number(own.change_in_percent()) + against.within("small"),
        ]
    };
    let change = baseline.map_or("Change".into(), |label| format!("Against {label}"));
    let mut names =
        headings(["Configuration", "Median and spread", "", "Speed-up", "Efficiency", &change]);
    names[2] = plot::scale(&axis);
    (text(timing.name) + text(timing.legend()).within("span class=note")).within("h3")
        + plot::scaling(timing)
        + table(names, shown.iter().map(row)).within("div class=timing")
}

fn energy((title, measured): (&str, &[ConfigurationTiming])) -> Html {
    let rows = measured.iter().take(MOST_ROWS).map(|own| {
        let [median, spread] = own.energy_figures();
        let verdict = own.verdict.map(|verdict| badge(verdict.style(), verdict.as_str()));
        vec![
            text(&own.configuration),
            number(median),
            if own.samples.len() > 1 { number(spread) } else { Html::default() },
            verdict.unwrap_or_default() + number(own.change_in_percent()),
            text(own.against.as_deref().unwrap_or_default()),
        ]
    });
    let all = table(headings(["Configuration", "Median", "Spread", "Change", "Against"]), rows);
    text(title).within("h3")
        + match measured.len() {
            ..=HISTORY => all,
            many => details(&count(many, "configuration"), false, all),
        }
}

fn changes(comparison: &Comparison) -> Html {
    let changes = &comparison.changes;
    if changes.is_empty() {
        return Html::default();
    }
    let rows = changes.iter().take(MOST_CHANGES).map(|change| {
        let variants = change.values.iter().take(MOST_VARIANTS).map(|variant| {
            let [value, places] = variant.cells();
            (text(value).within("code") + text(places).within("span class=note")).within("div")
        });
        let more =
            left_out(change.values.len(), MOST_VARIANTS, "value", "see `sortie compare --json`");
        vec![text(&change.what), variants.collect::<Html>() + more]
    });
    let list = table(headings(["What", "Value, and where"]), rows)
        + left_out(changes.len(), MOST_CHANGES, "change", "see `sortie compare --json`");
    let summary = format!("What changed between the configurations ({})", changes.len());
    details(&summary, changes.len() <= 5, list)
}

/// How `run` was made: the main facts, and the long lists folded away.
pub fn provenance(run: &Run) -> Html {
    const MAIN: [&str; 7] =
        ["site", "partition", "GPU model", "commit", "uncommitted changes", "command", "toolchain"];
    let (main, rest): (IndexMap<_, _>, IndexMap<_, _>) =
        facts(&run.record).into_iter().partition(|(name, _)| MAIN.contains(&name.as_str()));
    let outcome = &run.record.outcome;
    let own = [
        ("job id", outcome.scheduler_id.clone()),
        ("first node", outcome.host.clone()),
        ("folder", Some(run.dir.to_string_lossy().into_owned())),
        ("request", Some(run.record.request.options.join(" ")).filter(|words| !words.is_empty())),
    ];
    let own = own.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    let more = left_out(rest.len(), MOST_FACTS, "fact", "the run's `run.json` has them all");
    let rest = definitions(own.chain(rest.into_iter().take(MOST_FACTS))) + more;
    let summary = format!("Request, options, modules and libraries of {}", run.id());
    let history = run.record.history().into_iter().map(|terms| (terms.label(), terms.text()));
    definitions(main.into_iter().chain(history)) + details(&summary, false, rest)
}
