use super::*;

/// The entries of `key` in a file that held `old` and has gained `new`, or the message for none.
fn appended(name: &str, key: &str, old: &str, new: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, [old, new].concat()).unwrap();
    let (mut search, mut found) = (KeySearch::new(key), Vec::new());
    let read = search.read(&path, old.len() as u64..u64::MAX, false, &mut |entry| match entry {
        Entry::Value(text) => found.push(text),
        Entry::Null => found.push("<null>".into()),
    });
    match read {
        Err(error) => error.message().to_owned(),
        Ok(()) if found.is_empty() => search.absence("it"),
        Ok(()) => found.join(" "),
    }
}

#[test]
fn a_path_leads_through_names_with_dots_and_through_lists() {
    let text = r#"{"eval/loss": 1, "val.acc": 2, "val": {"acc": 0, "top.5": {"x": 3}}, "caf\u00e9": "a\"b",
        "log": [{"loss": 4}, {"other": {"loss": 0}}, {"loss": NaN}, {"loss": -Infinity}],
        "grid": [[5, 6], [7, 8]], "by": {"0": true}, "none": null, "empty": [], "big": 18446744073709551615}"#;
    for (key, found) in [
        ("eval/loss", "1"),
        ("val.acc", "2"),
        ("val.top.5.x", "3"),
        ("café", "a\"b"),
        ("log.loss", "4 NaN -Infinity"),
        ("log.0.loss", "4"),
        ("log[2].loss", "NaN"),
        ("log.-1.loss", "-Infinity"),
        ("grid", "5 6 7 8"),
        ("grid.1", "7 8"),
        ("grid[-1][0]", "7"),
        ("by.0", "true"),
        ("none", "<null>"),
        ("big", "18446744073709551615"),
    ] {
        assert_eq!(appended("a.json", key, "", text), found, "{key}");
    }
    for (key, meant) in [("loss", "log.loss"), ("eval_loss", "eval/loss"), ("by", "by.0")] {
        let message = appended("a.json", key, "", text);
        assert!(message.ends_with(&format!("did you mean `{meant}`?")), "{message}");
    }
}

#[test]
fn only_a_torn_last_line_is_forgiven() {
    for (text, found) in [
        ("\u{feff}{\"a\":1}\r\n\r\n{\"b\":0}\r\n{\"a\":2}", "1 2"),
        ("[INFO] ready\nstep {\"a\":0}\n{\"a\":1}{\"a\":2}\n", "1 2"),
        ("[{\"a\":1},\n{\"a\":2}]", "1 2"),
        ("{\"a\":1}\n{\"a\":2", "1"),
        ("{\"a\":1}\n{\"a\":2,\"b\n", "1"),
        ("{\"a\":1}\n{\"a\":two}\n", "line 2 is not valid JSON"),
        ("{\"a\":1}\n{\"a\":2,\"b\n{\"a\":3}\n", "line 2 is not valid JSON"),
        ("{\"a\":1, \"b\":", "line 1 starts JSON that is cut off"),
        ("{\"a\":1}\n{\n\"a\":2,\n", "line 2 starts JSON that is cut off"),
        ("[\n{\"a\":1},\n{\"a\":2}\n", "line 1 starts JSON that is cut off"),
        (&"{\"a\":".repeat(100_000), "line 1 is nested deeper than the limit of 128"),
    ] {
        assert_eq!(appended("log.txt", "a", "", text), found, "{text:.60}");
    }
}

