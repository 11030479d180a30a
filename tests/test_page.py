"""The page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import tiny
from support.dialects import Speaker
from support.serving import in_thread

from tokenleap import Engine, load_model

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> & é'
ANSWER = f"{MARKUP}\n{MARKUP}"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("page"), tiny.llama(max_position_embeddings=32768), ends=True)
    engine = Engine(load_model(folder), "lookup", schedule="chain", threads=1)
    speaker = Speaker(engine)
    with in_thread(engine, api_key="sesame") as server:
        server.speaker = speaker
        yield server


@pytest.fixture
def page(browser, server):
    page, urls, errors = browser.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Tab")
    yield page
    page.close()
    assert errors == []
    assert all(url.startswith(f"{server.url}/") for url in urls)


def ask(page, text):
    page.get_by_label("Message").fill(text)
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
    expect(page.locator(".error")).to_contain_text("a context of 32,768")
    server.speaker.script = "Fine."
    ask(page, "Short")
    expect(page.locator(".text").last).to_have_text("Fine.")
