"""Linear SFA in float64: streaming moments, the eigenproblem, and timescales."""
