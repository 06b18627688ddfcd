//! The handle through which requests reach the step loops.

use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumar_grammar::Compiler;
use jumar_graph::Error;
use jumar_models::Model;
use jumar_text::{ChatSettings, ChatTemplate, Tokenizer};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::timeout;

use crate::intake::{Intake, MAX_COMPILERS, MediaProcessor, Prepared, sampling_rules};
use crate::replicas::Replicas;
use crate::status::Status;
use crate::step::{Choice, Job};
use crate::{
    Bytes, Event, Fault, Lease, Limit, Plan, Planned, Pool, Prompt, Refusal, Request, Sampling,
    Settings, Stats,
};

/// How often a waiting client looks for a stuck engine.
const PULSE: Duration = Duration::from_millis(250);
/// A request that waits for room for its reply is turned away once nothing has run for this long.
/// The room is then held by replies that their clients do not read.
const LONGEST_IDLE_WAIT: Duration = Duration::from_secs(5);

/// A model's tokenizer and chat template.
pub struct Text {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) template: Option<Arc<ChatTemplate>>,
}

/// A running model. Its threads end when the last clone is dropped and their work is done.
#[derive(Clone)]
pub struct Engine {
    intake: Arc<Intake>,
    replicas: Arc<Replicas>,
    plan: Arc<Plan>,
}

/// The answers to one request. Dropping it stops their work within a step.
pub struct Generation {
    prompts: Vec<Vec<u32>>,
    seed: u64,
    choices: usize,
    unfinished: usize,
    events: UnboundedReceiver<Result<Event, Fault>>,
    /// Of the replica that it went to.
    status: Arc<Status>,
    _reply: Lease,
}

impl Text {
    /// Reads them from a model's folder.
    pub fn open(folder: &Path) -> Result<Self, jumar_text::Error> {
        Self::open_with(folder, &ChatSettings::default())
    }

    /// The same, under the operator's `settings`.
    pub fn open_with(folder: &Path, settings: &ChatSettings) -> Result<Self, jumar_text::Error> {
        let template = ChatTemplate::open_with(folder, settings)?.map(Arc::new);
        let mut tokenizer = Tokenizer::open(folder)?;
        if let Some(template) = &template {
            tokenizer.reserve_turn_markers(template)?;
        }
        Ok(Self { tokenizer: Arc::new(tokenizer), template })
    }
}

