//! Asks a copy of sortie in the container about the image, with the job's binds in place.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::host_program::HostProgram;
use super::start::{RuntimeCall, is_for_runtime};
use super::survey::{MARK, Question};
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, wait_for};

/// Without FUSE or setuid, the runtime unpacks the whole image first.
const TIMEOUT: Duration = Duration::from_secs(1800);
const TEST_VARIABLE: &str = "SORTIE_SURVEY";

/// What was asked of each container and answered, so that a sweep starts it once.
pub type Answers = Rc<RefCell<HashMap<(Rc<ContainerKey>, String), String>>>;

/// All that decides what a container holds.
#[derive(PartialEq, Eq, Hash)]
pub struct ContainerKey {
    words: Vec<String>,
    runtime_variables: Vec<(String, String)>,
}

/// A copy of sortie in a container, which answers questions about its files.
pub struct ContainerProbe<'a> {
    container: Rc<ContainerKey>,
    environment: &'a Environment,
    folder: &'a Path,
    image: PathBuf,
    answers: Answers,
    running: Option<(Child, Receiver<String>)>,
}

impl<'a> ContainerProbe<'a> {
    /// The container starts in `folder`, at the first question that has no answer yet.
    pub fn new(
        start: &RuntimeCall,
        environment: &'a Environment,
        folder: &'a Path,
        answers: &Answers,
    ) -> Result<Self> {
        let sortie = std::env::current_exe()?;
        let own = HostProgram::of("sortie", &sortie, &Environment::of_this_process())?;
        let mut start = start.clone();
        start.binds.extend(own.binds);
        // A library that the image preloads may need a newer C library than the host's.
        start.variables.insert("LD_PRELOAD", String::new());
        start.variables.insert(TEST_VARIABLE, "1".into());
        let words = [start.words(), own.words, vec!["supervise".into(), "survey".into()]].concat();
        let names = environment.names().filter(|name| is_for_runtime(name));
        let pair = |name: &str| Some((name.to_owned(), environment.raw(name)?.to_owned()));
        let runtime_variables = names.filter_map(pair).collect();
        Ok(Self {
            container: Rc::new(ContainerKey { words, runtime_variables }),
            environment,
            folder,
            image: start.image,
            answers: Rc::clone(answers),
            running: None,
        })
    }

    /// `Question` says which `T` goes with each.
    pub fn ask<T: DeserializeOwned>(&mut self, question: Question) -> Result<Option<T>> {
        let garbled = |error| error!("cannot examine the image: {error}");
        let key = (Rc::clone(&self.container), serde_json::to_string(&question).map_err(garbled)?);
        let known = self.answers.borrow().get(&key).cloned();
        let answer = known.map_or_else(|| self.exchange(&key.1), Ok)?;
        let read = serde_json::from_str(&answer).map_err(garbled);
        self.answers.borrow_mut().insert(key, answer);
        read
    }

    pub fn library(&mut self, name: &str) -> Result<Option<PathBuf>> {
        self.ask(Question::Library(name.into()))
    }

    /// The runtime sets variables right after the image's `99-base.sh`, which a sandbox folder that
    /// was put together by hand may lack.
    pub fn takes_variables(&mut self) -> Result<bool> {
        Ok(self.ask::<String>(Question::Variable(TEST_VARIABLE.into()))?.is_some())
    }

    fn exchange(&mut self, question: &str) -> Result<String> {
        let running = self.running.take().map_or_else(|| self.start(), Ok)?;
        let (child, lines) = self.running.insert(running);
        // If the container is gone, what it printed says why.
        child.stdin.as_mut().map(|pipe| writeln!(pipe, "{question}").ok_or_log());
        let mut printed = String::new();
        while let Ok(line) = lines.recv_timeout(TIMEOUT) {
            if let Some(answer) = line.strip_prefix(MARK) {
                return Ok(answer.into());
            }
            printed += &(line + "\n");
        }
        child.kill().ok_or_log();
        let (runtime, image) = (&self.container.words[0], self.image.display());
        Err(error!("`{runtime}` cannot start {image}")
            .quoting(printed)
            .hint("check that it is an image, and that each folder to be bound exists")
            .hint("if only compute nodes may start containers, set `container.compute_nodes_only` in the site's profile"))
    }

    fn start(&self) -> Result<(Child, Receiver<String>)> {
        let (reader, writer) = std::io::pipe()?;
        let words = &self.container.words;
        let child = Command::new(&words[0], self.environment)
            .args(&words[1..])
            .dir(self.folder)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let (sender, lines) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(std::io::Result::ok) {
                let _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
        });
        Ok((child, lines))
    }
}

impl Drop for ContainerProbe<'_> {
    fn drop(&mut self) {
        if let Some((child, _)) = &mut self.running {
            drop(child.stdin.take());
            wait_for(child, TIMEOUT).ok_or_log();
        }
    }
}
