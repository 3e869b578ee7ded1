"""The server has just had an incident. Screenshots are left in target/tmp."""

import os
import shutil

from playwright.sync_api import expect, sync_playwright


def test_the_page_shows_the_incident_and_takes_a_prompt():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, urls = browser.new_page(viewport={"width": 1300, "height": 900}), [], []
        expect.set_options(timeout=60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(os.environ["URL"] + "/ui")
        expect(page.locator("#verdict")).to_contain_text("prefix_cache_broken")
        expect(page.locator("#blocks")).to_contain_text("12 on cpu")
        expect(page.locator("#changes")).to_contain_text("chat template")
        assert page.locator("#charts .change").count() >= page.locator("#charts svg[role=img]").count() == 6
        assert page.locator("#requests .bar").count() == 20

        page.fill("#prompt", "Hello")
        page.click("button")
        expect(page.locator("#requests tr").nth(1)).to_contain_text("+ 256")
        assert len(page.inner_text("#reply")) > 256
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{os.environ['SCREENSHOTS']}/ui-{scheme}.png", full_page=True)
        assert not errors and all(url.startswith(os.environ["URL"]) for url in urls)


def test_the_page_asks_for_the_admin_key_and_shows_a_request_id_as_text():
    url, markup = os.environ["LOCKED_URL"], '"><img id=planted src=x>'
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        headers = {"x-api-key": "user", "x-request-id": markup}
        assert page.request.post(
            url + "/v1/completions", headers=headers, data={"model": "tiny", "prompt": "a"}
        ).ok
        page.goto(url + "/ui")
        expect(page.locator("#problem")).to_contain_text("admin key", timeout=60_000)
        page.fill("#secret", "operator")
        page.press("#secret", "Enter")
        expect(page.locator("#requests tr").nth(1)).to_have_attribute("title", markup, timeout=60_000)
        assert page.locator("#planted").count() == 0
