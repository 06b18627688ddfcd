"""Uses the page as a person would, against servers of tiny checkpoints."""

import json
import os
import re
import signal
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect

from tools.page.browser import ask, await_ready, chromium, drop, paste, send, settings, tab
from tools.server import Server, serve

CHAT = "/v1/chat/completions"
TEXT, VISION = "fixtures/models/llama/model", "fixtures/models/qwen2_5_vl/model"
ROOMY = ["--hf-overrides", '{"max_position_embeddings": 200000}']
KEY = "clé secrète"
BRIEF = {"Temperature": "0", "Most tokens in an answer": "12"}
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>rope</b>'

Check = Callable[[Page, Server], None]


def png() -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        checksum = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes(range(0, 256, 4))) * 64))
    return b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b"")


def script(page: Page, *events: Any) -> None:
    """Stands in for the next answer, since random weights cannot be made to say a given thing."""
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body), times=1)


def delta(**fields: str) -> Any:
    return {"choices": [{"delta": fields, "finish_reason": None}]}


def the_answer_is_the_apis_and_joins_the_history(page: Page, server: Server) -> None:
    settings(page, BRIEF | {"System prompt": "Be brief."})
    expect(ask(page, "Where is the camp?").locator("footer")).to_contain_text("12 tokens")
    with page.expect_request(f"**{CHAT}") as second:
        ask(page, "And the summit?")
    *asked, answered, _ = second.value.post_data_json["messages"]
    assert [message["content"] for message in asked] == ["Be brief.", "Where is the camp?"]
    reply = server.ask(CHAT, {"messages": asked, "temperature": 0, "max_tokens": 12})
    assert answered["content"] == reply["choices"][0]["message"]["content"] != ""

    page.get_by_role("button", name="New chat").click()
    with page.expect_request(f"**{CHAT}") as third:
        ask(page, "Again")
    assert len(third.value.post_data_json["messages"]) == 2


def never_end(page: Page) -> None:
    def endless(route: Any) -> None:
        body = route.request.post_data_json | {"ignore_eos": True, "max_tokens": 100_000}
        route.continue_(post_data=json.dumps(body))

    page.route(f"**{CHAT}", endless, times=1)


def an_answer_streams_moves_the_gauges_and_can_be_stopped(page: Page, _: Server) -> None:
    never_end(page)
    send(page, "Go on")
    expect(page.locator(".writing .text > *").first).to_be_visible()
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#generation-rate")).not_to_have_text("0")
    expect(page.locator("#cache-use")).not_to_have_text(re.compile("^0 of"))
    page.keyboard.press("Escape")
    expect(page.locator("article footer")).to_have_text("Stopped")
    expect(page.locator("#running")).to_have_text("0")


def a_double_click_sends_and_does_not_stop(page: Page, _: Server) -> None:
    never_end(page)
    page.get_by_label("Message").fill("Go on")
    page.get_by_role("button", name="Send").dblclick(delay=60)
    expect(page.locator("#running")).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("article footer")).to_have_text("Stopped")


def a_long_prompt_moves_the_prompt_rate_and_a_cached_one_does_not(
    page: Page, server: Server
) -> None:
    def read() -> int:
        return int(json.loads(server.call("/page/status").body)["computed_prompt_tokens"])

    body = {"prompt": [7] * 2000, "max_tokens": 1}
    server.ask("/v1/completions", body)
    before = read()
    server.ask("/v1/completions", body)
    expect(page.locator("#prompt-rate")).to_have_text("0")
    assert read() - before < 100
    expect(page.locator("#totals")).to_contain_text(f"{read():,} read")

    send(page, "~^" * 90_000)
    expect(page.locator("#prompt-rate")).not_to_have_text("0")
    expect(page.locator(".writing .text")).to_be_empty()


