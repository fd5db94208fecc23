//! A folder of `src/` may use only the folders after it.

use std::path::Path;

const ORDER: &str = "fuzz cli report doctor learn bench run build snapshot execute monitor rank explain record check \
                     job recipe site place binary modules slurm node shape trace host diagnostic";

#[test]
fn folders_use_only_later_folders() {
    let order: Vec<&str> = ORDER.split_whitespace().collect();
    let rank = |folder: &str| order.iter().position(|name| *name == folder);
    let used = regex::Regex::new(r"crate::(\{|\w+)").unwrap();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut checked = 0;
    for entry in walkdir::WalkDir::new(&root).min_depth(2) {
        let path = entry.unwrap().into_path();
        if path.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let folder = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let own = rank(folder).unwrap_or_else(|| panic!("src/{folder} has no place in the order"));
        for found in used.captures_iter(&std::fs::read_to_string(&path).unwrap()) {
            assert!(rank(&found[1]) >= Some(own), "{} uses {}", path.display(), &found[0]);
            checked += 1;
        }
    }
    assert!(checked > 10);
}
