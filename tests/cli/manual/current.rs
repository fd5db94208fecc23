//! Keeps the generated parts of the manual current. The unit tests of `src/cli` use it too.

use std::path::{Path, PathBuf};

/// Fails unless `docs/PAGE` is `text`. Under `dev/manual`, it writes the page instead.
#[expect(clippy::disallowed_methods, reason = "the variable is the tests' own")]
pub fn page(page: &str, text: &str) {
    if fs_err::read_to_string(path_of(page)).is_ok_and(|committed| committed == text) {
        return;
    }
    let may_write = std::env::var_os("SORTIE_UPDATE_MANUAL").is_some();
    assert!(may_write, "docs/{page} is out of date; `dev/manual` writes it again");
    fs_err::write(path_of(page), text).unwrap();
}

/// The same for the parts of a page between `<!-- dev/manual writes NAME -->` and `<!-- end -->`.
pub fn parts(name: &str, parts: &[(&str, String)]) {
    let mut text = fs_err::read_to_string(path_of(name)).unwrap();
    for (part, body) in parts {
        let mark = format!("<!-- dev/manual writes {part} -->\n");
        let start =
            text.find(&mark).unwrap_or_else(|| panic!("docs/{name} lacks {mark}")) + mark.len();
        let end = start + text[start..].find("<!-- end -->").unwrap();
        text.replace_range(start..end, &format!("\n{}\n\n", body.trim()));
    }
    page(name, &text);
}

/// In Markdown.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut text = format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(headings.len()));
    for row in rows {
        let cells = row.iter().map(|cell| cell.replace('|', "\\|").replace('\n', " "));
        text += &format!("| {} |\n", Vec::from_iter(cells).join(" | "));
    }
    text
}

fn path_of(page: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page)
}
