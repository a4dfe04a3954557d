"""A colleague's visit: `stability ui`, the run, its children and the report, in headless Chromium."""

import contextlib
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from stability import Outcome
from stability.diagnosis import Diagnosis, Finding
from stability.settings import round_down, show
from sweeps.folder import SweepFolder
from sweeps.report.page import write_report
from tests.report import rough
from tests.report.samples import NAME, copy_of
from tests.support import COMMAND, command_environment, strict_json

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_MS = 120_000
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="needs `chromium` on the PATH"),
    pytest.mark.xdist_group("browser"),
]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    # No name resolves, so neither a page nor Chromium itself can reach another host.
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture
def page(browser):
    """A page that must ask no other host for anything."""
    hosts = set()
    with contextlib.closing(browser.new_page(viewport={"width": 1600, "height": 1000})) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield page
    assert hosts <= {None, "127.0.0.1"}


def assert_plots_are_drawn(report, result):
    expect(report.locator("h1")).to_have_text(f"Keep your settings: {result.recommend().settings}.")
    expect(report.locator(".view").first.locator(".maps svg")).to_have_count(3)
    assert report.locator(".view").first.locator(".maps .recommended").count() == 3
    assert report.locator(".view").last.locator(".maps .yours").count() == 3
    for plot in report.locator(".maps svg").all():
        assert plot.locator(".burst").count() == sum(result.outcomes.values())
        for part in (".safe", ".risk", ".slow", ".edge", ".band"):
            assert plot.locator(part).first.bounding_box()["width"] > 20
        assert plot.locator(".safe").first.bounding_box()["height"] > 50
    assert report.locator("#curves .curve").count() > 30
    assert report.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True] * 3


def test_a_colleague_opens_the_run_filters_its_children_and_reads_the_report(page, published, tmp_path):
    result = published.result
    (home := tmp_path / "home").mkdir()
    command = [*COMMAND, "ui", str(result.folder), "--port", "0", "--json"]
    with subprocess.Popen(command, cwd=home, env=command_environment(HOME=home), stdout=subprocess.PIPE) as ui:
        try:
            addresses = strict_json(ui.stdout.readline())
            servers = psutil.Process(ui.pid).children(recursive=True)
            pids, sockets = {server.pid for server in servers}, psutil.net_connections()
            listening = {c.laddr.ip for c in sockets if c.pid in pids and c.status == psutil.CONN_LISTEN}
            assert listening == {"127.0.0.1"}

            page.goto(addresses["url"])
            expect(page.get_by_text(f"Keep your settings: {result.recommend().settings}.")).to_be_visible()
            expect(page.get_by_text(rough.MESSAGE).first).to_be_attached()
            assert page.locator("[id*=injected]").count() == 0

            page.get_by_role("link", name="Runs", exact=True).first.click()
            page.get_by_test_id("search-box").fill("tags.outcome = 'exploded'")
            page.keyboard.press("Enter")
            # MLflow counts the parent, under which it lists the matches.
            expect(page.get_by_text(f"{result.outcomes[Outcome.EXPLODED] + 1} matching runs")).to_be_visible()
            page.locator("button[data-component-id*=runnamecellrenderer]").first.click()
            listed = page.get_by_role("link", name=re.compile(r"^(bracket|search|confirm) \d+"))
            expect(listed).to_have_count(result.outcomes[Outcome.EXPLODED])
            assert all(": exploded at " in name for name in listed.all_inner_texts())

            page.goto(addresses["report_url"])
            assert_plots_are_drawn(page.frame_locator("iframe"), result)
        finally:
            ui.terminate()
    assert ui.returncode == 0
    assert not [server for server in servers if server.is_running() and server.status() != psutil.STATUS_ZOMBIE]
    assert list(home.iterdir()) == []


def test_the_report_works_as_a_file_and_its_held_values_can_be_changed(page, published):
    result, requests, errors = published.result, [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((result.folder / "report.html").as_uri())
    assert_plots_are_drawn(page, result)
    view = page.locator(".view").first
    assert page.locator("h1").bounding_box()["y"] < view.bounding_box()["y"] < 500
    edge = view.locator(".edge").first
    before = edge.get_attribute("d")

    for name, value in {"batch_size": "8", "init_scale": "4", "clip": "off"}.items():
        view.locator(f"[name={name}]").select_option(value)
    limit = result.check(batch_size=8, init_scale=4).max_safe_learning_rate
    expect(view.locator(".slice")).to_contain_text(f"Rates up to {show(round_down(limit))} are safe.")
    titles = ["at init_scale 4, clip off", "at batch_size 8, clip off", "at batch_size 8, init_scale 4"]
    expect(view.locator(".held")).to_have_text(titles)
    assert edge.get_attribute("d") != before
    assert view.locator(".maps .yours").count() == 0

    view.get_by_role("button", name="Reset").click()
    assert edge.get_attribute("d") == before
    page.uncheck("[data-outcome=stable]")
    others = sum(result.outcomes.values()) - result.outcomes[Outcome.STABLE]
    assert view.locator(".burst").count() == 3 * others
    view.locator(".maps .recommended").first.hover()
    expect(page.locator("#tip")).to_have_text(f"recommended: {result.recommend().settings}")
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert not errors


def test_names_and_messages_stay_text_in_the_report(page, mixed, tmp_path):
    finding = Finding(code="bad_rows", message=NAME, remedy=f"`{NAME}`", evidence=NAME, curable=True, rows=(3, 8))
    result = replace(copy_of(mixed, tmp_path), diagnosis=Diagnosis(findings=(finding,), coverage=NAME))
    result.save()
    write_report(SweepFolder(result.folder))
    page.goto((result.folder / "report.html").as_uri())
    assert page.locator("#name").text_content() == NAME
    diagnosis = page.locator("#diagnosis").text_content()
    assert diagnosis.count(NAME) == 4
    assert rough.MESSAGE in diagnosis and "3, 8" in diagnosis
    assert page.locator("#injected").count() == 0
    assert_plots_are_drawn(page, result)
