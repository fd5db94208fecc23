//! The shell's integer arithmetic. `None` is a number that cannot be worked out.

use super::run::Shell;
use super::state::ArrayKey;
use super::{Text, UNKNOWN, is_known};

/// The binary operators, in groups of equal precedence from the weakest to the strongest.
const BINARY: [&str; 11] =
    ["||", "&&", "|", "^", "&", "== !=", "<= >= < >", "<< >>", "+ -", "* / %", "**"];

/// The longest binary operator that `text` starts with, and its precedence from 1.
fn binary_operator(text: &str) -> Option<(&'static str, u8)> {
    let all = BINARY
        .iter()
        .zip(1..)
        .flat_map(|(group, level)| group.split(' ').map(move |it| (it, level)));
    all.filter(|(sign, _)| text.starts_with(sign)).max_by_key(|(sign, _)| sign.len())
}

impl Shell<'_> {
    pub(super) fn calculate(&mut self, expression: &str) -> Option<i64> {
        if expression.trim().is_empty() {
            return Some(0);
        }
        let mut calculator = Calculator { shell: self, rest: expression, live: true };
        let value = calculator.sequence();
        value.filter(|_| calculator.rest.trim().is_empty())
    }
}

struct Calculator<'a, 'b> {
    shell: &'a mut Shell<'b>,
    rest: &'a str,
    /// This is false in the half of `?:`, `&&` or `||` that is not taken, where nothing is assigned.
    live: bool,
}