impl Engine {
    /// Loads the weights, telling `progress` of each further byte, and starts the replicas.
    pub fn start(
        mut model: Model,
        text: Text,
        planned: Planned,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self, Error> {
        let (plan, settings) = (planned.plan.clone(), planned.settings.clone());
        let (context, vocabulary) = (plan.context, model.text.vocabulary);
        let vision: Option<Arc<_>> = model.vision.take().map(Arc::from);
        let media =
            |vision| Arc::new(MediaProcessor::new(vision, &planned, model.text.rope.has_axes()));
        let media = vision.clone().map(media);

        let mut defaults = match settings.use_generation_config {
            true => model.generation.clone(),
            false => model.neutral_generation.clone(),
        };
        for (origin, values) in [
            ("--override-generation-config", &model.neutral_generation),
            ("generation_config.json", &defaults),
        ] {
            sampling_rules(&Sampling::default(), values, vocabulary)
                .map_err(|refusal| Error::at(origin, refusal))?;
        }
        defaults.end_tokens.extend(text.tokenizer.eos_token());

        let seeds = Mutex::new(SmallRng::seed_from_u64(settings.seed.unwrap_or_else(rand::random)));
        let compiler = Compiler::new(Arc::clone(&text.tokenizer), vocabulary, &defaults.end_tokens);
        let intake = Intake {
            text,
            media,
            compiler: Arc::new(compiler),
            compilers: Arc::new(Semaphore::new(MAX_COMPILERS)),
            tokenizers: Arc::new(Semaphore::new(settings.tokenizers)),
            defaults,
            settings,
            seeds,
            pools: plan.budget.open(),
            context,
            vocabulary,
        };
        let replicas = Replicas::start(&model, vision, planned, progress)?;
        Ok(Self { intake: Arc::new(intake), replicas: Arc::new(replicas), plan: Arc::new(plan) })
    }

    /// Checks and prepares a request, waiting for memory if it must, and queues it.
    pub async fn generate(&self, request: Request) -> Result<Generation, Refusal> {
        self.generate_from(request, Lease::default()).await
    }

    /// The same for a request whose memory is leased from the [`body_pool`](Self::body_pool).
    pub async fn generate_from(
        &self,
        request: Request,
        body: Lease,
    ) -> Result<Generation, Refusal> {
        let (intake, context) = (&self.intake, self.context());
        let (request, body, terms, wish) = intake.check(request, Arc::new(body)).await?;
        let ticket = self.replicas.admit()?;
        // Each prompt keeps its pixels while the next would wait for its own.
        if request.prompts.len() > 1 && request.prompts.iter().any(Prompt::has_attachments) {
            return Err(Refusal::invalid("messages", "a batch of prompts cannot have attachments"));
        }

        let (answers, limit) = (terms.n * request.prompts.len(), intake.pools.replies.limit());
        let matcher_bytes = wish.as_ref().map_or(Ok(0), |wish| wish.memory(answers, limit))?;
        let mut prepared = Vec::<Arc<Prepared>>::new();
        let mut reply_bytes = request.echo_bytes.saturating_add(matcher_bytes);
        for prompt in request.prompts {
            let prompt = intake.complete(intake.draft(prompt, &body).await?, &terms).await?;
            reply_bytes =
                reply_bytes.saturating_add(terms.reply_bytes(prompt.tokens.len(), context));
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
        let (matcher, matchers) = match wish {
            Some(wish) => Some(intake.compile(wish, answers, reply.split(matcher_bytes)).await?),
            None => None,
        }
        .unzip();

        let (sender, events) = unbounded_channel();
        let job = Arc::new(Job::new(terms, sender, ticket, matchers));
        let answers = prepared.iter().flat_map(|prompt| std::iter::repeat_n(prompt, job.terms.n));
        let choice = |(index, prompt)| {
            Choice::new(index, &job, prompt, &intake.text.tokenizer, context)
                .guided(matcher.as_ref())
        };
        let choices: Vec<Choice> = answers.enumerate().map(choice).collect();
        Ok(Generation {
            prompts: prepared.iter().map(|prompt| prompt.tokens.clone()).collect(),
            seed: job.terms.seed,
            choices: choices.len(),
            unfinished: choices.len(),
            events,
            status: self.replicas.submit(choices)?,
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
        Ok((self.intake.draft(prompt, &body).await?.tokens, body))
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.intake.text.tokenizer
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.intake.text.template.is_some()
    }

    /// The chat template, if the model has one.
    pub fn template(&self) -> Option<&ChatTemplate> {
        self.intake.text.template.as_deref()
    }

    /// Whether the model reads pictures.
    pub fn has_vision(&self) -> bool {
        self.intake.media.is_some()
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.intake.context
    }

    /// The tighter of the limits on a prompt's length.
    pub fn prompt_limit(&self) -> Limit {
        self.intake.limit()
    }

    /// The plan that it was started with.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.intake.settings
    }

    /// Every token id is below this.
    pub fn vocabulary(&self) -> usize {
        self.intake.vocabulary
    }

    /// Whether every replica is idle or making progress.
    pub fn health(&self) -> Result<(), Fault> {
        self.replicas.health()
    }

    /// Its load and its totals.
    pub fn stats(&self) -> Stats {
        self.replicas.stats()
    }

    /// The same for each replica.
    pub fn replica_stats(&self) -> Vec<Stats> {
        self.replicas.each_stats().collect()
    }

    /// The largest request body that the memory plan has room for.
    pub fn max_body_bytes(&self) -> u64 {
        self.plan.budget.body
    }

    /// The connections to the inference port that the memory plan has room for.
    pub fn max_connections(&self) -> usize {
        self.plan.budget.connections as usize
    }

    /// The connections that it has room for on each other port, and for turning clients away.
    pub fn max_side_connections(&self) -> usize {
        self.plan.budget.side_connections as usize
    }

    /// Exchanges a body's lease for room for a reply of `bytes` that is not a generation. A
    /// refusal of its size blames `field`.
    pub async fn lease_reply(
        &self,
        _body: Arc<Lease>,
        bytes: u64,
        field: &str,
    ) -> Result<Lease, Refusal> {
        let limit = self.intake.pools.replies.limit();
        if bytes > limit {
            let problem = format!("the reply would take more than the limit of {}", Bytes(limit));
            return Err(Refusal::invalid(field, problem));
        }
        self.wait_for_reply_room(bytes).await
    }

    /// The memory for request bodies, in their raw and parsed forms.
    pub fn body_pool(&self) -> &Pool {
        &self.intake.pools.bodies
    }

    async fn wait_for_reply_room(&self, bytes: u64) -> Result<Lease, Refusal> {
        let mut lease = pin!(self.intake.pools.replies.lease(bytes));
        loop {
            let before = self.stats().generated_tokens;
            if let Ok(lease) = timeout(LONGEST_IDLE_WAIT, &mut lease).await {
                return Ok(lease);
            }
            let Stats { running, generated_tokens, .. } = self.stats();
            if running == 0 && generated_tokens == before {
                return Err(Refusal::Crowded);
            }
        }
    }
}

impl Generation {
    /// The tokens of each prompt.
    pub fn prompts(&self) -> &[Vec<u32>] {
        &self.prompts
    }

    /// The request's seed, or the one that it was given. Sending it again repeats the answers.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// How many answers there will be.
    pub fn choices(&self) -> usize {
        self.choices
    }

    /// The next event, or `None` after the last finish or a fault. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event, Fault>> {
        while self.unfinished > 0 {
            let next = match timeout(PULSE, self.events.recv()).await {
                Ok(next) => next.unwrap_or_else(|| Err(self.status.ending())),
                Err(_) => match self.status.health() {
                    Ok(()) => continue,
                    Err(fault) => Err(fault),
                },
            };
            match &next {
                Ok(event) => self.unfinished -= usize::from(event.finish.is_some()),
                Err(_) => {
                    self.unfinished = 0;
                    self.events.close();
                }
            }
            return Some(next);
        }
        None
    }
}
