import pytest

import stockade
from tests.images.making import entry, layer
from tests.images.registry import Registry


def test_a_manager_imports_lists_and_deletes_an_image(stack, owner, shell, sdk):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="manager")
    with Registry(stack) as registry, stockade.Client() as client:
        registry.allow(owner.tenant)
        source = registry.push(layer(entry("note", b"tiny")))
        assert shell(f"stockade images import tools {source}").stdout == "tools: ready\n"
        with pytest.raises(stockade.Conflict, match="does not have the image") as failure:
            client.import_image("tools", registry.source("missing"))
        assert failure.value.code == "image_not_found"
        assert [each.state for each in client.images() if each.tenant] == ["ready", "failed"]
        assert source in shell("stockade images; stockade images rm tools").stdout
        assert not [each for each in client.images() if each.tenant]
