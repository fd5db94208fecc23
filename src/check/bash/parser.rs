//! Parses commands. It accepts a little more than bash, which is asked separately for syntax errors.

use std::cell::OnceCell;
use std::rc::Rc;

use super::Source;
use super::builtins::DECLARING;
use super::syntax::*;
use super::words::WordMode;

/// This nesting is far deeper than any script that a person writes, and shallow enough for the stack.
const DEEPEST: usize = 64;
/// The most commands and parts of words in a script. The budget of steps would not run more.
const MOST_PARTS: usize = 200_000;
/// This length bounds the search for the `]` of what may be an assignment.
const LONGEST_SUBSCRIPT: usize = 1024;
const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];

/// A recursive descent parser. Every method returns `None` on text that it cannot parse.
pub(super) struct Parser<'a> {
    /// The text, which is cut short while a here-document or backquotes are parsed.
    pub text: &'a str,
    pub at: usize,
    pub marks: Marks,
    depth: usize,
    parts: usize,
    pending: Vec<PendingBody>,
}

struct PendingBody {
    delimiter: String,
    quoted: bool,
    strips_tabs: bool,
    body: Rc<OnceCell<RawWord>>,
}

impl Script {
    pub fn parse(source: Rc<Source>) -> Self {
        let text = source.text.as_str();
        let mut parser =
            Parser { text, at: 0, marks: Marks::default(), depth: 0, parts: 0, pending: vec![] };
        let mut commands = Vec::new();
        let unparsed = loop {
            parser.skip_lines();
            let start = parser.at;
            if parser.rest().is_empty() {
                break None;
            }
            match parser.statement() {
                Some(command) => commands.push(command),
                None => break Some(start),
            }
        };
        let (marks, is_too_long) = (parser.marks, parser.parts > MOST_PARTS);
        Self { source, commands, marks, unparsed, is_too_long }
    }
}

pub(super) fn ends_word(c: char) -> bool {
    " \t\n;&|<>()".contains(c)
}

impl<'a> Parser<'a> {
    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    pub fn take_while(&mut self, accept: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let taken = &rest[..rest.find(|c| !accept(c)).unwrap_or(rest.len())];
        self.at += taken.len();
        taken
    }

    /// Counts one more part of the tree, if there is room for it.
    pub fn count_part(&mut self) -> Option<()> {
        self.parts += 1;
        (self.parts <= MOST_PARTS).then_some(())
    }

