"""The `mxfp4mm` command: one module a subcommand. Not a public interface."""
