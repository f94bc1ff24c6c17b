//! Weights in device memory.

mod blocks;
mod code_books;
mod entries;
mod format;
mod pack;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{Fault, Host, WeightSource};

pub use self::code_books::CodeBooks;
pub use self::format::{Coding, Format, GROUP, PANEL_ROWS, Panels};
use crate::gpu::{Binding, Buffer, Caps, Gpu, Place, Submissions};

/// How much is packed between two checkpoints.
const UPLOAD_BYTES: usize = 4 << 20;

/// A weight's panels, in as many buffers as the device's largest binding makes necessary.
pub struct Resident {
    pub panels: Panels,
    per_buffer: usize,
    buffers: Vec<Buffer>,
    code_book: Option<Arc<Buffer>>,
}

impl Resident {
    pub fn upload(
        submissions: &Submissions,
        code_books: &CodeBooks,
        weight: &dyn WeightSource,
        panels: Panels,
        host: &Host,
    ) -> Result<Arc<Self>, Fault> {
        let per_buffer = per_buffer(&submissions.gpu.caps, &panels);
        let buffers = cut(0..panels.count(), per_buffer)
            .map(|part| Buffer::new(&submissions.gpu, panels.bytes(part.len()), Place::Device))
            .collect::<Result<_, _>>()?;
        let code_book = code_books.get(submissions, panels.spec.ty, panels.format)?;
        let resident = Arc::new(Self { panels, per_buffer, buffers, code_book });

        let per_upload = (UPLOAD_BYTES / panels.bytes(1)).max(1);
        for range in resident.parts(0..panels.count()).flat_map(|part| cut(part, per_upload)) {
            host.checkpoint()?;
            write(submissions, resident.clone(), resident.binding(&range), |staged| {
                let staged = staged.chunks_mut(panels.bytes(1));
                host.workers.for_each(staged.zip(range.clone()), |(out, index)| {
                    out.copy_from_slice(bytemuck::cast_slice(&pack::panel(weight, &panels, index)));
                });
            })?;
        }
        Ok(resident)
    }

    /// Whether it lies on this device, and not on one that has since been lost.
    pub fn is_on(&self, gpu: &Arc<Gpu>) -> bool {
        self.buffers[0].is_on(gpu)
    }

    /// Cuts a range of panels where one buffer ends and the next begins.
    pub fn parts(&self, panels: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.per_buffer;
        (panels.start / size..panels.end.div_ceil(size))
            .map(move |part| panels.start.max(part * size)..panels.end.min((part + 1) * size))
    }

    /// Exactly these panels, which lie in one buffer.
    pub fn binding(&self, panels: &Range<usize>) -> Binding {
        let offset = self.panels.bytes(panels.start % self.per_buffer);
        self.buffers[panels.start / self.per_buffer]
            .binding(offset..offset + self.panels.bytes(panels.len()))
    }

    /// Its type's code book. A shader needs a buffer there even if it reads none, so the other types
    /// give their first panel.
    pub fn code_book(&self) -> Binding {
        match &self.code_book {
            Some(buffer) => buffer.binding(0..buffer.len()),
            None => self.binding(&(0..1)),
        }
    }
}

/// How many of a weight's panels lie in each of its buffers.
pub fn per_buffer(caps: &Caps, panels: &Panels) -> usize {
    (caps.max_buffer / panels.bytes(1)).max(1)
}

/// Has `fill` write the bytes of `target`, which `owner` holds, and waits until the device has them.
fn write(
    submissions: &Submissions,
    owner: Arc<dyn Any + Send + Sync>,
    target: Binding,
    fill: impl FnOnce(&mut [u8]),
) -> Result<(), Fault> {
    submissions.run_job(owner, |submission| {
        fill(submission.upload(usize::try_from(target.range).expect("it was made from a usize"))?);
        submission.submit_recorded(&[target], None)
    })
}

/// Cuts a range into pieces of `size`, and a shorter last one.
pub fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
