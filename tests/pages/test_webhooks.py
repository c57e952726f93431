"""Webhooks, in a browser."""

from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import confirm, follow, press, says
from tests.webhooks.support import URL_SECRET, Receiver


def test_adding_testing_redelivering_and_deleting_a_webhook(stack, visitors, operator_page):
    page = operator_page
    visitors.expect_status(422)
    with Receiver(tls=False) as receiver:
        page.goto(f"/?tenant={stack.tenant()}")
        follow(page, "Webhooks")
        page.get_by_label("URL").fill(receiver.address)
        page.get_by_label("Name", exact=True).fill("<b>Alerts</b>")
        press(page, "Add webhook")
        says(page, "It must be an https URL")
        page.get_by_label("Allow a private or local address").check()
        press(page, "Add webhook")
        secret = page.locator("#new-secret").inner_text()
        assert URL_SECRET not in page.content()

        follow(page, "<b>Alerts</b>")
        press(page, "Send a test")
        expect(page.locator("#deliveries .state")).to_have_text("Delivered")
        press(page, "Redeliver")
        assert [each["type"] for each in receiver.verified(secret, 2)] == ["webhook_tested"] * 2
        eventually(lambda: page.locator("[data-label=Attempts]").inner_text() == "2")
        assert secret not in page.content()

        press(page, "Delete")
        confirm(page, "Delete")
        says(page, "Deleted the webhook.")
        expect(page.get_by_role("table")).to_have_count(0)
