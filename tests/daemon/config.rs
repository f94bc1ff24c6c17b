//! The configuration file, as people really write and save it.

use std::fs;

use bytesize::ByteSize;
use ork_daemon::{Config, LogLevel};
use ork_npu::FullK;
use ork_vulkan::{Tier, Transfer, VulkanConfig};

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
        ("= 2", "= 0", "line 4: invalid value: integer `0`, expected a whole number from 1 to 255"),
        ("memory = \"1.5 GiB\"", "sessions = -1", "expected a whole number that is not negative"),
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
fn the_manual_has_each_key_of_the_installed_file_with_its_default() {
    let (manual, mut table) = (include_str!("../../docs/configuration.md"), String::new());
    for line in include_str!("../../systemd/ork.toml").lines().filter(|it| !it.starts_with("# ")) {
        if let Some(name) = line.strip_prefix('[') {
            table = name.replace(']', ".");
        } else if let Some((key, value)) = line.split_once(" = ") {
            let default = if key.starts_with("##") { "".into() } else { format!(" | `{value}`") };
            let entry = format!("`{table}{}`{default}", key.trim_start_matches('#'));
            assert!(manual.contains(&entry), "{entry}");
        }
    }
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

#[test]
fn a_size_that_cannot_be_meant_is_explained_and_the_daemon_still_starts() {
    for (setting, complaint) in [
        ("limits.memory = 4096", "limits.memory is only 4096 bytes"),
        ("limits.memory = '500 TiB'", "limits.memory is 500.0 TiB, but this machine"),
        ("npu.memory = 2", "npu.memory is only 2 bytes"),
        ("limits.per_user.weights = 0", "limits.per_user.weights is 0, which allows nothing"),
    ] {
        let home = Home::new(setting);
        let check = home.command().arg("--check-config").output().unwrap();
        assert_eq!(check.status.code(), Some(1));
        let _daemon = home.start();
        let [status, doctor] =
            ["status", "doctor"].map(|it| home.ork_client().arg(it).output().unwrap());
        for text in [check.stderr, status.stdout, doctor.stdout, home.log().into_bytes()] {
            assert!(String::from_utf8(text).unwrap().contains(complaint), "{complaint}");
        }
    }
}

#[test]
fn a_configuration_of_the_first_release_opens_whole() {
    let config = Config::load("tests/daemon/fixtures/a6b369d.toml".as_ref()).unwrap();
    let Config { socket, log, cpu, npu, vulkan, limits, .. } = config;
    let gib = |count| Some(ByteSize::gib(count));
    assert_eq!(
        (socket, log, cpu.threads),
        (Some("/run/ork/ork.sock".into()), LogLevel::Debug, Some(4))
    );
    assert_eq!((npu.enabled, npu.full_k, npu.memory), (Some(true), FullK::Extended, gib(2)));
    assert_eq!((npu.cores.map(u8::from), npu.job_ms.get()), (Some(2), 20));
    assert!(npu.allow_old_driver && npu.allow_no_iommu);
    let expected = VulkanConfig {
        enabled: false,
        device: Some("Mali".into()),
        max_tier: Tier::Portable,
        max_buffer: ByteSize::mib(256),
        transfer: Transfer::Mapped,
        timeout_ms: 5000,
        probe_timeout_ms: 30_000,
    };
    assert_eq!(vulkan, expected);
    assert_eq!((limits.memory, limits.region_memory), (gib(5), gib(2)));
    assert_eq!((limits.sessions, limits.keep_idle_seconds), (100, 60));
    let user = limits.per_user;
    assert_eq!(
        [user.sessions, user.regions, user.weights, user.queued_work],
        [50, 200, 9000, 1 << 40]
    );
    assert_eq!((user.region_memory, user.weight_memory), (gib(1), gib(4)));
}
