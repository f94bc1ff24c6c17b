//! The daemon as its clients see it.

mod bad_input;
mod clients;
mod config;
mod conversation;
mod copies;
mod dma_bufs;
mod extremes;
mod fake;
mod faults;
mod favoured;
mod first_contact;
mod fork;
mod graph_limits;
mod graphs;
mod hard_numbers;
mod interrupts;
mod known_layer;
mod lifecycle;
mod memory;
mod npu;
mod npu_faults;
mod precision;
mod process;
mod products;
#[path = "../../fuzz/properties/mod.rs"]
mod properties;
mod quotas;
mod raw;
mod resources;
mod seeded;
mod sharing;
mod stuck;
mod support;
mod turns;
mod usage;
mod vulkan;
