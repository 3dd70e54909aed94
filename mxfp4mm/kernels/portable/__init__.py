"""Plain Triton: for any GPU that has no tuned kernel, for the interpreter, and to check the tuned ones."""
