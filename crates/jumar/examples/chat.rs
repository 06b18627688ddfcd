//! Streams one answer: `cargo run --release --example chat -- MODEL "A question"`.

use std::io::Write;

use jumar::{Message, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let question = arguments.next().unwrap_or("What is the capital of France?".into());

    let model = Options::new().max_model_len(2048).load(model)?;
    let request = Request::chat([Message::user(question)]).temperature(0.0).max_tokens(200);
    let mut stream = model.stream(request)?;
    for piece in &mut stream {
        print!("{}", piece?.text);
        std::io::stdout().flush()?;
    }
    let reply = stream.finish()?;
    println!("\n[{} tokens in, {} out]", reply.prompt_tokens, reply.completion_tokens);
    Ok(())
}
