"""A fast MXFP4 matrix multiply for small-batch inference."""
