//! Weights and operands from files: GGUF, safetensors and npy.
//!
//! Only clients read files. The daemon never sees a path or parses a header.
//!
//! ```no_run
//! let model = ork_files::Model::open("model.gguf".as_ref())?;
//! let weight = model.tensor("blk.0.attn_q.weight")?.weight()?;
//! println!("{} in {} bytes", weight.spec, weight.bytes.len());
//! # Ok::<(), ork_files::Error>(())
//! ```

mod error;
mod file;
pub mod gguf;
mod model;
mod npy;
mod rotation;
mod safetensors;
mod tensor;

pub use error::{Error, Malformed, Unusable};
pub use file::Format;
pub use model::Model;
pub use npy::{Array, Values};
pub use rotation::Rotation;
pub use tensor::{Tensor, Weight};
