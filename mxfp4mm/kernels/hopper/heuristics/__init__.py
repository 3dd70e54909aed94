"""Which kernel and tiles serve a problem."""
