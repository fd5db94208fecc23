//! The peak rate of multiply-adds in each type, with `data/probes/bench-arithmetic.cl`.

use std::num::Wrapping;

use opencl3::device as cl;

use super::device::{DeviceType, query_number};
use super::opencl::BoundKernel;
use super::timing::{OpenDevice, Rate};
use crate::diagnostic::{Error, Result};
use Operation::{DotProducts, Floats, Integers};

/// This must be a multiple of 5. For half precision, twice it plus the inputs must stay below 2048.
const ROUNDS: usize = 495;
/// A round does four multiply-adds on each of four pairs of values.
const OPERATIONS_PER_ROUND: usize = 32;
/// Work-items this far apart start alike, so the host repeats the sums of only this many.
const STARTS: usize = 4;
const WIDEST_VECTOR: usize = 16;

/// The host's number type: its low bits match any narrower integer, and small values are exact floats.
type Integer = Wrapping<u64>;
/// The kernel's `a`, `b` and `c`, then its four pairs.
type LaneInputs = [Integer; 11];

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Floats,
    Integers,
    DotProducts,
}

/// A type of number whose rate of multiply-adds is measured.
#[derive(Clone, Copy)]
pub struct NumberType {
    /// The key of its row in the table.
    pub key: &'static str,
    opencl_type: &'static str,
    bytes: usize,
    operation: Operation,
    /// The query for the width of vector that a device prefers.
    width_query: u32,
}

pub const NUMBER_TYPES: [NumberType; 7] = [
    number("fp64", "double", 8, Floats, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_DOUBLE),
    number("fp32", "float", 4, Floats, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_FLOAT),
    number("fp16", "half", 2, Floats, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_HALF),
    number("int64", "ulong", 8, Integers, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_LONG),
    number("int32", "uint", 4, Integers, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_INT),
    number("int16", "ushort", 2, Integers, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_SHORT),
    number("int8", "uchar", 1, Integers, cl::CL_DEVICE_PREFERRED_VECTOR_WIDTH_CHAR),
];

const fn number(
    key: &'static str,
    opencl_type: &'static str,
    bytes: usize,
    operation: Operation,
    width_query: u32,
) -> NumberType {
    NumberType { key, opencl_type, bytes, operation, width_query }
}

/// One variant of the kernel, with the width of its vectors.
struct ArithmeticKernel {
    number: NumberType,
    width: usize,
    /// Whether the device may refuse to compile it, because it does not advertise the feature.
    is_optional: bool,
}

/// Returns the best rate among the kernel's variants, or `None` if the device lacks the type.
pub fn measure(device: &OpenDevice, number: NumberType) -> Result<Option<Rate>> {
    let rates = variants(device, number).into_iter().map(|variant| variant.measure(device));
    Ok(Rate::best(rates.collect::<Result<Vec<_>>>()?.into_iter().flatten()))
}

fn variants(device: &OpenDevice, number: NumberType) -> Vec<ArithmeticKernel> {
    let is_optional = number.operation == Floats
        && number.bytes != 4
        && !device.info.extensions.contains(&format!("cl_khr_{}", number.key));
    // Some GPUs' drivers compile half precision without listing the extension.
    if is_optional && device.info.kind == DeviceType::Cpu {
        return Vec::new();
    }
    let preferred = query_number(device.handle, number.width_query).unwrap_or(1);
    // GPUs pack narrow types into a word, and some pack two floats into one instruction.
    let width = preferred.max(4 / number.bytes).clamp(1, WIDEST_VECTOR).next_power_of_two();
    let mut variants = vec![ArithmeticKernel { number, width, is_optional }];
    if !device.quick && width < WIDEST_VECTOR {
        variants.push(ArithmeticKernel { number, width: width * 2, is_optional });
    }
    if number.bytes == 1 {
        let number = NumberType { opencl_type: "uint", bytes: 4, operation: DotProducts, ..number };
        variants.push(ArithmeticKernel { number, width: 1, is_optional: true });
    }
    variants
}

impl ArithmeticKernel {
    fn measure(&self, device: &OpenDevice) -> Result<Option<Rate>> {
        let OpenDevice { session, info, .. } = device;
        let program = match session.compile(super::shipped("bench-arithmetic"), &self.options())? {
            Err(_) if self.is_optional => return Ok(None),
            compiled => compiled?,
        };
        // These are enough groups to fill each compute unit of a GPU several times over.
        let groups_per_unit = match info.kind {
            _ if device.quick => 1,
            DeviceType::Cpu => 16,
            _ => 64,
        };
        let items = (info.compute_units * groups_per_unit * info.group).next_multiple_of(STARTS);
        let (inputs, expected) = self.inputs_and_results();
        let size = items / STARTS * expected.len();
        let (inputs, results) =
            (session.buffer_of(&inputs)?, session.buffer_of(&vec![0xa5; size])?);
        // SAFETY: the inputs have STARTS sets, and the results a vector for each work-item.
        let kernel = unsafe {
            BoundKernel::new(&program, "multiply_add", [&inputs, &results], items, info.group)
        }?;
        let lanes = if self.number.operation == DotProducts { 4 } else { self.width };
        let operations = items * lanes * ROUNDS * OPERATIONS_PER_ROUND;
        let rate = device.time(operations, |times| session.launch(&kernel, times))?;
        if session.read(&results, 0, size)?.chunks(expected.len()).any(|got| got != expected) {
            return Err(Error::new("the device computed wrong results"));
        }
        Ok(Some(rate))
    }