impl Calculator<'_, '_> {
    fn eat(&mut self, sign: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn only_if(&mut self, taken: bool, part: impl FnOnce(&mut Self) -> Option<i64>) -> Option<i64> {
        let was_live = self.live;
        self.live &= taken;
        let value = self.deeper(part);
        self.live = was_live;
        value
    }

    fn deeper(&mut self, part: impl FnOnce(&mut Self) -> Option<i64>) -> Option<i64> {
        if !self.shell.enter() {
            self.rest = "";
            return None;
        }
        let value = part(self);
        self.shell.leave();
        value
    }

    fn sequence(&mut self) -> Option<i64> {
        let mut value = self.choice();
        while self.eat(",") {
            value = self.choice();
        }
        value
    }

    fn choice(&mut self) -> Option<i64> {
        let condition = self.binary(1);
        if !self.eat("?") {
            return condition;
        }
        let yes = self.only_if(condition != Some(0), Self::sequence);
        self.eat(":");
        let no = self.only_if(condition.is_none_or(|value| value == 0), Self::choice);
        if condition? != 0 { yes } else { no }
    }

    fn binary(&mut self, weakest: u8) -> Option<i64> {
        let mut left = self.deeper(Self::unary);
        loop {
            let next = binary_operator(self.rest.trim_start());
            let Some((sign, strength)) = next.filter(|(_, strength)| *strength >= weakest) else {
                return left;
            };
            self.eat(sign);
            let settled = match (sign, left) {
                ("&&", Some(0)) => Some(0),
                ("||", Some(left)) if left != 0 => Some(1),
                _ => None,
            };
            let tighter = strength + u8::from(sign != "**");
            let right = self.only_if(settled.is_none(), |inner| inner.binary(tighter));
            left = settled.or_else(|| apply(sign, left?, right?));
        }
    }

    fn unary(&mut self) -> Option<i64> {
        for (sign, change) in [("++", 1), ("--", -1)] {
            if self.rest.trim_start().strip_prefix(sign).is_some_and(starts_name) {
                self.eat(sign);
                let target = self.target();
                let value = self.read(&target).map(|value| value.wrapping_add(change));
                return self.store(target, value);
            }
        }
        if let Some(sign) = ["-", "+", "!", "~"].into_iter().find(|sign| self.eat(sign)) {
            let value = self.deeper(Self::unary)?;
            return Some(match sign {
                "-" => value.wrapping_neg(),
                "!" => i64::from(value == 0),
                "~" => !value,
                _ => value,
            });
        }
        if self.eat("(") {
            let value = self.sequence();
            return self.eat(")").then_some(value?);
        }
        if starts_name(self.rest) { self.variable() } else { number(self.token()) }
    }

    fn token(&mut self) -> &str {
        let belongs = |c: char| c.is_ascii_alphanumeric() || "_#".contains(c) || !c.is_ascii();
        let (token, rest) =
            self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        token
    }

    fn target(&mut self) -> (String, Option<ArrayKey>) {
        let name = self.token().to_owned();
        if !self.eat("[") {
            return (name, Some(ArrayKey::Index(0)));
        }
        let index = self.sequence();
        self.eat("]");
        let associative = self.shell.state.variables.get(&*name).is_some_and(|it| it.associative);
        (name, index.filter(|_| !associative).map(ArrayKey::Index))
    }

    fn variable(&mut self) -> Option<i64> {
        let target = self.target();
        if !self.rest.trim_start().starts_with("==") && self.eat("=") {
            let value = self.choice();
            return self.store(target, value);
        }
        let value = self.read(&target);
        if let Some(sign) = ["++", "--"].into_iter().find(|sign| self.eat(sign)) {
            self.store(target, value.and_then(|value| apply(&sign[1..], value, 1)));
            return value;
        }
        let updates = ["+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^="];
        let Some(sign) = updates.into_iter().find(|sign| self.eat(sign)) else { return value };
        let updated = self.choice().and_then(|by| apply(sign.trim_end_matches('='), value?, by));
        self.store(target, updated)
    }

    fn read(&mut self, (name, key): &(String, Option<ArrayKey>)) -> Option<i64> {
        let Shell { state, source, statement, early, .. } = &mut *self.shell;
        if state.is_per_rank(name)
            && let Some(offset) = source.text.get(statement.clone()).and_then(|it| it.find(name))
        {
            let start = statement.start + offset;
            early.get_or_insert(source.place(start..start + name.len()));
        }
        let text = self.shell.item(name, key.as_ref()?)?;
        self.shell.early = self.shell.early.take().or(text.early);
        self.deeper(|inner| inner.shell.calculate(&text.value))
    }

    fn store(
        &mut self,
        (name, key): (String, Option<ArrayKey>),
        value: Option<i64>,
    ) -> Option<i64> {
        if self.live && is_known(&name) {
            let value = value.map_or(UNKNOWN.into(), |value| value.to_string());
            let text = Text { value, place: None, early: self.shell.early.clone() };
            self.shell.store(&name, key, text);
        }
        value
    }
}

fn starts_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

fn number(token: &str) -> Option<i64> {
    let (digits, base) = match (token.split_once('#'), token.get(..2)) {
        (Some((base, digits)), _) => (digits, base.parse().ok().filter(|b| (2..=36).contains(b))?),
        (_, Some("0x" | "0X")) => (&token[2..], 16),
        _ => (token, if token.starts_with('0') { 8 } else { 10 }),
    };
    u64::from_str_radix(digits, base).ok().map(u64::cast_signed)
}

fn apply(sign: &str, left: i64, right: i64) -> Option<i64> {
    Some(match sign {
        "+" => left.wrapping_add(right),
        "-" => left.wrapping_sub(right),
        "*" => left.wrapping_mul(right),
        "/" => left.checked_div(right)?,
        "%" => left.checked_rem(right)?,
        "**" => left.wrapping_pow(right.try_into().ok()?),
        "<<" => left.wrapping_shl(right as u32),
        ">>" => left.wrapping_shr(right as u32),
        "&" => left & right,
        "|" => left | right,
        "^" => left ^ right,
        "&&" => i64::from(left != 0 && right != 0),
        "||" => i64::from(left != 0 || right != 0),
        "==" => i64::from(left == right),
        "!=" => i64::from(left != right),
        "<" => i64::from(left < right),
        "<=" => i64::from(left <= right),
        ">" => i64::from(left > right),
        _ => i64::from(left >= right),
    })
}
