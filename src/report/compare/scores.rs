//! The configurations in the order of a score, and which of them is the best.

use anstyle::Style;
use serde::Serialize;

use super::{Configuration, ConfigurationTiming, Quantity, Timing, figure, statistics};
use crate::diagnostic::console::{BAD, DOUBTFUL, GOOD};
use crate::diagnostic::keywords;
use crate::diagnostic::text::count;
use crate::host::Sorting;
use crate::recipe::{Better, Point};
use crate::record::RunState;

/// Means that differ by a smaller share differ only by the rounding of their sums.
const ROUNDING: f64 = 1e-14;

/// One metric by which the configurations are ranked.
#[derive(Serialize)]
pub struct Score<'a> {
    pub name: &'a str,
    pub unit: Option<&'a str>,
    pub better: Better,
    pub quantity: Quantity,
    /// There is none if no run has passed with a number.
    pub best: Option<Rank<'a>>,
    /// Every configuration, the best first.
    pub ranking: Vec<Rank<'a>>,
}

/// One configuration's place under a score.
#[derive(Clone, Serialize)]
pub struct Rank<'a> {
    #[serde(skip)]
    pub at: usize,
    pub configuration: String,
    pub point: &'a Point,
    /// The ids of the runs that passed.
    pub runs: Vec<&'a str>,
    /// The mean of those runs or, as in the tables of times and rates, their median.
    pub value: Option<f64>,
    /// Their standard deviation, which takes two runs.
    pub deviation: Option<f64>,
    pub verdict: Placing,
    #[serde(skip)]
    pub measured: Option<ConfigurationTiming>,
}

keywords! {
    /// How a configuration stands against the best. Those from `Unfinished` on rank below the others, in
    /// this order.
    pub enum Placing as "placing" {
        Best = "best",
        Tied = "tied",
        WithinNoise = "within noise",
        Unrepeated = "one run",
        Worse = "worse",
        Unfinished = "unfinished",
        /// Its mean lacks the repeats that did not pass, which may have been the bad ones.
        PartlyFailed = "some failed",
        /// Its time covers only a part of the work.
        Continued = "continued",
        NoValue = "no value",
    }
}

impl Placing {
    pub fn style(self) -> Style {
        match self {
            Self::Best | Self::Tied => GOOD,
            Self::Unfinished | Self::Continued => DOUBTFUL,
            Self::PartlyFailed | Self::NoValue => BAD,
            Self::WithinNoise | Self::Unrepeated | Self::Worse => Style::new(),
        }
    }
}

/// Ranks by each score. Where there is none, times and rates stand in, unless they are a scaling study's.
pub(super) fn rank<'a>(
    configurations: &[Configuration<'a>],
    timings: &[Timing<'a>],
) -> Vec<Score<'a>> {
    let mut scores: Vec<Score> = Vec::new();
    for (name, metric) in configurations.iter().flat_map(|own| &own.record().expectations) {
        let (unit, Some(better)) = (metric.unit.as_deref(), metric.better) else { continue };
        if !scores.iter().any(|it| (it.name, it.unit, it.better) == (name, unit, better)) {
            let quantity = Quantity::of(name, unit, better);
            scores.push(Score { name, unit, better, quantity, best: None, ranking: Vec::new() });
        }
    }
    let has_score = scores.iter().any(|score| score.quantity == Quantity::Score);
    let is_study = timings.iter().any(|timing| timing.scaling_title().is_some());
    scores.retain(|score| score.quantity == Quantity::Score || !(has_score || is_study));
    for score in &mut scores {
        let timing = timings.iter().find(|timing| score.is_of(timing));
        score.fill(configurations, timing.map_or(&[], |timing| &timing.measured));
    }
    scores
}

impl<'a> Rank<'a> {
    /// Its verdict is `Worse` unless something ranks it lower still.
    fn of(
        (at, configuration): (usize, &Configuration<'a>),
        measured: Option<&ConfigurationTiming>,
        quantity: Quantity,
    ) -> Self {
        let states = || configuration.runs.iter().map(|run| run.state());
        let lacks_number = |own: &ConfigurationTiming| {
            quantity == Quantity::Score && own.samples.len() < configuration.passed().count()
        };
        let has_failed = states().any(|state| !state.is_active() && state != RunState::Passed);
        let verdict = match measured {
            None => Placing::NoValue,
            Some(own) if own.is_partial => Placing::Continued,
            Some(own) if has_failed || lacks_number(own) => Placing::PartlyFailed,
            _ if states().any(RunState::is_active) => Placing::Unfinished,
            _ => Placing::Worse,
        };
        let centre = |own: &ConfigurationTiming| match quantity {
            Quantity::Score => statistics::mean(&own.samples),
            _ => own.median,
        };
        Self {
            at,
            configuration: configuration.label.clone(),
            point: &configuration.record().point,
            runs: configuration.passed().map(|run| run.id()).collect(),
            value: measured.map(centre),
            deviation: measured.and_then(|own| statistics::deviation(&own.samples)),
            verdict,
            measured: measured.cloned(),
        }
    }

    fn samples(&self) -> &[f64] {
        self.measured.as_ref().map_or(&[], |own| &own.samples)
    }
}

impl<'a> Score<'a> {
    pub fn is_of(&self, timing: &Timing) -> bool {
        (timing.name, timing.unit, timing.better) == (self.name, self.unit, self.better)
    }

