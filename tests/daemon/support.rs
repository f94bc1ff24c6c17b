//! Daemons, clients and checked products for the tests.

use std::time::{Duration, Instant};

use ork_client::{
    Backend, BackendStatus, Client, OpReport, Options, Weight, WeightSpec, WeightType,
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
