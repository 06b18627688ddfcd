//! Metrics with labels, put together for one scrape.

use std::fmt;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::{MetricType, TypedMetric};

pub type Labels = Vec<(&'static str, String)>;

/// The series of one name, in order. Unlike a `Family`, it can hold constants.
#[derive(Debug)]
pub struct Series<M>(Vec<(Labels, M)>);

pub fn series<M>(all: impl IntoIterator<Item = (Labels, M)>) -> Series<M> {
    Series(all.into_iter().collect())
}

pub fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string())]
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for Series<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}
