//! The switch for thinking and the level of effort, in each template's own terms.

use jumar_text::{Chat, ChatSettings, ChatTemplate};
use serde_json::{Value, json};

use crate::history::{given, render};
use crate::models::{Model, object, user_says};

fn with(variables: Value) -> Chat {
    Chat { template_kwargs: object(variables), ..user_says("hi") }
}

#[test]
fn either_name_of_the_switch_works_on_either_kind_of_template() {
    for own in ["enable_thinking", "thinking"] {
        let template = given(&format!("{{{{ {own} if {own} is defined else 'unset' }}}}"));
        assert_eq!(render(&template, &with(json!({}))), "unset");
        for name in ["enable_thinking", "thinking"] {
            assert_eq!(render(&template, &with(json!({name: false}))), "False");
            let settings =
                ChatSettings { template_kwargs: object(json!({own: false})), ..template.clone() };
            assert_eq!(render(&settings, &with(json!({name: true}))), "True");
        }
    }
}

#[test]
fn the_tokenizers_config_gives_the_switch_its_default() {
    let config = json!({"chat_template": "{{ enable_thinking }}", "enable_thinking": false});
    let model = Model::tiny_with(&config);
    for (operator, client, expected) in [
        (json!({}), json!({}), "False"),
        (json!({"thinking": true}), json!({}), "True"),
        (json!({}), json!({"enable_thinking": true}), "True"),
    ] {
        let settings = ChatSettings { template_kwargs: object(operator), ..<_>::default() };
        let template = ChatTemplate::open_with(&model.folder, &settings).unwrap().unwrap();
        let pieces = template.render(&with(client), &model.tokenizer).unwrap();
        assert_eq!(model.written_out(&pieces), expected);
    }
}

#[test]
fn a_level_of_effort_becomes_the_nearest_that_the_template_knows() {
    let refusing = |known: &str| {
        format!(
            "{{% set level = reasoning_effort | default(({known})[0]) %}}\
             {{{{ level if level in ({known}) else raise_exception('unknown') }}}}"
        )
    };
    for (template, expected) in [
        (refusing("'xhigh', 'medium', 'low'"), "low low low medium xhigh xhigh xhigh"),
        (refusing("'none', 'high'"), "none high high high high high high"),
        (
            "{{ 'high' if reasoning_effort == 'high' else 'max' }}".into(),
            "high high high high high max max",
        ),
        ("{{ reasoning_effort }}".into(), "none minimal low medium high xhigh max"),
    ] {
        let levels = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
        let shown =
            levels.map(|it| render(&given(&template), &with(json!({"reasoning_effort": it}))));
        assert_eq!(shown.join(" "), expected);
    }
}
