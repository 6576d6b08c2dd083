"""Reading /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples(text):
    """{(name, label value, ...): value}, with labels in the order of their names."""
    families = text_string_to_metric_families(text)
    found = [sample for family in families for sample in family.samples]
    values = {(each.name, *(each.labels[name] for name in sorted(each.labels))): each.value for each in found}
    assert len(values) == len(found), "a series is repeated"
    return values
