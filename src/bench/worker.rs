//! The process that loads OpenCL, measures one device and prints a line for each row.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use super::arithmetic::{self, NUMBER_TYPES};
use super::device::{self, DeviceInfo, DeviceType};
use super::opencl::Session;
use super::rows::{NOT_SUPPORTED, RATIO, Row, significant};
use super::timing::{OpenDevice, Rate};
use super::{Options, link, memory, transfer};
use crate::diagnostic::{Error, Result, console, keywords};
use crate::host::Environment;
use crate::node::Sysfs;

keywords! {
    /// What the worker process is asked to do.
    pub enum WorkerTask as "task" {
        /// Only check that the device exists.
        Find = "find",
        Measure = "measure",
    }
}

enum WorkerEvent {
    Line(String),
    /// One row could not be measured; the worker goes on with the others.
    RowFailed(Error),
    Ended(Result<()>),
}

/// Returns whether every row was measured. `print` is given each line as it is known.
pub fn work(
    task: WorkerTask,
    options: &Options,
    environment: &Environment,
    print: impl Fn(&str) -> Result<()>,
) -> Result<bool> {
    let (sender, receiver) = mpsc::channel();
    let (own_options, sysfs) = (options.clone(), Sysfs::of(environment));
    // A call into a driver cannot be interrupted, so this thread only watches.
    std::thread::spawn(move || {
        let outcome = find_and_measure(task, &own_options, &sysfs, &Reporter(&sender));
        sender.send(WorkerEvent::Ended(outcome))
    });
    let mut is_complete = true;
    loop {
        match receiver.recv_timeout(Duration::from_secs(options.patience.into())) {
            Ok(WorkerEvent::Line(line)) => print(&(line + "\n"))?,
            Ok(WorkerEvent::RowFailed(error)) => {
                is_complete = false;
                console::error(&error);
            }
            Ok(WorkerEvent::Ended(outcome)) => return outcome.map(|()| is_complete),
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => mark_untried(options.patience),
        }
    }
}

fn mark_untried(seconds: u32) -> ! {
    let error = error!("the OpenCL driver has not answered for {seconds} s")
        .hint("the device may be stuck, so try another node; `--patience` waits longer");
    console::error(&error);
    // SAFETY: always safe. An ordinary exit would run the driver's handlers, which may hang too.
    unsafe { libc::_exit(2) }
}

/// Sends rows to the main thread. Sending fails only when that thread has already given up.
struct Reporter<'a>(&'a Sender<WorkerEvent>);

impl Reporter<'_> {
    fn fact(&self, key: &str, value: Option<impl ToString>) {
        let value = value.map(|value| value.to_string()).filter(|text| !text.is_empty());
        let line = Row::named(key).line(value.as_deref().unwrap_or("unknown"));
        let _ = self.0.send(WorkerEvent::Line(line));
    }

    /// Sends the rates of rows that are measured together, or the error that prevented them.
    fn rates<const N: usize>(&self, keys: [&str; N], rates: Result<[Option<Rate>; N]>) {
        let line = |(key, rate)| WorkerEvent::Line(Row::named(key).rate_line(rate));
        let events = match rates {
            Ok(rates) => keys.into_iter().zip(rates).map(line).collect(),
            Err(error) => vec![WorkerEvent::RowFailed(error.within(keys.join(", ")))],
        };
        events.into_iter().for_each(|event| drop(self.0.send(event)));
    }
}

fn find_and_measure(
    task: WorkerTask,
    options: &Options,
    sysfs: &Sysfs,
    report: &Reporter,
) -> Result<()> {
    let (handle, info) = device::choose(options.device.as_deref())?;
    describe(&info, report);
    if task == WorkerTask::Find {
        return Ok(());
    }
    let session = Session::open(handle)?;
    let device = OpenDevice { handle, info: &info, session, quick: options.quick };
    measure_arithmetic(&device, report);
    let both = |rates: [Rate; 2]| rates.map(Some);
    report.rates(["read_coalesced", "write_coalesced"], memory::coalesced(&device).map(both));
    report.rates(["read_misaligned", "write_misaligned"], memory::misaligned(&device).map(both));
    let transfers = transfer::measure(&device).map(|rates| rates.map(Some));
    // An idle link slows down to save power, so it is read straight after the transfers.
    let link = match &info.pci_address {
        Some(address) => link::describe(&sysfs.pci_devices(), address),
        None => (info.kind == DeviceType::Cpu).then(|| "none".to_owned()),
    };
    report.rates(["send", "receive", "bidirectional"], transfers);
    report.fact("pcie", link);
    Ok(())
}

fn describe(info: &DeviceInfo, report: &Reporter) {
    let known = |number: usize| Some(number).filter(|number| *number > 0);
    report.fact("device", Some(&info.name));
    report.fact("device_type", Some(info.kind));
    report.fact("driver", Some(&info.driver));
    report.fact("compute_units", Some(info.compute_units));
    report.fact("clock", known(info.megahertz));
    report.fact("cores", info.cores);
    report.fact("memory", known(info.memory >> 20));
    report.fact("cache", known(info.cache >> 10));
}

fn measure_arithmetic(device: &OpenDevice, report: &Reporter) {
    let [double, single, others @ ..] = NUMBER_TYPES;
    let measure = |number: arithmetic::NumberType| {
        let rate = arithmetic::measure(device, number);
        report.rates([number.key], rate.clone().map(|rate| [rate]));
        rate.ok()
    };
    if let (Some(double), Some(Some(single))) = (measure(double), measure(single)) {
        let ratio = double.map(|double| significant(double.median / single.median, 4));
        report.fact(RATIO, ratio.as_deref().or(Some(NOT_SUPPORTED)));
    }
    for number in others {
        measure(number);
    }
}
