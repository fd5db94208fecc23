//! The peak rate of multiply-adds in each type, with `data/probes/bench-arithmetic.cl`.

use std::num::Wrapping;

use super::device::Kind;
use super::timing::{Figure, Subject};
use crate::diagnostic::{Error, Result};

/// A multiple of 5. Twice this, with the starting values, must stay below 2048 for half precision.
const ROUNDS: usize = 495;
/// Four pairs of values, with four multiply-adds for each pair.
const OPERATIONS_PER_ROUND: usize = 32;
/// Work-items this far apart start alike, so the host repeats the sums of only this many.
const STARTS: usize = 4;
const WIDEST_VECTOR: usize = 16;

/// The low bits of these sums are those of any narrower integer, and small ones are exact floats.
type Whole = Wrapping<u64>;
/// The kernel's `a`, `b` and `c`, then its four pairs.
type Inputs = [Whole; 11];

#[derive(Clone, Copy, PartialEq)]
enum Sums {
    Floats,
    Integers,
    DotProducts,
}

#[derive(Clone, Copy)]
pub struct Number {
    /// Of its row in the table.
    pub key: &'static str,
    opencl_type: &'static str,
    bytes: usize,
    sums: Sums,
    /// Asks a device for the width of vector that it prefers.
    width_question: u32,
}

const fn number(
    key: &'static str,
    opencl_type: &'static str,
    bytes: usize,
    sums: Sums,
    width_question: u32,
) -> Number {
    Number { key, opencl_type, bytes, sums, width_question }
}

pub const NUMBERS: [Number; 7] = [
    number("fp64", "double", 8, Sums::Floats, 0x100B),
    number("fp32", "float", 4, Sums::Floats, 0x100A),
    number("fp16", "half", 2, Sums::Floats, 0x1034),
    number("int64", "ulong", 8, Sums::Integers, 0x1009),
    number("int32", "uint", 4, Sums::Integers, 0x1008),
    number("int16", "ushort", 2, Sums::Integers, 0x1007),
    number("int8", "uchar", 1, Sums::Integers, 0x1006),
];

/// One way to write the kernel.
struct Form {
    number: Number,
    width: usize,
    /// The device does not claim it, and so may refuse to compile it.
    is_optional: bool,
}

/// The best of the kernel's forms, or `None` if the device lacks the type.
pub fn measure(subject: &Subject, number: Number) -> Result<Option<Figure>> {
    let figures = forms(subject, number).into_iter().map(|form| form.measure(subject));
    Ok(Figure::best(figures.collect::<Result<Vec<_>>>()?.into_iter().flatten()))
}

fn forms(subject: &Subject, number: Number) -> Vec<Form> {
    let is_optional = number.sums == Sums::Floats
        && number.bytes != 4
        && !subject.facts.extensions.contains(&format!("cl_khr_{}", number.key));
    // Some GPUs' drivers compile half precision without listing the extension.
    if is_optional && subject.facts.kind == Kind::Cpu {
        return Vec::new();
    }
    // GPUs pack narrow types into a word, and some pack two floats into one instruction.
    let preferred = subject.device.number(number.width_question).unwrap_or(1);
    let width = preferred.max(4 / number.bytes).clamp(1, WIDEST_VECTOR).next_power_of_two();
    let mut forms = vec![Form { number, width, is_optional }];
    if !subject.quick && width < WIDEST_VECTOR {
        forms.push(Form { number, width: width * 2, is_optional });
    }
    if number.bytes == 1 {
        let number = Number { opencl_type: "uint", bytes: 4, sums: Sums::DotProducts, ..number };
        forms.push(Form { number, width: 1, is_optional: true });
    }
    forms
}

impl Form {
    fn measure(&self, subject: &Subject) -> Result<Option<Figure>> {
        let Subject { session, facts, .. } = subject;
        let program = match session.compile(super::shipped("bench-arithmetic"), &self.options())? {
            Err(_) if self.is_optional => return Ok(None),
            compiled => compiled?,
        };
        // Enough to fill each compute unit of a GPU several times over.
        let groups_per_unit = match facts.kind {
            _ if subject.quick => 1,
            Kind::Cpu => 16,
            _ => 64,
        };
        let items = (facts.compute_units * groups_per_unit * facts.group).next_multiple_of(STARTS);
        let (inputs, expected) = self.inputs_and_results();
        let size = items / STARTS * expected.len();
        let (inputs, results) =
            (session.buffer_of(&inputs)?, session.buffer_of(&vec![0xa5; size])?);
        // SAFETY: the inputs have STARTS sets, and the results a vector for each work-item.
        let kernel = unsafe {
            session.kernel(&program, c"multiply_add", [&inputs, &results], items, facts.group)
        }?;
        let lanes = if self.number.sums == Sums::DotProducts { 4 } else { self.width };
        let operations = items * lanes * ROUNDS * OPERATIONS_PER_ROUND;
        let figure = subject.time(operations, |times| session.launch(&kernel, times))?;
        if session.read(&results, 0, size)?.chunks(expected.len()).any(|got| got != expected) {
            return Err(Error::new("the device computed wrong results"));
        }
        Ok(Some(figure))
    }