def a_lost_server_is_said_plainly_and_found_again(page: Page, server: Server) -> None:
    lost = page.get_by_text("Cannot reach the server").filter(visible=True)
    never_end(page)
    send(page, "Go on")
    expect(page.locator("#running")).to_have_text("1")
    os.kill(server.pid, signal.SIGKILL)
    expect(lost).to_have_count(1)
    expect(page.locator("article footer")).to_have_text("The connection was lost")
    for figure in ("#running", "#generation-rate"):
        expect(page.locator(figure)).to_have_text("\N{EN DASH}")
    page.get_by_role("button", name="New chat").click()
    send(page, "Anyone there?")
    expect(page.get_by_label("Message")).to_have_value("Anyone there?")

    with serve(TEXT, ["--api-key", KEY], server.port):
        page.get_by_label("Key", exact=True).fill(KEY)
        expect(lost).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Cannot reach the server")
    expect(page.locator("#key-problem")).to_be_empty()

    with serve(TEXT, ["--api-key", KEY], server.port):
        await_ready(page)
        expect(page.get_by_role("alert").filter(has_text=re.compile("."))).to_have_count(0)
        settings(page, BRIEF)
        expect(ask(page, "Hello").locator("footer")).to_contain_text("12 tokens")
    with serve(TEXT, ["--api-key", "another"], server.port):
        expect(page.locator("#key-problem")).to_have_text("The server's key has changed.")


def a_short_answer_has_no_rate(page: Page, _: Server) -> None:
    settings(page, BRIEF | {"Most tokens in an answer": "2"})
    footer = ask(page, "Where is the camp?").locator("footer")
    expect(footer).to_contain_text("2 tokens")
    expect(footer).not_to_contain_text("tokens/s")


def settings_outlast_a_reload_and_take_a_decimal_comma(page: Page, _: Server) -> None:
    settings(page, BRIEF | {"System prompt": "Be brief.", "Temperature": "0,7"})
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Let a reasoning model think").uncheck()
    page.reload()
    await_ready(page)
    with page.expect_request(f"**{CHAT}") as request:
        ask(page, "Hello")
    body = request.value.post_data_json
    assert (body["temperature"], body["max_tokens"]) == (0.7, 12)
    assert body["messages"][0]["content"] == "Be brief."
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def a_refusal_is_in_the_pages_words(page: Page, _: Server) -> None:
    most = "Most tokens in an answer"
    for values, text, words in [
        ({"Temperature": "warm"}, "Hello", "“Temperature” must be a number"),
        ({"Temperature": "", most: "1,000"}, "Hello", f"“{most}” must be a number"),
        ({most: "9" * 30}, "Hello", f"“{most}”: "),
        ({most: ""}, "~^" * 5000, "start a new chat"),
    ]:
        settings(page, values)
        send(page, text)
        expect(page.locator("#problem")).to_contain_text(words)
        expect(page.locator("#problem")).not_to_contain_text(re.compile("_|messages"))
        expect(page.get_by_label("Message")).to_have_value(text)


def an_input_methods_keys_neither_send_nor_stop(page: Page, _: Server) -> None:
    session = page.context.new_cdp_session(page)

    def compose(key: str, text: str) -> None:
        session.send(
            "Input.imeSetComposition", {"text": "shan", "selectionStart": 4, "selectionEnd": 4}
        )
        session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": key})
        session.send("Input.insertText", {"text": text})

    page.get_by_label("Message").focus()
    compose("Enter", "山")
    expect(page.get_by_label("Message")).to_have_value("山")
    expect(page.locator("article")).to_have_count(0)
    never_end(page)
    page.keyboard.press("Enter")
    expect(page.locator("article.user")).to_have_text("山")
    compose("Escape", "")
    expect(page.locator("#running")).to_have_text("1")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()


def the_plan_is_the_servers(page: Page, server: Server) -> None:
    total = server.plan["total_bytes"] / 2**20
    expect(page.locator("#plan-total")).to_contain_text(f"{total:.1f} MiB")
    expect(page.locator("#plan")).to_contain_text("KV cache")


def no_text_is_html(page: Page, _: Server) -> None:
    text = (
        f"{MARKUP}\n\n# {MARKUP}\n- **{MARKUP}**\n\n|a|\n|-|\n|{MARKUP}|\n\n```\n{MARKUP}\n```\n"
        f"[a](javascript:alert(1)) ![a](x.png)\n{'>' * 50_000} deep"
    )
    script(page, delta(reasoning_content=MARKUP), delta(content=text))
    ask(page, MARKUP)
    assert page.locator("#log").text_content().count(MARKUP) == 7
    assert page.locator("#log :is(img, script, b, a)").count() == 0

    page.route(f"**{CHAT}", lambda route: route.fulfill(status=400, json={"error": MARKUP}))
    send(page, "Fail")
    expect(page.locator("#problem")).to_have_text(MARKUP)


