"""The page, in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import tiny
from support.dialects import SMOLLM3_LIKE, Speaker
from support.serving import in_thread

from tokenleap import Engine, load_model

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & é'
ANSWER = f"{MARKUP}\n{MARKUP}"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        if path is None and not os.environ.get("TOKENLEAP_NEEDS_BROWSER"):
            pytest.skip("needs Chromium")
        yield playwright.chromium.launch(executable_path=path)  # with no path, Playwright's own


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("page"), tiny.llama(max_position_embeddings=32768), ends=True)
    (folder / "chat_template.jinja").write_text(SMOLLM3_LIKE)
    engine = Engine(load_model(folder), "lookup", schedule="chain", threads=1)
    speaker = Speaker(engine)
    with in_thread(engine, api_key="sesame") as server:
        server.speaker = speaker
        yield server


@pytest.fixture
def page(browser, server):
    page, urls, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    sign_in(page)
    yield page
    page.close()
    assert errors == []
    assert all(url.startswith(f"{server.url}/") for url in urls)


def sign_in(page):
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")


def ask(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_an_answer_is_coloured_stays_text_and_is_the_same_without_drafts(page, server):
    server.speaker.script = ANSWER
    expect(page.locator("#model")).to_contain_text("page")
    ask(page, MARKUP)
    page.get_by_role("button", name="Replay without drafts").click()
    first, second = page.locator(".answer").nth(0), page.locator(".answer").nth(1)
    expect(second.locator(".note")).to_contain_text("The same text")
    assert page.locator(".question, .text").all_text_contents() == [MARKUP, ANSWER, ANSWER]
    assert page.locator("main img, main b").count() == 0

    drafted = first.locator('.text [data-drafter="lookup"]')
    assert len("".join(drafted.all_text_contents())) > len(ANSWER) / 2
    assert drafted.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
    assert second.locator("[data-drafter]").count() == 0
    expect(second.locator(".figures")).to_contain_text("tokens/s · 1.00 tokens per pass")
    expect(first.locator(".figures")).not_to_contain_text(" 1.00 tokens per pass")

    with page.expect_request("**/completions") as sent:
        ask(page, "More")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [MARKUP, ANSWER, "More"]


def test_stopping_and_errors_leave_the_page_usable(page, server):
    server.speaker.script = "".join(f"word {n * n}\n" for n in range(20))
    server.speaker.may_end.clear()
    ask(page, "Go on")
    expect(page.locator(".text")).to_contain_text("word")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    server.speaker.may_end.set()

    page.get_by_role("button", name="New chat").click()
    ask(page, "x" * 33000)
    expect(page.locator(".note.error")).to_contain_text("a context of 32,768")
    server.speaker.script = "Fine."
    ask(page, "Short")
    expect(page.locator(".text").last).to_have_text("Fine.")


CODE = "if a < b:\n    print('**')"
MARKDOWN = f"""# Title
Some **bold**, *slanted* and `co*de*`; 2 * 3 * 4, snake_case_name, [a link](https://example.com/a).
![picture](https://example.com/p.png) [trap](javascript:alert(1))

3. three
   - inner
4. four

| a | b |
|---|--:|
| 1 | {"wide " * 30}|

> quoted
```python
{CODE}
```"""


def test_markdown_reasoning_and_copying_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 700})
    server.speaker.script = f"<think>Let me *see*.</think>{MARKDOWN}"
    ask(page, "Hi")
    page.get_by_role("button", name="Replay without drafts").wait_for()
    expected = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "code": ["co*de*", CODE],
        "a": ["a link", "picture"],
        "ol[start='3'] > li > p": ["three", "four"],
        "li li": ["inner"],
        "th": ["a", "b"],
        "blockquote": ["quoted"],
        "img": [],
    }
    assert {each: page.locator(f".text {each}").all_text_contents() for each in expected} == expected
    expect(page.locator(".text")).to_contain_text("2 * 3 * 4, snake_case_name")
    assert page.evaluate("[document.body, chat].every(box => box.scrollWidth <= 360)")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.locator(".thought summary").click()
    expect(page.locator(".reasoning")).to_have_text("Let me see.")
    for name, text in [("Copy code", CODE), ("Copy", MARKDOWN)]:
        page.get_by_role("button", name=name, exact=True).click()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_any_text_renders_and_loses_no_word(page):
    lost = page.evaluate("""async () => {
        const { markdown, element } = await import("./markdown.js");
        const parts = ["*", "**", "_", "`", "\\n```\\n", "\\n", "\\n\\n", "> ", "- ", "1. ", "|", "\\n|-|\\n",
            "[", "](", "  ", "# ", "w"];
        let seed = 1;
        const random = () => (seed = (seed * 48271) % 2147483647) % parts.length;
        const texts = Array.from({ length: 3000 }, () => Array.from({ length: 30 }, () => parts[random()]).join(""));
        const words = (text) => text.split("w").length;
        return [...texts.filter((text) => !/```.*w/.test(text)), "> ".repeat(5000) + "w", "*w ".repeat(5000)]
            .filter((text) => words(element("div", markdown(text)).textContent) !== words(text));
    }""")
    assert lost == []


def test_the_system_prompt_regenerating_and_chats_that_survive_a_reload(page, server):
    page.get_by_text("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    server.speaker.script = "First."
    ask(page, "Hi")
    expect(page.locator(".text")).to_have_text("First.")
    server.speaker.script = "Second."
    with page.expect_request("**/completions") as sent:
        page.get_by_role("button", name="Regenerate").click()
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["Be brief.", "Hi"]
    page.get_by_role("button", name="New chat").click()
    ask(page, "Other")
    page.get_by_role("button", name="Replay without drafts").wait_for()
    page.reload()
    sign_in(page)
    expect(page.locator(".question")).to_have_text("Other")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#chats option")).to_have_text(["New chat", "Hi"])
    page.get_by_label("Chats").select_option(label="Hi")
    assert page.locator(".question, .text").all_text_contents() == ["Hi", "Second."]
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
