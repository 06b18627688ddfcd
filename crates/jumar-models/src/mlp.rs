//! The two kinds of MLP, which decoders and towers share.

use jumar_graph::{Activation, Projection, Result, Scope, Value};

use crate::json::Json;

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    /// The width of the inner layer.
    pub width: usize,
    pub activation: Activation,
    pub biased: bool,
}

impl Mlp {
    /// From `intermediate_size` and `hidden_act`, which if absent is `usual`.
    pub fn read(json: &Json, usual: Activation, biased: bool) -> Result<Self> {
        Self::read_as(json, "hidden_act", usual, biased)
    }

    /// Like [`read`](Self::read), for a config that names its activation under `key`.
    pub fn read_as(json: &Json, key: &str, usual: Activation, biased: bool) -> Result<Self> {
        let activation = match json.get::<String>(key)?.as_deref() {
            None => usual,
            Some("silu" | "swish") => Activation::Silu,
            Some("gelu") => Activation::Gelu,
            Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
            Some(other) => {
                return Err(json.error(key, format!("{other:?} is not supported")));
            }
        };
        Ok(Self { width: json.size("intermediate_size")?, activation, biased })
    }

    /// `down(activation(gate(x)) * up(x))`, as wide as `x`.
    pub fn gated(self, g: &Scope, x: Value) -> Result<Value> {
        let gate = g.at("gate_proj").linear(x, self.to(self.width))?;
        let up = g.at("up_proj").linear(x, self.to(self.width))?;
        g.at("down_proj").linear(g.glu(self.activation, gate, up)?, self.to(g.width(x)))
    }

    /// `second(activation(first(x)))`, with layers of those names.
    pub fn plain(
        self,
        g: &Scope,
        x: Value,
        [first, second]: [&str; 2],
        out: usize,
    ) -> Result<Value> {
        let inner = g.at(first).linear(x, self.to(self.width))?;
        g.at(second).linear(g.activate(self.activation, inner)?, self.to(out))
    }

    fn to(self, width: usize) -> Projection {
        Projection::to(width).biased(self.biased)
    }
}
