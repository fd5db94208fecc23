//! The rows of the table. Each is a line of the worker's output, and a metric of the run.

use std::fmt::Display;

use serde_json::{Value, json};

use super::timing::Rate;
use crate::diagnostic::text::one_line;

pub const NOT_SUPPORTED: &str = "not supported";
/// The key of the FP64/FP32 ratio, which varies between runs as those two rates do.
pub const RATIO: &str = "fp64_to_fp32";

/// One row of the benchmark's table: a property of the device, or a measured rate.
pub struct Row {
    /// The name of the metric.
    pub key: &'static str,
    pub title: &'static str,
    pub unit: Option<&'static str>,
    /// For a rate, the operations or bytes a second in one of its unit.
    scale: Option<f64>,
}

const fn fact(key: &'static str, title: &'static str, unit: Option<&'static str>) -> Row {
    Row { key, title, unit, scale: None }
}

const fn rate(key: &'static str, title: &'static str, (unit, scale): (&'static str, f64)) -> Row {
    Row { key, title, unit: Some(unit), scale: Some(scale) }
}

const FLOATING: (&str, f64) = ("TFLOP/s", 1e12);
const INTEGER: (&str, f64) = ("TIOP/s", 1e12);
const BYTES: (&str, f64) = ("GB/s", 1e9);

pub const ROWS: &[Row] = &[
    fact("device", "Device", None),
    fact("device_type", "Type", None),
    fact("driver", "Driver", None),
    fact("compute_units", "Compute units", None),
    fact("clock", "Clock", Some("MHz")),
    fact("cores", "Cores", None),
    fact("memory", "Memory", Some("MiB")),
    fact("cache", "Global cache", Some("KiB")),
    rate("fp64", "FP64", FLOATING),
    rate("fp32", "FP32", FLOATING),
    fact(RATIO, "FP64/FP32", None),
    rate("fp16", "FP16", FLOATING),
    rate("int64", "INT64", INTEGER),
    rate("int32", "INT32", INTEGER),
    rate("int16", "INT16", INTEGER),
    rate("int8", "INT8", INTEGER),
    rate("read_coalesced", "Read, coalesced", BYTES),
    rate("write_coalesced", "Write, coalesced", BYTES),
    rate("read_misaligned", "Read, misaligned", BYTES),
    rate("write_misaligned", "Write, misaligned", BYTES),
    rate("send", "Send to device", BYTES),
    rate("receive", "Receive from device", BYTES),
    rate("bidirectional", "Bidirectional", BYTES),
    fact("pcie", "PCIe link", None),
];

impl Row {
    pub(super) fn named(key: &str) -> &'static Self {
        ROWS.iter().find(|row| row.key == key).expect("the tests print every row")
    }

    /// The metric that holds a rate's spread, in percent.
    pub fn spread_key(&self) -> Option<String> {
        self.scale.map(|_| format!("{}_spread", self.key))
    }

    pub(super) fn line(&self, value: impl Display) -> String {
        format!("{} = {}", self.key, one_line(&value.to_string()))
    }

    /// Formats a line such as `fp32 = 35.40 TFLOP/s ± 0.2%`.
    pub(super) fn rate_line(&self, rate: Option<Rate>) -> String {
        let (Some(Rate { median, spread }), Some(scale), Some(unit)) =
            (rate, self.scale, self.unit)
        else {
            return self.line(NOT_SUPPORTED);
        };
        self.line(with_spread(median / scale, &format!(" {unit}"), spread * 100.0))
    }

    /// The metrics that read this row's line, as a recipe has them.
    pub(super) fn metrics(&self) -> Vec<(String, Value)> {
        let key = self.key;
        let metric = |rest: &str, unit: Option<&str>| {
            let mut metric = json!({ "pattern": format!("^{key} = {rest}$") });
            unit.into_iter().for_each(|unit| metric["unit"] = unit.into());
            metric
        };
        let Some(spread_key) = self.spread_key() else {
            let mut fact = metric("(.+)", self.unit);
            if key == RATIO {
                fact["better"] = "higher".into();
            }
            return vec![(key.to_owned(), fact)];
        };
        let mut value = metric(&format!(r"(?:(\S+) .*%|({NOT_SUPPORTED}))"), self.unit);
        value["better"] = "higher".into();
        let mut spread = metric(&format!(r"(?:.* (\S+)%|({NOT_SUPPORTED}))"), Some("%"));
        spread["better"] = "lower".into();
        vec![(key.to_owned(), value), (spread_key, spread)]
    }
}

pub fn with_spread(rate: f64, unit: &str, percent: f64) -> String {
    format!("{}{unit} ± {percent:.1}%", significant(rate, 4))
}

/// Formats `number` with at least `digits` significant digits, and no exponent.
pub fn significant(number: f64, digits: i32) -> String {
    let decimals = (f64::from(digits - 1) - number.log10().floor()).clamp(0.0, 12.0) as usize;
    format!("{number:.decimals$}")
}
