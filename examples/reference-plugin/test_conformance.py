from hal_conformance.testing import ConformanceTests


class TestConformance(ConformanceTests):
    backend = "reference"
    quick = True