    fn options(&self) -> String {
        let Number { key, opencl_type, sums, .. } = self.number;
        let width = if self.width == 1 { String::new() } else { self.width.to_string() };
        let sums = match sums {
            Sums::Floats => "FLOATS",
            Sums::Integers => "INTEGERS",
            Sums::DotProducts => "DOT_PRODUCTS",
        };
        let key = key.to_uppercase();
        format!("-DT={opencl_type}{width} -D{key} -D{sums} -DROUNDS={ROUNDS} -DSTARTS={STARTS}")
    }

    /// As the device holds them, for the first `STARTS` work-items.
    fn inputs_and_results(&self) -> (Vec<u8>, Vec<u8>) {
        let Self { number, width, .. } = *self;
        let (mut inputs, mut results) = (Vec::new(), Vec::new());
        for item in 0..STARTS {
            let lanes: Vec<Inputs> =
                (0..width).map(|lane| number.sums.inputs(item * width + lane)).collect();
            for index in 0..lanes[0].len() {
                inputs.extend(lanes.iter().flat_map(|lane| number.encode(lane[index])));
            }
            results.extend(lanes.iter().flat_map(|lane| number.encode(number.sums.result(lane))));
        }
        (inputs, results)
    }
}

impl Sums {
    fn inputs(self, lane: usize) -> Inputs {
        let is_floats = self == Self::Floats;
        let mut inputs: Inputs = std::array::from_fn(|index| {
            let scattered = Wrapping((lane * 11 + index) as u64) * Wrapping(0x9e37_79b9_7f4a_7c15);
            // Odd numbers stay odd when even ones are added, so no product decays to zero.
            if is_floats { scattered >> 58 } else { scattered | Wrapping(1) }
        });
        let factors = if is_floats { [-1i64, 3, 4] } else { [6, 10, 0] };
        inputs[..3].copy_from_slice(&factors.map(|factor| Wrapping(factor as u64)));
        inputs
    }

    /// What the kernel must make of `inputs`.
    fn result(self, &[a, b, c, ref pairs @ ..]: &Inputs) -> Whole {
        let dot = |p: Whole, q: Whole| {
            let bytes = (p.0 as u32).to_le_bytes().into_iter().zip((q.0 as u32).to_le_bytes());
            Wrapping(bytes.map(|(p, q)| u64::from(p) * u64::from(q)).sum::<u64>())
        };
        let half_round = |(x, y): (Whole, Whole), added| match self {
            Self::Floats => (x * a + added, y * a + added),
            Self::Integers => (x * y + b, y * (x * y + b) + a),
            Self::DotProducts => (x + dot(x, y), y + dot(y, x + dot(x, y))),
        };
        let [(x0, y0), (x1, y1), (x2, y2), (x3, y3)] = [0, 2, 4, 6].map(|at| {
            (0..ROUNDS)
                .fold((pairs[at], pairs[at + 1]), |pair, _| half_round(half_round(pair, b), c))
        });
        (x0 - y0) + (x1 - y1) + (x2 - y2) + (x3 + y3)
    }
}

impl Number {
    fn encode(self, Wrapping(whole): Whole) -> impl Iterator<Item = u8> {
        let single = (whole as i64 as f32).to_bits();
        let bits = match (self.sums, self.bytes) {
            (Sums::Floats, 8) => (whole as i64 as f64).to_bits(),
            (Sums::Floats, 4) => single.into(),
            // A small whole number needs only its exponent rebased, from 127 to 15.
            (Sums::Floats, _) if whole != 0 => {
                u64::from((single >> 31 << 15) | (((single << 1 >> 1) - (112 << 23)) >> 13))
            }
            _ => whole,
        };
        bits.to_le_bytes().into_iter().take(self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_precision_is_encoded_as_ieee_754_has_it() {
        let bits = |whole: i64| {
            let bytes: Vec<u8> = NUMBERS[2].encode(Wrapping(whole as u64)).collect();
            u16::from_le_bytes(bytes.try_into().unwrap())
        };
        assert_eq!([0, 1, -1, 3, 2047].map(bits), [0, 0x3c00, 0xbc00, 0x4200, 0x67ff]);
    }

    #[test]
    fn float_results_count_the_rounds_and_are_exact_in_half_precision() {
        for lane in 0..STARTS * WIDEST_VECTOR {
            let result = Sums::Floats.result(&Sums::Floats.inputs(lane)).0 as usize;
            assert!(result.abs_diff(2 * ROUNDS) < 5 * 64 && result < 2048, "{result}");
        }
    }
}