    fn options(&self) -> String {
        let NumberType { key, opencl_type, operation, .. } = self.number;
        let width = if self.width == 1 { String::new() } else { self.width.to_string() };
        let operation = match operation {
            Floats => "FLOATS",
            Integers => "INTEGERS",
            DotProducts => "DOT_PRODUCTS",
        };
        let key = key.to_uppercase();
        format!(
            "-DT={opencl_type}{width} -D{key} -D{operation} -DROUNDS={ROUNDS} -DSTARTS={STARTS}"
        )
    }

    /// Returns the inputs and expected results of the first `STARTS` work-items, in the device's layout.
    fn inputs_and_results(&self) -> (Vec<u8>, Vec<u8>) {
        let Self { number, width, .. } = *self;
        let (mut inputs, mut results) = (Vec::new(), Vec::new());
        for item in 0..STARTS {
            let lanes: Vec<LaneInputs> =
                (0..width).map(|lane| number.operation.inputs(item * width + lane)).collect();
            for index in 0..lanes[0].len() {
                inputs.extend(lanes.iter().flat_map(|lane| number.encode(lane[index])));
            }
            let expected = lanes.iter().map(|lane| number.operation.result(lane));
            results.extend(expected.flat_map(|result| number.encode(result)));
        }
        (inputs, results)
    }
}

impl Operation {
    fn inputs(self, lane: usize) -> LaneInputs {
        let is_floats = self == Floats;
        let mut inputs: LaneInputs = std::array::from_fn(|index| {
            let scattered = Wrapping((lane * 11 + index) as u64) * Wrapping(0x9e37_79b9_7f4a_7c15);
            // Odd numbers stay odd when even ones are added, so no product decays to zero.
            if is_floats { scattered >> 58 } else { scattered | Wrapping(1) }
        });
        let factors = if is_floats { [-1i64, 3, 4] } else { [6, 10, 0] };
        inputs[..3].copy_from_slice(&factors.map(|factor| Wrapping(factor as u64)));
        inputs
    }

    /// Computes on the host what the kernel must compute from these inputs.
    fn result(self, &[a, b, c, ref pairs @ ..]: &LaneInputs) -> Integer {
        let dot = |p: Integer, q: Integer| {
            let bytes = (p.0 as u32).to_le_bytes().into_iter().zip((q.0 as u32).to_le_bytes());
            Wrapping(bytes.map(|(p, q)| u64::from(p) * u64::from(q)).sum::<u64>())
        };
        let half_round = |(x, y): (Integer, Integer), added| match self {
            Floats => (x * a + added, y * a + added),
            Integers => (x * y + b, y * (x * y + b) + a),
            DotProducts => (x + dot(x, y), y + dot(y, x + dot(x, y))),
        };
        let [(x0, y0), (x1, y1), (x2, y2), (x3, y3)] = [0, 2, 4, 6].map(|at| {
            (0..ROUNDS)
                .fold((pairs[at], pairs[at + 1]), |pair, _| half_round(half_round(pair, b), c))
        });
        (x0 - y0) + (x1 - y1) + (x2 - y2) + (x3 + y3)
    }
}

impl NumberType {
    fn encode(self, Wrapping(integer): Integer) -> impl Iterator<Item = u8> {
        let single = (integer as i64 as f32).to_bits();
        let bits = match (self.operation, self.bytes) {
            (Floats, 8) => (integer as i64 as f64).to_bits(),
            (Floats, 4) => single.into(),
            // A small whole number needs only its exponent rebased, from 127 to 15.
            (Floats, _) if integer != 0 => {
                u64::from((single >> 31 << 15) | (((single << 1 >> 1) - (112 << 23)) >> 13))
            }
            _ => integer,
        };
        bits.to_le_bytes().into_iter().take(self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_precision_is_encoded_as_ieee_754_has_it() {
        let bits = |integer: i64| {
            let bytes: Vec<u8> = NUMBER_TYPES[2].encode(Wrapping(integer as u64)).collect();
            u16::from_le_bytes(bytes.try_into().unwrap())
        };
        assert_eq!([0, 1, -1, 3, 2047].map(bits), [0, 0x3c00, 0xbc00, 0x4200, 0x67ff]);
    }

    #[test]
    fn float_results_count_the_rounds_and_are_exact_in_half_precision() {
        for lane in 0..STARTS * WIDEST_VECTOR {
            let result = Floats.result(&Floats.inputs(lane)).0 as usize;
            assert!(result.abs_diff(2 * ROUNDS) < 5 * 64 && result < 2048, "{result}");
        }
    }
}
