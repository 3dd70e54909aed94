"""What the commands and the tests share: cases, timing, baselines, compiling. Not a public interface."""
