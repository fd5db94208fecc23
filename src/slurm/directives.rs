//! Which `#SBATCH` lines `sbatch` reads, and how it splits them into words.

use std::ops::Range;

pub const MARKER: &str = "#SBATCH";

/// One word of a directive, without its quotes.
#[derive(Debug, Clone, PartialEq)]
pub struct Word {
    pub text: String,
    /// Its bytes in the script.
    pub span: Range<usize>,
}

impl AsRef<str> for Word {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

/// The `#SBATCH` lines of a script, as `sbatch` reads them.
#[derive(Debug, Default)]
pub struct Directives {
    /// One command line for each component of a heterogeneous job, and otherwise just one.
    pub groups: Vec<Vec<Word>>,
    /// The text that makes `sbatch` give up, with the reason.
    pub refused: Vec<(Range<usize>, &'static str)>,
    /// Where the first command starts, after which nothing is read.
    pub end: usize,
}

impl Directives {
    pub fn read(script: &str) -> Self {
        let mut directives = Self { groups: vec![Vec::new()], ..Self::default() };
        for line in script.split_inclusive('\n') {
            let visible = line.trim_start_matches(is_space);
            if let Some(rest) = line.strip_prefix(MARKER).or(line.strip_prefix("#SLURM ")) {
                directives.split(rest, directives.end + line.len() - rest.len());
            } else if !visible.is_empty() && !visible.starts_with('#') {
                break;
            }
            directives.end += line.len();
        }
        directives
    }

    fn split(&mut self, line: &str, offset: usize) {
        let mut rest = line.trim_end_matches('\n');
        let end = offset + rest.len();
        loop {
            rest = rest.trim_start_matches(is_space);
            let start = end - rest.len();
            if rest.starts_with(':') {
                return self.refused.push((start..start + 1, "a colon cannot start a word here"));
            }
            let Some((text, length)) = first_word(rest) else {
                return self.refused.push((start..end, "this quote is never closed"));
            };
            // An empty word, such as "", ends the line as a comment does.
            if text.is_empty() {
                return;
            }
            rest = &rest[length..];
            if ["hetjob", "packjob"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
                return self.groups.push(Vec::new());
            }
            if let Some(group) = self.groups.last_mut() {
                group.push(Word { text, span: start..start + length });
            }
        }
    }
}

fn is_space(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

/// The first word and its length in bytes. Returns `None` where a quote stays open.
fn first_word(line: &str) -> Option<(String, usize)> {
    let mut text = String::new();
    let (mut quote, mut escaped) = (None, false);
    for (offset, c) in line.char_indices() {
        match (c, quote) {
            // A backslash protects a plain space alone, and in Slurm 22.05 not even that.
            (_, None) if is_space(c) && !(escaped && c == ' ') => return Some((text, offset)),
            _ if std::mem::take(&mut escaped) => text.push(c),
            ('\\', _) => escaped = true,
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('#', None) => return Some((text, offset)),
            _ => text.push(c),
        }
    }
    quote.is_none().then_some((text, line.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(script: &str) -> Vec<Vec<String>> {
        let texts = |group: Vec<Word>| group.into_iter().map(|word| word.text).collect();
        Directives::read(script).groups.into_iter().map(texts).collect()
    }

    #[test]
    fn reads_up_to_the_first_command() {
        let script =
            "#!/bin/sh\n\n # a\n#SBATCH -J 'a b'#c\n##SBATCH -N9\n#SBATCH-N2\nls\n#SBATCH -n1";
        assert_eq!(words(script), [["-J", "a b", "-N2"]]);
        assert_eq!(words("#SBATCH -N1\n#SBATCH HetJob\n#SBATCH -N2"), [["-N1"], ["-N2"]]);
        assert_eq!(Directives::read("#SBATCH -J it's\n").refused[0].0, 11..15);
    }
}
