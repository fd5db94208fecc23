//! A project whose program prints one number for each way in which a value can reach a build.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Language {
    C,
    Cxx,
    Fortran,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum System {
    Make,
    CMake,
    Autotools,
}

impl Language {
    pub const ALL: [Self; 3] = [Self::C, Self::Cxx, Self::Fortran];
}

impl System {
    pub const ALL: [Self; 3] = [Self::Make, Self::CMake, Self::Autotools];
}

#[derive(Debug, Clone, Copy)]
pub enum Edit {
    Unit(usize),
    AddUnit,
    RemoveUnit,
    /// A source that another includes, or a module that another uses.
    Common,
    Included,
    /// A flag in an included build file.
    Flag,
    Generator,
    /// The file that the generator reads.
    Table,
    Outside,
    Variable,
    /// A file that is no part of the build comes or goes.
    Notes,
    Break,
    Mend,
}

impl Edit {
    pub fn any() -> impl Strategy<Value = Self> {
        use Edit::*;
        let often = prop::sample::select(vec![Common, Included, Generator, Table, Break]);
        let seldom =
            prop::sample::select(vec![AddUnit, RemoveUnit, Flag, Outside, Variable, Notes]);
        prop_oneof![3 => (0..8usize).prop_map(Unit), 5 => often, 3 => seldom]
    }
}

#[derive(Debug)]
pub struct Project {
    language: Language,
    system: System,
    /// The build files name the real dependencies, or as few as a fresh build needs.
    is_careful: bool,
    has_compiled_generator: bool,
    /// Ninja for CMake, and a makefile of its own in a subfolder for the others.
    has_other_layout: bool,
    /// By the number in its name.
    units: BTreeMap<u32, u32>,
    common: u32,
    included: u32,
    flag: u32,
    generator: u32,
    table: u32,
    outside: u32,
    pub variable: u32,
    has_notes: bool,
    is_broken: bool,
    /// Each edit takes a new value, of as many digits as the old.
    last_value: u32,
}

impl Project {
    pub fn new(
        language: Language,
        system: System,
        [is_careful, has_compiled_generator, has_other_layout]: [bool; 3],
    ) -> Self {
        let units = BTreeMap::from([(0, 10), (1, 11), (2, 12)]);
        let (has_notes, is_broken) = (false, false);
        Self {
            language,
            system,
            is_careful,
            has_compiled_generator,
            has_other_layout,
            units,
            common: 13,
            included: 14,
            flag: 15,
            generator: 16,
            table: 17,
            outside: 18,
            variable: 19,
            has_notes,
            is_broken,
            last_value: 20,
        }
    }

    pub fn apply(&mut self, edit: Edit) {
        self.last_value += 1;
        let (value, units) = (self.last_value, self.units.len());
        match edit {
            Edit::Unit(index) => *self.units.values_mut().nth(index % units).unwrap() = value,
            Edit::AddUnit => self.units.extend([(value, value)]),
            Edit::RemoveUnit if units > 1 => drop(self.units.pop_last()),
            Edit::RemoveUnit => {}
            Edit::Common => self.common = value,
            Edit::Included => self.included = value,
            Edit::Flag => self.flag = value,
            Edit::Generator => self.generator = value,
            Edit::Table => self.table = value,
            Edit::Outside => self.outside = value,
            Edit::Variable => self.variable = value,
            Edit::Notes => self.has_notes ^= true,
            Edit::Break | Edit::Mend => self.is_broken = matches!(edit, Edit::Break),
        }
    }

    /// What the program prints, or `None` if it cannot be built.
    pub fn expected(&self) -> Option<String> {
        let Self { common, included, flag, generator, table, outside, variable, .. } = self;
        let sum = self.units.values().sum::<u32>() + common;
        let text = format!("{sum} {included} {flag} {generator} {table} {outside} {variable}");
        (!self.is_broken).then_some(text)
    }

    fn ending(&self) -> &str {
        ["c", "cpp", "F90"][self.language as usize]
    }

