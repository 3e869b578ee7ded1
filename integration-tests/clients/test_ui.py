"""The server has just had an incident. Screenshots are left in target/tmp."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, urls = browser.new_page(viewport={"width": 1300, "height": 900}), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert not errors and all(url.startswith("http://127.0.0.1:") for url in urls)


def test_the_page_shows_the_incident_and_keeps_a_conversation(page):
    page.goto(os.environ["URL"] + "/ui")
    expect(page.locator("#verdict")).to_contain_text("prefix_cache_broken")
    expect(page.locator("#blocks")).to_contain_text("12 on cpu")
    expect(page.locator("#changes")).to_contain_text("chat template")
    assert page.locator("#charts .change").count() >= page.locator("#charts svg[role=img]").count() == 6
    assert page.locator("#requests .bar").count() == 20

    page.fill("#prompt", "Hello")
    page.click("#send")
    expect(page.locator(".reply .timing")).to_contain_text("tokens/s")
    assert len(page.inner_text(".reply")) > 256
    page.reload()
    expect(page.locator(".user")).to_have_text("Hello")


def test_a_guilty_key_and_one_of_its_requests_are_two_clicks_from_the_page(page):
    page.goto(os.environ["KEYS_URL"] + "/ui")
    page.fill("#secret", "operator")
    page.press("#secret", "Enter")
    expect(page.locator("#verdict")).to_contain_text("longer_prompts in key key-2")
    page.click("#verdict a")
    expect(page.locator("#requests th").nth(5)).to_have_text("Total, ms ↓")
    assert set(page.locator("#requests td:nth-child(2)").all_inner_texts()) == {"key-2"}
    totals = [float(text) for text in page.locator("#requests td:nth-child(6)").all_inner_texts()]
    assert totals == sorted(totals, reverse=True)
    page.locator("#requests td a").first.click()
    expect(page.locator("#waterfall tr")).to_have_count(7)
    expect(page.locator("#facts")).to_contain_text("key-2")
    assert page.locator("#beside .bar").count() > 0
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{os.environ['SCREENSHOTS']}/ui-{scheme}.png", full_page=True)

    facts = page.inner_text("#facts")
    page.reload()
    page.fill("#secret", "operator")
    page.press("#secret", "Enter")
    expect(page.locator("#facts")).to_have_text(facts)
    expect(page.locator("#key")).to_have_value("key-2")

    box = page.locator("#charts").bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 50)
    page.mouse.up()
    expect(page.locator("#range")).to_contain_text("clear")
    expect(page.locator("#requests")).not_to_contain_text("400 + ")
    assert "from=" in page.url
    page.go_back()
    expect(page.locator("#requests")).to_contain_text("400 + ")


def test_a_reply_shows_its_markdown_and_reasoning_and_no_markup(page):
    markup = "<img id=planted src=x>"
    text = f"# Plan\n- **bold** `{markup}`\n\n```html\n{markup}\n```\n{markup} [x](javascript:alert(1))\n|a|b|\n|-|-|\n|1|2|"
    timings = {"ttft_ms": 5, "queued_ms": 1, "decode_tokens_per_second": 40, "restored_tokens": 0}
    events = [
        {"choices": [{"delta": {"reasoning_content": f"Hmm {markup}"}}]},
        {"choices": [{"delta": {"content": text}}]},
        {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 9}, "jitllm": timings},
    ]
    asked = []

    def answer(route):
        asked.append(route.request.post_data_json["messages"])
        route.fulfill(body="".join(f"data: {json.dumps(event)}\n\n" for event in events))

    page.route("**/v1/chat/completions", answer)
    page.goto(os.environ["URL"] + "/ui")
    for turn in (1, 2):
        page.fill("#prompt", markup)
        page.press("#prompt", "Enter")
        expect(page.locator(".timing").nth(turn - 1)).to_contain_text("40 tokens/s")
    assert [message["role"] for message in asked[1]] == ["user", "assistant", "user"]
    reply = page.locator(".reply").first
    for selector, shown in [("h3", "Plan"), ("li strong", "bold"), ("pre", markup), ("th", "a")]:
        expect(reply.locator(selector).first).to_have_text(shown)
    expect(reply.locator(".reasoning")).to_contain_text(f"Hmm {markup}")
    assert page.locator("#planted, .reply a").count() == 0


def test_the_page_asks_for_the_admin_key_and_shows_a_request_id_as_text(page):
    url, markup = os.environ["LOCKED_URL"], '"><img id=planted src=x>'
    headers = {"x-api-key": "user", "x-request-id": markup}
    body = {"model": "tiny", "prompt": "a"}
    assert page.request.post(url + "/v1/completions", headers=headers, data=body).ok
    page.goto(url + "/ui")
    expect(page.locator("#problem")).to_contain_text("admin key")
    page.fill("#secret", "operator")
    page.press("#secret", "Enter")
    expect(page.locator("#requests tr").nth(1)).to_have_attribute("title", markup)
    page.locator("#requests td a").first.click()
    expect(page.locator("#detail-title")).to_contain_text(markup)
    assert page.locator("#planted").count() == 0


def test_the_page_shows_a_slow_worker_and_a_hand_over(page):
    page.goto(os.environ["URL"] + "/ui")
    expect(page.locator("#blocks")).to_contain_text("on cpu")
    expect(page.locator("#requests .bar").first).to_be_visible()
    expect(page.locator("#several-workers")).to_be_hidden()

    page.goto(os.environ["WORKERS_URL"] + "/ui")
    expect(page.locator("#verdict")).to_contain_text("slow_worker in worker prefill-0")
    expect(page.locator("#workers tr", has_text="prefill-0")).to_contain_text("slow: prompts take 3.0x")
    expect(page.locator("#workers .cause")).to_have_count(1)
    page.click("#workers a:text('prefill-0')")
    expect(page.locator("#range")).to_contain_text("worker prefill-0")
    page.locator("#requests td a").first.click()
    expect(page.locator("#facts")).to_contain_text(
        "prefill-0 computed its prompt, and the hand-over took 2 ms"
    )