#[test]
fn a_column_is_found_however_the_table_is_written() {
    for text in [
        "step,a\n0,\n1,1.5\n2,\n3,2\n",
        "\u{feff}a,step\r\n1.5,0\r\n\r\n,\r\n2,1",
        "step,a\r0,1.5\r1,2\r",
        "Results of a run, day 1\n\nstep;a\n0;1,5\n1;2\nThe end\n",
        "a\n\"note\"\t\"a\"\n\"x\ty\nz\"\t\"1.5\"\n\t2\n",
        "step, \"a\"\n0, 1.5,\n# 1, 7\n2, 2\n",
        "step,a\n0,1.5\nstep,a\nstep,b\n0,7\na,step\n2,0\n",
        "watched,a\na,1.5\na,2\n",
        "#  step   a\n   0  1.5\n  10    2\n",
        "a\n1.5\n2\n",
        "time,a\ns,J\n0,1.5\n1,2\n",
        "step,a,b\n0,1.5,0\n1,2\n2,3",
    ] {
        assert_eq!(appended("a.csv", "a", "", text), "1.5 2", "{text:?}");
    }
    assert_eq!(appended("a.csv", "a", "", "name,a\nx,bad\ny,good\n"), "bad good");
    assert_eq!(appended("a.csv", "a", "", "name,a\nx,good\n"), "good");
}

#[test]
fn a_table_that_could_be_misread_is_refused() {
    for (text, message) in [
        ("step,loss\r\n0,1\r\n1,1,5\r\n", "line 3 has 3 cells, and its header has 2"),
        ("loss,loss\n1,2\n", "line 1 names two columns `loss`"),
        ("loss,note\n1,\"x\n2,y\n", "line 2 opens a quote that is never closed"),
        ("step;val_loss\n0;1\n", "did you mean `val_loss`?"),
        ("step,time\n0,1\n", "it has `step`, `time`"),
        ("loss,0.5\nacc,0.9\n", "has a value under `loss`"),
        ("l\0o\0s\0s\0", "it is not UTF-8 text"),
        (&format!("loss\n{}", "1".repeat(5 << 20)), "line 2 starts a row above the limit of 4 MiB"),
    ] {
        let found = appended("a.csv", "loss", "", text);
        assert!(found.ends_with(message), "{found}");
    }
}

#[test]
fn older_bytes_give_a_header_and_no_value() {
    let none = "nothing in it has a value under `a`";
    for (name, old, new, found) in [
        ("a.csv", "s,a\n0,1\n", "1,2\n", "2"),
        ("a.csv", "s,a\n0,1\n1,7", "1,2\n", "2"),
        ("a.csv", "s,a\n0,1\na,s\n", "2,1\n", "2"),
        ("a.csv", "s,a", "\n1,2\n", "2"),
        ("a.csv", "s,a\n0,1\n", "s,a\n1,\n", none),
        ("a.jsonl", "{\"a\":1}\n", "{\"a\":2}\n", "2"),
        ("a.jsonl", "{\"a\":1}\n{\"a\":", "{\"a\":2}\n{\"a\":3}\n", "2 3"),
        ("a.jsonl", "{\"a\":1}\n{\"a", "{\"a\":2}\n", "2"),
        ("a.jsonl", "{\"a\":1}\nstopp", "{\"a\":2}\n", "2"),
        ("a.jsonl", "{\"a\":1}\n", "{\"b\":2}\n", none),
        ("a.json", "[{\"a\":1},\n", "{\"a\":2}]", "2"),
        ("a.json", "{\"a\":1", "}", none),
    ] {
        assert_eq!(appended(name, "a", old, new), found, "{old:?} {new:?}");
    }
}

#[test]
fn a_long_list_is_handed_out_in_parts_and_must_still_end() {
    let list = format!("{{\"a\":0}}\n{{\"a\":[{}2", "1,".repeat(150_000));
    assert_eq!(appended("a.json", "a", "", &format!("{list}]}}")).split(' ').count(), 150_002);
    assert_eq!(appended("a.json", "a.-1", "", &format!("{list}]}}")), "2");
    assert_eq!(appended("a.json", "a", "", &list), "line 2 starts JSON that is cut off");
}

#[test]
fn an_empty_cell_is_missing_only_in_a_column_without_gaps() {
    for (rows, found) in [
        ("0,1,\n1,0.5,\n2,,\n", "1 0.5 <null>"),
        ("0,1,\n1,,\n2,0.5,\n3,,\n", "1 <null> 0.5"),
        ("0,1,\n0,,9\n", "1"),
        ("0,,\n1,1,\n2,,\n", "1"),
    ] {
        assert_eq!(appended("a.csv", "loss", "", &format!("step,loss,other\n{rows}")), found);
    }
}
