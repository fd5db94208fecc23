//! The points of a job: each case with each combination of the values of `vary`.

use indexmap::IndexMap;

use super::{Job, Scalar, range};
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, Result};
use crate::host::{Document, keys_of};
use crate::shape::Shape;

/// The most runs that one job may make.
pub const MOST_RUNS: usize = 10_000;
/// From so many runs on, a sweep is worth memory of its own.
const LARGE_SWEEP: usize = 200;
/// The key under which a point names its case.
const CASE: &str = "case";

/// The values that set one run apart from the others of its job.
pub type Point = IndexMap<String, Scalar>;

/// What the command line says about every job that it names.
#[derive(Debug, Clone, Default)]
pub struct Sweep {
    pub shape: Shape,
    /// Each as `KEY=A,B`.
    pub vary: Vec<String>,
    pub repeat: Option<u32>,
    /// Unless this is empty, only these points are run, each as that repeat.
    pub only: Vec<(Point, u32)>,
}

/// A key that varies, and each of its values with the settings that it brings.
struct SweepAxis {
    key: String,
    choices: Vec<(Scalar, Document)>,
}

impl Sweep {
    /// A sweep that sets `shape` and varies nothing.
    pub fn of(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }

    /// Returns the job `name`, whose table is `own`, at each of its points.
    pub(super) fn points(
        &self,
        name: &str,
        defaults: &Document,
        own: &Document,
    ) -> Result<Vec<(Point, Job)>> {
        let merged = defaults.under(own);
        let mut axes = self.axes(&merged)?;
        self.narrow(name, &mut axes).map_err(|error| error.at(own.locate(&[])))?;
        let repeat = self.repeat.or(merged.value("repeat")?).unwrap_or(1) as usize;
        let points =
            axes.iter().fold(1usize, |product, axis| product.saturating_mul(axis.choices.len()));
        if points.saturating_mul(repeat) > MOST_RUNS {
            let size = format!("{} of {}", count(points, "point"), count(repeat, "run"));
            let message = format!("`{name}` has {size}, above the limit of {MOST_RUNS} runs");
            return Err(Error::new(message).hint("split the sweep into several jobs"));
        }
        let (defaults, own) =
            (defaults.without(&["vary", "cases"]), own.without(&["vary", "cases"]));
        if points * repeat >= LARGE_SWEEP {
            crate::host::arena::reserve();
        }
        let plain = Job::from_layers(name, &[&defaults, &own], &self.shape).ok();
        let mut made = Vec::with_capacity(points);
        (0..points)
            .map(|index| {
                let mut point = Point::new();
                let mut settings: Option<Document> = None;
                let mut case = Point::new();
                let mut stride = points;
                for axis in &axes {
                    stride /= axis.choices.len();
                    let (value, setting) = &axis.choices[index / stride % axis.choices.len()];
                    point.insert(axis.key.clone(), value.clone());
                    settings =
                        Some(settings.map_or_else(|| setting.clone(), |it| it.under(setting)));
                    if axis.key == CASE {
                        flatten("", setting.decode()?, &mut case);
                    }
                }
                let settings = settings.unwrap_or_default();
                let mut job = match plain.as_ref().and_then(|it| it.with_vars(&settings)) {
                    Some(job) => job,
                    None => Job::from_layers(name, &[&defaults, &own, &settings], &self.shape)?,
                };
                job.case = case;
                Ok((point, job))
            })
            .filter(|it: &Result<(Point, Job)>| {
                it.as_ref().map_or(true, |(point, _)| self.wants(point))
            })
            .try_for_each(|it: Result<_>| it.map(|point| made.push(point)))?;
        Ok(made)
    }

    fn wants(&self, point: &Point) -> bool {
        self.only.is_empty() || self.only.iter().any(|(wanted, _)| wanted == point)
    }

    /// Drops the values that no point of `only` has. Fails unless `axes` lead to each of those points.
    fn narrow(&self, name: &str, axes: &mut [SweepAxis]) -> Result<()> {
        for (point, _) in &self.only {
            let leads_there = |axis: &SweepAxis| {
                axis.choices.iter().any(|(value, _)| point.get(&axis.key) == Some(value))
            };
            if point.len() != axes.len() || !axes.iter().all(leads_there) {
                let keys = Vec::from_iter(point.iter().map(|(key, it)| format!(" {key}={it}")));
                let which = if keys.is_empty() { " without `vary`".into() } else { keys.concat() };
                return Err(error!("job `{name}` no longer has the point{which}")
                    .hint("give its `vary` and `cases` the values that they had"));
            }
        }
        for SweepAxis { key, choices } in axes.iter_mut().filter(|_| !self.only.is_empty()) {
            choices.retain(|(value, _)| self.only.iter().any(|(it, _)| it.get(key) == Some(value)));
        }
        Ok(())
    }

