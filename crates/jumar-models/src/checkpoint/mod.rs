//! A folder's tensors, presented as the weights that a graph asks for.

mod cache_scales;
mod fields;
mod four_bit;
mod fused;
mod ignored;
mod keys;
mod linear;
mod names;
mod scheme;
mod tensors;
mod transposed;

use std::ops::Range;
use std::path::{Path, PathBuf};

use jumar_graph::{
    Affine, Checkpoint, Encoding, Error, Float, Int4, KeySizes, KvLayer, KvScales, LatentScales,
    Matrix, Norm, NormKind, NormWeights, Parameter, Result, View,
};
use safetensors::Dtype;

use self::four_bit::FourBit;
use self::ignored::Ignored;
use self::linear::Linear;
pub(crate) use self::names::unwrapped;
use self::scheme::{Label, Scheme};
pub(crate) use self::tensors::{INDEX, read_shard};
pub use self::tensors::{Tensor, Tensors};
use crate::Options;
use crate::json::Json;

/// How the name of a router's weight ends.
const ROUTER: &str = ".gate.weight";
const NOT_FINITE: &str = "a number that is not finite";

/// The weights of a model, float or quantized.
pub struct Weights {
    pub(crate) folder: PathBuf,
    tensors: Tensors,
    scheme: Scheme,
    ignored: Ignored,
    /// What f32 matrices become, and what absent ones are taken to be.
    pub(crate) narrow: Float,
}

impl Weights {
    pub(crate) fn open(folder: &Path, config: &Json, options: &Options) -> Result<Self> {
        let scheme = Scheme::detect(folder, config)?;
        let tensors = Tensors::open(folder, matches!(scheme, Scheme::ModelSlim(_)))?;
        Scheme::refuse_transforms(&tensors)?;
        // f16 keeps more of a true f32 weight than bf16 does.
        let declared = config.get::<String>("dtype")?.or(config.get("torch_dtype")?);
        let usual = if declared.as_deref() == Some("bfloat16") { Float::Bf16 } else { Float::F16 };
        let narrow = options.dtype.unwrap_or(usual);

        let ignored = Ignored::read(config)?;
        let weights = Self { folder: folder.to_owned(), tensors, scheme, ignored, narrow };
        if weights.is_assumed() && !options.weights_optional {
            return Err(Error::at(folder.display(), "it has no *.safetensors files"));
        }
        Ok(weights)
    }

    /// The tensors that an export of these weights has written to `folder`, which has no `config` yet.
    pub(crate) fn exported(folder: &Path, config: &Json, narrow: Float) -> Result<Self> {
        let scheme = Scheme::detect(folder, config)?;
        Ok(Self {
            folder: folder.to_owned(),
            tensors: Tensors::open(folder, false)?,
            scheme,
            ignored: Ignored::default(),
            narrow,
        })
    }

    /// Whether there are no tensors, so that their formats are only what the configs suggest.
    pub fn is_assumed(&self) -> bool {
        self.tensors.iter().next().is_none()
    }

    /// Whether the checkpoint was saved quantized.
    pub fn is_quantized(&self) -> bool {
        !matches!(self.scheme, Scheme::Float)
    }

    /// The float type that was asked for, or else the model's own 16-bit one.
    pub fn float(&self) -> Float {
        self.narrow
    }

    /// The tensors as they are stored.
    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    /// msModelSlim's description of the tensors, if it wrote them.
    pub(crate) fn description(&self) -> Option<&Json> {
        if let Scheme::ModelSlim(description) = &self.scheme { Some(description) } else { None }
    }

    /// Whether msModelSlim's QuaRot has turned the hidden states.
    pub(crate) fn is_rotated(&self) -> Result<bool> {
        let Some(description) = self.description() else { return Ok(false) };
        let is_listed =
            ["optional", "metadata"].iter().any(|it| description.section(it).has("quarot"));
        Ok(is_listed || description.or("is_rot_used", false)?)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.tensors.get(name).is_some() || self.is_described(name)
    }