def markdown_is_laid_out(page: Page, _: Server) -> None:
    text = "3. Tie `in`\n   - *twice*\n\n4. Climb 2 * 3 * 4 m\n\n```py\nif up:\n    pull()"
    script(page, *(delta(content=letter) for letter in text))
    answer = ask(page, "How?")
    expect(answer.locator("ol[start='3'] > li").last).to_have_text("Climb 2 * 3 * 4 m")
    expect(answer.locator("ol ul em")).to_have_text("twice")
    assert answer.locator("pre").text_content() == "if up:\n    pull()"


def marks_that_are_meant_to_be_read_stay(page: Page, _: Server) -> None:
    plain = r"2*(3+4)*(5+6), a*b*c, 2**3**4, 5*-1*x, 长*宽*高, __init__, \(x\), C:\\, &lt;, <i>"
    script(page, delta(content=f"{plain}\n\n**2*3** is *six*, 是**六**吗"))
    answer = ask(page, "How much?")
    expect(answer.locator("p").first).to_have_text(plain)
    expect(answer.locator("strong")).to_have_text(["2*3", "六"])
    expect(answer.locator("em")).to_have_text(["six"])


def the_copy_is_the_raw_answer(page: Page, _: Server) -> None:
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("() => { window.clipboard = navigator.clipboard }")
    for text in ("# Up\n\n**2** * `3`\n", "Under plain HTTP"):
        script(page, delta(reasoning_content="Hm."), delta(content=text))
        answer = ask(page, "How?")
        answer.get_by_role("button", name="Copy").click()
        expect(answer.get_by_role("button", name="Copied", exact=True)).to_be_visible()
        assert page.evaluate("() => window.clipboard.readText()") == text
        page.evaluate("() => { delete Navigator.prototype.clipboard }")


def thinking_is_folded_and_not_sent_back(page: Page, _: Server) -> None:
    thoughts = [delta(reasoning_content=piece) for piece in ("The rope ", "is short.")]
    script(page, *thoughts, delta(content="Descend."))
    answer = ask(page, "What now?")
    expect(answer.get_by_text("Descend.")).to_be_visible()
    expect(answer.get_by_text("The rope is short.")).to_be_hidden()
    answer.get_by_text("Thought for").press("Enter")
    expect(answer.get_by_text("The rope is short.")).to_be_visible()

    script(page, delta(content="Now."))
    with page.expect_request(f"**{CHAT}") as second:
        ask(page, "When?")
    assert "rope" not in second.value.post_data


def a_fault_in_the_stream_is_shown(page: Page, _: Server) -> None:
    script(page, delta(content="Half"), {"error": {"message": "the engine has stopped"}})
    expect(ask(page, "Hello")).to_contain_text("HalfFailed")
    expect(page.locator("#problem")).to_have_text("the engine has stopped")


def a_dropped_image_is_sent_and_a_broken_one_comes_back(page: Page, _: Server) -> None:
    settings(page, BRIEF)
    drop(page, "notes.txt", "text/plain", b"rope")
    expect(page.locator("#problem")).to_have_text("notes.txt is not an image.")
    drop(page, "broken.png", "image/png", png()[:40])
    expect(page.get_by_label("Remove broken.png")).to_be_visible()
    send(page, "What is this?")
    expect(page.locator("#problem")).to_contain_text(re.compile("^Image 1: "))
    expect(page.get_by_label("Message")).to_have_value("What is this?")
    page.get_by_label("Remove broken.png").click()

    drop(page, "ramp.png", "image/png", png())
    expect(page.get_by_label("Remove ramp.png")).to_be_visible()
    with page.expect_request(f"**{CHAT}") as request:
        ask(page, "What is this?")
    (message,) = request.value.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "text"]
    expect(page.locator("#log").get_by_alt_text("ramp.png")).to_have_js_property("naturalWidth", 64)


def a_pasted_image_is_sent(page: Page, _: Server) -> None:
    settings(page, BRIEF)
    paste(page, png())
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 64)
    with page.expect_request(f"**{CHAT}") as request:
        ask(page, "What is this?")
    (message,) = request.value.post_data_json["messages"]
    assert message["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")


def a_model_that_cannot_see_is_offered_no_images(page: Page, _: Server) -> None:
    expect(page.get_by_label("Attach images")).to_be_hidden()
    drop(page, "ramp.png", "image/png", png())
    expect(page.locator("#problem")).to_have_text("This model does not read images.")