    /// Returns what varies. A flag that fixes a key replaces the recipe's list for it, as `--vary` does.
    fn axes(&self, job: &Document) -> Result<Vec<SweepAxis>> {
        let flags = serde_json::to_value(&self.shape).unwrap_or_default();
        let is_fixed = |key: &str| {
            flags.get(key).is_some_and(|value| !value.is_null() && value != &serde_json::json!([]))
        };
        let mut axes = Vec::from_iter(cases(job)?);
        axes.extend(varied(&job.table("vary")?)?.into_iter().filter(|axis| !is_fixed(&axis.key)));
        for flag in &self.vary {
            for axis in varied(&vary_flag(flag)?)? {
                if is_fixed(&axis.key) {
                    let message = format!("`{}` is both varied and fixed by a flag", axis.key);
                    return Err(Error::new(message).hint("leave one of the two out"));
                }
                axes.retain(|other| other.key != axis.key);
                axes.push(axis);
            }
        }
        Ok(axes)
    }
}

fn flatten(prefix: &str, table: toml::Table, into: &mut Point) {
    for (key, value) in table {
        match value {
            toml::Value::Table(inner) => flatten(&format!("{prefix}{key}."), inner, into),
            value => {
                let written = Scalar::Text(value.to_string());
                into.insert(format!("{prefix}{key}"), value.try_into().unwrap_or(written));
            }
        }
    }
}

/// Returns the keys in which the points of a job can differ, apart from variables that only `--vary`
/// names.
pub(super) fn keys_of_points(job: &Document) -> Result<Vec<String>> {
    let mut keys: Vec<String> =
        variable_keys().into_iter().chain([CASE]).map(str::to_owned).collect();
    keys.extend(Sweep::default().axes(job)?.into_iter().map(|axis| axis.key));
    keys.extend(job.table("vars")?.keys().map(|name| format!("vars.{name}")));
    Ok(keys)
}

fn variable_keys() -> Vec<&'static str> {
    [keys_of::<Shape>(), &["env", "vars", "bind", "container"]].concat()
}

/// Refuses a mistake in a job's `vary` and `cases`.
pub(super) fn validate(job: &Document) -> Result<()> {
    let fixed = job.without(&["vary", "cases"]);
    for axis in Sweep::default().axes(job)? {
        for (_, setting) in &axis.choices {
            let point = Job::from_layers("", &[&fixed, setting], &Shape::default())?;
            if axis.key == CASE {
                point.validate_goal()?;
            }
            let metrics = point.document.table("metric")?;
            for name in setting.table("metric")?.keys() {
                point.metric[name].validate(&metrics.table(name)?)?;
            }
        }
    }
    Ok(())
}

fn cases(job: &Document) -> Result<Option<SweepAxis>> {
    let mut keys = Job::valid_keys();
    keys.retain(|key| !["vary", "cases", "repeat", "pack"].contains(key));
    keys.push("name");
    let mut choices: Vec<(Scalar, Document)> = Vec::new();
    let cases = job.list_of_tables("cases")?;
    check_length("cases", cases.len()).map_err(|error| error.at(job.locate(&["cases"])))?;
    for (index, case) in cases.iter().map(Document::with_dotted_keys).enumerate() {
        case.allow_only(&keys)?;
        let name: Scalar = case.value("name")?.unwrap_or(Scalar::Integer(index as i64 + 1));
        if choices.iter().any(|(other, _)| *other == name) {
            return Err(error!("two cases are named `{name}`")
                .at(case.locate(&["name"]))
                .hint("give each its own name"));
        }
        choices.push((name, case.without(&["name"])));
    }
    Ok((!choices.is_empty()).then(|| SweepAxis { key: CASE.to_owned(), choices }))
}

fn varied(vary: &Document) -> Result<Vec<SweepAxis>> {
    let vary = vary.with_dotted_keys();
    vary.allow_only(&variable_keys())?;
    let mut room = MOST_RUNS;
    let vary = vary.with_ranges(&mut |text| {
        let numbers = range::whole_numbers(text, room)?;
        room -= numbers.clone().map_or(0, Iterator::count);
        Ok(numbers)
    })?;
    let mut axes = Vec::new();
    for (key, settings) in vary.alternatives()? {
        let path: Vec<&str> = key.splitn(2, '.').collect();
        check_length(&key, settings.len()).map_err(|error| error.at(vary.locate(&path)))?;
        if settings.is_empty() {
            return Err(error!("`{key}` has no values to take")
                .at(vary.locate(&path))
                .hint("list at least one"));
        }
        let choice = |setting: Document| {
            let value = match path[..] {
                [table, name] => setting.table(table)?.value(name)?,
                _ => setting.value(&key)?,
            };
            let nested = || error!("`{key}` is nested too deeply").at(vary.locate(&path));
            Ok((value.ok_or_else(nested)?, setting))
        };
        let choices = settings.into_iter().map(choice).collect::<Result<_>>()?;
        axes.push(SweepAxis { key, choices });
    }
    Ok(axes)
}

fn check_length(key: &str, values: usize) -> Result<()> {
    if values > MOST_RUNS {
        let excess = format!("`{key}` has {values} values, above the limit of {MOST_RUNS} runs");
        return Err(Error::new(excess).hint("split the sweep into several jobs"));
    }
    Ok(())
}

