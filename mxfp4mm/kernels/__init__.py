"""The kernels that only the library needs. Not a public interface. `submission.py` defines the terms."""
