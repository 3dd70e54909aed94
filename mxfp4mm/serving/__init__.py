"""What any serving engine needs of us, and a thin adapter for each."""
