//! The weights of all graphs: listed, with a type that the device takes, before any is read.

mod adapters;
mod convert;
mod load;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jumar_graph::{Bits, Checkpoint, Encoding, Float, Graph, Matrix, Norm, Op, Parameter, Result};

pub use self::load::Tables;
use crate::Ggml;
use crate::ffi::{Kind, Weight};
use crate::net::{ALIGNMENT, Area, Kernel, Net, Type};

/// CANN cuts a quantized product into parts of this many outputs, and when there are several rows, it
/// writes every part but the first to the wrong place. It claims to support such products.
const CANN_QUANTIZED_OUTPUTS: usize = 65_535;

/// Every tensor on the device, and what it is for.
#[derive(Default)]
pub struct Catalogue {
    pub weights: Vec<Weight>,
    /// By the first matrix of each.
    products: HashMap<Matrix, Product>,
    /// The adapters' `A` and `B`, for each matrix that has them.
    adapters: HashMap<Matrix, [usize; 2]>,
    norms: HashMap<String, Scaling>,
    parameters: HashMap<Parameter, usize>,
    /// Embedding tables stay on the host, because CANN converts all of one to read a row of it.
    tables: HashMap<Matrix, Float>,
    /// The most weights that are read at once.
    largest_piece: usize,
    /// The most that the scales of a matrix take while it is read.
    largest_affine: usize,
    /// What the quantized products are called.
    formats: BTreeSet<&'static str>,
}

/// A linear layer, or the same one of each expert or head.
pub struct Product {
    stack: Vec<Matrix>,
    /// Whether the checkpoint or the settings call for 8 bits or fewer.
    quantized: bool,
    pub weight: usize,
    /// Headers do not show whether there is one. It is dropped once it has been read as zeros.
    pub bias: Option<usize>,
    /// How its inputs are clipped, if it is statically quantized.
    pub clip: Option<Clip>,
}

/// The range of inputs that a statically quantized layer was calibrated to keep.
#[derive(Clone, Copy)]
pub enum Clip {
    /// The least and the greatest input of a linear layer.
    Range([f32; 2]),
    /// Each expert has its own range. The weight `centres` is `[inputs, experts]` and repeats the
    /// middle of each, and the weight `radii` is `[1, experts]`.
    ByExpert { centres: usize, radii: usize },
}

/// The weights of a norm.
pub struct Scaling {
    norm: Norm,
    pub gain: usize,
    /// As a product's.
    pub bias: Option<usize>,
}

