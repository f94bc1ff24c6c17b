//! The self-test's steps, and which of them a hang in one rules out.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::kernel::Start;
use crate::plan::{CORES, EXTENDED_K};
use crate::program::Format::{self, Fp16, Int8};

pub const FORMATS: [Format; 2] = [Int8, Fp16];

/// One step. It displays as its name in reports and in the record, so a name must never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    FirstJob,
    NewData,
    Alternating,
    FullBanks,
    AfterIdling,
    Wide(Format),
    FullK,
    ExtendedK(usize),
    Chain(Format),
    Cores(Format, usize, Start),
    DmaBuf(Format),
    Attention,
    Calibration,
    Benchmark,
}

/// How a step hung.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hang {
    /// It never returned.
    Froze,
    /// The NPU stopped working.
    Stuck,
    /// A job did not finish, but the NPU recovered.
    Recovered,
}

/// What a step tries that the basic ones do not.
#[derive(PartialEq, Eq)]
enum Feature {
    Streaming,
    Depth,
    Chains,
    Cores,
    Imports,
    Attention,
}

impl Step {
    /// The step with this name. A later release may have put others on record.
    pub fn named(name: &str) -> Option<Self> {
        use Step::*;
        let of_format = |format| {
            let starts = move |cores| {
                [Start::Together, Start::EachCore].map(|start| Cores(format, cores, start))
            };
            [Wide(format), Chain(format), DmaBuf(format)]
                .into_iter()
                .chain((2..=CORES).flat_map(starts))
        };
        [
            FirstJob,
            NewData,
            Alternating,
            FullBanks,
            AfterIdling,
            FullK,
            Attention,
            Calibration,
            Benchmark,
        ]
        .into_iter()
        .chain(EXTENDED_K.map(ExtendedK))
        .chain(FORMATS.into_iter().flat_map(of_format))
        .find(|step| step.to_string() == name)
    }

    /// Whether nothing works without it.
    pub fn is_basic(self) -> bool {
        self.trial().is_none() && self != Self::Benchmark
    }

    /// Whether other projects agree that it works on their boards. Any other step needs a record.
    pub fn is_proven(self) -> bool {
        self.is_basic() || matches!(self, Self::Wide(_) | Self::FullK | Self::Benchmark)
    }

    pub fn start(self) -> Start {
        if let Self::Cores(_, _, start) = self { start } else { Start::Together }
    }

    /// Whether `next` must not run after this step has hung. `is_known` tells if `next` has passed.
    ///
    /// The cause is unknown, so a hang also rules out the step's fp16 twin and those that go further
    /// with the same feature. After more than a timeout, so does any step with that feature that has
    /// yet to pass: a board that froze on a core mask may well freeze on any use of that core.
    pub fn rules_out(self, hang: Hang, next: Self, is_known: bool) -> bool {
        match (self.trial(), next.trial()) {
            _ if self == next || self.is_basic() => true,
            // The benchmark uses every mode at once, so any of them may be the cause.
            (None, Some(_)) => hang != Hang::Recovered,
            (Some((feature, format, extent)), Some((next_feature, next_format, next_extent)))
                if feature == next_feature =>
            {
                let follows = next_extent >= extent && (format == Int8 || next_format == Fp16);
                match hang {
                    Hang::Recovered => follows && self.start() == next.start(),
                    Hang::Froze | Hang::Stuck => follows || !is_known,
                }
            }
            _ => false,
        }
    }

    /// The feature that it tries, in which format, and how far.
    fn trial(self) -> Option<(Feature, Format, usize)> {
        Some(match self {
            Self::Wide(format) => (Feature::Streaming, format, 0),
            Self::FullK => (Feature::Depth, Int8, 0),
            Self::ExtendedK(k) => (Feature::Depth, Int8, k),
            Self::Chain(format) => (Feature::Chains, format, 0),
            Self::Cores(format, cores, _) => (Feature::Cores, format, cores),
            Self::DmaBuf(format) => (Feature::Imports, format, 0),
            Self::Attention => (Feature::Attention, Fp16, 0),
            _ => return None,
        })
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::FirstJob => write!(f, "first job"),
            Self::NewData => write!(f, "new data in the same buffers"),
            Self::Alternating => write!(f, "each type twice, then alternating"),
            Self::FullBanks => write!(f, "full banks"),
            Self::AfterIdling => write!(f, "after idling"),
            Self::Wide(format) => write!(f, "wide {format}"),
            Self::FullK => write!(f, "full-k"),
            Self::ExtendedK(k) => write!(f, "full-k at {k}"),
            Self::Chain(format) => write!(f, "{format} chain"),
            Self::Cores(format, cores, Start::Together) => write!(f, "{format} on {cores} cores"),
            Self::Cores(format, cores, Start::EachCore) => {
                write!(f, "{format} on {cores} cores, a submit each")
            }
            Self::DmaBuf(format) => write!(f, "{format} in a dma-buf"),
            Self::Attention => write!(f, "attention"),
            Self::Calibration => write!(f, "calibration"),
            Self::Benchmark => write!(f, "benchmark"),
        }
    }
}