    pub fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.count_part()?;
        self.depth += 1;
        let parsed = if self.depth > DEEPEST { None } else { parse(self) };
        self.depth -= 1;
        parsed
    }

    /// Parses with the text ending at `end`, and goes on from there whatever comes of it.
    pub fn up_to<T>(&mut self, end: usize, parse: impl FnOnce(&mut Self) -> T) -> T {
        let whole = self.text;
        self.text = &whole[..end];
        let parsed = parse(self);
        (self.text, self.at) = (whole, end);
        parsed
    }

    fn sees(&self, keyword: &str) -> bool {
        self.rest().strip_prefix(keyword).is_some_and(|after| {
            after.chars().next().is_none_or(ends_word) || after.starts_with("\\\n")
        })
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.sees(keyword) && self.eat(keyword)
    }

    fn expect(&mut self, keyword: &str) -> Option<()> {
        self.skip_lines();
        self.keyword(keyword).then_some(())
    }

    fn skip_blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
        if self.peek() == Some('#') {
            let start = self.at;
            self.take_while(|c| c != '\n');
            self.marks.comments.push(start..self.at);
        }
    }

    fn skip_lines(&mut self) {
        self.skip_blanks();
        while self.eat("\n") {
            for document in std::mem::take(&mut self.pending) {
                self.here_document(document);
            }
            self.skip_blanks();
        }
    }

    fn here_document(&mut self, document: PendingBody) {
        let start = self.at;
        let (mut end, mut after) = (start, self.text.len());
        for line in self.rest().split_inclusive('\n') {
            let indent: &[char] = if document.strips_tabs { &['\t'] } else { &[] };
            if line.trim_end_matches('\n').trim_start_matches(indent) == document.delimiter {
                after = end + line.len();
                break;
            }
            end += line.len();
        }
        let parts = match document.quoted {
            true => Some(vec![Part::Quoted(self.text[start..end].to_owned())]),
            false => self.up_to(end, |parser| parser.parts(WordMode::HereDocument, |_| false)),
        };
        let parts = vec![Part::DoubleQuoted(parts.unwrap_or_else(|| vec![Part::Unknown]))];
        document.body.get_or_init(|| RawWord { parts, span: start..end });
        self.at = after;
    }

    /// Parses commands up to a closing keyword, a parenthesis or the end of a `case` arm.
    pub fn list(&mut self) -> Option<Vec<ShellCommand>> {
        let mut commands = Vec::new();
        loop {
            self.skip_lines();
            if self.peek().is_none_or(|c| c == ')' || c == ';')
                || CLOSERS.iter().any(|closer| self.sees(closer))
            {
                return Some(commands);
            }
            commands.push(self.statement()?);
        }
    }

    fn list_until(&mut self, closer: &str) -> Option<Vec<ShellCommand>> {
        let commands = self.list()?;
        self.expect(closer).map(|()| commands)
    }

    /// The list that decides an `if` or a loop.
    fn condition_until(&mut self, closer: &str) -> Option<Vec<ShellCommand>> {
        self.as_condition(|parser| parser.list_until(closer))
    }

    fn as_condition<T>(&mut self, parse: impl FnOnce(&mut Self) -> T) -> T {
        let earlier = self.marks.pipes.len();
        let parsed = parse(self);
        self.marks.pipes.iter_mut().skip(earlier).for_each(|pipe| pipe.is_condition = true);
        parsed
    }

    fn statement(&mut self) -> Option<ShellCommand> {
        let (earlier, start) = (self.marks.pipes.len(), self.at);
        let mut command = self.pipeline()?;
        let mut rest = Vec::new();
        while let Some(joint) = ["&&", "||"].into_iter().find(|joint| self.eat(joint)) {
            self.skip_lines();
            rest.push((joint == "&&", self.pipeline()?));
        }
        if !rest.is_empty() {
            command = CommandKind::Chain(Box::new(command), rest).into();
        }
        if self.eat("&") {
            self.marks.pipes.iter_mut().skip(earlier).for_each(|pipe| pipe.is_in_background = true);
            return Some(CommandKind::Background(Box::new(command)).into());
        }
        if matches!(command.kind, CommandKind::Not(_)) {
            self.marks.negations.push(start..self.end_of_command());
        }
        if !self.rest().starts_with(";;") && !self.rest().starts_with(";&") {
            self.eat(";");
        }
        Some(command)
    }

    fn pipeline(&mut self) -> Option<ShellCommand> {
        if self.keyword("time") {
            self.keyword("-p");
            self.skip_blanks();
            if self.peek().is_none_or(|c| c == '\n' || c == ';') {
                return Some(CommandKind::Group(Vec::new()).into());
            }
        }
        if self.keyword("!") {
            let negated = self.as_condition(|parser| parser.nested(Self::pipeline))?;
            return Some(CommandKind::Not(Box::new(negated)).into());
        }
        let (mut stages, mut parts) = (Vec::new(), Vec::new());
        loop {
            self.skip_blanks();
            let start = self.at;
            stages.push(self.nested(Self::command)?);
            parts.push(start..self.end_of_command());
            if self.rest().starts_with("||") || !(self.eat("|&") || self.eat("|")) {
                break;
            }
            self.skip_lines();
        }
        if stages.len() == 1 {
            return stages.pop();
        }
        self.marks.pipes.push(Pipe { parts, is_condition: false, is_in_background: false });
        Some(CommandKind::Pipeline(stages).into())
    }

    /// Where the command that was just parsed ends, without the comment after it.
    fn end_of_command(&self) -> usize {
        self.marks.comments.last().filter(|it| it.end == self.at).map_or(self.at, |it| it.start)
    }

    fn command(&mut self) -> Option<ShellCommand> {
        let kind = if self.keyword("if") {
            self.conditional()?
        } else if self.keyword("for") || self.keyword("select") {
            self.for_loop()?
        } else if let Some(word) = ["while", "until"].into_iter().find(|word| self.keyword(word)) {
            let (condition, body) = (self.condition_until("do")?, self.list_until("done")?);
            CommandKind::Loop { condition, until: word == "until", body, step: Vec::new() }
        } else if self.keyword("case") {
            self.case()?
        } else if self.keyword("{") {
            CommandKind::Group(self.list_until("}")?)
        } else if self.keyword("[[") {
            self.test()?
        } else if self.keyword("function") {
            self.skip_blanks();
            let name = self.take_while(|c| !ends_word(c));
            self.function(name)?
        } else if let Some(parts) = self.double_parentheses() {
            CommandKind::Arithmetic(parts)
        } else if self.eat("(") {
            CommandKind::Subshell(self.list().filter(|_| self.eat(")"))?)
        } else if CLOSERS.iter().any(|closer| self.sees(closer)) {
            return None;
        } else {
            return self.simple();
        };
        let mut command = ShellCommand::from(kind);
        loop {
            self.skip_blanks();
            match self.redirect()? {
                Some(redirect) => command.redirects.push(redirect),
                None => return Some(command),
            }
        }
    }

    fn conditional(&mut self) -> Option<CommandKind> {
        let mut arms = vec![(self.condition_until("then")?, self.list()?)];
        while self.keyword("elif") {
            arms.push((self.condition_until("then")?, self.list()?));
        }
        let otherwise = if self.keyword("else") { self.list()? } else { Vec::new() };
        self.expect("fi").map(|()| CommandKind::If(arms, otherwise))
    }

    fn for_loop(&mut self) -> Option<CommandKind> {
        self.skip_blanks();
        if self.eat("((") {
            let mut clause = |end| {
                self.parts(WordMode::Arithmetic, |c| c == ';' || c == ')').filter(|_| self.eat(end))
            };
            let (first, mut condition, step) = (clause(";")?, clause(";")?, clause("))")?);
            if condition.is_empty() {
                condition.push(Part::Bare("1".into()));
            }
            let condition = vec![CommandKind::Arithmetic(condition).into()];
            let repeated =
                CommandKind::Loop { condition, until: false, body: self.loop_body()?, step };
            return Some(CommandKind::Group(vec![
                CommandKind::Arithmetic(first).into(),
                repeated.into(),
            ]));
        }
        let name = self.take_while(|c| !ends_word(c)).to_owned();
        self.skip_lines();
        let words = if self.keyword("in") { Some(self.words(Self::skip_blanks)?) } else { None };
        Some(CommandKind::For { name, words, body: self.loop_body()? })
    }

    fn loop_body(&mut self) -> Option<Vec<ShellCommand>> {
        self.skip_blanks();
        self.eat(";");
        if self.expect("{").is_some() {
            return self.list_until("}");
        }
        self.expect("do")?;
        self.list_until("done")
    }

    fn words(&mut self, skip: fn(&mut Self)) -> Option<Vec<RawWord>> {
        let mut words = Vec::new();
        loop {
            skip(self);
            if self.peek().is_none_or(ends_word) {
                return Some(words);
            }
            words.push(self.word()?);
        }
    }

    fn case(&mut self) -> Option<CommandKind> {
        self.skip_blanks();
        let subject = self.word()?;
        self.expect("in")?;
        let mut arms = Vec::new();
        while self.expect("esac").is_none() {
            self.eat("(");
            let mut patterns = self.words(Self::skip_blanks)?;
            while self.eat("|") {
                patterns.extend(self.words(Self::skip_blanks)?);
            }
            self.eat(")").then_some(())?;
            arms.push((patterns, self.list()?));
            let _ = self.eat(";;&") || self.eat(";;") || self.eat(";&");
        }
        Some(CommandKind::Case(subject, arms))
    }

    fn test(&mut self) -> Option<CommandKind> {
        let mut words: Vec<RawWord> = Vec::new();
        while self.expect("]]").is_none() {
            self.count_part()?;
            let start = self.at;
            let parts = if words.last().and_then(RawWord::bare) == Some("=~") {
                self.parts(WordMode::Regex, |c| " \t\n)".contains(c))?
            } else if let Some(sign) = ["&&", "||", "(", ")", "<", ">"].iter().find(|s| self.eat(s))
            {
                vec![Part::Bare((*sign).to_owned())]
            } else {
                self.word()?.parts
            };
            words.push(RawWord { parts, span: start..self.at });
        }
        Some(CommandKind::Test(words))
    }

    fn function(&mut self, name: &str) -> Option<CommandKind> {
        self.skip_blanks();
        let start = self.at;
        if self.eat("(") {
            self.skip_blanks();
            if !self.eat(")") {
                self.at = start;
            }
        }
        self.skip_lines();
        Some(CommandKind::Function(name.to_owned(), Rc::new(self.nested(Self::command)?)))
    }

    fn simple(&mut self) -> Option<ShellCommand> {
        let start = self.at;
        let (mut items, mut redirects) = (Vec::new(), Vec::new());
        let mut may_assign = true;
        let mut declares = false;
        loop {
            let end = self.at;
            self.skip_blanks();
            if let Some(redirect) = self.redirect()? {
                redirects.push(redirect);
            } else if self.peek().is_none_or(ends_word) && !self.sees_process_substitution() {
                if let ([CommandItem::Word(name)], Some('(')) = (items.as_slice(), self.peek()) {
                    self.rest()[1..].trim_start().starts_with(')').then_some(())?;
                    return Some(self.function(name.bare()?)?.into());
                }
                (end > start && self.peek() != Some('(')).then_some(())?;
                self.marks.simple_commands.push(start..end);
                return Some(ShellCommand { kind: CommandKind::Simple(items), redirects });
            } else if (may_assign || declares) && self.sees_assignment() {
                items.push(CommandItem::Assignment(self.assignment()?));
            } else {
                let word = self.word()?;

                declares |= may_assign && word.bare().is_some_and(|name| DECLARING.contains(&name));
                may_assign = false;
                items.push(CommandItem::Word(word));
            }
        }
    }

    fn sees_assignment(&self) -> bool {
        let rest = self.rest();
        let mut after = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        if after.len() == rest.len() || rest.starts_with(|c: char| c.is_ascii_digit()) {
            return false;
        }
        if after.starts_with('[') {
            let mut open = 0;
            let close = after[..after.floor_char_boundary(LONGEST_SUBSCRIPT)].find(|c| {
                open += i32::from(c == '[') - i32::from(c == ']');
                open == 0 || c == '\n'
            });
            after = close.map_or("", |close| &after[close + 1..]);
        }
        after.starts_with('=') || after.starts_with("+=")
    }

    fn assignment(&mut self) -> Option<Assignment> {
        self.count_part()?;
        let start = self.at;
        let name = self.name().to_owned();
        let index = self.index()?;
        let appends = self.eat("+");
        self.eat("=").then_some(())?;
        let value = if self.eat("(") {
            Assigned::List(self.words(Self::skip_lines).filter(|_| self.eat(")"))?)
        } else {
            let start = self.at;
            let parts = self.parts(WordMode::None, ends_word)?;
            Assigned::Word(RawWord { parts, span: start..self.at })
        };
        Some(Assignment { name, index, appends, value, span: start..self.at })
    }

    pub fn sees_process_substitution(&self) -> bool {
        self.rest().starts_with("<(") || self.rest().starts_with(">(")
    }

    /// Returns `Some(None)` if no redirection comes next.
    fn redirect(&mut self) -> Option<Option<Redirect>> {
        const SIGNS: [&str; 12] =
            ["<<<", "<<-", "<<", "<&", "<>", "<", "&>>", "&>", ">>", ">&", ">|", ">"];
        let start = self.at;
        let descriptor = self.take_while(|c| c.is_ascii_digit());
        let sign = match self.sees_process_substitution() {
            true => None,
            false => SIGNS.into_iter().find(|sign| self.eat(sign)),
        };
        let Some(sign) = sign else {
            self.at = start;
            return Some(None);
        };
        self.skip_blanks();
        let target = self.word()?;
        Some(Some(match (descriptor, sign) {
            (_, "<<" | "<<-") => {
                let written = &self.text[target.span];
                let delimiter = written.replace(['\'', '"', '\\'], "");
                let body = Rc::new(OnceCell::new());
                self.pending.push(PendingBody {
                    quoted: delimiter != written,
                    delimiter,
                    strips_tabs: sign == "<<-",
                    body: body.clone(),
                });
                Redirect::Text(body)
            }
            ("" | "0", "<<<") => Redirect::Text(Rc::new(target.into())),
            ("" | "0", "<") => Redirect::Input(target),
            ("" | "1", ">" | ">|" | ">>" | "&>" | "&>>" | ">&") => {
                Redirect::Output(target, sign.ends_with(">>"))
            }
            _ => Redirect::Other,
        }))
    }
}