    /// The first of `prefixes` under which there is a tensor `name`, or failing that, the first.
    pub(crate) fn prefix(&self, prefixes: &[&'static str], name: &str) -> &'static str {
        prefixes.iter().find(|prefix| self.has(&format!("{prefix}.{name}"))).unwrap_or(&prefixes[0])
    }

    fn is_described(&self, name: &str) -> bool {
        matches!(&self.scheme, Scheme::ModelSlim(labels) if self.is_assumed() && labels.has(name))
    }

    pub(crate) fn need(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::at(self.folder.display(), format!("no file has the tensor {name}"));
        self.tensors.get(name).ok_or_else(missing)
    }

    fn numbers(&self, name: &str, count: usize) -> Result<Numbers<'_>> {
        Numbers::of(self.need(name)?, count)
    }

    fn optional_numbers(&self, name: &str, count: usize) -> Result<Option<Numbers<'_>>> {
        self.tensors.get(name).map(|tensor| Numbers::of(tensor, count)).transpose()
    }

    fn bias(&self, matrix: &Matrix) -> Result<Option<Numbers<'_>>> {
        let (name, rows) = (format!("{}.bias", matrix.path), matrix.stored_rows);
        if matrix.needs_bias {
            self.numbers(&name, rows).map(Some)
        } else {
            self.optional_numbers(&name, rows)
        }
    }

    fn parameter(&self, parameter: &Parameter) -> Result<Numbers<'_>> {
        self.numbers(&parameter.name, parameter.stored_rows * parameter.width)
    }

    /// The gain and the bias of a norm.
    fn norm(&self, norm: &Norm) -> Result<(Numbers<'_>, Option<Numbers<'_>>)> {
        // Legacy anti-outlier files keep the smoothed weight one level down.
        let wrapped = format!("{}.module", norm.path);
        let path = if self.has(&format!("{wrapped}.weight")) { &wrapped } else { &norm.path };
        let bias = match norm.kind {
            NormKind::Rms => self.optional_numbers(&format!("{path}.bias"), norm.width)?,
            NormKind::Layer => Some(self.numbers(&format!("{path}.bias"), norm.width)?),
        };
        Ok((self.numbers(&format!("{path}.weight"), norm.width)?, bias))
    }

    /// Whether `weight` is stored in f32 and read in 16 bits. A router such as MiniMax's is not, since
    /// that would change the experts of tokens that are near a tie.
    fn narrows(&self, weight: &Tensor) -> bool {
        weight.dtype == Dtype::F32 && self.narrow != Float::F32 && !weight.name.ends_with(ROUTER)
    }

    /// Fills `out` from stored element `first` of `weight` on, narrowing f32.
    fn read_elements(&self, weight: &Tensor, first: usize, out: &mut [u8]) -> Result<()> {
        let start = first * weight.dtype.bitsize() / 8;
        if !self.narrows(weight) {
            return weight.read_stored(start, out);
        }
        const RUN: usize = 4096;
        let (mut bytes, mut floats) = ([0; 4 * RUN], [0.0; RUN]);
        for (run, out) in out.chunks_mut(2 * RUN).enumerate() {
            weight.read_stored(start + run * bytes.len(), &mut bytes[..2 * out.len()])?;
            Float::F32.decode(&bytes, &mut floats);
            self.narrow.encode(&floats, out);
        }
        Ok(())
    }

    fn assumed_encoding(&self, matrix: &Matrix) -> Result<Encoding> {
        let (name, inputs) = (format!("{}.weight", matrix.path), matrix.stored_columns);
        let label = match &self.scheme {
            Scheme::ModelSlim(description) => Label::of(description, &name)?,
            Scheme::Float => Label::Float,
            // Stock recipes quantize the decoder's layers and leave the rest.
            _ if !matrix.path.contains("model.layers.") || name.ends_with(ROUTER) => Label::Float,
            _ if self.ignored.has(&matrix.path) => Label::Float,
            scheme if scheme.grouping(&name).is_ok() => Label::W4a16,
            scheme if scheme.fp8().is_some() => Label::Fp8,
            _ => Label::Dynamic,
        };
        let whole = match label {
            Label::Float => Encoding::Float(self.narrow),
            Label::Static => Encoding::Static,
            Label::Dynamic => Encoding::Dynamic,
            Label::WeightOnly => Encoding::WeightOnly { group: inputs },
            Label::W4a8 | Label::W4a16 => self.scheme.grouping(&name)?.assume(inputs),
            Label::Fp8 => Encoding::Fp8 {
                group: self.scheme.fp8().flatten().map_or(inputs, |block| block[1]),
            },
        };
        Ok(match whole.part(matrix, &[]) {
            Encoding::Int4(int4) if self.scheme.grouping(&name)?.is_scattered => {
                Encoding::Int4(Int4 { is_scattered: true, ..int4 })
            }
            part => part,
        })
    }

    /// [`Checkpoint::read_rows`], for a `weight` with an element for each weight.
    fn read_plain_rows(
        &self,
        weight: &Tensor,
        matrix: &Matrix,
        rows: Range<usize>,
        out: &mut [u8],
    ) -> Result<()> {
        if let Some(pitch) = weight.column_pitch {
            let rows = matrix.rows.start + rows.start..matrix.rows.start + rows.end;
            let read = |first, out: &mut [u8]| self.read_elements(weight, first, out);
            return transposed::read_block(pitch, [rows, matrix.columns.clone()], out, read);
        }
        let element = |row| matrix.stored_row(row) * matrix.stored_columns + matrix.columns.start;
        let is_one_run = matrix.view == View::Stored && matrix.inputs() == matrix.stored_columns;
        if is_one_run || rows.is_empty() {
            return self.read_elements(weight, element(rows.start), out);
        }
        let (run, size) = (out.len() / rows.len(), weight.dtype.bitsize() / 8);
        if matrix.view == View::Stored && !self.narrows(weight) {
            let (start, pitch) = (element(rows.start) * size, matrix.stored_columns * size);
            return weight.read_runs(start, run, pitch, out);
        }
        let parts = out.chunks_mut(run);
        rows.zip(parts).try_for_each(|(row, out)| self.read_elements(weight, element(row), out))
    }
}

