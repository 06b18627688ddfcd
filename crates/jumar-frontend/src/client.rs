//! The handle through which requests reach the engine.

use std::ops::Add;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use jumar_engine::{
    Adapters, BlockStore, Bytes, Engine, EngineRequest, Fault, NewSequence, Plan, ProcessedPrompt,
    Stats, TenantId, Transfer,
};
use jumar_grammar::Matcher;
use jumar_graph::{Error, TokenId};
use jumar_models::Model;
use jumar_text::{ChatTemplate, TextStream, Tokenizer};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::timeout;

use crate::admission::{Admission, Ticket};
use crate::budget::{Budget, Lease, MemoryPool, PoolUsage};
use crate::generation::Generation;
use crate::handover::Half;
use crate::input::{InputProcessor, RequestParams};
use crate::output::{Detokenizer, EventChannel, Guide};
use crate::plan::Planned;
use crate::pooling::Task;
use crate::refusal::{Limit, Refusal};
use crate::request::{Prompt, Request};
use crate::settings::Settings;
use crate::tokenizer::ChatTokenizer;

/// A request that waits for room for its reply is turned away once nothing has run for this long.
/// The room is then held by replies that their clients do not read.
const LONGEST_IDLE_WAIT: Duration = Duration::from_secs(5);

/// A running model. Its threads end when the last clone is dropped and their work is done.
#[derive(Clone)]
pub struct EngineClient {
    pub(crate) input: Arc<InputProcessor>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) engine: Arc<Engine>,
    /// All that share its memory for requests, itself among them.
    engines: Arc<Mutex<Vec<Weak<Engine>>>>,
    plan: Arc<Plan>,
    budget: Budget,
}

/// A request that has passed every check, with the memory that it will need.
struct Accepted {
    params: RequestParams,
    prompts: Vec<Arc<ProcessedPrompt>>,
    /// The compiled grammar, and the memory for a copy of it in each answer.
    matcher: Option<(Matcher, Lease)>,
    reply: Lease,
    ticket: Ticket,
    transfer: Transfer,
}

impl EngineClient {
    /// Loads the weights, telling `progress` of each further byte, and starts the engine.
    pub fn start(
        model: Model,
        text: ChatTokenizer,
        planned: Planned,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        Self::start_beside(None, (model, text, planned), progress)
    }

