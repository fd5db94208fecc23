//! The process that loads OpenCL, measures one device and prints a line for each row.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use super::arithmetic::{self, NUMBERS};
use super::device::{self, Facts, Kind};
use super::memory::{self, Bandwidth};
use super::opencl::Api;
use super::rows::{NOT_SUPPORTED, RATIO, Row, significant};
use super::timing::{Figure, Subject};
use super::{Options, link, transfer};
use crate::diagnostic::{Error, Result, console, keywords};
use crate::host::Environment;
use crate::node::Sysfs;

const UNKNOWN: &str = "unknown";

keywords! {
    pub enum Task as "task" {
        /// Only see that the device is there.
        Find = "find",
        Measure = "measure",
    }
}

enum News {
    Line(String),
    /// The other rows are still measured.
    RowFailed(Error),
    Ended(Result<()>),
}

/// Returns whether every row was measured. `print` is given each line as it is known.
pub fn work(
    task: Task,
    options: &Options,
    environment: &Environment,
    print: impl Fn(&str) -> Result<()>,
) -> Result<bool> {
    let (sender, news) = mpsc::channel();
    let (own_options, sysfs) = (options.clone(), Sysfs::of(environment));
    // A call into a driver cannot be interrupted, so this thread only watches.
    std::thread::spawn(move || {
        let outcome = find_and_measure(task, &own_options, &sysfs, &Reporter(&sender));
        sender.send(News::Ended(outcome))
    });
    let mut is_whole = true;
    loop {
        match news.recv_timeout(Duration::from_secs(options.patience.into())) {
            Ok(News::Line(line)) => print(&(line + "\n"))?,
            Ok(News::RowFailed(error)) => {
                is_whole = false;
                console::error(&error);
            }
            Ok(News::Ended(outcome)) => return outcome.map(|()| is_whole),
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
            Err(RecvTimeoutError::Timeout) => give_up(options.patience),
        }
    }
}

fn give_up(patience: u32) -> ! {
    let error = Error::new(format!("the OpenCL driver has not answered for {patience} s"))
        .hint("the device may be stuck, so try another node; `--patience` waits longer");
    console::error(&error);
    // SAFETY: always safe. An ordinary exit would run the driver's handlers, which may hang too.
    unsafe { libc::_exit(2) }
}

struct Reporter<'a>(&'a Sender<News>);

impl Reporter<'_> {
    fn fact(&self, key: &str, value: Option<impl ToString>) {
        let value = value.map(|value| value.to_string()).filter(|text| !text.is_empty());
        let _ = self.0.send(News::Line(Row::named(key).line(value.as_deref().unwrap_or(UNKNOWN))));
    }

    /// The figures of rows that are measured together, or why there are none.
    fn rates<const N: usize>(&self, keys: [&str; N], figures: Result<[Option<Figure>; N]>) {
        let line = |(key, figure)| News::Line(Row::named(key).rate_line(figure));
        let news = match figures {
            Ok(figures) => keys.into_iter().zip(figures).map(line).collect(),
            Err(error) => vec![News::RowFailed(error.within(keys.join(", ")))],
        };
        news.into_iter().for_each(|news| drop(self.0.send(news)));
    }
}

fn find_and_measure(task: Task, options: &Options, sysfs: &Sysfs, report: &Reporter) -> Result<()> {
    let api = Api::load()?;
    let (device, facts) = device::choose(&api, options.device.as_deref())?;
    describe(&facts, report);
    if task == Task::Find {
        return Ok(());
    }
    let subject = Subject { device, facts: &facts, session: device.open()?, quick: options.quick };
    measure_arithmetic(&subject, report);
    let both = |Bandwidth { read, write }| [Some(read), Some(write)];
    report.rates(["read_coalesced", "write_coalesced"], memory::coalesced(&subject).map(both));
    report.rates(["read_misaligned", "write_misaligned"], memory::misaligned(&subject).map(both));
    let transfers = transfer::measure(&subject).map(|figures| figures.map(Some));
    // An idle link slows down to save power, so it is read straight after the transfers.
    let link = match &facts.pci_address {
        Some(address) => link::describe(&sysfs.pci_devices(), address),
        None => (facts.kind == Kind::Cpu).then(|| "none".to_owned()),
    };
    report.rates(["send", "receive", "bidirectional"], transfers);
    report.fact("pcie", link);
    Ok(())
}

fn describe(facts: &Facts, report: &Reporter) {
    let known = |number: usize| Some(number).filter(|number| *number > 0);
    report.fact("device", Some(&facts.name));
    report.fact("device_type", Some(facts.kind));
    report.fact("driver", Some(&facts.driver));
    report.fact("compute_units", Some(facts.compute_units));
    report.fact("clock", known(facts.megahertz));
    report.fact("cores", facts.cores);
    report.fact("memory", known(facts.memory >> 20));
    report.fact("cache", known(facts.cache >> 10));
}

fn measure_arithmetic(subject: &Subject, report: &Reporter) {
    let [double, single, others @ ..] = NUMBERS;
    let measure = |number: arithmetic::Number| {
        let figure = arithmetic::measure(subject, number);
        report.rates([number.key], figure.clone().map(|figure| [figure]));
        figure.ok()
    };
    if let (Some(double), Some(Some(single))) = (measure(double), measure(single)) {
        let ratio = double.map(|double| significant(double.rate / single.rate, 4));
        report.fact(RATIO, ratio.as_deref().or(Some(NOT_SUPPORTED)));
    }
    for number in others {
        measure(number);
    }
}
