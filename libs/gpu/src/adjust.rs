//! The biases and norms that follow some matrices.

use jitllm_container::Adjustment;
use wgpu::Buffer;

use crate::Error;
use crate::block::Loader;
use crate::kernel::{Bound, float, variables};
use crate::product::{Source, Wiring};
use crate::recorder::Recorder;
use crate::scratch::panels;

pub struct Adjust {
    kernel: Bound,
    /// The column and the stride of the results.
    place: [usize; 2],
    groups: usize,
    pub buffers: Vec<Buffer>,
}

impl Adjust {
    pub fn record(&self, recorder: &mut Recorder, rows: usize) {
        recorder.run("adjust", &self.kernel, &self.place, [self.groups, rows]);
    }
}

impl Loader<'_> {
    /// Uploads vectors into one buffer, `stride` floats apart.
    pub fn vectors(
        &self,
        source: &dyn Source,
        names: &[&str],
        stride: usize,
    ) -> Result<Buffer, Error> {
        let buffer = self.device.storage(4 * stride * names.len())?;
        for (index, tensor) in names.iter().map(|name| source.tensor(name)).enumerate() {
            source.read(tensor.segments[0], 4 * tensor.plan.cols, &mut |bytes| {
                self.device.write(&buffer, 4 * stride * index, bytes)
            })?;
        }
        Ok(buffer)
    }

    /// For those of a product's matrices that need one.
    pub fn adjusts(
        &self,
        source: &dyn Source,
        layer: usize,
        parts: &[&str],
        wiring: &Wiring,
    ) -> Result<Vec<Adjust>, Error> {
        let mut adjusts = Vec::new();
        let mut column = 0;
        for Adjustment {
            bias,
            norm,
            len,
            outputs,
        } in parts.iter().map(|part| self.spec.adjustment(layer, part))
        {
            let mut own = Vec::new();
            for (role, name, len) in [("bias", &bias, outputs), ("weights", &norm, len)] {
                own.extend(
                    name.as_ref()
                        .map(|name| self.vectors(source, &[name], len))
                        .transpose()?
                        .map(|buffer| (role, buffer)),
                );
            }
            if !own.is_empty() {
                let epsilon = float(self.spec.norm_epsilon);
                let variables = variables![
                    len = len,
                    biased = bias.is_some(),
                    normalised = norm.is_some(),
                    norm_epsilon = epsilon
                ];
                let buffers: Vec<_> = own
                    .iter()
                    .map(|(role, buffer)| (*role, buffer))
                    .chain([("values", self.scratch.get(wiring.out))])
                    .collect();
                let kernel = self.device.bind("adjust", variables, &buffers)?;
                let buffers = own.into_iter().map(|(_, buffer)| buffer).collect();
                adjusts.push(Adjust {
                    kernel,
                    place: [column, wiring.stride],
                    groups: outputs / len,
                    buffers,
                });
            }
            column += panels(outputs);
        }
        Ok(adjusts)
    }
}
