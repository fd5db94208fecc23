//! The shell's patterns and brace expansion.

/// The most words that braces may make.
const MOST_WORDS: usize = 4096;

/// Whether `pattern`, in which a backslash quotes, matches all of `text`.
pub fn matches(pattern: &str, text: &str) -> bool {
    let (mut pattern, mut text) = (pattern, text);
    let mut last_star: Option<(&str, &str)> = None;
    loop {
        if let Some(after) = pattern.strip_prefix('*') {
            pattern = after;
            last_star = Some((pattern, text));
            continue;
        }
        let Some(c) = text.chars().next() else { return pattern.is_empty() };
        if let Some(after) = step(pattern, c) {
            (pattern, text) = (after, &text[c.len_utf8()..]);
        } else if let Some((after_star, tried)) = last_star {
            (pattern, text) = (after_star, &tried[tried.ceil_char_boundary(1)..]);
            last_star = Some((pattern, text));
        } else {
            return false;
        }
    }
}

/// The rest of `pattern`, if its first element matches `c`.
fn step(pattern: &str, c: char) -> Option<&str> {
    if let Some((class, after)) = pattern.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let members: Vec<char> = class.trim_start_matches(['!', '^']).chars().collect();
        let in_range = |range: &[char]| range[1] == '-' && (range[0]..=range[2]).contains(&c);
        let found = members.windows(3).any(in_range) || (members.contains(&c) && c != '-');
        return (found != class.starts_with(['!', '^'])).then_some(after);
    }
    match pattern.strip_prefix('?') {
        Some(after) => Some(after),
        None => pattern.strip_prefix('\\').unwrap_or(pattern).strip_prefix(c),
    }
}

/// Whether `matches` understands all of `pattern`.
pub fn is_plain(pattern: &str) -> bool {
    super::is_known(pattern) && !pattern.contains('(') && !pattern.contains("[:")
}

pub fn quote(text: &str) -> String {
    text.chars().flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

/// Expands braces, as in `a{1..3}` and `{x,y}`. Returns `None` if they make too many words.
pub fn expand_braces(word: &str) -> Option<Vec<String>> {
    let mut words = vec![String::new()];
    let mut rest = word;
    while let Some((before, after)) = rest.split_once('{')
        && let Some((inside, after)) = after.split_once('}')
    {
        let choices: Vec<String> = if inside.contains('{') {
            return None;
        } else if inside.contains(',') {
            inside.split(',').map(str::to_owned).collect()
        } else if inside.contains("..") {
            let ends: Vec<&str> = inside.split("..").collect();
            let padded = ends[0].len() > 1 && ends[0].starts_with('0');
            let step = ends.get(2).map_or(Some(1), |step| step.parse::<i32>().ok())?;
            let (first, last) = (ends[0].parse().ok()?, ends[1].parse().ok()?);
            let step = step.checked_abs()?.max(1) * if first > last { -1 } else { 1 };
            let width = if padded { ends[0].len().min(64) } else { 0 };
            sequence(first, step, last)?.map(|number| format!("{number:0width$}")).collect()
        } else {
            vec![format!("{{{inside}}}")]
        };
        let count = words.len() * choices.len();
        if count > MOST_WORDS || count * (word.len() - inside.len()) > 1 << 20 {
            return None;
        }
        let joined =
            |start: &String| choices.iter().map(|c| format!("{start}{before}{c}")).collect();
        words = words.iter().flat_map::<Vec<String>, _>(joined).collect();
        rest = after;
    }
    Some(words.into_iter().map(|start| start + rest).collect())
}

pub fn sequence(first: i32, step: i32, last: i32) -> Option<impl Iterator<Item = i64>> {
    let (first, step, last) = (i64::from(first), i64::from(step), i64::from(last));
    let steps = ((last - first) * step.signum()).checked_div_euclid(step.abs())?;
    (steps < MOST_WORDS as i64).then(|| (0..=steps).map(move |index| first + index * step))
}
