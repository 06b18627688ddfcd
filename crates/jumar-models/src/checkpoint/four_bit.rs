//! The tensors of a linear layer with four-bit weights, in each of the formats that it can have.

use jumar_graph::{Affine, Encoding, Int4, Matrix, Result};
use safetensors::Dtype;

use super::fields::{Fields, Packing};
use super::scheme::{Grouping, Label, Scheme};
use super::{Numbers, Tensor, Weights};

/// A layer whose tensors have been found and checked. Only the groups of its inputs have been read.
pub struct FourBit<'a> {
    /// That of the whole tensor.
    int4: Int4,
    group_of: Vec<u32>,
    scales: Numbers<'a>,
    /// Whether `scales` are `[groups, outputs]`.
    by_group: bool,
    /// A further factor of each row's scales.
    row_scales: Option<Numbers<'a>>,
    offsets: Offsets<'a>,
    bias: Option<Numbers<'a>>,
}

enum Offsets<'a> {
    /// These tensors may be there, but must hold only zeros.
    None(Vec<Numbers<'a>>),
    Numbers(Numbers<'a>),
    Packed(Fields<'a>),
    /// Symmetric GPTQ stores zero points too, which must all be the middle one.
    PackedSymmetric(Fields<'a>),
}

/// The weights of `matrix`, if it has four bits. It reads nothing.
pub fn weights<'a>(weights: &'a Weights, matrix: &Matrix) -> Result<Option<Fields<'a>>> {
    let get = |part: &str| weights.tensors.get(&format!("{}.{part}", matrix.path));
    let shape = [matrix.stored_rows, matrix.stored_columns];
    let found = match &weights.scheme {
        Scheme::Awq(_) => get("qweight").zip(Some(Packing::AWQ)),
        Scheme::Gptq { .. } => get("qweight").zip(Some(Packing::GPTQ)),
        Scheme::CompressedTensors(scheme) if scheme.four_bit.is_some() => {
            // Unpacked, only a scale for each group tells these weights from any of eight bits.
            let is_grouped = get("weight_scale").is_some_and(|it| it.elements() > shape[0]);
            let unpacked = get("weight")
                .filter(|it| it.dtype == Dtype::I8 && (is_grouped || !scheme.has_eight_bits));
            get("weight_packed").zip(Some(Packing::WORDS)).or(unpacked.zip(Some(Packing::BYTES)))
        }
        Scheme::ModelSlim(description) => match get("weight") {
            Some(weight) if Label::of(description, &weight.stored_name)?.has_four_bits() => {
                let fits = |packing: &Packing| weight.shape == packing.shape(shape);
                let unusual = [Packing::COLUMN_PAIRS, Packing::BYTES].into_iter().find(fits);
                Some((weight, unusual.unwrap_or(Packing::ROW_PAIRS)))
            }
            _ => None,
        },
        _ => None,
    };
    found.map(|(tensor, packing)| Fields::of(tensor, packing, shape)).transpose()
}

impl<'a> FourBit<'a> {
    pub fn find(all: &'a Weights, matrix: &Matrix) -> Result<Option<Self>> {
        let Some(Fields { tensor: weight, packing }) = weights(all, matrix)? else {
            return Ok(None);
        };
        let (rows, columns) = (matrix.stored_rows, matrix.stored_columns);
        let name = |part: &str| format!("{}.{part}", matrix.path);
        let get = |part: &str| all.tensors.get(&name(part));
        let need = |part: &str| {
            let lacking = || weight.error(format!("has four bits, but {} is missing", name(part)));
            get(part).ok_or_else(lacking)
        };
        let by_group = packing.is_transposed;
        let (scales, row_scales) = match get("weight_scale_second") {
            _ if by_group => (need("scales")?, None),
            Some(second) => (second, Some(Numbers::of(need("weight_scale")?, rows)?)),
            None => (need("weight_scale")?, None),
        };
        let grouping = all.scheme.grouping(&weight.stored_name)?;
        let mut int4 = groups(scales, by_group, [rows, columns], &grouping)?;

        let count = rows * int4.groups;
        let packed = |tensor, packing| Fields::of(tensor, packing, [rows, int4.groups]);
        let offsets = match all.scheme {
            Scheme::Awq(_) => Offsets::Packed(packed(need("qzeros")?, Packing::AWQ)?),
            Scheme::Gptq { zeros, .. } if grouping.is_symmetric => {
                Offsets::PackedSymmetric(packed(need("qzeros")?, zeros)?)
            }
            Scheme::Gptq { zeros, .. } => Offsets::Packed(packed(need("qzeros")?, zeros)?),
            Scheme::ModelSlim(_) if grouping.per_token => {
                let stored = ["weight_offset", "weight_offset_second"].into_iter().filter_map(get);
                Offsets::None(
                    stored.map(|it| Numbers::of(it, it.elements())).collect::<Result<_>>()?,
                )
            }
            Scheme::ModelSlim(_) => Offsets::Numbers(Numbers::of(need("weight_offset")?, count)?),
            _ if grouping.is_symmetric && get("weight_zero_point").is_none() => {
                Offsets::None(vec![])
            }
            _ => match need("weight_zero_point")? {
                zeros if zeros.dtype == Dtype::I8 => Offsets::Numbers(Numbers::of(zeros, count)?),
                zeros => Offsets::Packed(packed(zeros, Packing::WORDS_OF_ROWS)?),
            },
        };
        int4.has_offsets = matches!(offsets, Offsets::Numbers(_) | Offsets::Packed(_));

        if let Some(tensor) = get("weight_shape") {
            let declared = whole_numbers(tensor, 2)?;
            if declared != [rows as i64, columns as i64] {
                let problem =
                    format!("is {declared:?}, but config.json implies [{rows}, {columns}]");
                return Err(tensor.error(problem));
            }
        }
        let order = match all.scheme {
            Scheme::Gptq { .. } if grouping.is_scattered => Some(need("g_idx")?),
            _ if grouping.is_scattered => Some(need("weight_g_idx")?),
            _ => get("g_idx").or_else(|| get("weight_g_idx")),
        };
        let group_of = order.map_or(Ok(Vec::new()), |order| scattering(order, int4, columns))?;
        int4.is_scattered = !group_of.is_empty();

        let (scales, bias) = (Numbers::of(scales, count)?, all.bias(matrix)?);
        Ok(Some(Self { int4, group_of, scales, by_group, row_scales, offsets, bias }))
    }

    pub fn encoding(&self, matrix: &Matrix) -> Encoding {
        Encoding::Int4(self.int4).part(matrix, &self.group_of)
    }

    pub fn check_scales(&self, matrix: &Matrix) -> Result<()> {
        for scales in [&self.scales].into_iter().chain(&self.row_scales) {
            scales.finite()?;
        }
        match self.offsets {
            // Any four bits are a zero point.
            Offsets::Packed(_) => Ok(()),
            _ => self.read_offsets(matrix.stored_rows).map(drop),
        }
    }

    /// Reads all but the weight, and keeps what belongs to `matrix`.
    pub fn read_affine(self, matrix: &Matrix) -> Result<Affine> {
        let (rows, groups) = (matrix.stored_rows, self.int4.groups);
        let mut scale = self.scales.finite()?;
        if self.by_group {
            scale = (0..scale.len()).map(|at| scale[at % groups * rows + at / groups]).collect();
        }
        if let Some(factors) = &self.row_scales {
            for (scales, factor) in scale.chunks_mut(groups).zip(factors.finite()?) {
                scales.iter_mut().for_each(|scale| *scale *= factor);
            }
        }
        let offset = self.read_offsets(rows)?;
        let bias = self.bias.map_or_else(|| Ok(vec![0.0; rows]), |bias| bias.read())?;
        let all = Affine { bias, scale, offset, group_of: self.group_of, ..Affine::default() };
        Ok(all.part(matrix, Encoding::Int4(self.int4)))
    }

    /// Those of the whole tensor, which has so many `rows`.
    fn read_offsets(&self, rows: usize) -> Result<Vec<f32>> {
        let groups = self.int4.groups;
        match &self.offsets {
            Offsets::None(stored) => {
                for numbers in stored {
                    numbers.checked(|offset| offset == 0.0, "an offset other than 0")?;
                }
                Ok(vec![0.0; rows * groups])
            }
            Offsets::Numbers(numbers) => numbers.checked(
                |offset| offset.abs() <= 8.0 && offset.fract() == 0.0,
                "an offset that is not a whole number from -8 to 8",
            ),
            Offsets::Packed(fields) | Offsets::PackedSymmetric(fields) => {
                let mut zeros = vec![0; rows * groups];
                fields.read(&Vec::from_iter(0..rows), 0..groups, &mut zeros)?;
                if !self.int4.has_offsets && zeros.iter().any(|&zero| zero != 0) {
                    let problem = "has a zero point other than 8, so config.json is wrong about \
                                   sym or about checkpoint_format";
                    return Err(fields.tensor.error(problem));
                }
                Ok(zeros.into_iter().map(|zero| zero.cast_signed().into()).collect())
            }
        }
    }
}

/// Which of the declared sizes of group gives `scales` their shape.
fn groups(
    scales: &Tensor,
    by_group: bool,
    [rows, columns]: [usize; 2],
    grouping: &Grouping,
) -> Result<Int4> {
    let shape = |groups| if by_group { [groups, rows] } else { [rows, groups] };
    let fits = |int4: &Int4| {
        scales.shape == shape(int4.groups) || int4.groups == 1 && scales.shape == [rows]
    };
    let options = || grouping.sizes.iter().map(|&size| Int4::new(size, columns));
    // Two sizes can give as many groups, if one leaves a short group at the end.
    match options().filter(fits).min_by_key(|int4| int4.group) {
        Some(int4) => Ok(Int4 { per_token: grouping.per_token, ..int4 }),
        None => {
            let expected: Vec<_> = options().map(|it| format!("{:?}", shape(it.groups))).collect();
            let (found, expected) = (&scales.shape, expected.join(" or "));
            Err(scales.error(format!("has shape {found:?}, but the group size implies {expected}")))
        }
    }
}

/// The group of each input, or nothing if the groups are consecutive.
fn scattering(order: &Tensor, int4: Int4, columns: usize) -> Result<Vec<u32>> {
    let (stored, mut sizes) = (whole_numbers(order, columns)?, vec![0; int4.groups]);
    // compressed-tensors saves this placeholder if no calibration has reordered the inputs.
    if order.name.ends_with(".weight_g_idx") && stored.iter().all(|&group| group == -1) {
        return Ok(Vec::new());
    }
    for &group in &stored {
        match usize::try_from(group).ok().and_then(|group| sizes.get_mut(group)) {
            Some(size) if *size < int4.group => *size += 1,
            Some(_) => {
                return Err(
                    order.error(format!("puts over {} inputs in group {group}", int4.group))
                );
            }
            None => return Err(order.error(format!("names group {group} of {}", int4.groups))),
        }
    }
    let in_order = stored.iter().enumerate().all(|(at, &group)| group as usize == at / int4.group);
    Ok(stored.into_iter().filter(|_| !in_order).map(|group| group as u32).collect())
}

fn whole_numbers(tensor: &Tensor, count: usize) -> Result<Vec<i64>> {
    super::expect(tensor, &[Dtype::I32, Dtype::I64], count)?;
    match tensor.dtype {
        Dtype::I32 => tensor.read_all(|bytes| i32::from_le_bytes(bytes).into()),
        _ => tensor.read_all(i64::from_le_bytes),
    }
}
