use std::collections::HashSet;
use std::path::PathBuf;

use regex::Regex;

use super::{Page, assert_none, pages};
use crate::support::repository;

/// A link or an image. The first group is its path, and the second its anchor.
const LINK: &str = r#"(?:\]\(|src=")([^)"\#]*)(?:\#([^)]*))?"#;

/// As GitHub makes them from the headings.
fn anchors(page: &Page) -> impl Iterator<Item = String> {
    page.prose.lines().filter(|line| line.starts_with('#')).map(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
    })
}

#[test]
fn every_link_has_its_target_and_every_page_a_link() {
    let link = Regex::new(LINK).unwrap();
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

/// The files and folders at the top of the repository that `dev/package` copies to `share/doc`.
fn installed() -> Vec<PathBuf> {
    let script = fs_err::read_to_string(repository().join("dev/package")).unwrap();
    let copy = Regex::new(r"git ls-files -z (.*) \| xargs .*/doc/sortie").unwrap();
    let patterns = shlex::split(&copy.captures(&script).unwrap()[1]).unwrap();
    let is_listed = |name: &str| {
        patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => name.starts_with(start),
            None => name == pattern,
        })
    };
    let entries = fs_err::read_dir(repository().canonicalize().unwrap()).unwrap().flatten();
    entries.filter(|it| is_listed(&it.file_name().to_string_lossy())).map(|it| it.path()).collect()
}

#[test]
fn the_links_of_the_installed_pages_stay_inside_the_installed_files() {
    let (link, installed) = (Regex::new(LINK).unwrap(), installed());
    let files = installed.iter().flat_map(walkdir::WalkDir::new).map(|it| it.unwrap().into_path());
    let paths = Vec::from_iter(files.filter(|path| path.extension().is_some_and(|it| it == "md")));
    assert!(paths.len() > pages().len(), "the manual and the changelog must be installed");
    let mut faults = Vec::new();
    for page in paths.into_iter().map(Page::read) {
        for found in link.captures_iter(&page.prose) {
            let path = found[1].trim_end();
            let target = page.path.with_file_name(path).canonicalize();
            let is_installed =
                target.is_ok_and(|target| installed.iter().any(|it| target.starts_with(it)));
            if !(is_installed || path.is_empty() || path.contains("://")) {
                faults.push(format!("{}: `{path}` is not installed", page.path.display()));
            }
        }
    }
    assert_none(&faults);
}
