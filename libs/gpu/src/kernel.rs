//! From a WGSL template to a pipeline with its buffers.
//!
//! A template declares each buffer as a line `var<storage, ACCESS> NAME: TYPE;`, and is given
//! buffers by name.

use jitllm_planner::gpu::TOKEN_WORDS;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use wgpu::Buffer;

use crate::device::{Device, Kernel};
use crate::variants::{KernelKind, Variant};
use crate::{Error, vulkan};

macro_rules! templates {
    ($($name:literal),*) => {
        [$((concat!($name, ".wgsl"), include_str!(concat!("shaders/", $name, ".wgsl")))),*]
    };
}

pub const TEMPLATES: [(&str, &str); 34] = templates!(
    "activate",
    "add_experts",
    "attend",
    "attend_coop",
    "cache",
    "convolve",
    "coop",
    "copy",
    "emit",
    "epilogue",
    "group",
    "heads",
    "matmul",
    "matmul_coop",
    "matvec",
    "merge",
    "norm",
    "product",
    "read",
    "reduce",
    "rotate",
    "route",
    "sample",
    "scan",
    "scan_inputs",
    "scan_results",
    "select",
    "state",
    "store",
    "sum",
    "task",
    "threads",
    "tile",
    "weights"
);
pub const ARGUMENT_WORDS: usize = 9;
/// Along one dimension of a dispatch.
pub const MAX_WORKGROUPS: usize = 65535;

pub type Variables = Vec<(&'static str, Value)>;

/// `variables![name = value, ...]`
macro_rules! variables {
    ($($name:ident = $value:expr),* $(,)?) => { vec![$((stringify!($name), minijinja::Value::from($value))),*] };
}
pub(crate) use variables;

/// A WGSL literal with the same bits.
pub fn float(value: f32) -> String {
    format!("{value:e}f")
}

/// A kernel that is ready to be dispatched.
#[derive(Clone)]
pub struct BoundKernel {
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
}

fn render(name: &str, variables: Variables) -> Result<String, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .keep_trailing_newline(true)
            .build()?,
    );
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_loader(|name| {
        Ok(TEMPLATES
            .iter()
            .find(|(file, _)| *file == name)
            .map(|(_, text)| (*text).to_owned()))
    });
    environment
        .get_template(&format!("{name}.wgsl"))?
        .render(Value::from_pairs(variables))
}

impl Device {
    /// Compiles the template, unless that has been done with these variables, and binds it.
    pub fn bind(
        &self,
        name: &str,
        variables: Variables,
        buffers: &[(&str, &Buffer)],
    ) -> Result<BoundKernel, Error> {
        let key = format!("{name} {variables:?}");
        let known = self.kernels.borrow().get(&key).cloned();
        let kernel = known.map_or_else(|| self.compile(name, variables), Ok)?;
        let entry = |(binding, wanted): (u32, &String)| {
            let found = buffers.iter().find(|(name, _)| name == wanted);
            let (_, buffer) = found.ok_or_else(|| {
                Error::DeviceFailed(format!("the kernel {name} has no buffer {wanted}"))
            })?;
            Ok(wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            })
        };
        let entries = &(0..)
            .zip(&kernel.buffers)
            .map(entry)
            .collect::<Result<Vec<_>, Error>>()?;
        let group = self.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(name),
            layout: &kernel.layout,
            entries,
        });
        self.count_allocation();
        let pipeline = self
            .kernels
            .borrow_mut()
            .entry(key)
            .or_insert(kernel)
            .pipeline
            .clone();
        self.check().map(|()| BoundKernel { pipeline, group })
    }

    fn compile(&self, name: &str, mut variables: Variables) -> Result<Kernel, Error> {
        let reduce = self.variants.of(KernelKind::Reduce);
        variables.extend(variables![
            subgroups = reduce == Variant::Subgroups,
            is_reduce_planted = self.faults.is_planted(KernelKind::Reduce, reduce),
            least_subgroup = self.features.least_subgroup,
            most_subgroup = self.features.most_subgroup,
            coop_side = self.features.coop_side,
            token_words = TOKEN_WORDS,
        ]);
        let rendered = render(name, variables)
            .map_err(|error| Error::DeviceFailed(format!("the kernel {name}: {error}")))?;
        let mut source = String::new();
        let mut buffers = Vec::new();
        let mut entries = Vec::new();
        for line in rendered.lines() {
            if let Some((access, rest)) = line
                .strip_prefix("var<storage, ")
                .and_then(|rest| rest.split_once("> "))
            {
                let binding = entries.len() as u32;
                let ty = wgpu::BufferBindingType::Storage {
                    read_only: access == "read",
                };
                source += &format!("@group(0) @binding({binding}) ");
                buffers.extend(rest.split(':').next().map(str::to_owned));
                entries.push(wgpu::BindGroupLayoutEntry {
                    binding,
                    visibility: wgpu::ShaderStages::COMPUTE,
                    ty: wgpu::BindingType::Buffer {
                        ty,
                        has_dynamic_offset: false,
                        min_binding_size: None,
                    },
                    count: None,
                });
            }
            source.extend([line, "\n"]);
        }
        let name = &format!("{}{name}", self.label_prefix);
        let label = Some(name.as_str());
        let layout = self
            .raw
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label,
                entries: &entries,
            });
        let pipeline_layout = self
            .raw
            .create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 4 * ARGUMENT_WORDS as u32,
            });
        let pipeline = self
            .raw
            .create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &vulkan::compile(&self.raw, name, &source),
                entry_point: Some("main"),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
        self.count_allocation();
        self.check().map(|()| Kernel {
            pipeline,
            layout,
            buffers,
        })
    }
}

/// For a kernel that may clip what it writes.
pub fn clip_variables(limits: Option<jitllm_model::Limits>) -> Variables {
    // The decimal form of the largest f32 is beyond it.
    let [least, most] = limits
        .unwrap_or_default()
        .map(|limit| float(limit.clamp(-1e38, 1e38)));
    variables![clipped = limits.is_some(), least = least, most = most]
}