impl Catalogue {
    pub fn new(backend: &Ggml, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Self> {
        let routers: HashSet<_> = graphs.iter().flat_map(Graph::float_matrices).collect();
        let widths = Bits::of_matrices(graphs, |_| backend.quantize);
        let mut all = Self::default();
        all.add_adapters(backend, graphs);
        for (_, node) in graphs.iter().flat_map(Graph::nodes) {
            for parameter in node.op.parameters() {
                if !all.parameters.contains_key(parameter) {
                    checkpoint.check_parameter(parameter)?;
                    let weight = all.add("", Type::F32, [parameter.width, parameter.rows.len(), 1]);
                    all.parameters.insert(parameter.clone(), weight);
                }
            }
            let stacks: Vec<Vec<&Matrix>> = match &node.op {
                Op::Linear { matrix, .. } => vec![vec![matrix]],
                Op::HeadLinear { heads, .. } => vec![heads.iter().collect()],
                Op::Experts { experts, .. } => (0..3)
                    .map(|which| experts.held.iter().map(|expert| expert.all()[which]).collect())
                    .collect(),
                Op::Embed { table, .. } => {
                    let float = match checkpoint.encoding(table)? {
                        Encoding::Float(float) => float,
                        _ => Float::F16,
                    };
                    all.tables.insert(table.clone(), float);
                    continue;
                }
                Op::Norm { norm, .. } | Op::SplitNorm { norm, .. }
                    if !all.norms.contains_key(&norm.path) =>
                {
                    checkpoint.check_norm(norm)?;
                    let [gain, bias] = [(); 2].map(|()| all.add("", Type::F32, [norm.width, 1, 1]));
                    let scaling = Scaling { norm: norm.clone(), gain, bias: Some(bias) };
                    all.norms.insert(norm.path.clone(), scaling);
                    continue;
                }
                _ => continue,
            };
            for stack in stacks {
                if !all.products.contains_key(stack[0]) {
                    let role = match node.op {
                        Op::Experts { .. } => Role::Experts,
                        Op::HeadLinear { .. } => Role::Heads,
                        _ if routers.contains(stack[0]) => Role::Router,
                        _ => Role::Layer,
                    };
                    all.add_product(
                        backend,
                        checkpoint,
                        &stack,
                        role,
                        widths.get(stack[0]).copied(),
                    )?;
                }
            }
        }
        Ok(all)
    }

    pub fn product(&self, first: &Matrix) -> &Product {
        &self.products[first]
    }

    pub fn norm(&self, norm: &Norm) -> &Scaling {
        &self.norms[&norm.path]
    }

    pub fn parameter(&self, parameter: &Parameter) -> usize {
        self.parameters[parameter]
    }

    pub fn device_bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.bytes().next_multiple_of(ALIGNMENT)).sum()
    }

    pub fn host_bytes(&self) -> usize {
        let bytes =
            |(table, float): (&Matrix, &Float)| table.outputs() * table.inputs() * float.bytes();
        self.tables.iter().map(bytes).sum()
    }

    /// The largest matrix, of which a device may make a copy in another type to multiply by it.
    pub fn largest(&self) -> usize {
        self.weights.iter().map(|weight| weight.bytes() / weight.shape[2]).max().unwrap_or(0)
    }

    /// Host memory for loading. CANN rearranges a whole quantized tensor there, from one copy to another.
    pub fn loading_bytes(&self, backend: &Ggml) -> usize {
        let staged = |weight: &&Weight| {
            backend.device.kind == Kind::Cann && Type::QUANTIZED.contains(&weight.ty)
        };
        let staged = self.weights.iter().filter(staged).map(Weight::bytes).max().unwrap_or(0);
        load::working_bytes(backend.threads, self.largest_piece)
            + load::readers(backend.threads) * self.largest_affine
            + (1 + load::readers(backend.threads)) * staged
    }

    /// What a plan says about the types of the weights.
    pub fn note(&self) -> String {
        let types = |quantized: bool| {
            let products = self.products.values().filter(move |p| p.quantized == quantized);
            products.map(|product| self.weights[product.weight].ty)
        };
        let names = |types: &mut dyn Iterator<Item = Type>| {
            Vec::from_iter(types.map(|ty| ty.to_string()).collect::<BTreeSet<_>>()).join(" and ")
        };
        let mut by_bits = BTreeMap::<_, Vec<_>>::new();
        // That rounds away the share of a block's header.
        let bits = |ty: Type| (8 * ty.bytes(Type::BLOCK) / Type::BLOCK) & !1;
        types(true).for_each(|ty| by_bits.entry(bits(ty)).or_default().push(ty));
        let part = |(bits, types): (&usize, &Vec<Type>)| {
            let width = format!("at {bits} bits ({})", names(&mut types.iter().copied()));
            match by_bits.len() {
                1 => width,
                _ => format!("{width} in {} of its layers", types.len()),
            }
        };
        let parts = Vec::from_iter(by_bits.iter().map(part)).join(", and ");
        let formats = Vec::from_iter(self.formats.iter().copied()).join(" and ");
        match by_bits.keys().last() {
            None => format!("weights are in {}", names(&mut types(false))),
            Some(16..) => {
                format!("{formats} weights run {parts}, as it has no 8-bit product for those")
            }
            _ => format!("{formats} weights run {parts}"),
        }
    }

    /// `asked` is what float weights are to be quantized to.
    fn add_product(
        &mut self,
        backend: &Ggml,
        checkpoint: &dyn Checkpoint,
        stack: &[&Matrix],
        role: Role,
        asked: Option<Bits>,
    ) -> Result<()> {
        let (first, encoding) = (stack[0], checkpoint.encoding(stack[0])?);
        let encodings = stack.iter().map(|matrix| checkpoint.encoding(matrix));
        let encodings = encodings.collect::<Result<Vec<_>>>()?;
        let any_static = encodings.contains(&Encoding::Static);
        let shape = [first.inputs(), first.outputs(), stack.len()];
        let quantized = matches!(role, Role::Layer | Role::Experts)
            && (asked.is_some() || !matches!(encoding, Encoding::Float(_)));

        self.formats.extend(quantized.then_some(match encoding {
            Encoding::Int4(_) => "four-bit",
            Encoding::Fp8 { .. } => "FP8",
            Encoding::Float(_) if backend.quantize == Some(Bits::Four) => "four-bit",
            _ => "W8A8",
        }));
        let float = match (backend.float, encoding) {
            // Rounding a router's inputs would change which experts a row takes.
            _ if role == Role::Router => Float::F32,
            // ggml's CPU kernels decode a fifth slower in bf16.
            (None, Encoding::Float(Float::Bf16)) if backend.device.kind == Kind::Cpu => Float::F16,
            (Some(float @ (Float::F16 | Float::F32)), _) | (_, Encoding::Float(float)) => float,
            _ => Float::F16,
        };
        let holds_all = |&ty: &Type| encodings.iter().all(|&it| convert::holds(ty, it, asked));
        let has_blocks = quantized && shape[0].is_multiple_of(Type::BLOCK);
        let blocks = Type::QUANTIZED.into_iter().filter(|ty| has_blocks && holds_all(ty));
        let wishes = blocks.chain([float.into(), Type::F16, Type::F32]);
        // If it takes none, the check of the whole graph will name the node.
        let ty = wishes.into_iter().find(|&ty| backend.multiplies(ty, shape, role));
        let ty = ty.unwrap_or(Type::F16);

        // CANN gives its fast NZ layout only to matrices that have one of llama.cpp's names.
        let tiled = shape[..2].iter().all(|size| size.is_multiple_of(16));
        let nz = role == Role::Layer && ty == Type::F16 && tiled;
        let product = Product {
            stack: stack.iter().copied().cloned().collect(),
            quantized,
            weight: self.add(if nz { "output.weight" } else { "" }, ty, shape),
            bias: Some(self.add("", Type::F32, [shape[1], shape[2], 1])),
            clip: any_static.then(|| match role {
                Role::Experts => Clip::ByExpert {
                    centres: self.add("", Type::F32, [shape[0], shape[2], 1]),
                    radii: self.add("", Type::F32, [1, shape[2], 1]),
                },
                Role::Layer | Role::Router | Role::Heads => Clip::Range([0.0; 2]),
            }),
        };
        let piece = load::piece_rows(checkpoint, first) * first.inputs();
        self.largest_piece = self.largest_piece.max(piece);
        self.largest_affine = self.largest_affine.max(encoding.affine_bytes(first));
        self.products.insert(first.clone(), product);
        Ok(())
    }

    fn add(&mut self, suffix: &str, ty: Type, shape: [usize; 3]) -> usize {
        let number = self.weights.len();
        self.weights.push(Weight { name: format!("{number}.{suffix}"), ty, shape });
        number
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Layer,
    Router,
    Heads,
    Experts,
}

