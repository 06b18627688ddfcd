//! The library, as another program uses it.

use image::RgbImage;
use jumar::{Error, Finish, Message, Model, Options, Request};
use serde_json::json;

use crate::support::{Server, fixture, variant};
use crate::vision;

fn load(name: &str) -> Model {
    Options::new().threads(1).load(fixture(name)).unwrap()
}

#[test]
fn whole_and_streamed_answers_are_those_of_the_server() {
    let messages = [
        json!({"role": "system", "content": "Be brief."}),
        json!({"role": "user", "content": "Hi"}),
    ];
    let body = json!({"messages": messages, "max_tokens": 12, "temperature": 1.5, "top_p": 0.9, "seed": 7});
    let served = Server::start(fixture("llama"), &[]).ask(&body);

    let model = load("llama");
    let request = Request::chat([Message::system("Be brief."), Message::user("Hi")]);
    let request = request.max_tokens(12).temperature(1.5).top_p(0.9).seed(7);
    let reply = model.generate(request.clone()).unwrap();
    assert_eq!(served["choices"][0]["message"]["content"], reply.text);
    assert_eq!(served["usage"]["prompt_tokens"], reply.prompt_tokens);
    assert_eq!((reply.completion_tokens, reply.finish), (12, Finish::Length));

    let last = reply.text.chars().next_back().unwrap();
    let stopped = model.generate(request.clone().stop(last)).unwrap();
    assert_eq!(Some(&*stopped.text), reply.text.split(last).next());

    // A stream keeps its model alive.
    let mut stream = model.stream(request).unwrap();
    drop(model);
    assert_eq!(stream.by_ref().map(|piece| piece.unwrap().text).collect::<String>(), reply.text);
    assert_eq!(stream.finish().unwrap(), reply);
}

#[test]
fn a_picture_adds_its_tokens() {
    let model = load("qwen2_5_vl");
    let length =
        |message| model.generate(Request::chat([message]).max_tokens(1)).map(|r| r.prompt_tokens);
    let (question, picture) = (Message::user("What is it?"), vision::png(RgbImage::new(56, 56)));
    assert!(length(question.clone().image(picture)).unwrap() > length(question.clone()).unwrap());
    assert!(matches!(length(question.image("no picture")), Err(Error::Invalid(_))));
}

#[test]
fn mistakes_are_errors_even_inside_a_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let folder = variant("llama", "config.json", json!({"model_type": "wombat"}));
        assert!(
            matches!(Model::load(folder.path()), Err(Error::Load(why)) if why.contains("wombat"))
        );
        for options in [Options::new().memory_limit(1), Options::new().threads(0)] {
            assert!(matches!(options.load(fixture("llama")), Err(Error::Load(_))));
        }
        let model =
            Options::new().threads(1).max_model_len(8).w8a8().load(fixture("llama")).unwrap();
        let long = model.generate(Request::completion("rope ".repeat(model.context())));
        assert!(matches!(long, Err(Error::Invalid(why)) if why.contains("context")));
    });
}