    /// By their paths from the project.
    pub fn files(&self, outside: &Path) -> BTreeMap<String, String> {
        let mut files = if self.language == Language::Fortran { self.fortran() } else { self.c() };
        if self.is_broken {
            files
                .entry(format!("src/unit0.{}", self.ending()))
                .or_default()
                .push_str("a mistake\n");
        }
        let constant = |name: &str, value: &str| match self.language {
            Language::Fortran => format!("integer, parameter :: {name} = {value}"),
            _ => format!("enum {{ {name} = {value} }};"),
        };
        let lines = [constant("generator", &self.generator.to_string()), constant("table", "%s")]
            .join("\\n");
        let generator = match self.has_compiled_generator {
            true => (
                "gen.c",
                format!(
                    "#include <stdio.h>\nint main(void) {{ char it[9]; scanf(\"%8s\", it); printf(\"{lines}\\n\", it); }}\n"
                ),
            ),
            false => ("gen.sh", format!("read -r it; printf '{lines}\\n' \"$it\"\n")),
        };
        let generator_is_ninja = self.system == System::CMake && self.has_other_layout;
        let own = [
            generator,
            ("table.dat", format!("{}\n", self.table)),
            ("included.tpp", constant("included", &self.included.to_string()) + "\n"),
            ("../outside/outside.inc", constant("outside", &self.outside.to_string()) + "\n"),
            (
                "sortie.toml",
                format!(
                    "[build]\n{}[job.a]\ncommand = 'app'\n",
                    if generator_is_ninja { "generator = 'Ninja'\n" } else { "" }
                ),
            ),
        ];
        let build =
            if self.system == System::CMake { self.cmake(outside) } else { self.make(outside) };
        let notes = self.has_notes.then(|| ("src/notes.txt", String::new()));
        files.extend(
            own.into_iter().chain(build).chain(notes).map(|(name, text)| (name.to_owned(), text)),
        );
        files
    }

    fn c(&self) -> BTreeMap<String, String> {
        let ending = self.ending();
        let main = "#include <stdio.h>\n#include \"included.tpp\"\n#include \"gen.inc\"\n#include <outside.inc>\nint sum;\n\
                    int main(void) { printf(\"%d %d %d %d %d %d %d\\n\", sum, included, FLAG, generator, table, outside, VALUE); }\n";
        let unit = |(number, value): (&u32, &u32)| {
            let (include, extra) = match number {
                0 => (format!("#include \"common.{ending}\"\n"), " + common"),
                _ => Default::default(),
            };
            let text = format!(
                "{include}extern int sum;\n__attribute__((constructor)) static void add(void) {{ sum += {value}{extra}; }}\n"
            );
            (format!("src/unit{number}.{ending}"), text)
        };
        let common =
            (format!("src/common.{ending}"), format!("enum {{ common = {} }};\n", self.common));
        self.units
            .iter()
            .map(unit)
            .chain([common, (format!("main.{ending}"), main.into())])
            .collect()
    }

    fn fortran(&self) -> BTreeMap<String, String> {
        let unit = |(number, value): (&u32, &u32)| {
            let (uses, extra) = if *number == 0 { ("use common\n", " + shared") } else { ("", "") };
            (
                format!("src/unit{number}.F90"),
                format!(
                    "module unit{number}\n{uses}integer, parameter :: n{number} = {value}{extra}\nend module\n"
                ),
            )
        };
        let uses: String = self.units.keys().map(|number| format!("use unit{number}\n")).collect();
        let sum: String = self.units.keys().map(|number| format!(" + n{number}")).collect();
        let main = format!(
            "program main\n{uses}#include \"included.tpp\"\n#include \"gen.inc\"\n#include \"outside.inc\"\n\
             print *, 0{sum}, &\nincluded, FLAG, generator, table, outside, VALUE\nend\n"
        );
        let common =
            format!("module common\ninteger, parameter :: shared = {}\nend module\n", self.common);
        self.units
            .iter()
            .map(unit)
            .chain([("src/common.F90".into(), common), ("main.F90".into(), main)])
            .collect()
    }

