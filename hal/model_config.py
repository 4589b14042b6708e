"""Configuration that a model carries in its runtime's own format."""

from hal.plan import Plan


def with_model_config(plan: Plan) -> Plan:
    return plan
