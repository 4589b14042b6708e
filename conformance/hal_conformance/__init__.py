"""The conformance suite: what every backend of hal must pass.

Run it as `hal conformance NAME`, from pytest with `hal_conformance.testing`, or from Python with
`hal_conformance.suite`.
"""
