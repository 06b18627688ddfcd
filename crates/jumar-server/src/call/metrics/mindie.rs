//! MindIE's metrics, under its names so that its dashboards keep working.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jumar_frontend::Stats;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::buckets::{FIRST_TOKEN_SECONDS, NEXT_TOKEN_SECONDS, REQUEST_SECONDS};
use crate::usage::TokenCounts;

const TOKENS: [f64; 15] =
    [10., 50., 100., 200., 500., 1e3, 2e3, 5e3, 10e3, 16e3, 20e3, 32e3, 50e3, 64e3, 128e3];

/// A rate taken over less than this says little.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
/// How many of the latest times `/metrics-json` takes the mean of.
const RECENT_TIMES: usize = 1000;

pub struct MindieMetrics {
    received: Counter,
    succeeded: Counter,
    failed: Counter,
    first_token: Histogram,
    next_token: Histogram,
    latency: Histogram,
    prompt_tokens: Histogram,
    generated_tokens: Histogram,
    window: Mutex<Window>,
    recent_first: Recent,
    recent_next: Recent,
}

/// A request for generation. Unless it is seen to succeed, it counts as failed when dropped, so
/// that no way of ending can escape the count.
pub struct Attempt {
    failed: Option<Counter>,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(failed) = &self.failed {
            failed.inc();
        }
    }
}

impl MindieMetrics {
    pub fn new() -> Self {
        Self {
            received: Counter::default(),
            succeeded: Counter::default(),
            failed: Counter::default(),
            first_token: Histogram::new(FIRST_TOKEN_SECONDS),
            next_token: Histogram::new(NEXT_TOKEN_SECONDS),
            latency: Histogram::new(REQUEST_SECONDS),
            prompt_tokens: Histogram::new(TOKENS),
            generated_tokens: Histogram::new(TOKENS),
            window: Mutex::new(Window::new(Instant::now())),
            recent_first: Recent::default(),
            recent_next: Recent::default(),
        }
    }

    pub fn receive(&self) -> Attempt {
        self.received.inc();
        Attempt { failed: Some(self.failed.clone()) }
    }

    pub fn first_token(&self, after: Duration) {
        self.first_token.observe(after.as_secs_f64());
        self.recent_first.add(after);
    }

    pub fn next_token(&self, after: Duration) {
        self.next_token.observe(after.as_secs_f64());
        self.recent_next.add(after);
    }

    /// The mean times to a first token and to a further one, lately.
    pub fn recent_millis(&self) -> [u64; 2] {
        [&self.recent_first, &self.recent_next].map(|recent| recent.mean().as_millis() as u64)
    }

    pub fn succeed(&self, attempt: &mut Attempt, tokens: TokenCounts, after: Duration) {
        attempt.failed = None;
        self.succeeded.inc();
        self.latency.observe(after.as_secs_f64());
        self.prompt_tokens.observe(tokens.prompt as f64);
        self.generated_tokens.observe(tokens.generated as f64);
    }

    pub fn register(&self, registry: &mut Registry, stats: &Stats) {
        let (received, failed) = (self.received.get(), self.failed.get());

        // The encoder adds `_total` to these.
        for (name, help, count) in [
            ("request_received", "Requests for generation", received),
            ("request_success", "Requests generated to the end", self.succeeded.get()),
            ("request_failed", "Requests refused, failed or abandoned", failed),
            ("prompt_tokens", "Prompt tokens", stats.prompt_tokens),
            ("generation_tokens", "Generated tokens", stats.generated_tokens),
            ("num_preemptions", "Times that a request lost its cache blocks", stats.preemptions),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }

        let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
        let cache_usage = share(stats.used_blocks, stats.blocks);
        let swap_usage = share(stats.used_swap_blocks, stats.swap_blocks);
        let hit_rate = share(stats.cached_tokens, stats.prompt_tokens);
        let totals = [stats.prompt_tokens, stats.generated_tokens];
        let [prompt_rate, generation_rate] = self
            .window
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .rates(Instant::now(), totals);
        for (name, help, value) in [
            ("num_requests_running", "Requests running", stats.running as f64),
            ("num_requests_waiting", "Requests in the queue", stats.waiting as f64),
            ("num_requests_swapped", "Requests in swap space", stats.swapped as f64),
            ("cpu_cache_usage_perc", "Share of swap space in use", swap_usage),
            ("npu_cache_usage_perc", "Share of the KV cache in use", cache_usage),
            ("npu_prefix_cache_hit_rate", "Share of prompt tokens found cached", hit_rate),
            ("all_radix_match_num", "Prompt tokens looked up", stats.prompt_tokens as f64),
            ("npu_radix_match_hit_num", "Prompt tokens found cached", stats.cached_tokens as f64),
            ("failed_request_perc", "Share of requests that failed", share(failed, received)),
            ("avg_prompt_throughput_toks_per_s", "Prompt tokens a second", prompt_rate),
            ("avg_generation_throughput_toks_per_s", "Generated tokens a second", generation_rate),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }

        for (name, help, histogram) in [
            ("time_to_first_token_seconds", "From arrival to the first token", &self.first_token),
            ("time_per_output_token_seconds", "From one token to the next", &self.next_token),
            ("e2e_request_latency_seconds", "From arrival to the last token", &self.latency),
            ("request_prompt_tokens", "Prompt tokens of a request", &self.prompt_tokens),
            ("request_generation_tokens", "Generated tokens of a request", &self.generated_tokens),
        ] {
            registry.register(name, help, histogram.clone());
        }
    }
}

#[derive(Default)]
struct Recent(Mutex<VecDeque<Duration>>);

impl Recent {
    fn add(&self, time: Duration) {
        let mut times = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        times.truncate(RECENT_TIMES - 1);
        times.push_front(time);
    }

    fn mean(&self) -> Duration {
        let times = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        times.iter().sum::<Duration>() / times.len().max(1) as u32
    }
}

/// Turns running totals into rates, each over the time since the scrape before.
struct Window {
    opened: Instant,
    totals: [u64; 2],
    rates: [f64; 2],
}

impl Window {
    fn new(opened: Instant) -> Self {
        Self { opened, totals: [0; 2], rates: [0.; 2] }
    }

    fn rates(&mut self, now: Instant, totals: [u64; 2]) -> [f64; 2] {
        let elapsed = now.duration_since(self.opened);
        if elapsed >= SHORTEST_WINDOW {
            let gain = |i: usize| totals[i].saturating_sub(self.totals[i]) as f64;
            let rates = [0, 1].map(|i| gain(i) / elapsed.as_secs_f64());
            *self = Self { opened: now, totals, rates };
        }
        self.rates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recent_mean_forgets_older_times() {
        let metrics = MindieMetrics::new();
        assert_eq!(metrics.recent_millis(), [0, 0]);
        for millis in [900, 30, 10] {
            (0..RECENT_TIMES / 2).for_each(|_| metrics.next_token(Duration::from_millis(millis)));
        }
        assert_eq!(metrics.recent_millis(), [0, 20]);
    }

    #[test]
    fn rates_cover_the_time_since_the_scrape_before() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut window = Window::new(start);
        assert_eq!(window.rates(at(2000), [100, 20]), [50., 10.]);
        assert_eq!(window.rates(at(2001), [900, 20]), [50., 10.], "too soon to measure again");
        assert_eq!(window.rates(at(6000), [900, 20]), [200., 0.]);
    }
}
