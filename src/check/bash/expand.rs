//! Turns words into text, as the shell's expansions do.

use super::run::Shell;
use super::state::{ArrayKey, steps_for};
use super::syntax::{Parameter, Part, RawWord};
use super::{SOMETHING, Text, UNKNOWN, is_known, pattern};

/// A longer value becomes unknown, so that one which doubles in a loop stays small.
const LONGEST_VALUE: usize = 1 << 18;
/// Trimming and replacing try a pattern at many offsets.
const LONGEST_MATCHED: usize = 512;

/// Expanded text before it is split into fields.
enum Piece {
    /// Written without quotes.
    Bare(String),
    Quoted(String),
    /// The result of an expansion outside quotes.
    Unquoted(String),
    /// Between the items of `"$@"`.
    Separator,
}

impl Shell<'_> {
    /// The fields that the words become.
    pub(super) fn fields<'w>(&mut self, words: impl IntoIterator<Item = &'w RawWord>) -> Vec<Text> {
        let mut fields = Vec::new();
        for word in words {
            if let Some(arguments) = self.forwarded_arguments(word) {
                self.spend(arguments.iter().map(|text| steps_for(&text.value)).sum());
                fields.extend(arguments);
                continue;
            }
            let outer = self.early.take();
            let mut pieces = Vec::new();
            self.expand(&word.parts, false, &mut pieces);
            let early = self.early.take();
            let place = self.source.place(word.span.clone());
            for value in self.split(pieces) {
                fields.push(Text { value, place: Some(place.clone()), early: early.clone() });
            }
            self.early = outer.or(early);
        }
        fields
    }

    /// Returns the arguments, each with its own place, if `word` is `"$@"` or an unquoted form that acts
    /// alike.
    fn forwarded_arguments(&self, word: &RawWord) -> Option<Vec<Text>> {
        let arguments = self.state.arguments.as_ref().filter(|_| !self.reader.is_exhausted())?;
        let intact =
            |text: &Text| !text.value.is_empty() && !text.value.contains([' ', '\t', '\n']);
        match &self.source.text[word.span.clone()] {
            "\"$@\"" | "\"${@}\"" => Some(arguments.to_vec()),
            "$@" | "$*" | "${@}" | "${*}" if arguments.iter().all(intact) => {
                Some(arguments.to_vec())
            }
            _ => None,
        }
    }

    /// The word as one text, as in an assignment.
    pub(super) fn text(&mut self, word: &RawWord) -> Text {
        let outer = self.early.take();
        let value = self.string(&word.parts);
        let early = self.early.take();
        self.early = outer.or(early.clone());
        Text { value, place: Some(self.source.place(word.span.clone())), early }
    }

    pub(super) fn string(&mut self, parts: &[Part]) -> String {
        self.joined(parts, str::to_owned)
    }

    pub(super) fn pattern(&mut self, parts: &[Part]) -> String {
        self.joined(parts, pattern::quote)
    }

    pub(super) fn joined(&mut self, parts: &[Part], quote: fn(&str) -> String) -> String {
        let mut pieces = Vec::new();
        self.expand(parts, false, &mut pieces);
        let mut joined = String::new();
        for piece in pieces {
            match piece {
                Piece::Bare(text) | Piece::Unquoted(text) => joined += &text,
                Piece::Quoted(text) => joined += &quote(&text),
                Piece::Separator => joined.push(' '),
            }
        }
        if joined.len() > LONGEST_VALUE { UNKNOWN.into() } else { joined }
    }

    fn split(&self, pieces: Vec<Piece>) -> Vec<String> {
        let separators = self.state.get("IFS").map_or(" \t\n", |text| &text.value);
        let has_braces =
            pieces.iter().any(|it| matches!(it, Piece::Bare(text) if text.contains('{')));
        let mut fields = Vec::new();
        let mut field: Option<String> = None;
        for piece in pieces {
            match piece {
                Piece::Quoted(text) => *field.get_or_insert_default() += &text,
                Piece::Bare(text) => {
                    // What a pattern matches is up to the files of the cluster.
                    *field.get_or_insert_default() += &text.replace('*', &format!("*{UNKNOWN}"));
                }
                Piece::Separator => fields.extend(field.take()),
                Piece::Unquoted(text) => {
                    for c in text.chars() {
                        match separators.contains(c) {
                            true => fields.extend(field.take()),
                            false => field.get_or_insert_default().push(c),
                        }
                    }
                }
            }
        }
        fields.extend(field);
        if has_braces {
            let expand =
                |field: &String| pattern::expand_braces(field).unwrap_or(vec![UNKNOWN.into()]);
            let charged = |word: &String| self.spend(steps_for(word));
            let affordable = fields.iter().take_while(|_| !self.reader.is_exhausted());
            fields = affordable.flat_map(expand).inspect(charged).collect();
        } else {
            self.spend(fields.len());
        }
        fields
    }

    fn expand(&mut self, parts: &[Part], quoted: bool, pieces: &mut Vec<Piece>) {
        let result = if quoted { Piece::Quoted } else { Piece::Unquoted };
        if !self.enter() {
            return pieces.push(result(UNKNOWN.into()));
        }
        for part in parts {
            if let Part::Bare(text) | Part::Quoted(text) = part {
                self.spend(text.len() / 64);
            }
            if self.reader.is_exhausted() {
                pieces.push(result(UNKNOWN.into()));
                break;
            }
            match part {
                Part::Bare(text) if quoted => pieces.push(Piece::Quoted(text.clone())),
                Part::Bare(text)
                    if pieces.is_empty() && (text == "~" || text.starts_with("~/")) =>
                {
                    let home =
                        self.state.get("HOME").map_or(SOMETHING.into(), |it| it.value.clone());
                    self.spend(home.len() / 64);
                    pieces.extend([Piece::Quoted(home), Piece::Bare(text[1..].to_owned())]);
                }
                Part::Bare(text) => pieces.push(Piece::Bare(text.clone())),
                Part::Quoted(text) => pieces.push(Piece::Quoted(text.clone())),
                Part::DoubleQuoted(inner) if inner.is_empty() => {
                    pieces.push(Piece::Quoted("".into()))
                }
                Part::DoubleQuoted(inner) => self.expand(inner, true, pieces),
                Part::Unknown => pieces.push(result(UNKNOWN.into())),
                Part::Command(commands) => {
                    let printed = self.printed_by(|shell| shell.subshell(commands));
                    self.early = self.early.take().or(printed.early);
                    pieces.push(result(printed.value.trim_end_matches('\n').to_owned()));
                }
                Part::Arithmetic(inner) => {
                    let value = self.number(inner);
                    pieces.push(result(value.map_or(SOMETHING.into(), |value| value.to_string())));
                }
                Part::Parameter(parameter) => self.parameter(parameter, quoted, pieces),
            }
        }
        self.leave();
    }

    pub(super) fn number(&mut self, parts: &[Part]) -> Option<i64> {
        let expression = self.string(parts);
        self.calculate(&expression)
    }

    pub(super) fn key(&mut self, name: &str, index: &str) -> Option<ArrayKey> {
        match self.state.variables.get(name) {
            Some(array) if array.associative => {
                is_known(index).then(|| ArrayKey::Name(index.into()))
            }
            array => {
                let length = array.map_or(0, |array| array.items.len() as i64);
                let index = self.calculate(index)?;
                Some(ArrayKey::Index(if index < 0 { index + length } else { index }))
            }
        }
    }

    /// Returns an item of a variable, or `None` if the script has not set the variable.
    pub(super) fn item(&self, name: &str, key: &ArrayKey) -> Option<Text> {
        let variable = self.state.variables.get(name)?;
        let absent =
            || Text::new(if variable.is_uncertain { UNKNOWN.into() } else { String::new() });
        Some(variable.items.get(key).cloned().unwrap_or_else(absent))
    }

    /// Returns the values of a parameter, or `None` if the script does not set it, and whether it is a
    /// list.
    fn look_up(&mut self, name: &str, parameter: &Parameter) -> (Option<Vec<Text>>, bool) {
        let one = |text: Text| (Some(vec![text]), false);
        let arguments = self.state.arguments.clone();
        let index = parameter.index.as_ref().map(|parts| self.string(parts));
        match (name, name.parse::<usize>(), index.as_deref()) {
            ("@" | "*", ..) => (arguments.map(|all| all.to_vec()), true),
            ("#", ..) => {
                one(Text::new(arguments.map_or(SOMETHING.into(), |it| it.len().to_string())))
            }
            ("!", ..) => one(Text::new(format!("{SOMETHING}{}", self.background_jobs))),
            ("?" | "$" | "-" | "RANDOM" | "SECONDS", ..) => one(Text::new(SOMETHING)),
            (_, Ok(0), _) => one(self.state.get("0").cloned().unwrap_or(Text::new(SOMETHING))),
            ("PWD", ..) => one(Text::new(self.working_folder())),
            (_, Ok(position), _) => {
                (arguments.map(|all| all.get(position - 1).cloned().into_iter().collect()), false)
            }
            (_, _, Some("@" | "*")) => {
                let array = self.state.variables.get(name).filter(|array| !array.is_uncertain);
                let listed = |(key, text): (&ArrayKey, &Text)| match (parameter.prefix, key) {
                    (Some('!'), ArrayKey::Index(index)) => Text::new(index.to_string()),
                    (Some('!'), ArrayKey::Name(name)) => Text::new(name),
                    _ => text.clone(),
                };
                (array.map(|array| array.items.iter().map(listed).collect()), true)
            }
            (_, _, index) => {
                let key = index.map_or(Some(ArrayKey::Index(0)), |index| self.key(name, index));
                let Some(key) = key else { return one(Text::new(UNKNOWN)) };
                let variable = self.state.variables.get(name);
                let unset =
                    variable.is_some_and(|it| !it.is_uncertain && !it.items.contains_key(&key));
                (if unset { Some(vec![]) } else { self.item(name, &key).map(|it| vec![it]) }, false)
            }
        }
    }

    fn parameter(&mut self, parameter: &Parameter, quoted: bool, pieces: &mut Vec<Piece>) {
        let result = if quoted { Piece::Quoted } else { Piece::Unquoted };
        let Parameter { name, operator, operands, .. } = parameter;
        let (mut found, is_list) = self.look_up(name, parameter);
        if parameter.prefix == Some('!') && !is_list {
            let target = found.as_ref().and_then(|texts| texts.first()?.known());
            let target = target.map(str::to_owned);
            found = target.and_then(|target| self.look_up(&target, &Parameter::default()).0);
        }
        let texts = found.as_deref().unwrap_or_default();
        if self.state.is_per_rank(name) {
            self.early.get_or_insert(self.source.place(parameter.span.clone()));
        }
        self.early = self.early.take().or_else(|| texts.iter().find_map(|it| it.early.clone()));
        let mut values: Vec<String> = texts.iter().map(|text| text.value.clone()).collect();
        self.spend(values.iter().map(|value| steps_for(value)).sum());
        let is_unknown = !values.is_empty() && values.concat().chars().all(|c| c == UNKNOWN);
        // A variable that nothing sets takes its default, as when the script is submitted as it is.
        let lacking =
            values.is_empty() || (operator.starts_with(':') && values.concat().is_empty());
        match operator.trim_start_matches(':') {
            "-" if lacking => return self.operand(&operands[0], quoted, pieces),
            "=" if lacking => {
                values = vec![self.string(&operands[0])];
                let place = Some(self.source.place(parameter.span.clone()));
                self.state.set(name, Text { place, ..Text::new(&values[0]) });
            }
            "+" if lacking && found.is_some() => values.clear(),
            "+" if !lacking && !is_unknown => return self.operand(&operands[0], quoted, pieces),
            "+" => values = vec![UNKNOWN.into()],
            _ if found.is_none() => {
                if parameter.prefix.is_none() && *operator != ":?" && *operator != "?" {
                    self.note(parameter.span.clone(), Some(name));
                }
                values = vec![UNKNOWN.into()]
            }
            "-" | "=" | "?" => {}
            _ if parameter.prefix == Some('#') => {
                let text = values.concat();
                let length = if is_list { values.len() } else { text.chars().count() };
                let known = is_known(&text) || (is_list && !text.contains(UNKNOWN));
                values = vec![if known { length.to_string() } else { SOMETHING.into() }];
            }
            _ if operator.is_empty() => {}
            _ => {
                values = self.transform(parameter, values, is_list).unwrap_or(vec![UNKNOWN.into()])
            }
        }
        let star = name == "*"
            || matches!(parameter.index.as_deref(), Some([Part::Bare(it)]) if it == "*");
        if (star && quoted) || !is_list {
            let separators = self.state.get("IFS").map_or(" ", |text| &text.value);
            values = vec![values.join(&separators[..separators.ceil_char_boundary(1)])];
        }
        for (position, value) in values.into_iter().enumerate() {
            pieces.extend((position > 0).then_some(Piece::Separator));
            pieces.push(result(value));
        }
    }

    fn operand(&mut self, parts: &[Part], quoted: bool, pieces: &mut Vec<Piece>) {
        let mut inner = Vec::new();
        self.expand(parts, quoted, &mut inner);
        pieces.extend(quoted.then(|| Piece::Quoted(String::new())));
        pieces.extend(inner.into_iter().map(|piece| match piece {
            Piece::Bare(text) => Piece::Unquoted(text),
            other => other,
        }));
    }

    fn transform(
        &mut self,
        parameter: &Parameter,
        values: Vec<String>,
        is_list: bool,
    ) -> Option<Vec<String>> {
        let Parameter { operator, operands: [first, second], .. } = parameter;
        if *operator == ":" {
            let from_one = i64::from(["@", "*"].contains(&parameter.name.as_str()));
            let offset = self.number(first)?;
            let offset = if offset > 0 { offset - from_one } else { offset };
            let length = if second.is_empty() { None } else { Some(self.number(second)?) };
            if is_list {
                return Some(slice(&values, offset, length).to_vec());
            }
            let characters: Vec<char> = values.concat().chars().collect();
            return is_known(&values.concat())
                .then(|| vec![slice(&characters, offset, length).iter().collect()]);
        }
        let (pattern, replacement) = (self.pattern(first), self.string(second));
        let total: usize = values.iter().map(String::len).sum();
        let tries = if operator.starts_with('/') { total * total / 512 } else { total / 16 };
        let small = total.max(pattern.len()).max(replacement.len()) <= LONGEST_MATCHED;
        if !small || !pattern::is_plain(&pattern) || !values.iter().all(|value| is_known(value)) {
            return None;
        }
        self.spend(tries);
        values.iter().map(|value| edit(value, operator, &pattern, &replacement)).collect()
    }
}

