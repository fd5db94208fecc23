//! The packages that a list of `needs` leads to, each after those that it is built on.

use std::rc::Rc;

use crate::diagnostic::{Error, Result};
use crate::host::Document;
use crate::recipe::{Package, View};
use crate::site::Toolchain;

/// Far above any real stack, and far below the depth at which recursion fails.
const DEEPEST: usize = 200;
/// In `needs`, the toolchain's MPI.
const MPI: &str = "mpi";

#[derive(Debug)]
pub struct Node {
    pub name: String,
    pub package: Package,
    pub document: Document,
    pub is_project: bool,
    pub needs: Needs,
}

/// All that something needs, also through its packages.
#[derive(Debug, Clone, Default)]
pub struct Needs {
    /// In the order of building.
    pub packages: Vec<Rc<Node>>,
    pub mpi: bool,
    /// Names that the toolchain provides.
    pub provided: Vec<String>,
}

impl Needs {
    fn add(&mut self, node: &Rc<Node>) {
        for package in node.needs.packages.iter().chain([node]) {
            if !self.packages.iter().any(|listed| Rc::ptr_eq(listed, package)) {
                self.packages.push(Rc::clone(package));
            }
        }
        self.mpi |= node.needs.mpi;
        node.needs.provided.iter().for_each(|name| self.provide(name));
    }

    fn provide(&mut self, name: &str) {
        if !self.provided.iter().any(|listed| listed == name) {
            self.provided.push(name.to_owned());
        }
    }
}

pub struct Graph<'a> {
    view: &'a View,
    packages: Document,
    toolchain: &'a Toolchain,
    finished: Vec<Rc<Node>>,
    /// The packages whose needs are being followed, the outermost first.
    open: Vec<String>,
}

impl<'a> Graph<'a> {
    pub fn new(view: &'a View, toolchain: &'a Toolchain) -> Result<Self> {
        Ok(Self {
            view,
            packages: view.packages()?,
            toolchain,
            finished: Vec::new(),
            open: Vec::new(),
        })
    }

    /// What `names`, written in `document`, need; with `project`, also `[build]` under that name.
    pub fn needs(
        &mut self,
        names: &[String],
        document: &Document,
        project: Option<&str>,
    ) -> Result<Needs> {
        let mut needs = Needs::default();
        for name in names {
            let is_name = |other: &&str| other.eq_ignore_ascii_case(name);
            let place = || document.locate(&["needs", name]);
            let own =
                self.packages.keys().find(|key| key == name).or(self.packages.keys().find(is_name));
            if let Some(own) = own.map(str::to_owned) {
                needs.add(&self.package(&own).map_err(|error| error.at(place()))?);
            } else if let Some(provided) =
                self.toolchain.provides.keys().map(String::as_str).find(is_name)
            {
                needs.provide(provided);
            } else if !is_name(&MPI) {
                let provided = self.toolchain.provides.keys().map(String::as_str);
                return Err(Error::unknown(
                    "package",
                    name,
                    self.packages.keys().chain(provided).chain([MPI]),
                )
                .hint(format!("describe it in `[package.{name}]`"))
                .at(place()));
            }
            needs.mpi |= is_name(&MPI);
        }
        if let Some((name, document)) = project.zip(self.view.build()?) {
            needs.add(&self.node(name, document, true)?);
        }
        Ok(needs)
    }

    fn package(&mut self, name: &str) -> Result<Rc<Node>> {
        if let Some(node) = self.finished.iter().find(|node| node.name == name) {
            return Ok(Rc::clone(node));
        }
        if let Some(start) = self.open.iter().position(|open| open == name) {
            let cycle = self.open[start..].join(" -> ");
            return Err(Error::new(format!(
                "packages need each other in a cycle: {cycle} -> {name}"
            ))
            .hint("remove one of these needs"));
        }
        if self.open.len() == DEEPEST {
            return Err(Error::new(format!(
                "the chain of needs is above the limit of {DEEPEST} packages"
            )));
        }
        self.open.push(name.to_owned());
        let node = self.node(name, self.packages.table(name)?, false)?;
        self.open.pop();
        self.finished.push(Rc::clone(&node));
        Ok(node)
    }

    fn node(&mut self, name: &str, document: Document, is_project: bool) -> Result<Rc<Node>> {
        let package: Package = document.decode()?;
        let needs = self.needs(&package.needs, &document, None)?;
        Ok(Rc::new(Node { name: name.to_owned(), package, document, is_project, needs }))
    }
}
