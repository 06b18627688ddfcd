//! How a model is spread over devices and hosts.

use jumar_graph::{Error, Mesh, Partition, Setting};

use super::Splits;

/// Ranks share one copy of a model, and replicas each have their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Parallel {
    /// The ranks of one stage, if anything has said. A launcher or a rank table can say instead.
    pub ranks: Option<usize>,
    /// Give each rank whole experts, rather than a slice of every one.
    pub expert_parallel: bool,
    /// How else those ranks divide the model.
    pub splits: Splits,
    /// Engines behind the one port.
    pub replicas: usize,
    /// The pipeline stages of one replica, and their layers.
    pub partition: Partition,
    /// Whether ranks on different hosts may talk without encryption.
    pub allow_unencrypted: bool,
}

impl Parallel {
    /// Refuses to place the experts of a model of this `family` by the settings of another.
    pub fn check_family(&self, family: &str) -> Result<(), Error> {
        let other = self.splits.families.iter().find(|name| !super::names(name, family));
        other.map_or(Ok(()), |name| {
            let problem =
                format!("it sets ep_level or eplb, but the model is {family}; leave them out");
            Err(Error::at(format!("models.{name}"), problem))
        })
    }

    /// How the `ranks` of a stage are arranged.
    pub fn mesh(&self, ranks: usize) -> Result<Mesh, Error> {
        let mesh = self.splits.mesh(ranks, self.expert_parallel)?;
        if self.partition.stages() > 1 && mesh.exchanges && self.splits.balances() {
            let problem = "experts are not counted, mapped or moved in pipeline stages";
            let error = Error::of_setting(Setting::PipelineParallelSize, problem);
            return Err(error.with_advice("leave it out, or else", Setting::EplbConfig));
        }
        Ok(mesh)
    }
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            ranks: None,
            expert_parallel: false,
            splits: Splits::default(),
            replicas: 1,
            partition: Partition::Even(1),
            allow_unencrypted: false,
        }
    }
}
