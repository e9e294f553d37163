"""The page in Chromium, against a running server."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import PATIENCE, SMALL, Server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server("-m", tiny_model, *SMALL, "--api-key", "sesame", "--api-prefix", "/llm", "--ignore-eos") as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Chromium's own services are kept off the network.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[offline, "--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.url)
    page.get_by_label("API key").fill("sesame")
    page.get_by_role("button", name="Unlock").click()
    expect(page.locator("#state")).to_have_text("ready")
    yield page
    page.close()
    assert faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def script_reply(page, text):
    events = [{"choices": [{"delta": {"content": text[start : start + 7]}}]} for start in range(0, len(text), 7)]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"error": {"message": "<b>the end</b>"}}])
    page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def test_a_conversation(page):
    page.get_by_role("button", name="Options").click()
    page.get_by_label("Token limit").fill("6")
    say(page, "hello")
    expect(page.locator(".assistant .note")).to_contain_text("6 tokens at")
    expect(page.locator("#send")).to_have_text("Send")
    with page.expect_request("**/chat/completions") as second:
        say(page, "again")
    assert [message["role"] for message in second.value.post_data_json["messages"]] == ["user", "assistant", "user"]


def test_the_live_view_follows_a_reply_until_it_is_stopped(page):
    say(page, "hello")
    expect(page.locator("#slots .decode")).to_have_count(1)
    expect(page.locator("#generated-rate")).not_to_have_text("0")
    expect(page.locator("#kv-share")).not_to_have_text("0%")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant .note")).to_have_text("Stopped")
    expect(page.locator("#slots-busy")).to_have_text("0")
    expect(page.locator("#kernel-rows .rules span").first).to_be_visible()
    expect(page.locator("#kernel-rows")).to_contain_text("%")


def test_markdown_is_drawn_and_the_rest_stays_text(page):
    hostile = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:alert(1))'
    lines = ["# Title", "**bold *inner*** a_b_c 2 * 3 * 4 `<i>`", "", "3. one", "   - nested", "4. two", ""]
    lines += [
        "| a | b |",
        "|---|---|",
        "| 1 | 2 |",
        "",
        "> quoted",
        "",
        hostile,
        "",
        "![seen](http://other.test/x.png)",
    ]
    script_reply(page, "\n".join([*lines, "```html", "<p>", "", "  **x**"]))
    say(page, hostile)
    expect(page.locator(".note.error")).to_have_text("<b>the end</b>")
    text = page.locator(".text")
    drawn = {"h3": "Title", "strong > em": "inner", "p > code": "<i>", "ol[start='3'] ul": "nested", "td + td": "2"}
    drawn |= {"blockquote": "quoted", "a": "seen", "pre": "<p>\n\n  **x**"}
    assert {selector: text.locator(selector).text_content() for selector in drawn} == drawn
    assert hostile in text.text_content() and "a_b_c 2 * 3 * 4" in text.text_content()
    assert page.locator(".user").text_content() == hostile
    assert (page.locator("#messages :is(img, script, b, i)").count(), page.title()) == (0, "pumice")


@pytest.mark.parametrize("width", [340, 900])
def test_nothing_spills_out_of_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    script_reply(page, f"{'w' * 300}\n\n{'> ' * 5000}deep\n```\n{'x' * 300}")
    say(page, "y" * 300)
    expect(page.locator(".note.error")).to_be_visible()
    expect(page.locator("#kernel-rows tr").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
