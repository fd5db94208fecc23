//! The reader against bash itself, and on what only running could tell.

use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::host::{Command, Environment};

/// Its one file sources itself.
struct Bare;

impl ScriptEnvironment for Bare {
    fn script(&self, path: &str) -> Option<Rc<Source>> {
        (path == "self.sh").then(|| Source::file(path, ". self.sh; . self.sh".into()))
    }

    fn after_module(&self, _: &Call) -> Option<Environment> {
        None
    }
}

/// The arguments of each `show`, a line for each, and whether the budget ran out.
fn shows(script: &str) -> (String, bool) {
    let reader = ScriptReader::new(&Bare);
    let parsed = reader.parse(Source::file("test", script.into()));
    let calls = reader.run(&parsed, State::default(), Certainty::Sure).calls;
    let line = |call: &Call| {
        call.words[1..].iter().map(|word| format!("[{}]", shown(&word.value))).collect::<String>()
            + "\n"
    };
    let lines = calls.iter().filter(|call| call.words[0].value == "show").map(line).collect();
    (lines, reader.is_exhausted())
}

#[test]
fn agrees_with_bash() {
    for script in [
        r#"a=1 b='x  y'; show $a"$b" $b '' "" \$a a\ b $'t\'u' # c"#,
        "N=08; show $((10#$N * 2 + (3 > 2 ? 1 << 4 : 0) % 5)) $((-2 ** 2)) $((0x10 | 010)) $[N=3] $N",
        "i=1; ((i++, i *= 4)); let i-=1; declare -i j=i+1; j+=2; show $i $j $((i > 1 || i++)) $i",
        r#"a=(x 'y z' [5]=w); a+=(v); show "${a[@]}" ${#a[@]} "${a[*]}" ${a[1]} "${a[@]:1:2}""#,
        "declare -A m=([a]=1 [b]=2); m[c]=3; k=b; show ${m[$k]} ${m[c]} ${#m[@]}",
        r#"p=/a/b.tar.gz; show ${p##*/} ${p%.*} ${p%%.*} ${p#*/} ${p/a/X} ${p//[ab]/-} ${p:3:1} ${#p} ${p^^}"#,
        r#"e=; show ${u:-8} ${e:-d} "${e-d}" ${e:+x} ${v:=5} $v "${u:-"a b"}" ${v:+-n $v}"#,
        r#"f() { local x=$1; shift; show $x "$@" $#; }; x=o; f 1 '2 3' 4; show $x"#,
        "for i in {1..3} x{a,b} $(seq 0 2 4); do [ $i = 2 ] && continue; show $i; done",
        "for ((i = 0; i < 9; i++)) { if ((i == 2)); then break; fi; show $i; }",
        "i=0; while [ $i -lt 2 ]; do i=$(expr $i + 1); done; until true; do :; done; show $i",
        "for r in 0 3 7; do case $r in 0|1) show a;; [2-4]) show b;; *) show c; esac; done",
        r#"c="show 'a b'"; eval $c; eval "x=\$((1+1))"; show $x; (x=3); show $x `echo hi`"#,
        "x=1\nshow \"$(cat <<A; cat <<'B'\n$x \\$x \"q\"\nA\n$x\nB\n)\"",
        r#"[[ ab == a* && ( 1 -gt 2 || x =~ ^(x|y)$ ) ]] && show y; [ ! -n "" -a a != b ] && show z"#,
        r#"IFS=, read -ra a <<< "4,5,2"; show ${a[2]} $(echo 4,5 | cut -d, -f2) $(printf '%s-%x' a 255)"#,
        r#"set -- a b; n=x; x=7; show $2 ${!n} "${@:2}"; a=(1 2); show "$(IFS=,; echo "${a[*]}")""#,
        "function g { show \\\n  $Y; }\nY=1 g; ! false && time show 2 2>&1 >&2; exit; show no",
    ] {
        let by_bash = Command::new("bash", &Environment::of_this_process())
            .args([
                "-c",
                &format!("exec 3>&1; show() {{ printf '[%s]' \"$@\"; echo; }} >&3\n{script}"),
            ])
            .read(Duration::from_secs(60))
            .unwrap();
        assert_eq!(shows(script).0, by_bash, "{script}");
    }
}

#[test]
fn what_only_running_could_tell_is_unknown() {
    for (script, expected) in [
        ("show $X/a $(date) $(($1 + 1))", "[.../a][...][...]\n"),
        ("a=1 b=1; if probe; then a=2; fi; show $a $b", "[...][1]\n"),
        ("a=1; probe || { a=2; exit; }; show $a", "[1]\n"),
        ("a=1; while probe; do a=$((a + 1)); done; show $a", "[...]\n"),
        ("case $1 in a) n=1;; *) n=2;; esac; show $n", "[...]\n"),
        ("a=1; while :; do a=$((a + 1)); probe && break; done; show $a", "[...]\n"),
        ("n=1; read n < file; a=($(ls)); show $n ${#a[@]}", "[...][...]\n"),
        ("n=${N:-}; [ -n \"$n\" ] || exit 2; show $n", "[...]\n"),
        ("show 1\nif (\nshow 2", "[1]\n"),
    ] {
        assert_eq!(shows(script), (expected.into(), false), "{script}");
    }
}

#[test]
fn endless_scripts_end() {
    let nested_loops = "while :; do while :; do while :; do x=$x$x.; done; done; done";
    for script in
        ["f() { f; f; }; f", ". self.sh", "a=a; show $((a))", "e='eval $e'; eval $e", nested_loops]
    {
        assert!(shows(script).1, "{script}");
    }
    for opening in ["$(", "(", "${a:-", "\"$(", "{ ", "! ", "$((", "f() "] {
        assert_eq!(shows(&format!("show 1\n{}", opening.repeat(20_000))).0, "[1]\n");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn what_precedes_any_noise_is_still_read(noise in prop::collection::vec(prop::sample::select(
        "a é 1 - $ ${ $(( $( ( ) )) { } [ ] [[ ]] ' \" ` \\ <<a < > | & ; ;; : # ## % / ! @ * = a= a=( \
         , .. ? if then fi for in do done case esac while eval set shift printf read \n \t \t"
            .split(' ').collect::<Vec<_>>()), 0..24)
    ) {
        for joint in ["", " "] {
            let shown = shows(&format!("a=é1\nshow 1\n{}", noise.join(joint))).0;
            prop_assert_eq!(shown, "[1]\n");
        }
    }
}