    fn make(&self, outside: &Path) -> Vec<(&'static str, String)> {
        let (ending, is_configured) = (self.ending(), self.system == System::Autotools);
        let (variable, compiler) =
            [("CC", "cc"), ("CXX", "c++"), ("FC", "gfortran")][self.language as usize];
        let compiler = if is_configured { format!("@{variable}@") } else { compiler.to_owned() };
        // What follows a bar only has to exist.
        let bar = if self.is_careful { "" } else { "|" };
        let depends =
            if self.is_careful && self.language != Language::Fortran { "-MD" } else { "" };
        let (generator, command) =
            if self.has_compiled_generator { ("gen", "./gen") } else { ("gen.sh", "sh gen.sh") };
        let compile = format!(
            "%.o: %.{ending}\n\t$(COMPILER) {depends} -c -o $@ $<\n-include $(wildcard *.d)\n"
        );
        let library = match self.has_other_layout {
            true => "$(MAKE) -C src -f parts.mk COMPILER='$(COMPILER)'".to_owned(),
            false => "$(MAKE) $(OBJECTS)\n\tar qc $@ $(OBJECTS)".to_owned(),
        };
        let makefile = format!(
            ".NOTPARALLEL:\ninclude flags.mak\nCOMPILER = {compiler} $(FLAGS) -DVALUE=$(VARIABLE) -I. -Isrc -I{}\n\
             OBJECTS = $(patsubst %.{ending},%.o,$(sort $(wildcard src/*.{ending})))\n\
             app: {bar} src/parts.a main.o\n\t$(COMPILER) -o $@ main.o -Wl,--whole-archive src/parts.a -Wl,--no-whole-archive\n\
             src/parts.a:\n\t{library}\nmain.o: {bar} gen.inc\ngen.inc: {bar} {generator} table.dat\n\t{command} <table.dat >$@\n\
             gen: gen.c\n\tcc -o $@ $<\n{compile}",
            outside.display()
        );
        let parts = format!(
            ".NOTPARALLEL:\nparts.a: $(patsubst %.{ending},%.o,$(sort $(wildcard *.{ending})))\n\tar rc $@ $?\n{compile}"
        );
        let mut files = vec![
            (if is_configured { "Makefile.in" } else { "Makefile" }, makefile),
            ("flags.mak", format!("FLAGS = -DFLAG={}\n", self.flag)),
            ("src/parts.mk", parts),
        ];
        let configure = format!(
            "AC_INIT([app], [1])\nAC_PROG_{variable}\nAC_CONFIG_FILES([Makefile])\nAC_OUTPUT\n"
        );
        files.extend(is_configured.then_some(("configure.ac", configure)));
        files
    }

    fn cmake(&self, outside: &Path) -> Vec<(&'static str, String)> {
        let (ending, language) = (self.ending(), ["", "CXX", "Fortran"][self.language as usize]);
        let (tool, command, script) = match self.has_compiled_generator {
            true => ("add_executable(gen gen.c)", "gen", "gen"),
            false => ("", "sh ${CMAKE_SOURCE_DIR}/gen.sh", "gen.sh"),
        };
        let depends =
            if self.is_careful { format!("DEPENDS {script} table.dat") } else { String::new() };
        let lists = format!(
            "cmake_minimum_required(VERSION 3.15)\nproject(app C {language})\ninclude(flags.txt)\n{tool}\n\
             add_custom_command(OUTPUT gen.inc COMMAND {command} <${{CMAKE_SOURCE_DIR}}/table.dat >gen.inc {depends})\n\
             add_custom_target(generated DEPENDS gen.inc)\nfile(GLOB parts src/*.{ending})\nadd_executable(app main.{ending} ${{parts}})\n\
             add_dependencies(app generated)\ntarget_compile_definitions(app PRIVATE FLAG=${{flag}} VALUE=$ENV{{VARIABLE}})\n\
             target_include_directories(app PRIVATE ${{CMAKE_BINARY_DIR}} {})\ninstall(TARGETS app)\n",
            outside.display()
        );
        vec![
            ("CMakeLists.txt", lists),
            ("flags.txt", format!("set(flag {} CACHE STRING \"\")\n", self.flag)),
        ]
    }
}
