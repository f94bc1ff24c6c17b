//! Checks the driver's encoder and the emulator against a folder of golden programs.
//!
//! ```text
//! cargo run --release -p ork-npu-sim --example conformance -- FOLDER
//! ```

mod operands;
mod vectors;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ork_npu::program::{self, Addresses, Dialect, Format, Iova, Matmul, Program};
use ork_npu_sim::{BareNpu, Check};

use operands::Operands;
use vectors::{Element, Expect, Layout, Task, Vector};

fn main() -> ExitCode {
    let [_, folder] = &std::env::args_os().map(PathBuf::from).collect::<Vec<_>>()[..] else {
        eprintln!("usage: conformance FOLDER");
        return ExitCode::from(2);
    };
    let files = match vectors::load(folder) {
        Ok(files) => files,
        Err(error) => {
            eprintln!("error: {error:#}");
            return ExitCode::FAILURE;
        }
    };
    let (mut passed, mut failed) = (0, 0);
    for (name, file) in files {
        if file.soc != "rk3588" {
            println!("{name}: skipped, since Ork sends the {} no programs", file.soc);
            continue;
        }
        let mut encoded = 0;
        for vector in &file.vectors {
            let outcome = check_encoder(vector).and_then(|programs| {
                encoded += programs;
                check_emulator(vector)
            });
            match outcome {
                Ok(()) => passed += 1,
                Err(error) => {
                    failed += 1;
                    println!("FAILED {name}, {}: {error:#}", vector.name);
                }
            }
        }
        println!("{name}: {} emulated, {encoded} programs encoded", file.vectors.len());
    }
    println!("{passed} passed, {failed} failed");
    ExitCode::from(u8::from(failed > 0 || passed == 0))
}

/// Returns how many programs were compared. The driver emits only some of the dialects.
fn check_encoder(vector: &Vector) -> Result<usize> {
    let tasks = vector.tasks();
    if vector.expect != Expect::Ok {
        let accepted = |task: &Task| program::check(&task.words()).is_ok();
        ensure!(!tasks.iter().all(accepted), "the driver's check accepts it");
        return Ok(0);
    }
    let format = match (vector.dtype, vector.out) {
        (Element::Int8, Element::Int32) => Format::Int8,
        (Element::Fp16, Element::Fp32) => Format::Fp16,
        _ => return Ok(0),
    };
    let dialect = match vector.layout {
        Layout::Rowmajor => Dialect::RowMajor { scheduled: vector.sched == 1 },
        Layout::Cube if tasks[0].starts_rdma() => Dialect::CubeRdma,
        _ => return Ok(0),
    };
    let iova = |address: vectors::Hex| u32::try_from(address.0).map(Iova);
    for task in &tasks {
        let matmul = Matmul { format, dialect, m: task.m, k: vector.k, n: vector.n };
        let words = Program::new(&matmul)?.words(Addresses {
            a: iova(task.a_addr)?,
            b: iova(vector.b_addr)?,
            c: iova(task.c_addr)?,
            next: Some(iova(task.next_addr)?).filter(|next| next.0 != 0),
        });
        let golden = task.words();
        ensure!(words.len() == golden.len(), "the encoder gives {} words", words.len());
        for (index, (ours, theirs)) in words.iter().zip(&golden).enumerate() {
            ensure!(ours == theirs, "word {index} is encoded as {ours:016x}, not {theirs:016x}");
        }
    }
    Ok(tasks.len())
}

fn check_emulator(vector: &Vector) -> Result<()> {
    let (operands, tasks) = (Operands::new(vector), vector.tasks());
    let words: Vec<u64> = tasks.iter().flat_map(Task::words).collect();
    let programs: &[u8] = bytemuck::cast_slice(&words);
    let mut memory = vec![
        (vector.a_addr.0, &operands.a[..]),
        (vector.b_addr.0, &operands.b[..]),
        (vector.c_addr.0, &operands.c[..]),
    ];
    let is_free = |&start: &usize| {
        memory.iter().all(|(at, bytes)| start + 4096 <= *at || at + bytes.len() <= start)
    };
    let free_page = (0..1 << 32).step_by(1 << 20).find(is_free);
    let address = vector.regcmd_addr.map(|at| at.0).or(free_page).context("memory is full")?;
    memory.push((address, programs));

    let npu = BareNpu::new(&memory)?;
    let ran = npu.run(address, tasks[0].words.len(), tasks.len());
    let check_result = || operands.check(&npu.read(vector.c_addr.0, operands.c.len())?);
    match (vector.expect, ran) {
        (Expect::Ok, Ok(())) => check_result()?,
        (Expect::WrongResult, Ok(())) => ensure!(check_result().is_err(), "the product is right"),
        (Expect::WrongResult, Err(violation)) if violation.check == Check::Unmapped => {}
        (Expect::Unsupported, Err(violation)) if violation.check == Check::Unsupported => {}
        (Expect::Reject, Err(violation)) if violation.check.to_string() == vector.rule => {}
        (_, Err(violation)) => bail!("the emulator reports {violation}"),
        (_, Ok(())) => bail!("the emulator accepts it"),
    }
    Ok(())
}
