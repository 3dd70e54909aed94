"""What any inference engine needs, and a thin adapter for each."""