fn slice<T>(items: &[T], offset: i64, length: Option<i64>) -> &[T] {
    let count = items.len() as i64;
    let start = if offset < 0 { count + offset } else { offset }.clamp(0, count);
    let end = length.map_or(count, |n| if n < 0 { count + n } else { start.saturating_add(n) });
    &items[start as usize..end.clamp(start, count) as usize]
}

fn edit(value: &str, operator: &str, pattern: &str, replacement: &str) -> Option<String> {
    let cuts =
        |text: &str| (0..=text.len()).filter(|at| text.is_char_boundary(*at)).collect::<Vec<_>>();
    let mut heads = cuts(value).into_iter().filter(|at| pattern::matches(pattern, &value[..*at]));
    let mut tails = cuts(value).into_iter().filter(|at| pattern::matches(pattern, &value[*at..]));
    let without_head = |at: usize| format!("{replacement}{}", &value[at..]);
    let without_tail = |at: usize| format!("{}{replacement}", &value[..at]);
    let edited = match operator {
        "#" => heads.next().map(without_head),
        "##" | "/#" => heads.next_back().map(without_head),
        "%" => tails.next_back().map(without_tail),
        "%%" | "/%" => tails.next().map(without_tail),
        "^^" => Some(value.to_uppercase()),
        ",," => Some(value.to_lowercase()),
        "/" | "//" => {
            let (mut done, mut rest) = (String::new(), value);
            while let Some(c) = rest.chars().next() {
                let fits = |at: &usize| *at > 0 && pattern::matches(pattern, &rest[..*at]);
                let matched = cuts(rest).into_iter().rfind(fits);
                done += if matched.is_some() { replacement } else { &rest[..c.len_utf8()] };
                rest = &rest[matched.unwrap_or(c.len_utf8())..];
                if matched.is_some() && operator == "/" {
                    break;
                }
            }
            Some(done + rest)
        }
        _ => return None,
    };
    Some(edited.unwrap_or_else(|| value.to_owned()))
}
