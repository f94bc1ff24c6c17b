//! `libonnxruntime_ork.so`: an execution provider that hands a model's subgraphs to the Ork daemon.
//! `docs/onnx-runtime.md` describes its use.
//!
//! ONNX Runtime calls the [`entry_points`], and is reached through [`abi`], at three times:
//!
//! 1. It offers a graph to the [`provider`], which copies it as a [`model`], reads its nodes as
//!    [`steps`], and [`claims`] the groups of them that are worth their [`cost`].
//! 2. It fuses each group into one node, for which the provider makes a [`partition`].
//! 3. It runs that [`fused_node`]. Only now are the shapes known, so the [`session`] of the process has the
//!    steps [`translate`]d into a graph for the daemon. Whatever goes wrong, the [`fallback`] can
//!    still compute the node with ONNX Runtime's own code.

#[macro_use]
mod abi;
mod claims;
mod cost;
mod entry_points;
mod fallback;
mod fused_node;
mod model;
mod partition;
mod provider;
mod session;
mod settings;
mod steps;
mod tensor;
mod transfers;
mod translate;
mod weight_source;
mod weights;

const HOST: ork_plugin::HostLibrary = ork_plugin::HostLibrary("ONNX Runtime");
