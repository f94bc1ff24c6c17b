//! Daemons, clients and checked products for the tests.

use std::fmt::Debug;
use std::io::Write;
use std::time::{Duration, Instant};

use ork_client::{
    Backend, BackendStatus, Client, ErrorKind, OpReport, Options, Weight, WeightSpec, WeightType,
};
use ork_daemon::{Config, Daemon, Devices};
use ork_tensor::{Precision, reference, synthetic};

/// A daemon with no accelerator.
pub fn cpu_daemon(config: &str) -> Daemon {
    daemon_on(Devices::none(), config)
}

pub fn daemon_on(devices: Devices, config: &str) -> Daemon {
    Daemon::private_on(devices, toml::from_str::<Config>(config).unwrap()).unwrap()
}

pub fn connect(daemon: &Daemon) -> Client {
    Client::options().socket(daemon.socket()).timeout(Duration::from_secs(60)).connect().unwrap()
}

pub fn backend_status(client: &Client, backend: Backend) -> BackendStatus {
    client.status().unwrap().backends.into_iter().find(|status| status.name == backend).unwrap()
}

/// Waits for something that another thread will bring about.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A loaded weight whose bytes are known.
pub struct Known {
    pub weight: Weight,
    pub bytes: Vec<u8>,
}

impl Known {
    pub fn load(client: &Client, ty: WeightType, n: usize, k: usize, seed: u64) -> Self {
        let spec = WeightSpec::new(ty, n, k).unwrap();
        let bytes = synthetic::weight(spec, seed);
        Self { weight: client.load(spec, &bytes).unwrap(), bytes }
    }

    /// Multiplies `m` random rows, and checks the result: exactly for an i8 weight.
    #[track_caller]
    pub fn check(&self, m: usize, options: Options) -> OpReport {
        let (spec, options) = (self.weight.spec(), options.report_declines());
        let (error, tolerance, report) = if spec.ty == WeightType::I8 {
            let x = synthetic::integers(m * spec.k, m as u64);
            let y = self.weight.matmul_with(&x, options).unwrap();
            (
                reference::relative_error(&y.values, &reference::matmul(&x, spec, &self.bytes)),
                0.0,
                y.report,
            )
        } else {
            let x = synthetic::floats(m * spec.k, m as u64);
            let y = self.weight.matmul_with(&x, options).unwrap();
            let error =
                reference::relative_error(&y.values, &reference::matmul(&x, spec, &self.bytes));
            (error, Precision::Auto.tolerance(), y.report)
        };
        assert!(error <= tolerance, "error {error} for {spec}: {report:?}");
        report
    }
}

/// A small i8 weight, whose products are exact on every backend.
pub fn small(client: &Client, seed: u64) -> Known {
    Known::load(client, WeightType::I8, 32, 32, seed)
}

pub fn on(backend: Backend) -> Options {
    Options::default().backend(backend)
}

/// The clause under which a backend did not run an operation.
#[track_caller]
pub fn clause(report: &OpReport, backend: Backend) -> &str {
    &report.declined.iter().find(|declined| declined.backend == backend).unwrap().clause
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: ork_client::Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

/// Says that a check cannot be made here, which is a failure in CI.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("ORK_NO_SKIPS").is_none(), "{reason}");
    // Not `eprintln!`, whose output the test runner hides.
    writeln!(std::io::stderr().lock(), "skipped a check: {reason}").unwrap();
}