impl Ggml {
    /// Whether the device multiplies by such a weight.
    fn multiplies(&self, ty: Type, shape: [usize; 3], role: Role) -> bool {
        let (mut net, anywhere) = (Net::default(), Area::Scratch.at(0));
        let heads = if role == Role::Heads { shape[2] } else { 1 };
        let weight = net.weight(ty, &shape, 0);
        let x = net.leaf(Type::F32, &[shape[0], 1, heads], anywhere);
        if role == Role::Experts {
            let ids = net.leaf(Type::I32, &[1], anywhere);
            net.compute(Kernel::MulMatId, &[weight, x, ids], Type::F32, &shape[1..2]);
        } else {
            net.mul_mat(weight, x, false);
        }
        let trusted = !self.device.is_first_910() || matches!(ty, Type::F16 | Type::F32);
        let too_wide = self.device.kind == Kind::Cann
            && Type::QUANTIZED.contains(&ty)
            && shape[1] >= CANN_QUANTIZED_OUTPUTS;
        trusted && !too_wide && self.device.accepts(&net).is_ok()
    }
}

impl From<Float> for Type {
    fn from(float: Float) -> Self {
        match float {
            Float::Bf16 => Self::Bf16,
            Float::F16 => Self::F16,
            Float::F32 => Self::F32,
        }
    }
}