impl Checkpoint for Weights {
    fn encoding(&self, matrix: &Matrix) -> Result<Encoding> {
        if matrix.view == View::Transposed {
            return self.transposed_format(matrix).map(Encoding::Float);
        }
        if self.is_assumed() {
            return self.assumed_encoding(matrix);
        }
        if let Some(layer) = FourBit::find(self, matrix)? {
            return Ok(layer.encoding(matrix));
        }
        let Linear { weight, encoding, .. } = Linear::find(self, matrix)?;
        Ok(match encoding {
            Encoding::Float(_) if self.narrows(weight) => Encoding::Float(self.narrow),
            stored => stored.part(matrix, &[]),
        })
    }

    fn check_norm(&self, norm: &Norm) -> Result<()> {
        if self.is_assumed() { Ok(()) } else { self.norm(norm).map(drop) }
    }

    fn check_parameter(&self, parameter: &Parameter) -> Result<()> {
        if self.is_assumed() { Ok(()) } else { self.parameter(parameter).map(drop) }
    }

    fn check_scales(&self, matrix: &Matrix) -> Result<()> {
        match matrix.view {
            _ if !self.is_quantized() || self.is_assumed() => Ok(()),
            View::Transposed => self.check_scales(&matrix.transposed()),
            _ => match FourBit::find(self, matrix)? {
                Some(layer) => layer.check_scales(matrix),
                None => Linear::find(self, matrix)?.check_scales(matrix),
            },
        }
    }

    fn read_rows(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        if matrix.view == View::Transposed {
            return self.read_transpose(matrix, rows, out);
        }
        if let Some(fields) = four_bit::weights(self, matrix)? {
            let rows: Vec<_> = rows.map(|row| matrix.stored_row(row)).collect();
            return fields.read(&rows, matrix.columns.clone(), out);
        }
        let weight = self.need(&format!("{}.weight", matrix.path))?;
        self.read_plain_rows(weight, matrix, rows, out)?;
        if weight.dtype == Dtype::F8_E4M3
            && out.iter().fold(false, |any, byte| any | (byte & 127 == 127))
        {
            return Err(weight.error("has a value that is not a number"));
        }
        Ok(())
    }

