//! The figures in `docs/limits.md` are those of the code.

use regex::Regex;

use super::assert_none;
use crate::support::repository;

/// A comment after each figure names a top folder of `src/` and a constant anywhere inside it, as
/// in `4 MiB<!-- check LARGEST_SCRIPT -->`.
#[test]
fn each_figure_is_the_value_of_its_constant() {
    let page = fs_err::read_to_string(repository().join("docs/limits.md")).unwrap();
    let figure = Regex::new(r"(\d[\d,]*)(?: ([KMG])iB)?<!-- (\w+) (\w+) -->").unwrap();
    let mut faults = Vec::new();
    for found in figure.captures_iter(&page) {
        let power = found.get(2).map_or(0, |unit| "KMG".find(unit.as_str()).unwrap() + 1);
        let values = values_of(&found[4], &found[3]);
        if !values.contains(&(number(&found[1]) << (10 * power))) {
            faults.push(format!("docs/limits.md has `{}`, and the code {values:?}", &found[0]));
        }
    }
    let rows = Vec::from_iter(page.lines().filter(|line| line.starts_with("| ")));
    assert!(rows.len() > 1, "docs/limits.md has no table");
    for row in rows {
        if figure.replace_all(row, "").contains(|c: char| c.is_ascii_digit()) {
            faults.push(format!("a figure names no constant in {row}"));
        }
    }
    assert_none(&faults);
}

/// The values of all the constants with this name under `src/FOLDER`.
fn values_of(name: &str, folder: &str) -> Vec<u64> {
    let constant = Regex::new(&format!(r"const {name}: \w+ = ([\d_]+)(?: << (\d+))?;")).unwrap();
    let files = walkdir::WalkDir::new(repository().join("src").join(folder)).into_iter();
    let code: String =
        files.filter_map(|it| fs_err::read_to_string(it.ok()?.path()).ok()).collect();
    let values = constant
        .captures_iter(&code)
        .map(|found| number(&found[1]) << found.get(2).map_or(0, |shift| number(shift.as_str())));
    values.collect()
}

fn number(text: &str) -> u64 {
    text.replace([',', '_'], "").parse().unwrap()
}
