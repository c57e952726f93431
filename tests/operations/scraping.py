from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """Gives a function from a name, less its prefix, and labels to the value."""
    found = {
        (sample.name, frozenset(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    return lambda name, **labels: found[f"stockade_{name}", frozenset(labels.items())]
