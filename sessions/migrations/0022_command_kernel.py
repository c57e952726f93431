from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0021_templates"),
    ]

    operations = [
        migrations.AddField(
            model_name="command",
            name="kernel",
            field=models.CharField(blank=True, db_default="", default="", max_length=64),
        ),
    ]