/// The key that the flag `KEY=A,B` varies, as a point has it.
pub fn key_of_flag(flag: &str) -> String {
    let key = flag.split('=').next().unwrap_or_default().trim();
    if key.contains('.') { key.to_owned() } else { key.replace('-', "_") }
}

/// Turns `KEY=A,B` into the TOML that a recipe would hold.
fn vary_flag(flag: &str) -> Result<Document> {
    let (key, values) = flag.split_once('=').ok_or_else(|| {
        error!("`--vary {flag}` gives no values").hint("write it as `--vary ranks=1,2,4`")
    })?;
    let quoted = |text: &str| toml::Value::from(text).to_string();
    let key = match key.trim().split_once('.') {
        Some((table, name)) => format!("{}.{}", quoted(table), quoted(name)),
        None => quoted(&key.trim().replace('-', "_")),
    };
    // Only text that reads back the same is a number, so that `007` and `1.10` arrive as typed.
    let value = |text: &str| match serde_json::from_str::<Scalar>(text) {
        Ok(value) if value.to_string() == text => text.to_owned(),
        _ => quoted(text),
    };
    values.split(',').try_for_each(range::refuse_fractions)?;
    let values: Vec<String> = values.split(',').map(|text| value(text.trim())).collect();
    Document::parse("--vary", &format!("{key} = [{}]", values.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn points(job: &str, sweep: &Sweep) -> Result<Vec<(Point, Job)>> {
        sweep.points("j", &Document::default(), &Document::parse("f", job)?)
    }

    #[test]
    fn cases_and_values_multiply() {
        let job = "cases = [{name = 's', nodes = 1, vars.n = 8}, {name = 'l', nodes = 2}]\n\
                   vars.n = 9\nvary.env.X = ['a', 'b']\nvary.ranks = [2, 4]";
        let sweep = Sweep { vary: vec!["ranks=6,8,16".into()], ..Sweep::default() };
        let points = points(job, &sweep).unwrap();
        assert_eq!(points.len(), 12);
        let (point, job) = &points[10];
        assert_eq!(serde_json::to_string(point).unwrap(), r#"{"case":"l","env.X":"b","ranks":8}"#);
        assert_eq!(job.shape.nodes.unwrap().get(), 2);
        assert_eq!(
            (job.vars["n"].to_string(), job.env.0["X"].to_string()),
            ("9".into(), "b".into())
        );
    }

    #[test]
    fn a_dotted_key_may_be_in_quotes() {
        let job = "vary.'env.X' = ['a', 'b']\nvary.env.Y = [1]\ncases = [{'vars.n' = 8}]";
        let (point, job) = &points(job, &Sweep::default()).unwrap()[1];
        assert_eq!(serde_json::to_string(point).unwrap(), r#"{"case":1,"env.X":"b","env.Y":1}"#);
        assert_eq!([&job.env.0["X"], &job.vars["n"]].map(Scalar::to_string), ["b", "8"]);
    }

    #[test]
    fn a_range_holds_its_ends_and_other_text_stays_text() {
        let values = |job: &str, flag: &[&str]| {
            let sweep =
                Sweep { vary: flag.iter().map(|it| it.to_string()).collect(), ..Sweep::default() };
            let values = points(job, &sweep).map_err(|error| error.message().to_owned())?;
            let values = Vec::from_iter(values.iter().map(|(point, _)| &point[0]));
            Ok::<_, String>(serde_json::to_string(&values).unwrap())
        };
        assert_eq!(values("vary.ranks = '1..3'", &[]).unwrap(), "[1,2,3]");
        assert_eq!(
            values("vary.env.N = ['-2..-1', 7, '9..9', ['1..2']]", &[]).unwrap(),
            r#"[-2,-1,7,9,["1..2"]]"#
        );
        assert_eq!(
            values("", &["vars.n=-1..1,../a,1..5.txt,1..,a..b"]).unwrap(),
            r#"[-1,0,1,"../a","1..5.txt","1..","a..b"]"#
        );
        for (range, message) in [
            ("5..1", "is empty"),
            ("01..10", "leading zeros"),
            ("0.1..0.5", "not a range of whole numbers"),
            ("0..10000", "above the limit"),
            ("1..6000,1..6000", "above the limit"),
            ("-9223372036854775808..9223372036854775807", "above the limit"),
            ("1..99999999999999999999", "above the limit"),
        ] {
            assert!(
                values("", &[&format!("vars.n={range}")]).unwrap_err().contains(message),
                "{range}"
            );
        }
    }

    #[test]
    fn a_flag_fixes_a_varied_key() {
        let sweep = Sweep { shape: toml::from_str("ranks = 3").unwrap(), ..Sweep::default() };
        assert_eq!(points("vary.ranks = [1, 2]", &sweep).unwrap().len(), 1);
    }

    #[test]
    fn an_oversized_sweep_is_refused_before_it_is_made() {
        let job: String = (0..70).map(|axis| format!("vary.vars.a{axis} = [1, 2]\n")).collect();
        assert!(points(&job, &Sweep::default()).unwrap_err().message().contains("above the limit"));
    }
}
