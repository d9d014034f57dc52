"""What the build needs, and the standard library can run."""
