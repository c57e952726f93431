from typing import Any

from django.db import migrations, models


def seal_mirror_tokens(apps: Any, schema_editor: Any) -> None:
    """Earlier releases kept a mirror's whole path in the variables that sandboxes get."""
    from runtimes.gateway import mirrors
    from sessions.core import vault

    for rule in apps.get_model("sandboxes", "EgressRule").objects.exclude(preset=""):
        pip = " ".join(rule.env.get(name, "") for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"))
        found = mirrors.of_tools(pip, rule.env.get("NPM_CONFIG_REGISTRY", ""))
        if secrets := {mirror.name: mirror.url for mirror in found.with_secrets}:
            rule.env, rule.sealed = found.env, vault.seal(rule, secrets)
            rule.save()


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0011_transfers_and_links"),
    ]

    operations = [
        migrations.AddField(
            model_name="egressrule",
            name="sealed",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.RunPython(seal_mirror_tokens, migrations.RunPython.noop),
    ]