    fn fill(&mut self, configurations: &[Configuration<'a>], measured: &[ConfigurationTiming]) {
        let of_one = |own: (usize, _)| {
            let found = measured.binary_search_by_key(&own.0, |it| it.at).ok();
            Rank::of(own, found.map(|at| &measured[at]), self.quantity)
        };
        let mut ranking = Vec::from_iter(configurations.iter().enumerate().map(of_one));
        ranking
            .order_by(|a, b| a.verdict.cmp(&b.verdict).then(self.cost(a).total_cmp(&self.cost(b))));
        if let [best, others @ ..] = &mut ranking[..]
            && best.verdict < Placing::Continued
        {
            judge(best, others);
            self.best = Some(best.clone());
        }
        self.ranking = ranking;
    }

    /// The value with the sign that makes less better.
    fn cost(&self, rank: &Rank) -> f64 {
        rank.value.map_or(f64::MAX, |it| if self.better == Better::Higher { -it } else { it })
    }

    /// "mean" or "median".
    pub fn average(&self) -> &'static str {
        if self.quantity == Quantity::Score { "mean" } else { "median" }
    }

    /// Returns a text such as "%, higher is better".
    pub fn legend(&self) -> String {
        let unit = self.unit.map(|unit| format!("{unit}, ")).unwrap_or_default();
        format!("{unit}{} is better", self.better)
    }

    /// Returns a text such as "0.9125 ± 0.0021", with the digits that tell the best from the next.
    pub fn shown(&self, rank: &Rank) -> String {
        let Some(value) = rank.value else { return "-".into() };
        let first = self.ranking[0].value.unwrap_or(value);
        let apart = self.ranking.iter().filter(|it| it.verdict != Placing::Tied).skip(1);
        let next = apart.filter_map(|it| it.value).find(|next| *next != first);
        let with_digits = |number: f64, digits: usize| match digits {
            4 => figure(number),
            _ if (1e-3..1e6).contains(&number.abs()) => {
                let decimals = digits as i32 - 1 - number.abs().log10().floor() as i32;
                format!("{number:.*}", decimals.max(0) as usize)
            }
            _ => format!("{number:.*e}", digits - 1),
        };
        let tells_apart = |digits: &usize| {
            next.is_none_or(|next| with_digits(next, *digits) != with_digits(first, *digits))
        };
        let spread = rank.deviation.map(|deviation| match deviation {
            0.0 => " ± 0".into(),
            _ => format!(" ± {}", with_digits(deviation, 2)),
        });
        with_digits(value, (4..10).find(tells_apart).unwrap_or(10)) + &spread.unwrap_or_default()
    }

    /// Names the best configuration, and says in further sentences how far that can be trusted.
    pub fn conclusion(&self, configurations: &[Configuration]) -> Vec<String> {
        let name = self.name;
        let Some(best) = &self.best else {
            return vec![format!(
                "No point is the best by {name}: no passed run gives a number that counts."
            )];
        };
        let number = |verdict| self.ranking[1..].iter().filter(|it| it.verdict == verdict).count();
        let passed = |rank: &Rank| {
            format!("{} of {}", rank.runs.len(), count(configurations[rank.at].runs.len(), "run"))
        };
        let runs = super::some_of(&best.runs).unwrap_or_default();
        let (label, value) = (&best.configuration, self.shown(best));
        let mut sentences = vec![format!("Best {name}: {label}, with {value} ({runs}).")];
        let mut add =
            |applies: bool, sentence: String| sentences.extend(applies.then_some(sentence));
        let (tied, near) = (number(Placing::Tied), number(Placing::WithinNoise));
        add(tied > 0, format!("It is tied with {}.", count(tied, "other point")));
        add(near > 0, format!("Its lead over {} is within the noise.", count(near, "other point")));
        add(
            number(Placing::Unrepeated) > 0,
            "With only one run of a point, a lead cannot be told from noise.".into(),
        );
        add(
            best.verdict == Placing::PartlyFailed,
            format!("No point passed in all its repeats, and this one did in {}.", passed(best)),
        );
        let ahead = self.ranking.iter().filter(|it| self.cost(it) < self.cost(best));
        let ahead = ahead.filter(|it| it.verdict > best.verdict && it.verdict > Placing::Worse);
        if let Some(own) = ahead.min_by(|a, b| self.cost(a).total_cmp(&self.cost(b))) {
            let why = match own.verdict {
                Placing::Continued => "it went on from a checkpoint".into(),
                _ => format!("that rests on {}", passed(own)),
            };
            add(true, format!("{} has {}, but {why}.", own.configuration, self.shown(own)));
        }
        let all = configurations.iter().flat_map(|own| &own.runs);
        let active = all.filter(|run| run.state().is_active()).count();
        add(active > 0, format!("This may change, with {} still to end.", count(active, "run")));
        sentences
    }
}

/// Sets each configuration whose repeats have all passed against the `best`.
fn judge(best: &mut Rank, others: &mut [Rank]) {
    let others = Vec::from_iter(others.iter_mut().filter(|it| it.verdict == Placing::Worse));
    let p_values = others.iter().map(|it| statistics::p_value(best.samples(), it.samples(), 0.0));
    let p_values = Vec::from_iter(p_values);
    let threshold = statistics::threshold(p_values.iter().flatten().copied());
    for (own, p_value) in others.into_iter().zip(p_values) {
        let is_equal = |(a, b): (f64, f64)| (a - b).abs() <= ROUNDING * a.abs();
        own.verdict = match p_value {
            _ if best.value.zip(own.value).is_some_and(is_equal) => Placing::Tied,
            None => Placing::Unrepeated,
            Some(p_value) if p_value > threshold => Placing::WithinNoise,
            Some(_) => Placing::Worse,
        };
    }
    if best.verdict == Placing::Worse {
        best.verdict = Placing::Best;
    }
}
