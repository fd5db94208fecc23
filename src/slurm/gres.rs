//! Generic resources, as Slurm writes them for a node or a job.

/// One item of a list such as `gpu:a100:4(S:0-1),shard:a100:16`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gres<'a> {
    pub name: &'a str,
    /// Slurm's "type", such as the GPU model.
    pub kind: Option<&'a str>,
    pub count: u64,
    /// What stands in parentheses, such as `S:0-1` or `IDX:0,3`.
    pub detail: Option<&'a str>,
}

impl<'a> Gres<'a> {
    /// Every item of `text`, in the forms of all Slurm versions.
    pub fn list(text: &'a str) -> impl Iterator<Item = Self> {
        let mut depth = 0_i32;
        let separates = move |c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth <= 0
        };
        text.split(separates).filter_map(Self::item)
    }

    pub fn gpus(text: &'a str) -> impl Iterator<Item = Self> {
        Self::list(text).filter(|gres| gres.name == "gpu")
    }

    fn item(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let text = ["gres/", "gres:"].iter().find_map(|p| text.strip_prefix(p)).unwrap_or(text);
        // A missing type may be written `(null)`, which is no detail.
        let opening = text.rfind('(').filter(|at| !text[*at..].starts_with("(null)"));
        let (body, detail) = match opening {
            Some(at) => (&text[..at], Some(text[at + 1..].trim_end_matches(')'))),
            None => (text, None),
        };
        let parts = body.split([':', '=']).filter(|part| !["no_consume", "(null)"].contains(part));
        let mut parts = Vec::from_iter(parts);
        let count = parts[parts.len().min(1)..].last().and_then(|last| count(last));
        parts.truncate(parts.len() - usize::from(count.is_some()));
        let name = parts.first().filter(|name| !["", "N/A"].contains(name))?;
        Some(Self { name, kind: parts.get(1).copied(), count: count.unwrap_or(1), detail })
    }
}

fn count(text: &str) -> Option<u64> {
    let digits = text.trim_end_matches(['K', 'M', 'G', 'T']);
    let power = match &text[digits.len()..] {
        "" => 0,
        suffix => "KMGT".find(suffix)? + 1,
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(text: &str) -> Vec<(Option<&str>, u64)> {
        Gres::gpus(text).map(|gres| (gres.kind, gres.count)).collect()
    }

    #[test]
    fn reads_the_forms_of_all_versions() {
        for text in ["gpu:4", "gres:gpu:4", "gres/gpu:4", "gres/gpu=4", "gpu:(null):4(IDX:0-3)"] {
            assert_eq!(gpus(text), [(None, 4)], "{text}");
        }
        assert_eq!(
            gpus("gpu:h200:3(IDX:0-1,3),vis:no_consume:1,shard:h200:8,gpu:2080:2(S:0),gpu:a40"),
            [(Some("h200"), 3), (Some("2080"), 2), (Some("a40"), 1)]
        );
        assert_eq!(Gres::list("tmp:2K(S:0,1)").next().map(|gres| gres.count), Some(2048));
        for text in ["", "(null)", "N/A", ",,", "((", ")("] {
            assert_eq!(gpus(text), [], "{text}");
        }
    }
}