    fn rows_per_read(&self, matrix: &Matrix) -> usize {
        let is_stored_transposed = || {
            let weight = self.tensors.get(&format!("{}.weight", matrix.path));
            weight.is_some_and(|weight| weight.column_pitch.is_some())
                || matches!(four_bit::weights(self, matrix), Ok(Some(it)) if it.packing.is_transposed)
        };
        if matrix.view == View::Transposed || is_stored_transposed() { transposed::ROWS } else { 1 }
    }

    fn read_affine(&self, matrix: &Matrix) -> Result<Affine> {
        if matrix.view == View::Transposed {
            return Ok(Affine { bias: vec![0.0; matrix.outputs()], ..Affine::default() });
        }
        match FourBit::find(self, matrix)? {
            Some(layer) => layer.read_affine(matrix),
            None => Linear::find(self, matrix)?.read_affine(matrix),
        }
    }

    fn read_norm(&self, norm: &Norm) -> Result<NormWeights> {
        let (gain, bias) = self.norm(norm)?;
        let bias = bias.map_or_else(|| Ok(vec![0.0; norm.width]), |bias| bias.read())?;
        let mut gain = gain.read()?;
        if norm.zero_centered {
            gain.iter_mut().for_each(|gain| *gain += 1.0);
        }
        let reordered = |stored: Vec<f32>| match norm.evens_first {
            Some(pairs) => (0..stored.len()).map(|at| stored[pairs.stored(at)]).collect(),
            None => stored,
        };
        Ok(NormWeights { gain: reordered(gain), bias: reordered(bias) })
    }

    fn read_parameter(&self, parameter: &Parameter) -> Result<Vec<f32>> {
        let Parameter { rows, width, .. } = parameter;
        Ok(self.parameter(parameter)?.read()?[rows.start * width..rows.end * width].to_vec())
    }

    fn read_kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>> {
        self.kv_scales(layer)
    }

    fn read_latent_scales(&self, path: &str, heads: Range<usize>) -> Result<Option<LatentScales>> {
        self.latent_scales(path, heads)
    }

    fn estimate_keys(&self, layer: &KvLayer) -> Result<Option<KeySizes>> {
        (!self.is_assumed()).then(|| self.key_sizes(layer)).transpose()
    }
}

/// A small tensor of known length that can be read as f32, whatever type its writer chose.
struct Numbers<'a>(&'a Tensor);

impl<'a> Numbers<'a> {
    fn of(tensor: &'a Tensor, count: usize) -> Result<Self> {
        expect(tensor, &[Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::I8], count)?;
        Ok(Self(tensor))
    }

    fn read(&self) -> Result<Vec<f32>> {
        let Some(float) = self.0.float() else {
            return self.0.read_all(|byte| i8::from_le_bytes(byte).into());
        };
        let mut numbers = vec![0.0; self.0.elements()];
        let mut bytes = vec![0; numbers.len() * float.bytes()];
        self.0.read(0, &mut bytes)?;
        float.decode(&bytes, &mut numbers);
        Ok(numbers)
    }

    /// Its elements, if all of them are `sound`. If not, it is said to have `otherwise`.
    fn checked(&self, sound: impl Fn(f32) -> bool, otherwise: &str) -> Result<Vec<f32>> {
        let numbers = self.read()?;
        match numbers.iter().find(|&&number| !sound(number)) {
            Some(number) => Err(self.0.error(format!("has {otherwise}: {number}"))),
            None => Ok(numbers),
        }
    }

    fn finite(&self) -> Result<Vec<f32>> {
        self.checked(f32::is_finite, NOT_FINITE)
    }

    /// Its one element, which inputs will be divided by.
    fn step(&self) -> Result<f32> {
        match self.read()?[0] {
            step if step > 0.0 && step.is_finite() => Ok(step),
            step => Err(self.0.error(format!("is {step}, which is not a positive number"))),
        }
    }
}

fn expect(tensor: &Tensor, dtypes: &[Dtype], count: usize) -> Result<()> {
    if !dtypes.contains(&tensor.dtype) {
        return Err(tensor.error(format!("is {}, not one of {dtypes:?}", tensor.dtype)));
    }
    if tensor.elements() != count {
        return Err(tensor.error(format!("has shape {:?}, not {count} elements", tensor.shape)));
    }
    Ok(())
}
