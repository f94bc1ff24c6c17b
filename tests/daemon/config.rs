//! The configuration file, as people really write and save it.

use std::fs;

use ork_daemon::Config;

use crate::process::Home;

const SAMPLE: &str = "log = \"warn\"\n\n[cpu]\nthreads = 2\n\n[limits]\nmemory = \"1.5 GiB\"\n";

fn load(text: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Config::load(file.path()).map(|config| format!("{config:?}")).map_err(|error| error.to_string())
}

#[test]
fn windows_line_ends_and_a_byte_order_mark_change_nothing() {
    let clean = load(SAMPLE).unwrap();
    assert_ne!(clean, load("").unwrap());
    assert_eq!(load(format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"))).unwrap(), clean);
    assert_eq!(load(SAMPLE.replace("\"1.5 GiB\"", "1610612736")).unwrap(), clean);
}

#[test]
fn mistakes_name_their_line_and_cause() {
    for (from, to, complaint) in [
        ("threads", "thread", "line 4: unknown field `thread`"),
        ("[limits]", "[limit]", "line 6: unknown field `limit`"),
        ("= 2", "= 0", "line 4: invalid value: integer `0`"),
        ("GiB", "gigs", "line 7: invalid value: string \"1.5 gigs\", expected a size"),
        ("\"warn\"", "\"loud\"", "line 1: unknown variant `loud`"),
        ("log", "simulate", "line 1: unknown field `simulate`"),
    ] {
        let error = load(SAMPLE.replace(from, to)).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load(utf16).unwrap_err().contains("UTF-8"));
}

#[test]
fn the_example_shows_the_defaults() {
    let example = include_str!("../../systemd/ork.toml");
    assert_eq!(load(example), load(""));
    // `#key = value` is a default. With `##` it is only an example of a key that has none.
    let uncommented = |line: &'static str| {
        line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line)
    };
    let defaults: Vec<&str> = example.lines().map(uncommented).collect();
    assert_eq!(load(defaults.join("\n")), load(""));
    let examples: Vec<&str> = defaults.into_iter().map(uncommented).collect();
    assert_ne!(load(examples.join("\n")).unwrap(), load("").unwrap());
}

#[test]
fn check_config_gives_its_verdict_and_starts_nothing() {
    let home = Home::new(SAMPLE);
    assert!(home.command().arg("--check-config").output().unwrap().status.success());
    home.configure("\nthreads = 2");
    let output = home.command().arg("--check-config").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("ork.toml, line 2: unknown field `threads`")
    );
    assert!(!home.socket().exists());
}
