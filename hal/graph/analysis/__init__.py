"""Value-range analysis: where NaN or an overflow can arise, and where to check for it."""
