from playwright.sync_api import expect

from tests.pages.support import follow, open_shell, press, says, shows


def test_the_terminal_page_tells_of_lost_memory_until_it_is_dismissed(page, session):
    session.suspend(memory=False)
    told = session.run("echo told")
    # The latest wake has its memory, and a command has had the notice.
    session.suspend()
    open_shell(page, session)
    notice = page.locator("#memory-loss")
    expect(notice).to_contain_text("The session lost its memory")
    expect(notice).to_contain_text("discarded on request")
    expect(page.locator(".xterm-rows")).not_to_contain_text("memory")
    press(notice, "Dismiss")
    shows(page, "/workspace")
    expect(notice).to_have_text("")

    follow(page, "Commands")
    expect(page.locator("tbody tr")).to_contain_text("Memory lost")
    follow(page, "echo told")
    says(page, f"Memory lost before this command. {told['notices'][0]['detail']}")

    session.suspend(memory=False)
    session.ok("POST", "/resume")
    follow(page, "Terminal")
    says(page, "Its memory was not restored")
    session.suspend()
    session.ok("POST", "/resume")
    page.reload()
    expect(notice).to_contain_text("The session lost its memory")
