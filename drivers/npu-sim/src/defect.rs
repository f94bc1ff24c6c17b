//! Boards on which one way of using the NPU does not work.

use crate::npu::Chain;

/// The jobs that a [defect](crate::Injection::Defect) strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trigger {
    /// One `rknpu` submit names several cores: masks 3 and 7.
    CoreMask,
    /// A job runs on any core but the first.
    OtherCore,
    /// An fp16 job runs on any core but the first.
    Fp16OnOtherCore,
    /// A core has more than one task.
    Chain,
    /// A job uses an imported dma-buf.
    Import,
    /// A task's K is over 1024.
    DeepTask,
    /// A task's weights do not all fit its weight banks, and stream through them.
    StreamedWeights,
    /// The same, in fp16 only.
    StreamedFp16Weights,
    /// A task's rows are plain rows, and not cubes.
    PlainRows,
}

/// What a [defect](crate::Injection::Defect) does to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Symptom {
    /// The whole board stops. The simulator counts it in [`Counters`](crate::Counters) and goes on
    /// with a dead NPU, so a test must discard what was written to disk from then on.
    Freeze,
    /// The job times out, and so does every later one.
    StuckNpu,
    /// The job times out, and the NPU recovers.
    Timeout,
    /// The job reports success, but only the first core has written anything.
    OnlyFirstCore,
    /// The job reports success with wrong results.
    WrongAnswer,
}

impl Trigger {
    pub(crate) fn strikes(self, chains: &[Chain], uses_import: bool) -> bool {
        let mut tasks = chains.iter().flat_map(Chain::steps);
        match self {
            Self::CoreMask => chains.len() > 1,
            Self::OtherCore => chains.iter().any(|chain| chain.core > 0),
            Self::Fp16OnOtherCore => {
                chains.iter().any(|chain| chain.core > 0 && chain.fp16_weights().next().is_some())
            }
            Self::Chain => chains.iter().any(|chain| chain.tasks() > 1),
            Self::Import => uses_import,
            Self::DeepTask => tasks.any(|task| task.k > 1024),
            Self::StreamedWeights => tasks.any(|task| task.streams_weights()),
            Self::StreamedFp16Weights => {
                tasks.any(|task| task.streams_weights() && task.precision.is_float())
            }
            Self::PlainRows => tasks.any(|task| task.has_plain_rows),
        }
    }
}