    /// Like [`start`](Self::start). If there is a `first` model, this one takes turns with it on its
    /// device, and shares its memory for requests.
    pub fn start_beside(
        first: Option<&Self>,
        (mut model, text, planned): (Model, ChatTokenizer, Planned),
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        if let Some(head) = model.pooling.as_mut().and_then(|pooling| pooling.head.as_mut()) {
            head.resolve(|spelling| text.tokenizer.token_id(spelling))?;
        }
        let vision: Option<Arc<_>> = model.vision.take().map(Arc::from);
        let beside = first.map(|first| &*first.input);
        let input = Arc::new(InputProcessor::new(&model, text, vision.clone(), &planned, beside)?);
        let Planned { plan, budget, settings, compiled, .. } = planned;
        let beside = first.map(|first| &*first.engine);
        let engine = Arc::new(Engine::start(&model, vision, (compiled, &plan), beside, progress)?);
        let engines = first.map(|first| Arc::clone(&first.engines)).unwrap_or_default();
        engines.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&engine));
        let budget = first.map_or(budget, |first| first.budget);
        let admission = Arc::new(Admission::new(&settings));
        Ok(Self { input, admission, engine, engines, plan: Arc::new(plan), budget })
    }

    /// A handle to the same model for the requests of `tenant`. Tenants get even shares of the
    /// queue, of the memory for requests and of the places in a step.
    pub fn for_tenant(&self, tenant: TenantId) -> Self {
        Self { input: Arc::new(self.input.for_tenant(tenant)), ..self.clone() }
    }

    /// The tenant whose requests this handle takes.
    pub fn tenant(&self) -> TenantId {
        self.input.tenant
    }

    /// Checks and prepares a request, waiting for memory if it must, and queues it.
    pub async fn generate(&self, request: Request) -> Result<Generation, Refusal> {
        self.generate_from(request, Lease::default()).await
    }

    /// Like [`generate`](Self::generate), for a request whose `body` has a lease from the
    /// [`body_pool`](Self::body_pool). That lease ends when the request is queued.
    pub async fn generate_from(
        &self,
        request: Request,
        body: Lease,
    ) -> Result<Generation, Refusal> {
        if self.task() != Task::Generate {
            return Err(self.cannot(Task::Generate));
        }
        let half = Half::begin(request.handover.as_ref(), self.engine.store())?;
        let (input, context) = (&self.input, self.context());
        let (request, body, mut params, grammar) = input.check(request, Arc::new(body)).await?;
        if let Some(name) = &request.adapter {
            let missing = || Refusal::invalid("adapter_id", "no adapter of this name is loaded");
            let found = self.adapters().and_then(|adapters| adapters.find(name));
            params.generation.adapter = Some(found.ok_or_else(missing)?);
        }
        self.engine.availability()?;
        let ticket = self.admission.admit(input.tenant)?;
        // Each prompt keeps its pixels while the next would wait for its own.
        if request.prompts.len() > 1 && request.prompts.iter().any(Prompt::has_attachments) {
            return Err(Refusal::invalid("messages", "a batch of prompts cannot have attachments"));
        }

        let (answers, limit) = (params.n * request.prompts.len(), input.pools.replies.limit());
        let matcher_bytes =
            grammar.as_ref().map_or(Ok(0), |grammar| grammar.memory(answers, limit))?;
        let mut prepared = Vec::<Arc<ProcessedPrompt>>::new();
        let mut reply_bytes = request.echo_bytes.saturating_add(matcher_bytes);
        for prompt in request.prompts {
            let prompt = input.complete(input.tokenize(prompt, &body).await?, &params).await?;
            let tokens = prompt.tokens.len();
            let end = context.min(tokens.saturating_add(half.longest_answer()));
            reply_bytes = reply_bytes.saturating_add(params.reply_bytes(tokens, end));
            if reply_bytes > limit {
                let problem = format!(
                    "the reply could take more than the limit of {}; lower max_tokens, n, the \
                     number of logprobs or the number of prompts",
                    Bytes(limit)
                );
                return Err(Refusal::invalid("max_tokens", problem));
            }
            prepared.push(Arc::new(prompt));
        }
        let mut reply = self.wait_for_reply_room(reply_bytes).await?;
        let matcher = match grammar {
            Some(grammar) => {
                Some(input.compile(grammar, answers, reply.split(matcher_bytes)).await?)
            }
            None => None,
        };
        // This comes only now, so that both servers truncate the prompt alike.
        params.generation.max_tokens = params.generation.max_tokens.min(half.longest_answer());
        drop(body);
        let transfer = half.transfer().await;
        Ok(self.submit(Accepted { params, prompts: prepared, matcher, reply, ticket, transfer })?)
    }

    /// Gives the engine a sequence for each answer, each with a detokenizer of its own.
    fn submit(&self, accepted: Accepted) -> Result<Generation, Fault> {
        let Accepted { params, prompts, matcher, reply, ticket, transfer } = accepted;
        let (matcher, matcher_memory) = matcher.unzip();
        let (sender, events) = unbounded_channel();
        let sequence = |(choice, prompt): (usize, &Arc<ProcessedPrompt>)| {
            let (tokenizer, tokens) =
                (&self.input.text.tokenizer, TokenId::numbers(&prompt.tokens));
            let text = TextStream::new(Arc::clone(tokenizer), tokens, params.stream.clone());
            let guide = Guide::new(&params, matcher.as_ref());
            NewSequence {
                prompt: Arc::clone(prompt),
                // A prompt gets the same answers in a batch as it would alone.
                seed: params.seed.wrapping_add((choice % params.n) as u64),
                output: Box::new(Detokenizer::new(choice, text, guide, &params, sender.clone())),
            }
        };
        let repeated = prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, params.n));
        let sequences: Vec<_> = repeated.enumerate().map(sequence).collect();
        let choices = sequences.len();
        let client = Box::new(EventChannel::new(sender, (ticket, matcher_memory)));
        let request = EngineRequest { params: params.generation, sequences, transfer, client };
        let (replica, status) = self.engine.submit(request)?;
        Ok(Generation {
            prompts: prompts.iter().map(|it| TokenId::numbers(&it.tokens).to_vec()).collect(),
            seed: params.seed,
            choices,
            unfinished: choices,
            events,
            replica,
            status,
            _reply: reply,
        })
    }

    /// The tokens that a prompt becomes, even if they are too many for the context, and the lease
    /// on its `body`.
    pub async fn tokenize(
        &self,
        prompt: Prompt,
        body: Lease,
    ) -> Result<(Vec<u32>, Arc<Lease>), Refusal> {
        let body = Arc::new(body);
        Ok((self.input.tokenize(prompt, &body).await?.tokens, body))
    }

    /// The model's LoRA adapters, if it has room for any.
    pub fn adapters(&self) -> Option<&Adapters> {
        self.engine.adapters()
    }

    /// Its KV blocks outside the device, if it keeps or exchanges any.
    pub fn store(&self) -> Option<&BlockStore> {
        self.engine.store().map(Arc::as_ref)
    }

    /// Waits a while for the blocks that are on their way to the disk or a peer.
    pub fn flush(&self) {
        self.engine.flush();
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.input.text.tokenizer
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.input.text.template.is_some()
    }

    /// The chat template, if the model has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.input.text.template.as_deref()
    }

    /// Whether the model reads pictures.
    pub fn has_vision(&self) -> bool {
        self.input.media.is_some()
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.input.context
    }

    /// The tighter of the limits on a prompt's length.
    pub fn prompt_limit(&self) -> Limit {
        self.input.limit()
    }

    /// The plan that it was started with.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The limits on requests that the plan has room for.
    pub fn budget(&self) -> Budget {
        self.budget
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.input.settings
    }

    /// Every token id is below this.
    pub fn vocabulary(&self) -> usize {
        self.input.vocabulary
    }

    /// Whether every replica is idle or making progress.
    pub fn health(&self) -> Result<(), Fault> {
        self.engine.health()
    }

    /// The load and the totals of all replicas. A request that is being prepared counts as waiting.
    pub fn stats(&self) -> Stats {
        let sum = self.engine.stats().fold(Stats::default(), |sum, stats| sum + stats);
        let admitted = self.admission.admitted() as u64;
        Stats { waiting: admitted.saturating_sub(sum.running + sum.swapped), ..sum }
    }

    /// The load and the totals of each replica.
    pub fn replica_stats(&self) -> Vec<Stats> {
        self.engine.stats().collect()
    }

    /// The rows that have gone to each replica's experts, if those are counted.
    pub fn expert_loads(&self) -> &[jumar_graph::SharedLoad] {
        self.engine.expert_loads()
    }

    /// The name and the usage of each pool of request memory.
    pub fn pool_usage(&self) -> [(&'static str, PoolUsage); 5] {
        self.input.pools.named().map(|(name, pool)| (name, pool.usage()))
    }

    /// The largest request body that the memory plan has room for.
    pub fn max_body_bytes(&self) -> u64 {
        self.budget.body
    }

    /// The connections to the inference port that the memory plan has room for.
    pub fn max_connections(&self) -> usize {
        self.budget.connections as usize
    }

    /// The connections that it has room for on each other port, and for turning clients away.
    pub fn max_side_connections(&self) -> usize {
        self.budget.side_connections as usize
    }

    /// Waits for room for a reply of `bytes` that is not a generation, and then releases the
    /// request's body. If the reply can never fit, the refusal names `field`.
    pub async fn lease_reply(
        &self,
        _body: Arc<Lease>,
        bytes: u64,
        field: &str,
    ) -> Result<Lease, Refusal> {
        let limit = self.input.pools.replies.limit();
        if bytes > limit {
            let problem = format!("the reply would take more than the limit of {}", Bytes(limit));
            return Err(Refusal::invalid(field, problem));
        }
        self.wait_for_reply_room(bytes).await
    }

    /// The memory for request bodies, in their raw and parsed forms.
    pub fn body_pool(&self) -> &MemoryPool {
        &self.input.pools.bodies
    }

    pub(crate) async fn wait_for_reply_room(&self, bytes: u64) -> Result<Lease, Refusal> {
        let mut lease = pin!(self.input.pools.replies.lease(bytes));
        loop {
            let before = self.stats_of_all_models().step_tokens;
            if let Ok(lease) = timeout(LONGEST_IDLE_WAIT, &mut lease).await {
                return Ok(lease);
            }
            let Stats { running, step_tokens, .. } = self.stats_of_all_models();
            let peers_work = self.store().is_some_and(BlockStore::is_awaiting_peers);
            if running == 0 && step_tokens == before && !peers_work {
                return Err(Refusal::Crowded);
            }
        }
    }

    fn stats_of_all_models(&self) -> Stats {
        let engines = self.engines.lock().unwrap_or_else(PoisonError::into_inner);
        let living = engines.iter().filter_map(Weak::upgrade);
        living.fold(Stats::default(), |sum, engine| engine.stats().fold(sum, Stats::add))
    }
}
