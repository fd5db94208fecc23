//! The commands that scripts print and compute with, as far as job sizes and wrappers need them.

use super::run::{Shell, Success};
use super::words::unescape;
use super::{Text, UNKNOWN, is_known, pattern};

const LONGEST_OUTPUT: usize = 1 << 18;

impl Shell<'_> {
    pub(super) fn print(&mut self, text: Text) {
        self.spend(text.value.len() / 64);
        if let Some(output) = &mut self.output {
            append(output, text);
        }
    }

    pub(super) fn save(&mut self, path: &str, mut text: Text, appends: bool) {
        if appends && let Some(mut old) = self.state.written(path).cloned() {
            self.spend(old.value.len() / 64);
            append(&mut old, text);
            text = old;
        }
        self.spend(self.state.files.len() / 8);
        self.state.write(path, text);
    }

    pub(super) fn working_folder(&self) -> String {
        if self.state.folder.is_empty() { ".".into() } else { self.state.folder.clone() }
    }

    /// Imitates a common utility. Returns `None` if `words` must be recorded as a call instead.
    pub(super) fn utility(&mut self, words: &[Text]) -> Option<Success> {
        let (first, rest) = words.split_first()?;
        let values: Vec<&str> = rest.iter().map(|word| word.value.as_str()).collect();
        let input = self.enclosing.input.clone().unwrap_or(Text::new(UNKNOWN));
        let line = |text: Option<String>| text.map(|text| text + "\n");
        let printed = match (first.file_name(), values.as_slice()) {
            ("echo", _) => Some(echo(&values)),
            ("printf", ["-v", name, format, arguments @ ..]) => {
                let value = printf(format, arguments).unwrap_or(UNKNOWN.into());
                self.state.set(name, first.with(value));
                return Some(Some(true));
            }
            ("printf", [format, arguments @ ..]) => printf(format, arguments),
            ("cat" | "tee", _) if first.value == "tee" || values.is_empty() => {
                for path in values.iter().filter(|path| !path.starts_with('-')) {
                    self.save(path, input.clone(), values.contains(&"-a"));
                }
                self.print(input);
                return Some(Some(true));
            }
            ("pwd", _) => line(Some(self.working_folder())),
            ("seq", _) => seq(&values),
            ("expr", _) => line(self.calculate(&values.join(" ")).map(|it| it.to_string())),
            ("bc", []) if !input.value.contains('^') => {
                self.early = self.early.take().or(input.early);
                line(self.calculate(&input.value).map(|value| value.to_string()))
            }
            ("cut", _) => {
                self.early = self.early.take().or(input.early);
                line(cut(&values.concat(), input.value.trim_end()))
            }
            ("basename", [path]) => line(path.rsplit('/').next().map(str::to_owned)),
            ("dirname", [path]) if is_known(path) => {
                line(Some(path.rsplit_once('/').map_or(".", |(folder, _)| folder).to_owned()))
            }
            ("realpath", [path]) | ("readlink", ["-f", path]) => line(Some((*path).to_owned())),
            ("sed" | "perl", [.., target])
                if values.iter().any(|it| it.starts_with("-i") || it.starts_with("-pi")) =>
            {
                self.state.write(target, Text::new(UNKNOWN));
                return None;
            }
            ("cp" | "mv" | "ln", [.., from, target]) => {
                let copied = self.state.written(from).cloned();
                self.state.write(target, copied.unwrap_or(Text::new(UNKNOWN)));
                return None;
            }
            _ => return None,
        };
        let succeeded = printed.is_some().then_some(true);
        let early = rest.iter().find_map(|word| word.early.clone()).or(self.early.clone());
        let place = rest.last().and_then(|word| word.place.clone());
        self.print(Text { value: printed.unwrap_or(UNKNOWN.into()), place, early });
        Some(succeeded)
    }
}

fn append(text: &mut Text, more: Text) {
    if text.value.len() > LONGEST_OUTPUT {
        *text = Text::new(UNKNOWN);
    }
    text.value += &more.value;
    text.early = text.early.take().or(more.early);
    text.place = match (text.place.take(), more.place) {
        (Some(first), Some(last)) => Some(first.through(&last)),
        (first, last) => first.or(last),
    };
}

fn echo(words: &[&str]) -> String {
    let flags = words.iter().take_while(|word| ["-n", "-e", "-ne", "-en"].contains(word)).count();
    let (flags, text) = (words[..flags].concat(), words[flags..].join(" "));
    let text = if flags.contains('e') { unescape(&text) } else { text };
    if flags.contains('n') { text } else { text + "\n" }
}

fn printf(format: &str, arguments: &[&str]) -> Option<String> {
    let format = unescape(format);
    let mut arguments = arguments.iter().peekable();
    let mut printed = String::new();
    loop {
        let mut rest = format.as_str();
        let mut consumed = false;
        while let Some((before, after)) = rest.split_once('%') {
            printed += before;
            let kind = after.chars().next().filter(|kind| "%sdx".contains(*kind))?;
            let argument = if kind == '%' { "%" } else { arguments.next().copied().unwrap_or("") };
            consumed |= kind != '%';
            match kind {
                'd' => printed += &argument.parse::<i64>().ok()?.to_string(),
                'x' => printed += &format!("{:x}", argument.parse::<i64>().ok()?),
                _ => printed += argument,
            }
            rest = &after[1..];
        }
        printed += rest;
        if printed.len() > LONGEST_OUTPUT {
            return None;
        }
        if !consumed || arguments.peek().is_none() {
            return Some(printed);
        }
    }
}

fn seq(words: &[&str]) -> Option<String> {
    let (separator, numbers) = match words {
        ["-s", separator, numbers @ ..] => (*separator, numbers),
        [flag, numbers @ ..] if flag.starts_with("-s") => (&flag[2..], numbers),
        numbers => ("\n", numbers),
    };
    let numbers: Vec<i32> = numbers.iter().map(|it| it.parse().ok()).collect::<Option<_>>()?;
    let (first, step, last) = match numbers[..] {
        _ if separator.len() > 16 => return None,
        [last] => (1, 1, last),
        [first, last] => (first, 1, last),
        [first, step, last] => (first, step, last),
        _ => return None,
    };
    let numbers: Vec<String> =
        pattern::sequence(first, step, last)?.map(|n| n.to_string()).collect();
    Some(numbers.join(separator) + "\n")
}

/// One field of one line, as in `cut -d, -f2`.
fn cut(options: &str, line: &str) -> Option<String> {
    let (delimiter, field) = options.strip_prefix("-d")?.split_once("-f")?;
    let field = field.parse::<usize>().ok()?.checked_sub(1)?;
    (is_known(line) && !line.contains('\n') && line.contains(delimiter))
        .then(|| line.split(delimiter).nth(field).unwrap_or_default().to_owned())
}