def a_phone_shows_one_pane_at_a_time(page: Page, _: Server) -> None:
    page.set_viewport_size({"width": 320, "height": 640})
    script(page, delta(content=f"{'long' * 99}\n```\n{'wide ' * 99}"))
    ask(page, "long" * 99)
    for pane in (page.locator("html"), page.locator("#scroller")):
        assert pane.evaluate("pane => pane.scrollWidth <= pane.clientWidth")
    expect(page.get_by_text("Memory plan")).to_be_hidden()
    page.get_by_role("button", name="Server").click()
    expect(page.get_by_text("Memory plan")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()


def the_header_fits_a_phone_in_every_state(page: Page, server: Server) -> None:
    page.set_viewport_size({"width": 320, "height": 640})
    status = json.loads(server.call("/page/status").body) | {"model": "organisation/" + "Long" * 20}
    states: dict[str, Callable[[Any], None]] = {
        "Not healthy": lambda route: route.fulfill(json=status | {"fault": "it has stopped"}),
        "Unreachable": lambda route: route.abort(),
    }
    for health, answer in states.items():
        page.route("**/page/status", answer)
        expect(page.get_by_role("status")).to_have_text(health)
        for part in page.locator("header :is(#model, #health, button)").all():
            box = part.bounding_box()
            assert box and box["x"] >= 0 and box["x"] + box["width"] <= 320 and box["width"] > 50


def the_colours_follow_the_system(page: Page, _: Server) -> None:
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 26)")


def a_key_is_asked_for_once_and_the_keyboard_is_enough(page: Page, _: Server) -> None:
    expect(page.get_by_label("Key", exact=True)).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("did not accept")).to_be_visible()
    page.keyboard.type(f"{KEY}\n")
    await_ready(page)
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("One")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Two\n")
    assert page.locator("article.user p").text_content() == "One\nTwo"
    expect(page.locator("article footer")).to_contain_text("token")
    page.reload()
    await_ready(page)


def run(browser: Browser, model: str, flags: list[str], checks: list[Check]) -> None:
    """Runs those of `checks` whose names have one of the command's arguments, if it has any."""
    checks = [it for it in checks if any(word in it.__name__ for word in sys.argv[1:] or [""])]
    if not checks:
        return
    with serve(model, ["--threads", "1", *flags]) as server:
        for check in checks:
            with tab(browser, server) as page:
                if "--api-key" not in flags:
                    await_ready(page)
                check(page, server)
            print("ok", check.__name__.replace("_", " "), *flags, flush=True)


def main() -> None:
    answering: list[Check] = [the_answer_is_the_apis_and_joins_the_history]
    seeing: list[Check] = [a_dropped_image_is_sent_and_a_broken_one_comes_back]
    plain: list[Check] = [
        the_plan_is_the_servers,
        no_text_is_html,
        markdown_is_laid_out,
        marks_that_are_meant_to_be_read_stay,
        the_copy_is_the_raw_answer,
        a_short_answer_has_no_rate,
        settings_outlast_a_reload_and_take_a_decimal_comma,
        a_refusal_is_in_the_pages_words,
        the_header_fits_a_phone_in_every_state,
        thinking_is_folded_and_not_sent_back,
        a_fault_in_the_stream_is_shown,
        a_model_that_cannot_see_is_offered_no_images,
        a_phone_shows_one_pane_at_a_time,
        the_colours_follow_the_system,
    ]
    lasting: list[Check] = [
        an_answer_streams_moves_the_gauges_and_can_be_stopped,
        a_double_click_sends_and_does_not_stop,
        an_input_methods_keys_neither_send_nor_stop,
        a_long_prompt_moves_the_prompt_rate_and_a_cached_one_does_not,
    ]
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        run(browser, TEXT, [], answering + plain)
        run(browser, VISION, [], [*seeing, a_pasted_image_is_sent])
        run(browser, TEXT, ["--api-key", KEY], [a_key_is_asked_for_once_and_the_keyboard_is_enough])
        run(browser, TEXT, ROOMY, lasting)
        run(browser, TEXT, ROOMY, [a_lost_server_is_said_plainly_and_found_again])
        run(browser, VISION, ["--dialect", "mindie"], answering + seeing)
        config = Path(folder) / "config.json"
        models = {"ModelConfig": [{"modelName": "tiny", "modelWeightPath": TEXT}]}
        backend = {"BackendConfig": {"ModelDeployConfig": models}}
        config.write_text(json.dumps({"ServerConfig": {"fullTextEnabled": True}, **backend}))
        run(browser, TEXT, ["--config", str(config), "--metrics-port", "0"], answering)


if __name__ == "__main__":
    main()
