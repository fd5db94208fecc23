//! Numbers as programs print them, NaN and infinity included.

use std::sync::LazyLock;

use regex::Regex;

use crate::recipe::Scalar;

/// Matches a word that is NaN or an infinity: with a sign, Julia's or C's suffix, a unit of time, or as a
/// part of a complex number.
static NOT_FINITE: LazyLock<Regex> = LazyLock::new(|| {
    let special =
        r"(?:\.?[qs]?nan[qs]?|\.?inf(?:inity)?|∞|1\.#(?:inf|ind|[qs]nan|io|j)\d*)(?:f|16|32|64)?";
    let any = format!(r"(?:{special}|[\d.]+(?:[ed][+-]?\d+)?)");
    let unit = r"(?:\*?(?:j|im)|\*i|[mnuµ]?s|sec|x)?";
    let complex = format!(r"{special}[+-]+{any}\*?(?:i|j|im)");
    let forms = format!(r"{special}|{any}[+\-/±]+{special}i?|{special}[/±]{any}|{complex}");
    Regex::new(&format!(r"(?i)^[+\-−±]*(?:{forms}){unit}[.!]*$")).expect("this pattern is valid")
});

/// A fast first filter. It matches every text that `is_not_finite` accepts, and little else.
pub(super) static MAY_BE_NOT_FINITE: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
    let signs =
        r"(?i-u)nan|inf(?:[^o]|$)|\xE2\x88\x9E|1\.#|\*\*\*|[edq+]\+?0*[3-9]\d\d|[edq]\+?\d{4}";
    regex::bytes::Regex::new(signs).expect("this pattern is valid")
});

/// Whether `text` is or holds NaN, an infinity or an overflow, however a program spells or wraps it.
/// Such a word between two others, as in "no NaN found", is prose.
pub fn is_not_finite(text: &str) -> bool {
    if !MAY_BE_NOT_FINITE.is_match(text.as_bytes()) {
        return false;
    }
    let is_special = |word: &str| NOT_FINITE.is_match(word) || is_overflow(word);
    let holds_one = |chunk: &str| chunk.split(|c| "()[]{}<>,;:=|%\"'`".contains(c)).any(is_special);
    let chunks: Vec<&str> = text.split_whitespace().collect();
    let is_word = |at: Option<usize>| {
        let chunk = at.and_then(|at| chunks.get(at));
        chunk.is_some_and(|chunk| {
            chunk.bytes().all(|byte| byte.is_ascii_alphabetic()) && !is_special(chunk)
        })
    };
    let is_prose = |at: usize| is_word(at.checked_sub(1)) && is_word(Some(at + 1));
    is_stars(text) || (0..chunks.len()).any(|at| holds_one(chunks[at]) && !is_prose(at))
}

/// Fortran fills a field with stars where the number does not fit.
pub(super) fn is_stars(text: &str) -> bool {
    let bare = text.trim_start_matches(['+', '-']).trim_end_matches([',', ';', '.', ')']);
    bare.len() > 2 && bare.bytes().all(|byte| byte == b'*')
}

/// Without a point or a sign, `12e999` is more likely a hexadecimal digest.
fn is_overflow(word: &str) -> bool {
    let is_number = word.contains(['.', '+']) || word.find(['e', 'E']).is_some_and(|at| at <= 2);
    is_number && word.len() < 32 && read_number(word).is_some_and(f64::is_infinite)
}

/// Reads `text` as a number if it is a finite one, and else keeps it as text.
pub(super) fn read_value(text: &str) -> Scalar {
    // An integer too long to hold exactly, such as a checksum, must not be rounded.
    if text.trim_start_matches(['+', '-']).bytes().all(|byte| byte.is_ascii_digit()) {
        return text.parse().map_or_else(|_| Scalar::Text(text.to_owned()), Scalar::Integer);
    }
    read_finite(text).map_or_else(|| Scalar::Text(text.to_owned()), Scalar::Float)
}

pub(super) fn read_finite(text: &str) -> Option<f64> {
    read_number(text).filter(|number| number.is_finite())
}

/// Reads a number, also in Fortran's forms `1.0D+03` and `0.1234-105`.
fn read_number(text: &str) -> Option<f64> {
    text.parse().ok().or_else(|| {
        let text = text.to_ascii_lowercase();
        let (mantissa, exponent) = text.split_once(['d', 'q']).or_else(|| {
            text.split_at_checked(text.len().checked_sub(4)?)
                .filter(|(_, end)| end.starts_with(['+', '-']))
        })?;
        // Without a point or a sign it is more likely a hexadecimal digest, such as `12d4`.
        let is_fortran =
            mantissa.contains('.') || (text.contains('d') && exponent.starts_with(['+', '-']));
        format!("{mantissa}e{exponent}").parse().ok().filter(|_| is_fortran)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nan_and_infinity_are_known_in_each_language_s_form() {
        let forms = "NaN|-nan|-nan(ind)|nan(0x8000)|NaNQ|sNaN|-1.#IND00|1.#QNAN|+Infinity|-inf|.inf|∞|Inf32|\
                     *******|1e999|0.1D+400|(nan,nan)|(1.0,-nan)|(nan+nanj)|1+infj|NaN + NaN*im|nan+0i|[nan]|\
                     [1.0 nan 2.0]|tensor(nan)|tensor([inf], device='cuda:0')|np.float64(nan)|NaN%|nan,|nan.|\
                     \"NaN\"|nanms|nan J/mol|energy is NaN|1.0,nan,2.0|x=nan|Array(nan, dtype=float32)|nan/nan";
        forms.split('|').for_each(|form| assert!(is_not_finite(form), "{form}"));
    }

    #[test]
    fn names_and_prose_are_no_nan() {
        let texts = "info|nano|Nancy|nani|nan-01|inf1.xlarge|/home/nan/x|n1.inf.example.org|L-inf|inf-norm|\
                     no NaN found|*** done|1e308|1e-999|349e7051|infiniband|banana|";
        texts.split('|').for_each(|text| assert!(!is_not_finite(text), "{text}"));
    }
}
