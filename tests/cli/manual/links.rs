use std::collections::HashSet;

use regex::Regex;

use super::{Page, assert_none, pages};

/// As GitHub makes them from the headings.
fn anchors(page: &Page) -> impl Iterator<Item = String> {
    page.prose.lines().filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
    })
}

#[test]
fn every_link_has_its_target_and_every_page_a_link() {
    let link = Regex::new(r#"(?:\]\(|src=")([^)"\#]*)(?:\#([^)]*))?"#).unwrap();
    let pages = pages();
    let (mut faults, mut linked) = (Vec::new(), HashSet::new());
    for page in &pages {
        for found in link.captures_iter(&page.prose).filter(|found| !found[1].contains("://")) {
            let target = match found[1].trim_end() {
                "" => Some(page.path.clone()),
                path => page.path.with_file_name(path).canonicalize().ok(),
            };
            let other = pages.iter().find(|other| Some(&other.path) == target.as_ref());
            let has = |anchor| other.is_some_and(|other| anchors(other).any(|own| own == anchor));
            if target.is_none() || found.get(2).is_some_and(|anchor| !has(anchor.as_str())) {
                faults.push(format!("{}: `{}` leads nowhere", page.path.display(), &found[0]));
            }
            linked.extend(target.filter(|target| *target != page.path));
        }
    }
    let is_lost = |page: &&Page| !linked.contains(&page.path) && !page.path.ends_with("README.md");
    let lost = pages.iter().filter(is_lost);
    faults.extend(lost.map(|page| format!("no page links to {}", page.path.display())));
    assert_none(&faults);
}
