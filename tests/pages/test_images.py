from playwright.sync_api import expect

from tests.images.making import entry, layer
from tests.images.registry import Registry
from tests.pages.support import confirm, press, says


def test_a_manager_imports_an_image_and_deletes_it(stack, visitors, owner, page):
    visitors.expect_status(403)
    address = f"/tenants/{owner.tenant}/images"
    page.goto(address)
    says(page, "Only a manager can import one")
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="manager")
    with Registry(stack) as registry:
        page.goto(address)
        page.get_by_label("Name").fill("tools")
        page.get_by_label("Source").fill(registry.push(layer(entry("note", b"tiny"))))
        press(page, "Import")
        says(page, f"No rule allows {registry.api.authority}")

        registry.allow(owner.tenant)
        registry.may_finish.clear()
        press(page, "Import")
        expect(page.locator("#images")).to_contain_text("Downloading")
        registry.may_finish.set()
        expect(page.locator("#images")).to_contain_text("Ready")

        page.goto("/sessions/new")
        expect(page.get_by_label("Image").locator("option", has_text="tools")).to_have_count(1)
        page.goto(address)
        press(page, "Delete tools")
        confirm(page, "Delete")
        says(page, "No images yet")
