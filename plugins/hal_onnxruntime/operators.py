"""What operators do with NaN. This is quick to import, so that a first look costs nothing."""

MAKE_NAN = frozenset({"Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Mod", "Pow", "Sqrt"})
EXTREMES = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"})
CHOOSERS = frozenset({"ArgMax", "ArgMin", "Hardmax"})
SKIP_NAN = EXTREMES | CHOOSERS
"""On the CPU. A device hides it in more."""
