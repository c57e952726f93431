"""An execution's page, whose every part a sandbox wrote."""

from playwright.sync_api import expect

from tests.kernels import SHOW_PNG
from tests.pages.checks import accessibility_violations, sideways_overflows
from tests.pages.support import PHONE, says

CELLS = "".join(f"<td>region_{n}</td>" for n in range(30))
CODE = f"""import os, time
from IPython.display import HTML, display
print("<b>loading</b>", flush=True)
while not os.path.exists("go"): time.sleep(0.05)
display(HTML('''</div></section><style>body {{ display: none }}</style><script>document.title = "ran"</script>
    <table style="color: red"><tr><th><a href="/logout">north</a></th>{CELLS}</tr></table><img src="/nowhere">'''))
{SHOW_PNG}
raise ValueError("<i>no</i> total")"""


def test_an_execution_is_followed_to_its_table_chart_and_error(stack, owner, notebook, page):
    notebook.ok("POST", "/executions", code=CODE, wait_seconds=0)
    page.goto(f"{notebook.path}/commands")
    page.get_by_role("row").filter(has=page.locator(".tag")).get_by_role("link").click()
    expect(page.locator("pre.card")).to_have_text(CODE)
    expect(page.locator("#stdout")).to_have_text("<b>loading</b>")

    with page.expect_navigation():
        notebook.sh("touch go")
    expect(page.locator(".result .rich th")).to_have_text("north")
    expect(page.locator(".rich :is(a, img, script, style, [style])")).to_have_count(0)
    expect(page.locator("#error h2")).to_have_text("ValueError <i>no</i> total")
    chart = page.locator(".result > img")
    chart.scroll_into_view_if_needed()
    expect(chart).to_have_js_property("naturalWidth", 3)
    page.set_viewport_size(PHONE)
    assert sideways_overflows(page) + accessibility_violations(page) == []

    address = chart.get_attribute("src")
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports="reviewed")
    page.reload()
    says(page, "An image was withheld")
    assert (chart.count(), page.request.get(address).status) == (0, 404)
